"""The code that gives a user's own script the winning recipe."""

from collections.abc import Iterator

from autofit.devices.base import MMAP_THRESHOLD_BYTES
from autofit.export.folder import ARGUMENTS, PEFT
from autofit.result import SearchResult
from autofit.setup import Setup
from autofit.tasks import get_task


def own_script(result: SearchResult, folder: str) -> list[str]:
    """Lines of Python that make `args` and `model`. They need autofit only where no library setting does the same."""
    setup, workload = result.setup, result.workload
    assert setup is not None
    task = get_task(workload.task)
    has_hooks = any(value != "float32" for value in setup.hooks.values())
    needs_autofit = has_hooks or setup.framework or workload.adapter
    if needs_autofit:
        lines, hints = ["import autofit", f"best = autofit.load({folder!r}).best"], []
        lines.append("args, model = best.training_arguments(), best.load_model()")
    else:
        lines, hints = list(_plain(result, setup, folder)), list(result.by_hand)
    if task.has_length:
        hints.append(f"cut samples to {workload.seq_len} tokens")
    if workload.target_len:
        hints.append(f"cut targets to {workload.target_len} tokens")
    if task.peft_task == "CAUSAL_LM":
        hints.append("pad on the right, and pass no attention_mask")
    if not (needs_autofit or result.budget.on_gpu):
        hints.append(f"start Python with MALLOC_MMAP_THRESHOLD_={MMAP_THRESHOLD_BYTES}")
    return lines + [f"# {' '.join((hint[:1].upper() + hint[1:]).split())}." for hint in hints]


def _plain(result: SearchResult, setup: Setup, folder: str) -> Iterator[str]:
    workload, task = result.workload, get_task(result.workload.task)

    def read(name: str) -> str:
        return f"json.load(open({f'{folder}/{name}'!r}))"

    keywords = {**setup.model, **workload.overrides}
    if workload.revision:
        keywords["revision"] = workload.revision
    if workload.overrides:
        keywords["ignore_mismatched_sizes"] = True
    if result.budget.on_gpu and result.budget.world_size == 1 and not setup.deepspeed:
        keywords["device_map"] = {"": 0}
    yield "import json, os"
    yield from (f"os.environ[{name!r}] = {value!r}" for name, value in setup.env.items())
    yield "import transformers"
    yield f"settings = {read(ARGUMENTS)}"
    yield "args = transformers.TrainingArguments(**settings)"
    yield f"model = transformers.{task.auto_class}.from_pretrained("
    yield f"    {workload.model!r},"
    for name, value in keywords.items():
        if name == "quantization_config":
            yield f"    {name}=transformers.BitsAndBytesConfig("
            yield from (f"        {key}={part!r}," for key, part in value.items())
            yield "    ),"
        else:
            yield f"    {name}={value!r}," if name.isidentifier() else f"    **{ {name: value}!r},"
    yield ")"
    if setup.grad_accum > 1 and task.peft_task != "CAUSAL_LM":
        yield "model.accepts_loss_kwargs = False  # Trainer then averages the micro-batches."
    if setup.peft is not None:
        yield "import peft"
        yield f"adapter = {read(PEFT)}"
        yield "model = peft.get_peft_model(model, peft.get_peft_config(adapter))"
    if setup.hooks:
        yield "for weight in model.parameters():"
        yield "    if weight.requires_grad:"
        yield "        weight.data = weight.data.float()"
