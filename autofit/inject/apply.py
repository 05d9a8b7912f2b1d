"""The steps that apply a Setup inside a training process."""

from contextlib import ExitStack
from functools import wraps
from typing import Any

from autofit.hooks.upstream import lookup, replace
from autofit.setup import CHECKPOINTING


def wrap_loading(wrapper: Any, stack: ExitStack | None = None) -> None:
    """Route from_pretrained through `wrapper`, which gets the original and the model's class first."""
    path = "transformers.modeling_utils:PreTrainedModel.from_pretrained"
    original = lookup(path).__func__
    replace(
        path, classmethod(wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))), stack
    )


def checkpointing_argument() -> str:
    return CHECKPOINTING[CHECKPOINTING[1] in lookup("transformers:TrainingArguments").__dataclass_fields__]


def cap(limit_bytes: int | None, context_bytes: int) -> None:
    """Hold the allocator of this process's card to the limit less the context."""
    import torch

    total_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    fraction = 1.0 if limit_bytes is None else (limit_bytes - context_bytes) / total_bytes
    torch.cuda.set_per_process_memory_fraction(min(max(fraction, 1e-6), 1.0))
