"""Let the real DeepSpeed engine run on fake tensors.

DeepSpeed's private parts that are replaced here, and why:
- its CPU accelerator's answers, so that `cpu:1` is a card with streams and pinned memory;
- its compiled ops, which would read memory that fake tensors do not have;
- a check that all ranks agree, which needs their answers.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from types import CodeType
from unittest import mock

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from autofit.devices.deepspeed_support import skip_shared_memory_op
from autofit.devices.fake.recorder import FakeRecorder, Stream, keeping_the_index
from autofit.devices.fake.tensors import CARD, block_of, is_on_card
from autofit.hooks.upstream import attribute, replace
from autofit.nested import plain_tensors
from autofit.setup import Setup
from autofit.trace.base import Work

# Attributes of the ZeRO optimizers, by what their tensors hold: those of stages 1 and 2, and those of stage 3.
_HOLDINGS = {
    "weights": ("bit16_groups_flat", "fp16_partitioned_groups_flat"),
    "optimizer": ("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat"),
    "gradients": ("averaged_gradients", "grad_partitions_flat_buffer"),
}
# These exist only with offload.
_OFFLOADED = {"weights": "param_groups_fp16_flat_cpu_memory", "gradients": "accumulated_grads_in_cpu"}
# DeepSpeed's default number of NVMe swap buffers, each of which holds one sub-group in fp32.
_SWAP_BUFFERS = 4
_ACCELERATOR = "deepspeed.accelerator.cpu_accelerator:CPU_Accelerator"


def patch(recorder: FakeRecorder, stack: ExitStack) -> None:
    for module in ("stage3", "partition_parameters"):
        replace(f"deepspeed.runtime.zero.{module}:assert_ints_same_as_other_ranks", lambda *_: None, stack)
    replace("deepspeed.ops.op_builder.builder:OpBuilder.load", lambda *_, **__: _NoOp(recorder), stack)
    # Stage 3 formats weights for a log line.
    replace("torch._tensor_str:_str", lambda *_, **__: "fake", stack)
    replace("cpuinfo:get_cpu_info", dict, stack)  # It starts a subprocess, which takes a second.
    replace(f"{_ACCELERATOR}.is_fp16_supported", lambda _: True, stack)
    replace("transformers.integrations.deepspeed:initialize_weights_zero3", _gather_as_loading_does, stack)
    if recorder.on_cuda:
        _as_a_card(recorder, stack)
    # Stage 3 puts this in torch.tensor's place, during and after loading.
    make_tensor = partial(keeping_the_index, torch.tensor)
    replace("deepspeed.runtime.zero.partition_parameters:_orig_torch_tensor", make_tensor, stack)
    # DeepSpeed remembers its backend and groups in globals, which the next dry run must not see.
    stack.enter_context(mock.patch.dict(vars(deepspeed.utils.groups)))
    replace("deepspeed.comm.comm:cdb", None, stack)
    skip_shared_memory_op()
    deepspeed.comm.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
    stack.callback(unset_hf_deepspeed_config)
    # Stage 3 replaces this for good, with one that keeps the input of a frozen layer too.
    stack.callback(setattr, torch.nn.functional, "linear", torch.nn.functional.linear)
    recorder.kind_by_caller = _kind_by_caller


def _gather_as_loading_does(model: torch.nn.Module) -> None:
    """A dry run builds its model from the config. Initialising that would gather several modules at once."""
    for module in model.modules():
        with deepspeed.zero.GatheredParameters(list(module.parameters(recurse=False)), modifier_rank=0):
            pass


def _as_a_card(recorder: FakeRecorder, stack: ExitStack) -> None:
    default = Stream(0)
    answers: dict[str, Callable[..., object]] = {
        "device_name": lambda *_: str(CARD),
        "current_device_name": lambda: str(CARD),
        "on_accelerator": is_on_card,
        "empty_cache": recorder.empty_cache,
        "is_synchronized_device": lambda: False,
        "use_host_timers": lambda: True,
        "Stream": lambda *_, **__: recorder.new_stream(),
        "Event": lambda *_, **__: default,
        "stream": recorder.on_stream,
        "current_stream": lambda *_: recorder.stream,
        "default_stream": lambda *_: default,
        "_torch_pin_memory": lambda tensor: tensor if is_on_card(tensor) else _pinned(tensor, tensor.shape),
        "_torch_empty_pinned": _pinned,
        "pin_memory": partial(type(get_accelerator()).__mro__[1].pin_memory, get_accelerator()),  # type: ignore[attr-defined]
    }
    for name, answer in answers.items():
        replace(f"{_ACCELERATOR}.{name}", staticmethod(answer), stack)


class _NoOp:
    """In place of a compiled op. Adam's update allocates nothing, so only its work is counted."""

    def __init__(self, recorder: FakeRecorder) -> None:
        self._recorder = recorder

    def __getattr__(self, name: str) -> Callable[..., int]:
        def call(*args: object) -> int:
            if tensors := list(plain_tensors(args)):
                kernel = "host" if self._recorder.on_cuda and not is_on_card(tensors[-1]) else "foreach"
                self._recorder.add_work(kernel, 2 * sum(tensor.nbytes for tensor in tensors))
            return 0

        return call


