"""The real DeepSpeed engine on fake tensors, as rank 0 of a process group that sends nothing.

DeepSpeed's private parts that are replaced here, and why:
- its accelerator's device names, so that `cpu:1` is the card and pinning is seen;
- its compiled ops and the collectives, which would read memory that fake tensors do not have;
- a check that all ranks agree, which needs their answers.
"""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from types import CodeType
from typing import Any
from unittest import mock

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from autofit.backends.deepspeed_support import skip_shared_memory_op
from autofit.backends.fake.engines import Engine, tensor_bytes
from autofit.backends.fake.recorder import Recorder
from autofit.backends.fake.shapes import signature
from autofit.backends.fake.tensors import CARD, is_on_card
from autofit.backends.fake.trace import Place, Work
from autofit.hardware.budget import Budget
from autofit.setup import Setup

_COLLECTIVES = {
    "all_reduce": "all_reduce",
    "all_reduce_coalesced": "all_reduce",
    **dict.fromkeys(
        (
            "all_gather",
            "all_gather_into_tensor",
            "all_gather_single",
            "reduce_scatter",
            "reduce_scatter_tensor",
        ),
        "all_gather",
    ),
    **dict.fromkeys(("reduce_scatter_single", "reduce", "broadcast", "all_to_all_single"), "all_gather"),
}
# Attributes of the ZeRO optimizers, by what their tensors hold.
_HOLDINGS = {
    "weights": ("bit16_groups_flat", "fp16_partitioned_groups_flat", "param_groups_fp16_flat_cpu_memory"),
    "optimizer": ("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat"),
    "gradients": ("grad_partitions_flat_buffer", "accumulated_grads_in_cpu", "averaged_gradients"),
}
# DeepSpeed's default number of NVMe swap buffers, each of which holds one sub-group in fp32.
_SWAP_BUFFERS = 4


