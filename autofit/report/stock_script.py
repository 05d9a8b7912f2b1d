"""The lines that train from an export's config files, with no code of autofit's."""

import keyword
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autofit.export.folder import ARGUMENTS, PEFT
from autofit.result import SearchResult
from autofit.setup import Setup
from autofit.tasks import get_task

# These change no memory, or are the libraries' defaults.
_IDLE_VARIABLES = ("DISABLE_SAFETENSORS_CONVERSION", "PYTORCH_CUDA_ALLOC_CONF")
_WEIGHING = """\
def weigh(model, _, batch, output):  # This model ignores Trainer's count of a step's labels.
    if count := batch.get("num_items_in_batch"):
        output["loss"] = output.loss * batch["labels"].ne(-100).sum() / count
model.register_forward_hook(weigh, with_kwargs=True)"""


def stock_script(result: SearchResult, folder: str) -> Iterator[str]:
    """They make `args` and `model`."""
    setup, workload, budget, task = (
        result.setup,
        result.workload,
        result.budget,
        get_task(result.workload.task),
    )
    assert setup is not None

    def read(name: str) -> str:
        return f"json.load(open({str(Path(folder, name))!r}))"

    library, _, arguments_class = task.arguments_class.partition(":")
    env = {name: value for name, value in setup.env.items() if name not in _IDLE_VARIABLES}
    if needs_launcher(result) and "RTX 40" in (budget.gpu or ""):
        env |= {
            "NCCL_P2P_DISABLE": "1",
            "NCCL_IB_DISABLE": "1",
        }  # accelerate refuses such cards without them.
    yield "import json, os"
    yield f"os.environ.update({_keywords(env)})"
    yield f"import {', '.join(sorted({library, 'transformers', *(['peft'] if setup.peft else [])}))}"
    unsaid = {name: value for name, value in task.default_arguments.items() if name not in setup.training}
    if "max_length" in unsaid:  # TRL cuts the samples itself.
        unsaid["max_length"] = workload.seq_len
    yield f"args = {library}.{arguments_class}({_keywords(unsaid, f'**{read(ARGUMENTS)}')})"
    if budget.on_gpu and not needs_launcher(result):
        yield "args._n_gpu = 1  # Trainer would put a batch on every card in sight."
    if setup.zero.get("stage") == 3 and not budget.on_gpu:
        yield 'import deepspeed; deepspeed.init_distributed("gloo")  # accelerate does this only for cards.'
    yield f"model = {from_pretrained(result)}"
    is_split = not setup.counts_labels and setup.grad_accum * budget.world_size > 1 and library != "trl"
    labels_tokens = task.labels_tokens or task.has_target or task.name == "masked-lm"
    if is_split and not labels_tokens:
        yield "model.accepts_loss_kwargs = False  # Trainer then averages the micro-batches."
    if workload.adapter:
        yield f"model = peft.PeftModel.from_pretrained(model, {workload.adapter!r}, is_trainable=True, torch_device='cpu')"
    elif setup.peft:
        yield f"model = peft.get_peft_model(model, peft.get_peft_config({read(PEFT)}))"
    if is_split and labels_tokens:
        yield from _WEIGHING.splitlines()


def needs_launcher(result: SearchResult) -> bool:
    setup = result.setup or Setup()
    return result.budget.world_size > 1 or setup.deepspeed is not None or setup.fsdp is not None


def from_pretrained(result: SearchResult) -> str:
    """The call that loads the model as the recipe has it, before its adapters and hooks.

    It needs `transformers` imported, and under a launcher `os` too.
    """
    setup, workload, on_gpu = result.setup, result.workload, result.budget.on_gpu
    assert setup is not None
    keywords, changes = dict(setup.model), dict(workload.config_changes or workload.overrides)
    quantization, code = keywords.pop("quantization_config", None), []
    source = repr(str(Path(workload.model).parent) if Path(workload.model).is_file() else workload.model)
    origin = {"revision": workload.revision, "trust_remote_code": workload.trust_remote_code}
    origin = {name: value for name, value in origin.items() if value}
    if "quantization_config" in changes:  # A checkpoint's own settings win over the keyword.
        changes["quantization_config"] = changes["quantization_config"] | (quantization or {})
        code.append(f"config=transformers.AutoConfig.from_pretrained({_keywords(origin | changes, source)})")
        changes = {}
    elif quantization:
        code.append(f"quantization_config=transformers.BitsAndBytesConfig({_keywords(quantization)})")
    # ZeRO-3 places the weights, and so does FSDP unless they have to be quantised first.
    if on_gpu and setup.zero.get("stage") != 3 and (setup.fsdp is None or quantization):
        card = "int(os.environ['LOCAL_RANK'])" if result.budget.world_size > 1 else 0
        code.append(f"device_map={{'': {card}}}")
    if workload.overrides:
        keywords["ignore_mismatched_sizes"] = True
    auto_class = (
        workload.auto_class if workload.auto_class.isidentifier() else get_task(workload.task).auto_class
    )
    arguments = [_keywords(origin | keywords | changes, source), *code]
    return f"transformers.{auto_class}.from_pretrained({', '.join(arguments)})"


def _keywords(values: Mapping[str, Any], *first: str) -> str:
    """As the arguments of a call, after those that are code already."""
    spelled = (
        f"{name}={value!r}"
        if name.isidentifier() and not keyword.iskeyword(name)
        else f"**{ {name: value}!r}"
        for name, value in values.items()
    )
    return ", ".join([*first, *spelled])