def _pinned(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return torch.empty(shape, dtype=like.dtype, device="cpu", pin_memory=True)


@cache
def _kind_by_caller(code: CodeType) -> str | None:
    path = code.co_filename.replace(os.sep, "/")
    if path.endswith("/deepspeed/checkpoint/utils.py"):  # Every rank makes these copies, though one saves.
        return "zero_buffers"
    if "/deepspeed/runtime/" not in path or path.endswith(("linear.py", "parameter_offload.py")):
        return None
    if "consolidated" in code.co_name or code.co_name == "get_layer_state_dict":
        return None
    if "bucket" in code.co_name or code.co_name in ("backward_prologue", "_setup_for_real_optimizer"):
        return "buckets"
    return "gathered_weights" if "partition_parameters" in path else "zero_buffers"


def _state(engine: deepspeed.DeepSpeedEngine) -> object:
    return getattr(engine.optimizer, "optimizer", engine.optimizer).state


def label(recorder: FakeRecorder, engine: deepspeed.DeepSpeedEngine) -> None:
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    for kind, names in _HOLDINGS.items() if stage else ():
        tensors = [
            attribute(zero, names[1 if stage == 3 else 0]),
            getattr(zero, _OFFLOADED.get(kind, ""), None),
        ]
        recorder.label(tensors, kind)
        if kind == "optimizer":
            recorder.label([tensor.grad for tensor in plain_tensors(tensors) if tensor.is_leaf], "gradients")
    recorder.label(_state(engine), "optimizer")
    recorder.label([getattr(parameter, "ds_tensor", None) for parameter in engine.parameters()], "weights")


def _ranks_that_differ(engine: deepspeed.DeepSpeedEngine) -> tuple[int, ...]:
    """A rank keeps whole gradients for every weight that reaches into its part, from the first that arrives.

    So the fullest is the first, the last, whose gradients arrive before the activations are gone, or the one
    that the most weights reach into.
    """
    ranks = torch.distributed.get_world_size()
    reach = [0] * ranks
    for group, flat in zip(engine.optimizer.bit16_groups, engine.optimizer.bit16_groups_flat, strict=True):
        start, part = 0, flat.numel() // ranks
        for weight in group:
            for rank in range(start // part, min((start + weight.numel() - 1) // part + 1, ranks)):
                reach[rank] += weight.numel()
            start += weight.numel()
    return tuple({ranks - 1, reach.index(max(reach))} - {0})


def finish(recorder: FakeRecorder, engine: deepspeed.DeepSpeedEngine, setup: Setup) -> None:
    trace = recorder.trace
    if engine.zero_optimization_stage() in (1, 2):
        trace.other_ranks = _ranks_that_differ(engine)
    if setup.zero.get("offload_optimizer", {}).get("device") == "nvme":
        # The engine ran with its optimizer in RAM. On NVMe only a few swap buffers of it are there.
        groups = attribute(engine.optimizer, _HOLDINGS["optimizer"][1])
        swapped = list(plain_tensors([groups, _state(engine), [group.grad for group in groups]]))
        blocks = [block for block in map(block_of, swapped) if block is not None]
        buffers_bytes = (_SWAP_BUFFERS + 2) * max(group.nbytes for group in groups)
        for block in blocks:
            trace.sizes[block] = buffers_bytes if block == blocks[0] else 1
        moved = sum(tensor.nbytes for tensor in swapped)
        for span in {span.step: span for span in trace.spans if span.phase == "optimizer"}.values():
            span.work[Work("nvme", 4, 0, (moved, moved))] += 1
    # The engine's hooks make cycles through autograd, which would keep every dry run's model alive.
    end = len(trace.events)
    engine.destroy()
    del trace.events[end:]
    trace.cache_flushes.discard(end)
