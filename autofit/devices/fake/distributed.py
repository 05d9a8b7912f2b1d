"""One rank of a process group that sends nothing. The C++ of the collectives and of DDP would read the tensors."""

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as distributed

from autofit.devices.fake.recorder import FakeRecorder
from autofit.devices.fake.tensors import is_known
from autofit.errors import Unsupported
from autofit.hooks.upstream import lookup, replace
from autofit.nested import map_nested, plain_tensors
from autofit.sizes import MIB

# An all-reduce moves its tensor twice, and the others once.
_TWICE = ("all_reduce", "all_reduce_coalesced")
_GATHERS = ("all_gather", "all_gather_into_tensor", "all_gather_single")
_SCATTERS = ("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single")
_ONCE = (*_GATHERS, *_SCATTERS, "reduce", "broadcast", "all_to_all_single")
# DistributedDataParallel's own sizes.
_FIRST_BUCKET_BYTES, _BUCKET_MB, _BROADCAST_BYTES = MIB, 25, 250 * MIB


class _Done:
    def __init__(self, tensors: object = None) -> None:
        """NCCL holds a collective's tensors until it is waited for."""
        self._tensors = tensors

    def wait(self, *_: object, **__: object) -> bool:
        self._tensors = None
        return True


def join(recorder: FakeRecorder, rank: int, world_size: int, stack: ExitStack) -> None:
    def collective(name: str, *args: Any, **kwargs: Any) -> _Done:
        arguments = [list(plain_tensors(argument)) for argument in (*args, *kwargs.values())]
        if world_size > 1:
            size = max(sum(tensor.nbytes for tensor in tensors) for tensors in arguments)
            recorder.add_work("all_reduce" if name in _TWICE else "all_gather", size)
        if name in _GATHERS and len(args) > 1 and not args[1].is_floating_point() and is_known(args[1]):
            for gathered in arguments[0]:  # Sizes and counts, which the other ranks would give alike.
                gathered.view(-1, args[1].numel()).copy_(args[1].reshape(1, -1))
        return _Done(arguments if kwargs.get("async_op") else None)

    for name in (*_TWICE, *_ONCE):
        if hasattr(distributed, name):
            replace(f"torch.distributed:{name}", partial(collective, name), stack)
    for name in ("barrier", "broadcast_object_list"):
        replace(f"torch.distributed:{name}", lambda *_, **__: _Done(), stack)
    stand_in = type("DistributedDataParallel", (_DataParallel,), {"recorder": recorder, "stack": stack})
    replace("torch.nn.parallel:DistributedDataParallel", stand_in, stack)
    os.environ.update(
        RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size)
    )
    store = lookup("torch.testing._internal.distributed.fake_pg:FakeStore")()
    distributed.init_process_group("fake", rank=rank, world_size=world_size, store=store)
    stack.callback(distributed.destroy_process_group)


class _DataParallel(torch.nn.Module):
    """What DDP allocates: a second copy of the gradients, in buckets (reducer.cpp)."""

    recorder: FakeRecorder
    stack: ExitStack

    def __init__(
        self,
        module: torch.nn.Module,
        *_: object,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        bucket_cap_mb: int | None = None,
        **__: object,
    ) -> None:
        super().__init__()
        self.module, self.require_backward_grad_sync = module, True
        self._trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._limits = [_FIRST_BUCKET_BYTES, (bucket_cap_mb or _BUCKET_MB) * MIB]
        self._rebuilds, self._has_synced, self._syncs = not find_unused_parameters, False, False
        self._are_views, self._finds_unused = gradient_as_bucket_view, find_unused_parameters
        self._arrived: dict[torch.Tensor, None] = {}
        for parameter in self._trainable:
            hook = parameter.register_post_accumulate_grad_hook(self._on_gradient)
            self.stack.callback(hook.remove)
        self._broadcast([*module.parameters(), *module.buffers()])
        self._make_buckets(self._trainable, [sys.maxsize] if self._rebuilds else self._limits, step=-1)

    def _groups(self, tensors: Sequence[torch.Tensor], limits: list[int]) -> list[list[torch.Tensor]]:
        indexes = lookup("torch.distributed:_compute_bucket_assignment_by_size")(tensors, limits)[0]
        return [[tensors[index] for index in group] for group in indexes]

    def _broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """comm.cpp: rank 0's weights go out in flat copies, two at a time."""
        in_flight: list[torch.Tensor] = []
        for group in self._groups(tensors, [_BROADCAST_BYTES]):
            del in_flight[:-1]
            in_flight.append(_flat(group) if len(group) > 1 else group[0])

    def _make_buckets(self, parameters: Sequence[torch.Tensor], limits: list[int], step: int = 1) -> None:
        self._bucket_of: dict[torch.Tensor, torch.Tensor] = {}
        for group in self._groups(parameters, limits)[::step]:
            self._bucket_of |= dict.fromkeys(group, _flat(group))
        self.recorder.label(self._bucket_of, "buckets")

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self._arrived[parameter] = None
        if self._syncs and self._are_views:
            parameter.grad = self._bucket_of[parameter][: parameter.numel()].view_as(parameter)

    def no_sync(self) -> AbstractContextManager[object]:
        return mock.patch.object(self, "require_backward_grad_sync", False)

    def forward(self, *args: object, **kwargs: object) -> object:
        if torch.is_grad_enabled() and self._has_synced and self._rebuilds:
            for name, weight in self.module.named_parameters():
                if weight.requires_grad and weight not in self._arrived:
                    raise Unsupported(
                        f"{name} gets no gradient, and DDP with checkpointing then stops at the second step"
                    )
            # After the first backward pass they are made again, in the order in which gradients arrive.
            self._make_buckets(list(self._arrived), self._limits)
            self._rebuilds = False
        self._syncs = torch.is_grad_enabled() and self.require_backward_grad_sync
        if self._syncs and distributed.get_world_size() > 1:
            self.recorder.add_work("all_reduce", sum(weight.nbytes for weight in self._trainable))
        self._has_synced |= self._syncs
        outputs = self.module(*args, **kwargs)
        # To find unused weights, it passes the outputs through a function that copies them (_DDPSink).
        return map_nested(torch.Tensor, torch.clone, outputs) if self._finds_unused else outputs


def _flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.empty(
        sum(tensor.numel() for tensor in tensors), dtype=tensors[0].dtype, device=tensors[0].device
    )
