"""Take a Trainer through the rest of its run in a few steps, so that its callbacks and the script's later lines come."""

import math
import sys
import time
from collections.abc import Sized
from typing import Any

from autofit.inject.observe.batches import WorstBatches
from autofit.inject.observe.rest import Rest
from autofit.inject.phases import Callback


class Shortener(Callback):
    """Make it before the trial changes the arguments. Until the measured steps are over, it only looks."""

    def __init__(self, trainer: Any, rest: Rest, batches: WorstBatches, *, is_later: bool) -> None:
        """`is_later` is for a second stage, whose steps were not measured."""
        self.trainer, self.rest, self.batches, self._is_later = trainer, rest, batches, is_later
        self.own_accumulation = trainer.args.gradient_accumulation_steps
        self._own_length = trainer.args.max_steps, trainer.args.num_train_epochs
        self.data: object = None
        self.is_between_steps = self._starts_epoch = False
        # The quickest step so far.
        self.step_s, self._start = math.inf, 0.0
        self._total = self._steps = 0

    def on_train_begin(self, args: Any, *_: Any, train_dataloader: Any, **__: Any) -> None:
        (steps, epochs), per_epoch = self._own_length, None
        if isinstance(train_dataloader.dataset, Sized):
            per_epoch = max(math.ceil(len(train_dataloader) / self.own_accumulation), 1)
        self._total = steps if steps > 0 else math.ceil(epochs * (per_epoch or 1))
        self.data = train_dataloader.dataset
        if self._is_later:
            self.batches.goes_on = lambda _: True
            self.rest.new_stage(sys._getframe(1))
            return
        self.rest.steps_per_epoch, self.rest.total_steps = per_epoch, self._total
        self.rest.epochs = math.ceil(self._total / (per_epoch or self._total or 1))

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._starts_epoch = self._steps > 0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.is_between_steps, self._start = False, time.monotonic()
        if self._is_later:
            self.rest.observer.enter("later training")
        self.rest.step(starts_epoch=self._starts_epoch, steers=False)
        self._starts_epoch, self._steps = False, self._steps + 1

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.is_between_steps = True

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        rest = self.rest
        self.step_s = min(self.step_s, time.monotonic() - self._start)
        if not rest.has_begun:
            return
        has_all = self._steps >= (self._total or math.inf)
        if rest.plan.whole:
            control.should_training_stop |= has_all
            return
        control.should_evaluate = control.should_save = control.should_log = False
        if has_all or not rest.wants_steps:
            rest.has_cut |= not has_all or rest.scale > 1
            control.should_epoch_stop = True
            is_last = self._is_later or rest.epochs_run + 1 >= (rest.epochs or 0) or not rest.wants_epochs
            control.should_training_stop = has_all or is_last

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.rest.has_begun and not self.rest.plan.whole:
            control.should_evaluate = control.should_save = False
