"""Describe a loop that is no Trainer's: its model, its batch, its rates, and whether its samples affect each other."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from typing import Any

import torch

from autofit.blocks import live_models, repeated_blocks
from autofit.inject.arguments import script_name
from autofit.inject.batching.loss_structure import NORMALISES, LossWatch
from autofit.inject.events import Observations, Setting
from autofit.inject.facts import describe_weights, tf32_as_it_is
from autofit.inject.observe.observer import Observer
from autofit.inject.observe.recorder import Recorder
from autofit.inject.observe.settings import SettingsFinder
from autofit.nested import plain_tensors
from autofit.setup import BATCH_ARGUMENTS, CHECKPOINTING, Setup

Shapes = tuple[tuple[int, ...], ...]
_RATES = 3
_EPOCHS = re.compile(r"(.*\.)?((max|n|num|num_train|total)[-_])?epochs", re.IGNORECASE)


def shapes_of(inputs: Any) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in plain_tensors(inputs) if tensor.dim())


class _Watch(LossWatch):
    """A compiled model runs as it is, and cannot be followed."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class LoopFacts:
    def __init__(self, observer: Observer, settings: SettingsFinder) -> None:
        self.observer, self.plan, self._finder = observer, observer.plan, settings
        self.weights: list[torch.Tensor] = []
        self._settings: Sequence[Setting] = ()
        self._setup = Setup()
        self._batch = 0, 0
        self._rates: list[float] = []
        self._watch: _Watch | None = None
        self._watching = ExitStack()

    def saw_weights(self, weights: Iterable[torch.Tensor], called: Any) -> bool:
        """At a backward pass. `called` is the module that began it, if any did. Returns whether some are new."""
        known = set(map(id, self.weights))
        new = [weight for weight in weights if id(weight) not in known]
        # An input that takes a gradient is no weight, unless the loop has no others.
        new = [weight for weight in new if isinstance(weight, torch.nn.Parameter)] or ([] if known else new)
        if not new and known:
            return False
        self.weights += new
        known.update(map(id, new))
        models = [one for one in live_models() if one is called or known & set(map(id, one.parameters()))]
        self._describe(torch.nn.ModuleList(models or filter(None, [called])))
        return True

    def _describe(self, model: torch.nn.ModuleList) -> None:
        self.observer.model = model
        if not self._settings:
            self._settings = self._finder.find(sys._getframe(1))
        blocks = [block for part in model for block in repeated_blocks(part)]
        facts = describe_weights(model).replace(
            has_own_loop=True, layers=len(blocks) or None, keeps_batch=None
        )
        norm = torch.nn.modules.batchnorm._BatchNorm
        has_batch_norm = any(isinstance(part, norm) and part.training for part in model.modules())
        seen = Observations(
            model=facts,
            script=script_name(),
            settings=tuple(self._settings),
            has_batch_norm=has_batch_norm,
            keeps_batch=NORMALISES if has_batch_norm else None,
            missing_modules=tuple(name for name in ("bitsandbytes",) if not find_spec(name)),
        )
        self.plan.report(seen)
        floats = [weight for weight in self.weights if weight.is_floating_point()]
        if floats:
            dtype = max(floats, key=torch.numel).dtype
            self._setup = self._setup.merge(model={"dtype": str(dtype).removeprefix("torch.")})

    def rows(self, shapes: Shapes, loader_rows: int) -> int:
        """The samples of a pass. They come second in the input of a recurrent net, which a setting then tells."""
        sizes = [size for axis in (0, 1) for shape in shapes for size in shape[axis : axis + 1]]
        named = {one.value for one in self._settings if one.could_be("batch")}
        return loader_rows or next((size for size in sizes if size in named), sizes[0] if sizes else 1)

    @property
    def micro_steps(self) -> int:
        return self._batch[1] or 1

    @property
    def epochs(self) -> int | None:
        """By its settings, for a loop that is a library's."""
        named = (one.value for one in self._settings if _EPOCHS.fullmatch(one.name))
        return next(filter(None, named), None)

    def saw_optimizer(self, optimizer: Any, is_first: bool) -> None:
        if not is_first or len(self._rates) >= _RATES:
            return
        self._setup = self._setup.merge(training={"optim": type(optimizer).__name__.lower()})
        with suppress(KeyError, TypeError, IndexError):
            self._rates.append(float(optimizer.param_groups[0]["lr"]))
        self.plan.report(Observations(optimizer=type(optimizer).__name__, rates=tuple(self._rates)))

    def saw_step(self, rows: int, micro_steps: int, loss_weight: float | None) -> None:
        """A step at the end of an epoch may be short, so the largest counts."""
        if rows * micro_steps >= self._batch[0] * self._batch[1]:
            self._batch = rows, micro_steps
            self._report(dict(zip(BATCH_ARGUMENTS, self._batch, strict=True)) | tf32_as_it_is())
            self.plan.report(Observations(loss_weight=loss_weight, world_size=self.plan.processes))

    def saw_evaluation(self, rows: int) -> None:
        if rows > self._setup.training.get("per_device_eval_batch_size", 0):
            self._report({"per_device_eval_batch_size": rows})

    def saw_recording(self, recorder: Recorder) -> None:
        has_fp32_weights = self._setup.model.get("dtype") == "float32"
        mixed = recorder.half_dtype if has_fp32_weights else None
        precision = {"bf16": mixed == torch.bfloat16, "fp16": mixed == torch.float16}
        self._report({CHECKPOINTING[0]: recorder.recomputes, **precision})

    def _report(self, training: dict[str, Any]) -> None:
        allocator = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF")
        env = {"PYTORCH_CUDA_ALLOC_CONF": allocator} if allocator else {}
        self._setup = self._setup.merge(training=training, env=env)
        self.plan.report(Observations(setup=self._setup))

    def begin_watch(self, inputs: Any) -> None:
        """Follow one forward pass to its loss. One sample would show nothing of how it meets others."""
        if (rows := self._batch[0]) > 1:
            self._watch = _Watch((), rows)
            self._watching.enter_context(self._watch)
            self.also_watch(inputs)

    @property
    def is_watching(self) -> bool:
        return self._watch is not None

    def also_watch(self, inputs: Any) -> None:
        if self._watch is not None:
            self._watch.add_samples(inputs)

    def judge(self, loss: Any) -> None:
        if (watch := self._watch) is not None and isinstance(loss, torch.Tensor):
            self._watch = None
            was_followed, reason = watch.mixing(loss)
            self.plan.report(Observations(was_followed=was_followed, keeps_batch=reason))

    def end_watch(self) -> None:
        """After the backward pass, since what checkpointing computes again has to take the same path."""
        self._watch = None
        self._watching.close()
