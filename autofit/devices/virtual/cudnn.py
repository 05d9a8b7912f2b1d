"""Convolutions that allocate as cuDNN's do. cuDNN itself does not start without a card."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import torch

from autofit.devices.virtual.values import blank
from autofit.hooks.upstream import wrap
from autofit.nested import Operator, tensors_in
from autofit.trace.convolutions import Convolution, layout_of, workspace_share

_KEYS = torch._C.DispatchKey
_library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call, unused-ignore]


def register() -> None:
    """Batch norms, attention and the rest take torch's own kernels, even where a script turns cuDNN on."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    vars(type(torch.backends.cudnn))["enabled"].setter = lambda _: None
    for op in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
        _library.impl(op, partial(_convolution, op), "BackendSelect", with_keyset=True)
    wrap("torch._C:_conv_determine_backend_memory_format", _layout)


def _layout(determine: Any, values: torch.Tensor, weight: torch.Tensor, backend: object) -> object:
    """torch.compile asks this, and then asserts that the results have that layout."""
    return layout_of(values, weight) if values.is_cuda else determine(values, weight, backend)


def _convolution(op: Operator, keys: torch._C.DispatchKeySet, *args: Any) -> object:
    keys, call = keys.remove(_KEYS.BackendSelect), Convolution.of(args)
    if not call.values.is_cuda or not (call.weight.is_cuda and call.weight.dtype == call.values.dtype):
        return op.redispatch(keys, *args)  # On the card, torch now raises its own error.
    scratch = partial(torch.empty, dtype=torch.uint8, device=call.values.device)
    copies = [scratch(size_bytes) for size_bytes in call.copies()]
    results = call.results()
    for result in (outputs := list(tensors_in(results))):
        blank(result)
    with suppress(torch.cuda.OutOfMemoryError):  # torch then goes on to a plan that needs none.
        size_bytes = call.workspace_bytes(outputs[0], torch.cuda.get_device_capability()) if outputs else 0
        scratch(int(size_bytes * workspace_share()))
    del copies
    return results
