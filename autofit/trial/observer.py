"""The Trainer callback that times a trial's steps, reads its peaks, and checks that it learns."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from autofit.devices.base import Device
from autofit.inject.phases import Callback
from autofit.process.tree import status_bytes
from autofit.trace.base import TRAINING_PHASES
from autofit.trial.protocol import Event

# A trial goes on to this many timed steps while they are short, since short steps are noisy.
FEWEST_TIMED, MOST_TIMED, ENOUGH_S = 2, 12, 1.5
_SAMPLED_WEIGHTS = 2**14


class Diverged(Exception):
    pass


class Meter:
    """Reports the peaks of each phase."""

    def __init__(self, device: Device, emit: Callable[[Event], None], phase: str) -> None:
        self.device, self.emit, self.phase = device, emit, phase

    def mark(self, phase: str, step: int, micro_step: int) -> None:
        """The phases of a step count as one, so that no reading falls into a timed step."""
        group = "training" if phase in TRAINING_PHASES else phase
        if group != self.phase:
            self.read()
            self.phase = group
            self.emit(Event(kind="phase", phase=group))
        self.device.mark(phase, step, micro_step)

    def read(self) -> None:
        reading = vars(self.device.read())
        self.emit(
            Event(kind="peak", phase=self.phase, resident_bytes=status_bytes(os.getpid(), "VmHWM"), **reading)
        )
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.


class Observer(Callback):
    def __init__(self, meter: Meter, grad_accum: int, steps: int | None) -> None:
        """It has enough after `steps` applied steps; if None, once the timing is good enough."""
        self.meter, self.grad_accum, self.steps = meter, grad_accum, steps
        self.trainer: Any = None
        self.applied = 0
        self._timed_s = 0.0
        self._marks: list[float] = []

    def _mark(self) -> None:
        self.meter.device.synchronize()
        self._marks.append(time.perf_counter())

    def _loss_scale(self) -> float:
        scaler = self.trainer.accelerator.scaler
        return 1.0 if scaler is None else float(scaler.get_scale())

    def _fingerprint(self) -> list[float]:
        """A sum over the start of every trainable tensor, or of this rank's part of it."""
        if not self.meter.device.computes:
            return []
        trainable = [getattr(p, "ds_tensor", p) for p in self.trainer.model.parameters() if p.requires_grad]
        trainable = [getattr(tensor, "_local_tensor", tensor) for tensor in trainable]
        return [float(tensor.detach().flatten()[:_SAMPLED_WEIGHTS].double().sum()) for tensor in trainable]

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._before = self._fingerprint()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._scale = self._loss_scale()
        self._marks.clear()
        self._mark()

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._mark()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._mark()
        self.meter.read()
        # An fp16 step that overflows is skipped: it is quicker, and has not allocated the optimizer's state.
        # accelerate does not notice when a fused optimizer skips, but the loss scale falls.
        if self.trainer.accelerator.optimizer_step_was_skipped or self._loss_scale() < self._scale:
            return
        self.applied += 1
        if self.applied > 1 and self.meter.device.computes:  # The first one is the warm-up.
            start, before_last, end = self._marks[0], self._marks[-2], self._marks[-1]
            # The last micro-step includes the optimizer's step. The others stand for any number of them.
            micro_s = (before_last - start) / max(len(self._marks) - 2, 1)
            self.meter.emit(Event(kind="step", seconds=end - before_last + (self.grad_accum - 1) * micro_s))
            self._timed_s += end - start

    def has_enough(self) -> bool:
        if self.steps is not None:
            return self.applied >= self.steps
        # Ranks have to stop at the same step, and their clocks differ.
        long_enough = self._timed_s >= ENOUGH_S or self.trainer.args.world_size > 1
        return self.applied > (FEWEST_TIMED if long_enough else MOST_TIMED)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        for name in ("loss", "eval_loss"):
            if not math.isfinite(float((logs or {}).get(name, 0))):
                raise Diverged(f"the {name.replace('_', ' ')} is {logs[name]} at step {state.global_step}")

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self.has_enough():
            raise Diverged(f"the gradients overflowed in all but {self.applied} of {state.global_step} steps")
        after = self._fingerprint()
        if not all(map(math.isfinite, after)):
            raise Diverged("the weights are no longer finite")
        if after and after == self._before:
            raise Diverged("no trainable weight changed")
