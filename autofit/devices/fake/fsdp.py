"""Let the real FSDP2 run on fake tensors.

torch's private parts that are replaced here, and why:
- the device and its streams, so that `cpu:1` is a card;
- the resizing of a gathered weight's storage, which is how FSDP frees it and which no operator shows;
- DTensor's own trial of each operator on tensors of the whole shape, which must not be recorded.
"""

import os
from contextlib import ExitStack
from functools import cache
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from autofit.devices.fake.recorder import FakeRecorder
from autofit.devices.fake.streams import Stream
from autofit.devices.fake.tensors import is_on_card
from autofit.devices.fake.trainer import tensors_in
from autofit.hooks.upstream import lookup, replace, wrap
from autofit.setup import Setup
from autofit.trace.base import FIRST_RANK, Place

_FSDP = "torch.distributed.fsdp._fully_shard"


def patch(recorder: FakeRecorder, stack: ExitStack) -> None:
    for module in ("_fsdp_param", "_fsdp_param_group"):
        replace(f"{_FSDP}.{module}:alloc_storage", recorder.allocate_again, stack)
    wrap(f"{_FSDP}._fsdp_collectives:DefaultAllGather.__call__", _with_no_handle, stack)
    replace(f"{_FSDP}._fsdp_param:free_storage", recorder.free_early, stack)
    # Its result is a view, which the operator's schema does not say.
    replace(
        "torch:ops.fsdp.all_gather_copy_in",
        lookup(f"{_FSDP}._fsdp_collectives:all_gather_copy_in_cuda"),
        stack,
    )
    wrap(
        "torch.distributed.tensor._sharding_prop:ShardingPropagator._propagate_tensor_meta_non_cached",
        _unrecorded,
        stack,
    )
    replace("torch._C:_get_accelerator", lambda *_: torch.device("cpu"), stack)
    replace("torch.accelerator:current_stream", lambda: Stream(recorder.stream), stack)
    recorder.kind_by_caller = _kind_by_caller
    if not recorder.on_cuda:
        return
    card = SimpleNamespace(
        Stream=lambda **_: Stream(recorder.new_stream()),
        Event=lambda: Stream(0),
        stream=lambda stream: recorder.on_stream(stream.number),
        current_stream=lambda: Stream(recorder.stream),
    )
    for module in ("_fsdp_collectives", "_fsdp_param_group", "_fsdp_state"):
        replace(f"{_FSDP}.{module}:_get_device_handle", lambda _: card, stack)
    replace(f"{_FSDP}._fully_shard:_get_device_from_mesh", lambda _: recorder.device, stack)
    replace("torch:Tensor.pin_memory", lambda tensor: torch.empty_like(tensor, pin_memory=True), stack)
    replace("torch:Tensor.is_pinned", _is_pinned, stack)


def without_broadcast(setup: Setup) -> Setup:
    """accelerate would send the first rank's weights to the mesh's device, which is no card here.

    Moving them from this rank's RAM leaves the same shards on the card.
    """
    return setup.merge(training={"fsdp_config": {"cpu_ram_efficient_loading": False}})


def loaded(recorder: FakeRecorder, model: Any, setup: Setup) -> None:
    if (setup.fsdp or {}).get("cpu_ram_efficient_loading") and not setup.shards_while_loading:
        recorder.label([weight for weight in model.parameters() if not is_on_card(weight)], FIRST_RANK)


def _with_no_handle(gather: Any, *args: Any, **kwargs: Any) -> None:
    """FSDP keeps its buffer for longer where a gather returns none, as NCCL's does."""
    gather(*args, **kwargs)


def _is_pinned(tensor: torch.Tensor) -> bool:
    return getattr(tensor.untyped_storage(), "place", None) == Place.PINNED


def _unrecorded(function: Any, *args: Any, **kwargs: Any) -> Any:
    with _disable_current_modes():  # type: ignore[no-untyped-call, unused-ignore]
        return function(*args, **kwargs)


@cache
def _kind_by_caller(code: CodeType) -> str | None:
    if "/_fully_shard/" not in code.co_filename.replace(os.sep, "/"):
        return None
    if code.co_name in ("foreach_reduce", "to_accumulated_grad_if_needed"):
        return "gradients"
    if code.co_name in ("allocate", "_to_dtype_if_needed"):
        return "buckets"
    return "weights" if code.co_name == "_init_sharded_param" else "gathered_weights"


def label(recorder: FakeRecorder, model: Any) -> None:
    """The shards of the gradients are views of what a reduction returned."""
    recorder.label(tensors_in([weight.grad for weight in model.parameters()]), "gradients")