class ZeroEngine(Engine):
    def __init__(self, recorder: Recorder, setup: Setup, budget: Budget, stack: ExitStack) -> None:
        super().__init__(recorder, setup, budget)
        self.config = _resolved(setup, budget.world_size)
        with recorder.paused():
            _stand_ins(recorder, budget.world_size, stack)
        # While this lives, transformers builds models partitioned under stage 3.
        self._announcement = HfDeepSpeedConfig(self.config)
        stack.callback(unset_hf_deepspeed_config)
        # Stage 3 replaces this for good, with one that keeps the input of a frozen layer too.
        stack.callback(setattr, torch.nn.functional, "linear", torch.nn.functional.linear)
        recorder.kind_by_caller = _kind_by_caller
        stack.callback(self._dismantle)

    def _dismantle(self) -> None:
        """The engine's hooks make cycles through autograd, which would keep every dry run's model alive."""
        events = self.recorder.trace.events
        end = len(events)
        if hasattr(self, "wrapped"):
            self.wrapped.destroy()
        del events[end:]  # This is no part of the run.
        self.recorder.trace.cache_flushes.discard(end)

    def start(self, model: Any) -> Any:
        self.model, config = model, self.config
        optimizer = None if "optimizer" in config else self.make_optimizer(model)
        offloads = config["zero_optimization"].get("offload_optimizer", {}).get("device", "none") != "none"
        if optimizer is not None and offloads and config.get("zero_force_ds_cpu_optimizer", True):
            optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(optimizer.param_groups)  # As accelerate does.
        trainable = (
            None if optimizer else [parameter for parameter in model.parameters() if parameter.requires_grad]
        )
        self.wrapped, self.zero, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, model_parameters=trainable, config=config
        )
        self.optimizer = getattr(self.zero, "optimizer", self.zero)
        self._label()
        return model

    def backward(self, loss: Any, *, last: bool) -> None:
        self.wrapped.set_gradient_accumulation_boundary(last)
        self.wrapped.backward(loss, scale_wrt_gas=False)

    def step(self) -> None:
        self._label()
        self.wrapped.step()
        self._label()

    def _label(self) -> None:
        label = self.recorder.label
        for kind, names in _HOLDINGS.items():
            tensors = list(_tensors([getattr(self.zero, name, None) for name in names]))
            label(tensors, kind)
            if kind == "optimizer":
                label([tensor.grad for tensor in tensors if tensor.is_leaf], "gradients")
        label(self.state_tensors(), "optimizer")
        label([getattr(parameter, "ds_tensor", None) for parameter in self.model.parameters()], "weights")

    def save(self) -> None:
        """The weights are cloned on the host. torch.save then brings the state over one tensor at a time."""
        only_adapters = self.setup.peft is not None and self.setup.zero.get("stage") == 3
        saved = [p for p in self.model.parameters() if p.requires_grad or not only_adapters]
        sizes = [getattr(p, "ds_numel", p.numel()) * p.element_size() for p in saved]
        recorder = self.recorder
        clones = recorder.reserve(sum(sizes), Place.HOST, "saving")
        if self.setup.zero.get("stage") == 3:  # Each weight is gathered whole on its way.
            recorder.touch([max(sizes)], Place.DEVICE if recorder.on_cuda else Place.HOST, "gathered_weights")
        recorder.release(clones)
        on_card = [tensor_bytes(tensor) for tensor in self.state_tensors() if is_on_card(tensor)]
        recorder.touch([max(on_card, default=0) * self.budget.gpus], Place.HOST, "saving")
        if self.setup.zero.get("offload_optimizer", {}).get("device") == "nvme":
            self._move_to_drive()

    def _move_to_drive(self) -> None:
        """The engine ran with its optimizer in RAM. On NVMe only a few swap buffers of it are there."""
        trace, groups = self.recorder.trace, self.zero.fp32_partitioned_groups_flat
        largest_bytes = max(map(tensor_bytes, groups))
        swapped = list(_tensors([groups, self.state_tensors(), [group.grad for group in groups]]))
        blocks = [getattr(tensor.untyped_storage(), "block", None) for tensor in swapped]
        for rank, block in enumerate(block for block in blocks if block is not None):
            trace.sizes[block] = (_SWAP_BUFFERS + 2) * largest_bytes if rank == 0 else 1
        moved = sum(map(tensor_bytes, swapped))
        trace.spans[trace.last_step()[-1]].work[Work("nvme", 4, 0, (moved, moved))] += 1


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


@cache
def _kind_by_caller(code: CodeType) -> str | None:
    path = code.co_filename.replace(os.sep, "/")
    if "/deepspeed/runtime/" not in path or path.endswith(("linear.py", "parameter_offload.py")):
        return None
    if "bucket" in code.co_name or code.co_name in ("backward_prologue", "_setup_for_real_optimizer"):
        return "buckets"
    return "gathered_weights" if "partition_parameters" in path else "zero_buffers"


def _resolved(setup: Setup, world_size: int) -> dict[str, Any]:
    """The config as Trainer hands it over, with what `auto` stands for."""
    config: dict[str, Any] = copy.deepcopy(setup.deepspeed or {}) | {
        "train_micro_batch_size_per_gpu": setup.batch_size,
        "gradient_accumulation_steps": setup.grad_accum,
        "train_batch_size": setup.batch_size * setup.grad_accum * world_size,
        "zero_allow_untested_optimizer": True,
        "steps_per_print": 2**30,
    }
    if config.get("gradient_clipping", "auto") == "auto":
        config["gradient_clipping"] = setup.training.get("max_grad_norm", 1.0)
    zero = config.setdefault("zero_optimization", {"stage": 0})
    for name in ("offload_optimizer", "offload_param"):
        if zero.get(name, {}).get("device") == "nvme":
            zero[name] = {"device": "cpu", "pin_memory": zero[name].get("pin_memory", True)}
    # Whatever writes files, or reports to a service, has no place in a dry run.
    for name in ("scheduler", "tensorboard", "wandb", "comet", "csv_monitor", "flops_profiler", "autotuning"):
        config.pop(name, None)
    return config


