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
