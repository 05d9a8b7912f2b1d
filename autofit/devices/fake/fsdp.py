"""Let the real FSDP2 run on fake tensors.

torch's private parts that are replaced here, and why:
- the device and its streams, so that `cpu:1` is a card;
- the resizing of a gathered weight's storage, which is how FSDP frees it and which no operator shows;
- DTensor's own trial of each operator on tensors of the whole shape, which must not be recorded.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from types import CodeType, SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes

from autofit.devices.fake.recorder import FakeRecorder, Stream
from autofit.devices.fake.tensors import is_on_card, place_of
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
    copy_in = lookup(f"{_FSDP}._fsdp_collectives:all_gather_copy_in_cuda")
    replace("torch:ops.fsdp.all_gather_copy_in", copy_in, stack)
    propagator = "torch.distributed.tensor._sharding_prop:ShardingPropagator"
    wrap(f"{propagator}._propagate_tensor_meta_non_cached", _unrecorded, stack)
    replace("torch._C:_get_accelerator", lambda *_: torch.device("cpu"), stack)
    replace("torch.accelerator:current_stream", lambda: recorder.stream, stack)
    recorder.kind_by_caller = _kind_by_caller
    if not recorder.on_cuda:
        return
    card = SimpleNamespace(
        Stream=lambda **_: recorder.new_stream(),
        Event=lambda: Stream(0),
        stream=recorder.on_stream,
        current_stream=lambda: recorder.stream,
    )
    for module in ("_fsdp_collectives", "_fsdp_param_group", "_fsdp_state"):
        replace(f"{_FSDP}.{module}:_get_device_handle", lambda _: card, stack)
    replace(f"{_FSDP}._fully_shard:_get_device_from_mesh", lambda _: recorder.device, stack)
    replace("torch:Tensor.pin_memory", lambda tensor: torch.empty_like(tensor, pin_memory=True), stack)
    replace("torch:Tensor.is_pinned", lambda tensor: place_of(tensor) == Place.PINNED, stack)


def without_broadcast(setup: Setup) -> Setup:
    """accelerate would send the first rank's weights to the mesh's device, which is no card here.

    Moving them from this rank's RAM leaves the same shards on the card.
    """
    return setup.merge(training={"fsdp_config": {"cpu_ram_efficient_loading": False}})


def loaded(recorder: FakeRecorder, model: torch.nn.Module, setup: Setup) -> None:
    if (setup.fsdp or {}).get("cpu_ram_efficient_loading") and not setup.shards_while_loading:
        recorder.label([weight for weight in model.parameters() if not is_on_card(weight)], FIRST_RANK)


def _with_no_handle(gather: Callable[..., object], *args: object, **kwargs: object) -> None:
    """FSDP keeps its buffer for longer where a gather returns none, as NCCL's does."""
    gather(*args, **kwargs)


def _unrecorded(function: Callable[..., object], *args: object, **kwargs: object) -> object:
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


def label(recorder: FakeRecorder, model: torch.nn.Module) -> None:
    """The shards of the gradients are views of what a reduction returned."""
    recorder.label([weight.grad for weight in model.parameters()], "gradients")