class _Done:
    def wait(self, *args: Any, **kwargs: Any) -> bool:
        return True


class _NoOp:
    """In place of a compiled op. Adam's update allocates nothing, so only its work is counted."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __getattr__(self, name: str) -> Callable[..., int]:
        def call(*args: Any) -> int:
            tensors: list[torch.Tensor] = []
            signature(args, tensors)
            if tensors:
                kernel = "host" if self._recorder.on_cuda and not is_on_card(tensors[-1]) else "foreach"
                self._recorder.span.work[Work(kernel, 4, 0, (2 * sum(map(tensor_bytes, tensors)),))] += 1
            return 0

        return call


def _stand_ins(recorder: Recorder, world_size: int, stack: ExitStack) -> None:
    def replace(owner: Any, name: str, value: Any) -> None:
        stack.enter_context(
            mock.patch.object(import_module(owner) if isinstance(owner, str) else owner, name, value)
        )

    def collective(kernel: str, *args: Any, **kwargs: Any) -> _Done:
        sizes = [sum(map(tensor_bytes, _tensors(arg))) for arg in (*args, *kwargs.values())]
        if world_size > 1:
            recorder.span.work[Work(kernel, 4, 0, (max(sizes),))] += 1
        return _Done()

    for name, kernel in _COLLECTIVES.items():
        if hasattr(torch.distributed, name):
            replace(torch.distributed, name, partial(collective, kernel))
    replace(torch.distributed, "barrier", lambda *_, **__: _Done())
    for module in ("stage3", "partition_parameters", "partitioned_param_coordinator"):
        if hasattr(import_module(f"deepspeed.runtime.zero.{module}"), "assert_ints_same_as_other_ranks"):
            replace(f"deepspeed.runtime.zero.{module}", "assert_ints_same_as_other_ranks", lambda *_: None)
    replace(deepspeed.ops.op_builder.builder.OpBuilder, "load", lambda *_, **__: _NoOp(recorder))
    replace("torch._tensor_str", "_str", lambda *_, **__: "fake")  # Stage 3 formats weights for a log line.
    replace("cpuinfo", "get_cpu_info", dict)  # It starts a subprocess, which takes a second.
    accelerator = get_accelerator()
    replace(accelerator, "is_fp16_supported", lambda: True)
    if recorder.on_cuda:
        for name in ("device_name", "current_device_name"):
            replace(accelerator, name, lambda *_: str(CARD))
        replace(accelerator, "on_accelerator", is_on_card)
        replace(accelerator, "empty_cache", recorder.empty_cache)
        replace(accelerator, "_torch_pin_memory", _pinned_copy)
        replace(accelerator, "_torch_empty_pinned", _pinned)
        base: Any = type(accelerator).__mro__[1]
        replace(accelerator, "pin_memory", partial(base.pin_memory, accelerator))
    _join_fake_group(world_size, stack)


def _pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """DeepSpeed pins whatever has the device type cpu, which here the card's tensors have too."""
    return tensor if is_on_card(tensor) else _pinned(tensor, tensor.shape)


def _pinned(like: torch.Tensor, shape: Any) -> torch.Tensor:
    return torch.empty(shape, dtype=like.dtype, device="cpu", pin_memory=True)


def _join_fake_group(world_size: int, stack: ExitStack) -> None:
    from deepspeed.utils import groups
    from torch.testing._internal.distributed.fake_pg import FakeStore

    stack.enter_context(mock.patch.dict(os.environ, RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(world_size)))
    skip_shared_memory_op()
    torch.distributed.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    stack.callback(torch.distributed.destroy_process_group)
    # DeepSpeed remembers its backend and groups in globals, which the next dry run must not see.
    stack.enter_context(mock.patch.dict(vars(groups)))
    stack.enter_context(mock.patch.object(deepspeed.comm.comm, "cdb", None))
    deepspeed.comm.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
