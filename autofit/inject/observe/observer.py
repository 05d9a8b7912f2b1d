"""Reads a trial's peaks and times its steps, phase by phase, watches its weights, and has one step recorded."""

import pickle
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import Any, NoReturn

import torch

from autofit.devices.meter import CardMeter, Meter, VirtualMeter, cap
from autofit.hooks.upstream import wrap
from autofit.inject.events import Entered, Finished, Observations, Timed
from autofit.inject.observe.recorder import Recorder
from autofit.inject.plan import TRACED, Plan
from autofit.nested import plain_tensors
from autofit.setup import Setup
from autofit.trace.base import TRAINING_PHASES, steady_and_rest

# After its warm-up step a trial times the fewest, and goes on to the most while they are short, and so noisy.
FEWEST_TIMED, MOST_TIMED, ENOUGH_S = 2, 12, 1.5
# Then it times each of the data's usual shapes: as often as the fewest, or up to this where steps are short.
MOST_TIMED_SHORTER = 4
# The first step makes the optimizer's state, and the second stands for all later ones.
STEADY_STEP = 2
# The second is joined to the first's predictions, and the third to a pile of them. With a fourth, growth shows twice.
EVALUATION_BATCHES = 4
_CARD_METERS = {"cuda": CardMeter, "virtual": VirtualMeter}
# By a number's size in bytes.
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Observer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.phase = plan, "load"
        self.on_card, self.computes = plan.device != "cpu", plan.device != "virtual"
        card = plan.limit_bytes, plan.context_bytes, plan.used_bytes
        self.meter = _CARD_METERS[plan.device](*card) if self.on_card else Meter()
        # The steps that changed the weights, without the recorded one and with it.
        self.applied = self.steps = 0
        self.model: Any = None
        self.recorder: Recorder | None = None
        self.has_trace = False
        # Time inside a step that is counted apart.
        self.paused_s = 0.0
        # The shapes of micro-batches that are timed after the worst, and that of the step that is running.
        self.shorter: Sequence[tuple[int, ...]] = ()
        self._shape: tuple[int, ...] | None = None
        self._shorter_steps = 0
        self._mode, self._is_paused = ExitStack(), True
        self._starts: list[float] = []
        self._micro_steps = 0
        self._timed_s = 0.0
        self._before: list[tuple[int, bool]] = []
        self._is_reading = self._counts_again = False
        self._reserved_bytes = 0
        # Called with the peak of live tensors of each stretch that counts.
        self.on_peak: Callable[[int], None] = lambda _: None

    def keep_peaks(self) -> None:
        """For a user's own code, which may reset torch's peaks to log them."""

        def reset(original: Any, *args: Any) -> Any:
            if not self._is_reading:
                self.read()
            return original(*args)

        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            if self.on_card and hasattr(torch._C, name):
                wrap(f"torch._C:{name}", reset)

    def micro_steps(self, setup: Setup) -> int:
        """The most of a step's that are run. On a card the first is also quicker for having no gradients to add to."""
        return 3 if self.plan.device == "cuda" else setup.telling_micro_steps

    def clock(self) -> float:
        self.meter.synchronize()
        return time.perf_counter() - self.paused_s

    def mark(self, phase: str, step: int = 0, micro_step: int = 0) -> None:
        """The phases of a step count as one, so that no reading falls into a timed step."""
        if phase not in TRAINING_PHASES:
            if self.recorder is None:
                self.enter(phase)
        elif self.recorder is not None:
            self._trace(phase, micro_step)
        else:  # Later steps run in the memory that the recording left, and are only timed.
            self.enter(TRACED if self.has_trace and not self._counts_again else "training")
        if phase == "forward":
            self._starts = [*self._starts[:micro_step], self.clock()]

    def pause(self) -> None:
        """Record nothing until `go_on`. What a loop does between two steps is no part of either."""
        if not self._is_paused:
            self._mode.close()
            self._is_paused = True

    def go_on(self, phase: str, micro_step: int) -> None:
        """Within a micro-step that has begun, which may have several passes."""
        if self.recorder is not None and self._is_recorded(micro_step):
            if self._is_paused:
                self._mode.enter_context(self.recorder)
            self.recorder.begin(phase, min(micro_step, 2))
        self._is_paused = False

    def drop_recording(self) -> None:
        """The next step can be recorded in its place."""
        if self.recorder is not None:
            self._mode.close()
            self.recorder.finish()
            self.recorder = None

    def enter(self, phase: str) -> None:
        if phase != self.phase:
            self.read()
            self.phase = phase
            self.plan.report(Entered(phase))

    def read(self) -> None:
        self._is_reading = True
        try:
            self.plan.report(peak := self.meter.read().replace(phase=self.phase))
        finally:
            self._is_reading = False
        if self.phase != TRACED and peak.allocated_bytes:
            self.on_peak(peak.allocated_bytes)

    def count_again(self) -> None:
        """After the recorded step, with whatever cache that has added given back. Later steps are not timed."""
        if self.on_card and torch.cuda.memory_reserved() > self._reserved_bytes:
            torch.cuda.empty_cache()
        self._counts_again = True
        self.enter("training")

    def read_after_error(self) -> None:
        with suppress(RuntimeError):  # The card may no longer answer.
            self.read()

    def stepped(self, grad_accum: int | None = None, is_applied: bool = True) -> None:
        """Called after the optimizer's step. `grad_accum` is the program's own, where the trial takes fewer."""
        end, starts, self._micro_steps = self.clock(), self._starts, len(self._starts)
        if self.recorder is not None:
            self.steps += 1
            return self._write_trace(self.recorder)
        if self.phase != TRACED:
            self.read()
        if not is_applied:
            return None
        self.applied, self.steps = self.applied + 1, self.steps + 1
        self.plan.report(Observations(steps=self.applied))
        if self.applied > 1 and starts and self.computes and not self._counts_again:
            micro_s, last_s = steady_and_rest([after - before for before, after in pairwise([*starts, end])])
            self.plan.report(Timed(last_s + ((grad_accum or len(starts)) - 1) * micro_s, last_s, self._shape))
            self._timed_s += end - starts[0]
        if self._shape is not None:
            self._shorter_steps += 1
        return None

    def next_shape(self) -> tuple[int, ...] | None:
        """Called before each step, where there are `shorter` shapes. They take turns."""
        rounds = min(self.applied - self._shorter_steps - 1, MOST_TIMED_SHORTER)
        is_due = self._has_enough_worst_steps() and self._shorter_steps < rounds * len(self.shorter)
        self._shape = self.shorter[self._shorter_steps % len(self.shorter)] if is_due else None
        return self._shape

    def has_enough_steps(self) -> bool:
        return self._has_enough_worst_steps() and self._shape is None

    def _has_enough_worst_steps(self) -> bool:
        if self.plan.mode == "resume":
            return self.applied > 0
        if self.plan.mode == "train" or not self.computes:
            return self.applied >= STEADY_STEP
        # Ranks have to stop at the same step, and their clocks differ.
        is_long_enough = self._timed_s >= ENOUGH_S or self.plan.processes > 1
        return self.applied > (FEWEST_TIMED if is_long_enough else MOST_TIMED)

    def check_devices(self, devices: set[str]) -> None:
        """End a trial that trains on another device than the budget's, whose memory would go unmeasured."""
        if devices and ("cuda" if self.on_card else "cpu") not in devices:
            name = ", ".join(sorted(devices - {"cpu"})) or "the CPU"
            advice = "have it train on cuda, or on the CPU and size it with --device cpu"
            self.plan.refuse(f"it trains on {name}, whose memory was not measured; {advice}")

    def remember_weights(self, weights: Iterable[Any]) -> None:
        if self.computes and not self._before:
            self._before = _fingerprints(weights)

    def check_weights(self, weights: Iterable[Any], must_change: bool) -> None:
        """Some models hold infinities by design, so only new ones count."""
        after = _fingerprints(weights) if self._before else []
        if sum(not is_finite for _, is_finite in after) > sum(not is_finite for _, is_finite in self._before):
            self.diverged("the weights are no longer finite")
        if must_change and after and after == self._before:
            self.diverged("no trainable weight changed")

    def diverged(self, reason: str) -> NoReturn:
        self.plan.end(Finished("diverged", reason))

    def trace_next_step(self) -> None:
        self.enter(TRACED)
        self._reserved_bytes = torch.cuda.memory_reserved() if self.on_card else 0
        if self.plan.limit_bytes is not None:
            cap(None, 0)
        self.recorder = self.new_recorder()
        self.recorder.start()

    def new_recorder(self) -> Recorder:
        modules = self.model.modules() if self.model is not None else ()
        heads = (one.get_output_embeddings() for one in modules if hasattr(one, "get_output_embeddings"))
        return Recorder("cuda" if self.on_card else "cpu", getattr(next(heads, None), "out_features", None))

    def _trace(self, phase: str, micro_step: int) -> None:
        if phase == "forward":
            self.pause()
        self.go_on(phase, micro_step)

    def _is_recorded(self, micro_step: int) -> bool:
        return micro_step < 2 or micro_step >= self._micro_steps - 1

    def _write_trace(self, recorder: Recorder) -> None:
        self._mode.close()
        (self.plan.folder / f"trace-{self.plan.rank}").write_bytes(pickle.dumps(recorder.finish()))
        self.plan.report(Observations(tokens=recorder.tokens))
        self.recorder, self.has_trace = None, True


def _fingerprints(weights: Iterable[Any]) -> list[tuple[int, bool]]:
    """For this rank's part of each trainable tensor: a checksum, and whether it is finite. Neither takes a copy."""
    own_parts = [getattr(weight, "ds_tensor", weight) for weight in weights if weight.requires_grad]
    found = []
    for tensor in map(torch.Tensor.detach, plain_tensors(own_parts)):
        integer = _INTEGERS.get(tensor.element_size())
        if integer and tensor.is_floating_point() and tensor.numel() and not tensor.is_meta:
            is_finite = bool(tensor.amin().isfinite() and tensor.amax().isfinite())
            found.append((int(tensor.view(integer).sum(dtype=integer)), is_finite))
    return found
