"""The code that gives a user's own script the winning recipe."""

from autofit.devices.base import MMAP_THRESHOLD_BYTES
from autofit.export.folder import ARGUMENTS, PEFT
from autofit.result import SearchResult
from autofit.tasks import get_task


def own_script(result: SearchResult, folder: str) -> list[str]:
    """Lines of Python that make `args` and `model`. They need autofit only where no library setting does the same."""
    setup, workload = result.setup, result.workload
    assert setup is not None
    task = get_task(workload.task)
    has_hooks = any(value != "float32" for value in setup.hooks.values())
    needs_autofit = has_hooks or setup.framework or workload.adapter
    lines = _through_autofit(folder) if needs_autofit else _plain(result, folder, task.auto_class)
    hints = [] if needs_autofit else list(result.by_hand)
    if task.has_length:
        hints.append(f"cut samples to {workload.seq_len} tokens")
    if workload.target_len:
        hints.append(f"cut targets to {workload.target_len} tokens")
    if task.peft_task == "CAUSAL_LM":
        hints.append("pad on the right, and pass no attention_mask")
    if not (needs_autofit or result.budget.on_gpu):
        hints.append(f"start Python with MALLOC_MMAP_THRESHOLD_={MMAP_THRESHOLD_BYTES}")
    return lines + [f"# {' '.join((hint[:1].upper() + hint[1:]).split())}." for hint in hints]


def _through_autofit(folder: str) -> list[str]:
    return [
        "import autofit",
        f"best = autofit.load({folder!r}).best",
        "args, model = best.training_arguments(), best.load_model()",
    ]


def _plain(result: SearchResult, folder: str, auto_class: str) -> list[str]:
    setup, workload = result.setup, result.workload
    assert setup is not None

    def read(name: str) -> str:
        return f"json.load(open({f'{folder}/{name}'!r}))"

    keywords = {**setup.model, **workload.overrides}
    if workload.revision:
        keywords["revision"] = workload.revision
    if workload.overrides:
        keywords["ignore_mismatched_sizes"] = True
    if result.budget.on_gpu and result.budget.world_size == 1 and not setup.deepspeed:
        keywords["device_map"] = {"": 0}
    lines = ["import json, os", *(f"os.environ[{name!r}] = {value!r}" for name, value in setup.env.items())]
    lines += [
        "import transformers",
        f"settings = {read(ARGUMENTS)}",
        "args = transformers.TrainingArguments(**settings)",
    ]
    lines += [f"model = transformers.{auto_class}.from_pretrained(", f"    {workload.model!r},"]
    for name, value in keywords.items():
        if name == "quantization_config":
            lines += [
                f"    {name}=transformers.BitsAndBytesConfig(",
                *(f"        {key}={part!r}," for key, part in value.items()),
                "    ),",
            ]
        else:
            lines.append(f"    {name}={value!r}," if name.isidentifier() else f"    **{ {name: value}!r},")
    lines.append(")")
    if setup.grad_accum > 1 and get_task(workload.task).peft_task != "CAUSAL_LM":
        lines.append("model.accepts_loss_kwargs = False  # Trainer then averages the micro-batches.")
    if setup.peft is not None:
        lines += [
            "import peft",
            f"adapter = {read(PEFT)}",
            "model = peft.get_peft_model(model, peft.get_peft_config(adapter))",
        ]
    if setup.hooks:
        lines += [
            "for weight in model.parameters():",
            "    if weight.requires_grad:",
            "        weight.data = weight.data.float()",
        ]
    return lines
