"""An export may be someone else's. It may hold settings, and nothing that makes a library load code."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from autofit.data.table import shown
from autofit.errors import BadInput
from autofit.job import Job
from autofit.plugin import Context
from autofit.registry import registry
from autofit.result import SearchResult
from autofit.setup import LOADING_ENV, OPTION, Setup

# Each takes a number, a switch or a list of allocator options, and never a path or a library's name.
_VARIABLES = re.compile(
    r"PYTORCH_(CUDA_)?ALLOC_CONF|THP_MEM_ALLOC_ENABLE|OMP_WAIT_POLICY"
    r"|DS_ACCELERATOR|DS_ALLOW_DEPRECATED_FP16|MALLOC_[A-Z_]+_|(OMP|MKL)_NUM_THREADS"
    r"|TOKENIZERS_PARALLELISM|NCCL_(P2P|IB)_DISABLE"
)
_LOAD_ARGUMENTS = ("dtype", "attn_implementation", "experts_implementation", "quantization_config")
# Keys of transformers and PEFT that name a module to import or a file to load.
_LOADS_CODE = re.compile(
    r"__.*|trust_remote_code|auto_map(ping)?|custom_pipelines|megatron_config"
    r"|kernel_config|use_kernels|allow_all_kernels|transformers_weights"
)
# Their keys are the names of classes, which may be any word.
_LABELS = ("label2id", "id2label")
# A name with a slash is a repository of kernels on the Hub.
_IMPLEMENTATION = re.compile(r"\w+")


def check_trusted(result: SearchResult, folder: Path) -> None:
    """Refuse a stored result that has anything but known variables, hooks and load arguments."""
    if result.setup is not None and (refused := next(_refused(result, result.setup), None)):
        raise BadInput(
            f"{folder} sets {refused}; an export may not, since that could run code. "
            "Remove it, install the strategy that sets it, or search again"
        )


def _refused(result: SearchResult, setup: Setup) -> Iterator[str]:
    own = _what_strategies_set(result)
    for name, value in setup.env.items():
        if not (_VARIABLES.fullmatch(name) or value in (own.env.get(name), os.environ.get(name))):
            yield f"the environment variable {shown(name)}"
    model = {name: value for name, value in setup.model.items() if own.model.get(name, ...) != value}
    yield from (f"the load argument {shown(name)}" for name in model if name not in _LOAD_ARGUMENTS)
    in_files = [(key, str(value)) for keys in setup.files.values() for key, value in keys.items()]
    for name, text in [*setup.arguments.items(), *in_files]:
        is_plain = OPTION.fullmatch(name) and re.fullmatch(r"\d*|True", text)
        if not is_plain or _LOADS_CODE.search(name.lstrip("-").replace("-", "_")):
            yield f"the option {shown(name)} to {shown(text)}"
    for name in setup.hooks:
        if name not in registry().strategies:
            yield f"the hook {shown(name)}, which no installed strategy has"
    overrides = {key: value for key, value in result.workload.overrides.items() if key not in _LABELS}
    yield from _loading_code([model, setup.peft, setup.training, setup.deepspeed, overrides])


def _what_strategies_set(result: SearchResult) -> Setup:
    """A strategy of the user's own is installed code already, so what it sets for this recipe is allowed."""
    setup, recipe = Setup(env=LOADING_ENV), result.best.recipe if result.best else {}
    context = Context(Job(model=result.workload.model), result.budget, seq_len=result.workload.seq_len)
    for strategy in registry().strategies.values():
        with suppress(Exception):  # It may need facts about the model, which are not stored.
            if any(option.value == recipe[strategy.key] for option in strategy.options(context)):
                setup = strategy.apply(recipe[strategy.key], recipe, setup, context)
    return setup


def _loading_code(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _loading_code(item)
    for key, item in value.items() if isinstance(value, Mapping) else ():
        if item and _LOADS_CODE.fullmatch(str(key)):
            yield f"the key {shown(key)}"
        elif item and "_implementation" in str(key) and not _IMPLEMENTATION.fullmatch(str(item)):
            yield f"{key} to {shown(item)}"
        else:
            yield from _loading_code(item)
