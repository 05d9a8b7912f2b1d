"""ZeRO's optimizer offload without DeepSpeed's needless copies. It computes the same.

Under stages 1 and 2 the card holds the weights once, and RAM holds 16 bytes for each: the fp32 weight, its gradient
and Adam's two moments. DeepSpeed's two further buffers are never in use together with that gradient, so they become
views of it. Under any stage the gradient makes room for the copy of the weights that saving takes.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from types import SimpleNamespace
from typing import Any
from unittest import mock

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

# The releases whose use of those buffers was read, and is tested. Others keep their own.
_KNOWN_FROM, _KNOWN_BELOW = (0, 20, 4), (0, 21)
# Flattening in RAM takes two copies of the weights for each rank, which up to here is less than training takes.
_MOST_RANKS_IN_RAM = 2


def make_lean(trainer: Any) -> None:
    version = tuple(map(int, re.findall(r"\d+", deepspeed.__version__)[:3]))
    plugin = getattr(
        trainer.accelerator.state, "deepspeed_plugin", None
    )  # The export's config may have been edited.
    is_offloaded = (
        plugin is not None and plugin.get_value("zero_optimization.offload_optimizer.device") == "cpu"
    )
    if not (is_offloaded and _KNOWN_FROM <= version < _KNOWN_BELOW):
        return
    gradients: _Stage3 | None = None

    def prepare(original: Callable[..., Any], *parts: Any, **keywords: Any) -> Any:
        nonlocal gradients
        if not any(isinstance(part, torch.optim.Optimizer) for part in parts):
            return original(*parts, **keywords)
        with _starting(trainer.args.world_size):
            prepared = original(*parts, **keywords)
        engine = next(part for part in prepared if hasattr(part, "zero_optimization_stage"))
        gradients = (_Stage3 if engine.zero_optimization_stage() == 3 else _Stage2)(engine)
        engine.save_checkpoint = partial(gradients.without, engine.save_checkpoint)
        # train.py calls this where it stops inside a step.
        trainer.drop_unfinished_step = gradients.drop_step
        return prepared

    def save_model(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        save = partial(original, *args, **kwargs)
        return save() if gradients is None else gradients.save_model(trainer, save)

    trainer.accelerator.prepare = partial(prepare, trainer.accelerator.prepare)
    trainer.save_model = partial(save_model, trainer.save_model)


@contextmanager
def _starting(ranks: int) -> Iterator[None]:
    with ExitStack() as stack:
        kind = deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer
        partition = partialmethod(_without_clones, kind.get_data_parallel_partitions)
        stack.enter_context(mock.patch.object(kind, "get_data_parallel_partitions", partition))
        if ranks <= _MOST_RANKS_IN_RAM:  # Where the card has room, it would flatten beside the weights.
            accelerator = get_accelerator()
            stack.enter_context(mock.patch.object(accelerator, "available_memory", lambda *_: 0))
        yield


def _without_clones(zero: Any, partition: Callable[..., Any], *args: Any) -> Any:
    """DeepSpeed goes on with `part.detach().clone().to("cpu")`, and pins all that it makes in RAM."""

    def detach(part: torch.Tensor) -> Any:
        return SimpleNamespace(clone=partial(part.to, "cpu", copy=True))

    zero.cpu_offload_pin_memory = False
    parts = partition(zero, *args)
    for part in parts:
        part.detach = partial(detach, part.data)
    return parts


class _Stage3:
    """The gradients in RAM. They hold nothing between two steps."""

    masters_name = "fp32_partitioned_groups_flat"

    def __init__(self, engine: Any) -> None:
        self.zero, host = engine.optimizer, torch.device("cpu")
        self.masters = [one for one in getattr(self.zero, self.masters_name) if one.device == host]
        self.pins = bool(engine.zero_offload_optimizer().pin_memory) and engine.device != host

    def drop_step(self) -> None:
        """Stage 3 sums its micro-batches elsewhere."""

    def release(self) -> None:
        for master in self.masters:
            master.grad = None

    def restore(self) -> None:
        for master in self.masters:
            master.grad = torch.zeros(master.shape, dtype=master.dtype, device="cpu", pin_memory=self.pins)

    def without(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.release()
        try:
            return save(*args, **kwargs)
        finally:
            self.restore()

    def save_model(self, trainer: Any, save: Callable[[], None]) -> None:
        self.without(save)


class _Stage2(_Stage3):
    """Stage 1 is the same class of DeepSpeed's."""

    masters_name = "single_partition_of_fp32_groups"

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        zero = self.zero
        for parts in zero.parallel_partitioned_bit16_groups:
            for part in parts:
                del part.detach
        zero.temp_grad_buffer_for_cpu_offload = None  # Nothing reads it.
        zero._get_cpu_offload_accumulator_slice = self._running_sum
        publish, reset = zero.async_inplace_copy_grad_to_fp32_buffer_from_gpu, zero.reset_cpu_buffers
        zero.async_inplace_copy_grad_to_fp32_buffer_from_gpu = partial(self._publish, publish)
        zero.reset_cpu_buffers = partial(self._reset, reset)
        self.release()
        self.restore()

    def _in_card_type(self, group: int, gradient: torch.Tensor) -> torch.Tensor:
        """As many numbers of the card's type, in the gradient's own memory."""
        return gradient.view(self.zero.bit16_groups_flat[group].dtype)[: len(gradient)]

    def _running_sum(self, weight: torch.Tensor) -> torch.Tensor:
        group, _, start, length = self.zero.grad_position[self.zero.get_param_id(weight)]
        return self._in_card_type(group, self.masters[group].grad.narrow(0, start, length))

    def _publish(self, publish: Callable[[torch.Tensor], None], weight: torch.Tensor) -> None:
        """The gradient takes the running sum's place, so a further backward pass has to go on from the gradient."""
        publish(weight)
        self.zero._offload_partition_only_param_ids.add(self.zero.get_param_id(weight))

    def _reset(self, reset: Callable[[], None]) -> None:
        """It zeroes the gradients, from which the new weights may still be on their way to the card."""
        get_accelerator().synchronize()
        reset()

    def drop_step(self) -> None:
        self.zero._offload_accumulated_param_ids.clear()

    def release(self) -> None:
        super().release()
        self.zero.offload_gradient_dict.clear()
        self.zero.param_buffer_of_bit16_for_cpu_offload_groups.clear()

    def restore(self) -> None:
        super().restore()
        self.zero._get_offload_gradient_dict()
        self.zero.param_buffer_of_bit16_for_cpu_offload_groups += [
            self._in_card_type(group, master.grad) for group, master in enumerate(self.masters)
        ]

    def without(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Inside a step the gradients hold the micro-batches so far."""
        is_inside_a_step = self.zero._offload_accumulated_param_ids
        return save(*args, **kwargs) if is_inside_a_step else super().without(save, *args, **kwargs)

    def save_model(self, trainer: Any, save: Callable[[], None]) -> None:
        """accelerate would copy the weights to RAM on every rank, though one saves them."""

        def weights(*_: object, **__: object) -> dict[str, Any]:
            named = trainer.model.state_dict() if trainer.args.should_save else {}
            return {name: weight.to("cpu", copy=True) for name, weight in named.items()}

        with mock.patch.object(trainer.accelerator, "get_state_dict", weights):
            self.without(save)
