"""Write recipe.py, with which a script of the user's own trains as the trials did, and its requirements.txt."""

import json
from collections.abc import Iterable
from importlib.resources import files
from pprint import pformat
from string import Template
from textwrap import indent
from typing import Any

from autofit.builtin.fit import fit_of
from autofit.export.bundle import Scissors, bundle
from autofit.models.pretrained import pretrained_of
from autofit.plugin import Strategy
from autofit.process.launch import launcher_source
from autofit.registry import installed
from autofit.result import SearchResult
from autofit.setup import CHECKPOINTING, LOADING_ENV, OWN_TASK, Setup
from autofit.tasks import TASKS

# The oldest that recipe.py has trained with. FSDP2's loading and packing's masks are those of the second.
_OLDEST_TRANSFORMERS, _FOR_SHARDS_AND_PACKING = "4.57", "5.17"
# torch's own keywords, which transformers passes on whatever its version.
_TORCH_KEYWORDS = {"use_reentrant", "preserve_rng_state", "determinism_check", "debug", "early_stop"}
_OF_THE_SEARCH = {name for name in vars(Strategy) if callable(getattr(Strategy, name))} - {
    "while_loading",
    "prepare",
    "attach",
}


def requirements(result: SearchResult) -> str:
    lines = [f"{name}=={version}" if version else name for name, version in _libraries(result).items()]
    return "\n".join(["# What recipe.py needs, in the versions that were sized.", *lines, ""])


def _libraries(result: SearchResult) -> dict[str, str]:
    """Each with its version, but for the build. It is empty where the result does not tell it."""
    setup, task = result.setup, TASKS.get(result.workload.task)
    assert setup is not None
    optimizer = setup.training.get("optim", "")
    is_needed = {
        **dict.fromkeys(("torch", "transformers", "accelerate"), True),
        "peft": setup.peft,
        "bitsandbytes": "quantization_config" in setup.model or "8bit" in optimizer or "paged" in optimizer,
        "deepspeed": setup.deepspeed,
        "liger-kernel": setup.training.get("use_liger_kernel"),
        "flash-attn": "flash" in setup.model.get("attn_implementation", ""),
        "trl": task and task.needs == "trl",
    }
    return {name: result.versions.get(name, "").partition("+")[0] for name in is_needed if is_needed[name]}


def recipe_source(result: SearchResult) -> str:
    setup, workload, budget, best = result.setup, result.workload, result.budget, result.best
    assert setup is not None and best is not None
    task, fit = TASKS.get(workload.task), fit_of(result, setup)
    classes = {name: type(strategy) for name, strategy in installed(setup.hooks).items()}
    defaults = dict(task.default_arguments) if task else {}
    if "max_length" in defaults:  # TRL cuts the samples.
        defaults["max_length"] = workload.seq_len
    stored = {name: value for name, value in setup.to_dict().items() if value != getattr(Setup(), name)}
    stored.pop("training", None)  # It is read from its file.
    pretrained = pretrained_of(workload)._replace(trust_remote_code=False)
    is_given = workload.task == OWN_TASK or workload.in_memory
    fields = {
        "pretrained": "None" if is_given else _call("Pretrained", pretrained._asdict()),
        "adapter": _literal(workload.adapter),
        "stored": _call("Setup", stored),
        "strategies": "{" + ", ".join(f"{name!r}: {kind.__name__}()" for name, kind in classes.items()) + "}",
        "arguments_class": _literal(task.arguments_class if task else "transformers:TrainingArguments"),
        "default_arguments": _literal(defaults),
        "fit": _call("Fit", fit._asdict()),
        "gpus": _literal(budget.gpus),
        "world_size": _literal(budget.world_size),
        "cap_bytes": _literal(budget.vram_bytes),
        "needed_bytes": _literal((best.needed.vram_bytes or 1) if budget.on_gpu else None),
        "context_bytes": _literal(max(best.context_bytes or 0, budget.context_bytes(setup) or 0)),
    }
    if budget.gpus > 1:
        fields["launcher"] = _literal(launcher_source())
    if workload.in_memory:
        fields["in_memory"] = _literal(True)
    is_recent = setup.fsdp is not None or setup.packs or not setup.warms_up
    values = {
        "seq_len": workload.seq_len if task is None or task.has_length else None,
        "env": LOADING_ENV | setup.env,
        "sized": _libraries(result),
        "oldest": {"transformers": _FOR_SHARDS_AND_PACKING if is_recent else _OLDEST_TRANSFORMERS},
        "arguments": [
            name
            for name, value in setup.training.items()
            if value and not name.startswith(CHECKPOINTING) and not (task and task.needs)
        ],
        "checkpointing": sorted((setup.checkpointing or {}).keys() - _TORCH_KEYWORDS),
    }
    script = Template(files("autofit.export").joinpath("recipe.py.template").read_text("utf-8")).substitute(
        {name: _argument(value) for name, value in values.items()},
        imports="\n".join(f"from {kind.__module__} import {kind.__name__}" for kind in classes.values()),
        fields=indent("\n".join(f"{name}={text}," for name, text in fields.items()), "    "),
    )
    holds = {
        "setup.framework": setup.framework,
        "setup.shards_while_loading": setup.shards_while_loading,
        "not setup.warms_up": not setup.warms_up,
        "setup.deepspeed is not None": setup.deepspeed,
        "value == LEAN_ZERO": setup.deepspeed,
        "value != LEAN_ZERO": not setup.deepspeed,
        "not setup.returns_logits": not setup.returns_logits,
        "is_partitioned": setup.deepspeed,
        "fit.own_batch is not None": fit.own_batch,
        "own is not None": fit.own_batch,
        "adapter is not None": workload.adapter,
        "self.in_memory": workload.in_memory,
        "launcher is not None": budget.gpus > 1,
        "nodes.MEETING_VARIABLE in os.environ": False,
    }
    scissors = Scissors(
        [text for text in holds if not holds[text]], ("Plain", "Shape", "Strategy"), _OF_THE_SEARCH
    )
    return _bundled(script, classes.values(), scissors)


def loop_recipe_source(setup: Setup) -> str:
    """For a loop of the user's own, which imports it in its first line."""
    classes = {name: type(strategy) for name, strategy in installed(setup.hooks).items()}
    lines = [
        '"""Makes a training script take less memory. Import it before the script makes its model."""\n',
        *(f"from {kind.__module__} import {kind.__name__}" for kind in classes.values()),
        "",
        *(f"{kind.__name__}().install({_literal(setup.hooks[name])})" for name, kind in classes.items()),
    ]
    unused = {*_OF_THE_SEARCH, "prepare", "attach"} - {"install"}
    return _bundled("\n".join([*lines, ""]), classes.values(), Scissors((), ("Plain", "Strategy"), unused))


def _bundled(script: str, classes: Iterable[type], scissors: Scissors) -> str:
    try:
        return bundle(script, {"autofit", *(kind.__module__.partition(".")[0] for kind in classes)}, scissors)
    except ImportError:  # Another package's strategy cannot be copied, so recipe.py imports it.
        return bundle(script, {"autofit"}, scissors)


def _literal(value: Any) -> str:
    """Python that gives the value, and can do nothing else. Going through JSON leaves only its plain types."""
    return pformat(json.loads(json.dumps(value)), width=100, sort_dicts=False, compact=True, indent=1)


def _argument(value: Any) -> str:
    return _literal(value).replace("\n", "\n    ")


def _call(name: str, keywords: dict[str, Any]) -> str:
    lines = [f"{key}={_argument(value)}," for key, value in keywords.items()]
    return "\n".join([f"{name}(", indent("\n".join(lines), "    "), ")"])
