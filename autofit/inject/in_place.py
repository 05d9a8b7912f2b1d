"""Change a model or a Trainer that the user already has, in a way that can be taken back.

A notebook's cell may run again, and a second search or a second winner must start from the user's own settings.
What training has learned stays: weights, their type and new adapters are never taken back.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import getattr_static
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import torch

from autofit.errors import Unsupported
from autofit.inject.facts import pretrained_in
from autofit.inject.loss_only import base_of
from autofit.setup import CHECKPOINTING

_RECORD = "autofit_changes"
# What PEFT sets on the model that it adapts.
_OF_ADAPTERS = ("peft_config", "prepare_inputs_for_generation")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class _Absent:
    """The value of a key that is not there."""


class _Change(NamedTuple):
    place: dict[Any, Any]
    key: Any
    old: Any
    new: Any


class Before:
    """The attributes of these objects as they are now. For a model, those of every module, and their hooks."""

    def __init__(self, *objects: Any) -> None:
        parts = [
            part for one in objects for part in (one.modules() if isinstance(one, torch.nn.Module) else [one])
        ]
        places = [vars(part) for part in parts]
        places += [value for one in places for name, value in one.items() if name.startswith("_forward_")]
        self._copies = [(place, dict(place)) for place in places if isinstance(place, dict)]
        # Trainer turns checkpointing on only as it trains, which is after `record`.
        self._later = [
            _Change(vars(part), name, False, True)
            for part, name in product(parts, CHECKPOINTING)
            if isinstance(part, torch.nn.Module) and getattr_static(part, name, None) is False
        ]

    def restore(self) -> None:
        for place, copy in self._copies:
            place.clear()
            place.update(copy)

    def record(self, owner: Any, but: Sequence[str] = ()) -> None:
        """Leave with `owner` what has changed since, for `take_back`."""
        vars(owner)[_RECORD] = self._later + [
            _Change(place, key, old, new)
            for place, copy in self._copies
            for key in {**copy, **place}.keys() - set(but)
            if (old := copy.get(key, _Absent)) is not (new := place.get(key, _Absent))
        ]

    def record_on_model(self, model: Any) -> None:
        self.record(base_of(model), but=_OF_ADAPTERS)


def is_changed(owner: Any) -> bool:
    return _RECORD in vars(owner)


def take_back(owner: Any) -> None:
    """Undo what was recorded, unless the user has set it again."""
    for place, key, old, new in vars(owner).pop(_RECORD, ()):
        if place.get(key, _Absent) is new:
            place[key] = old
            if old is _Absent:
                del place[key]


def take_back_from_model(model: Any) -> None:
    """Also the autocast that accelerate has put around it, since the next Trainer may have another."""
    vars(model).pop("_is_accelerate_prepared", None)
    if forward := vars(model).pop("_original_forward", None):
        model.forward = forward
    take_back(base_of(model))


@contextmanager
def for_a_moment(*objects: Any) -> Iterator[None]:
    before = Before(*objects)
    try:
        yield
    finally:
        before.restore()


def as_if_loaded_with(model: Any, keywords: Mapping[str, Any]) -> None:
    """Give it the type and the attention that these keywords of from_pretrained would have."""
    base = pretrained_in(model)
    if base is None:
        return
    if getattr(
        base, "use_kernels", False
    ):  # autofit loads with no kernels from the Hub, which no dry run has seen.
        with mock.patch.dict(os.environ, USE_HUB_KERNELS="1"):
            base.reset_kernels()
    if (kernel := keywords.get("attn_implementation")) not in (None, base.config._attn_implementation):
        base.set_attn_implementation(kernel)
        if base.config._attn_implementation != kernel:
            raise Unsupported(f"the attention of a {type(base).__name__} cannot change once it is loaded")
    if "dtype" not in keywords:
        return
    dtype = base.config.dtype = getattr(torch, keywords["dtype"])
    kept = set(getattr(base, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        kept |= set(getattr(base, "_keep_in_fp32_modules", None) or ())
    for path, module in base.named_modules():
        if getattr(module, "compute_dtype", None) in _FLOATS:  # That of a 4-bit layer.
            module.compute_dtype = dtype
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            is_adapter = tensor.requires_grad and hasattr(base, "peft_config")
            # What is not stored, such as a rotary table, is computed in its own type.
            if tensor.dtype in _FLOATS and not is_adapter and name not in module._non_persistent_buffers_set:
                stays_wide = any(f".{part}." in f".{path}.{name}." for part in kept)
                tensor.data = tensor.data.to(torch.float32 if stays_wide else dtype)
