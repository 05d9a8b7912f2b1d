"""Take any Trainer through its trial: its steps, an evaluation, a save and the recorded step."""

import math
from typing import Any

from autofit.hooks.upstream import lookup
from autofit.inject.events import Observations
from autofit.inject.observe.observer import STEADY_STEP, Observer
from autofit.inject.phases import Callback

# fp16's loss scale starts at 2**16 or, in DeepSpeed, at up to 2**32, and halves until a step is applied.
MOST_STEPS = 64
# What is no part of the fit, and would get in a trial's way.
UNDISTURBED: dict[str, Any] = {
    "report_to": [],
    "push_to_hub": False,
    "disable_tqdm": True,
    "eval_on_start": False,
    "load_best_model_at_end": False,
    "metric_for_best_model": None,
    "logging_nan_inf_filter": False,
    "auto_find_batch_size": False,
    # A resumed run takes a further step, and not on the short batch that may end an epoch.
    "ignore_data_skip": True,
    "max_steps": 2 * MOST_STEPS,
}


class Driver(Callback):
    """Add it after the Trainer's own callbacks, whose wishes it overrules, and before the one that marks phases."""

    trainer: Any
    # autofit's own batches always give a finite loss and a gradient. A user's longest samples need not.
    has_own_batches = True

    def __init__(self, observer: Observer, grad_accum: int, *, saves: bool) -> None:
        self.observer, self.plan, self.grad_accum = observer, observer.plan, grad_accum
        self._has_to_save = saves and self.plan.mode != "resume"
        self._has_just_saved = self._had_update = False
        self._scale = 1.0
        self._steps = 0

    def train(self, train: Any, *args: Any, **kwargs: Any) -> Any:
        checkpoint = str(self.plan.checkpoint) if self.plan.mode == "resume" else None
        return train(checkpoint, *args, **kwargs)

    def has_seen_enough(self) -> bool:
        # On a card one more step runs, in the allocator's cache as evaluation and saving left it.
        is_waiting = self._has_to_save or (self._has_just_saved and self.observer.on_card)
        return self.observer.has_enough_steps() and not is_waiting

    def finish(self) -> None:
        """Called once the figures are taken, so it may do what changes them."""
        self.trainer.accelerator.wait_for_everyone()

    def _loss_scale(self) -> float:
        scaler = self.trainer.accelerator.scaler
        return 1.0 if scaler is None else float(scaler.get_scale())

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.observer.model = self.trainer.model
        self.observer.remember_weights(self.trainer.model.parameters())

    def on_step_begin(self, args: Any, *_: Any, **__: Any) -> None:
        observer, self._scale = self.observer, self._loss_scale()
        if not self.has_seen_enough():
            if self._steps >= MOST_STEPS:
                observer.diverged(f"only {observer.applied} of {self._steps} steps did not overflow")
            return
        observer.read()
        observer.check_weights(self.trainer.model.parameters(), self.has_own_batches or self._had_update)
        if args.torch_compile:
            spent = lookup("torch._dynamo.utils:calculate_time_spent")()
            self.plan.report(Observations(compile_s=spent["total_wall_time"]))
        if self.plan.records:
            observer.trace_next_step()
        else:
            self._end()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # An fp16 step that overflows is skipped: it is quicker, and has not allocated the optimizer's state.
        # accelerate does not notice when a fused optimizer skips, but the loss scale falls.
        is_skipped = self.trainer.accelerator.optimizer_step_was_skipped or self._loss_scale() < self._scale
        self.observer.stepped(self.grad_accum, not is_skipped)
        if self.observer.has_trace:
            self._end()
        self._steps += 1
        saves = self._has_just_saved = self._has_to_save and self.observer.applied == STEADY_STEP
        self._has_to_save &= not saves
        control.should_evaluate = saves and self.trainer.eval_dataset is not None
        control.should_save, control.should_training_stop = saves, False
        control.should_log = self.observer.computes

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        logs = logs or {}
        # A batch with no labels has a loss of 0/0 and no gradient, and GRPO has none where its rewards are equal.
        has_gradient = logs.get("grad_norm") not in (None, 0)
        # Early in a warm-up, an update may be zero or be lost in rounding.
        self._had_update |= has_gradient and float(logs.get("learning_rate") or 0) > args.learning_rate / 2
        names = {"loss": "loss", "eval_loss": "evaluation's loss"}
        for name in names if self.has_own_batches or has_gradient else ():
            if self.observer.computes and not math.isfinite(float(logs.get(name, 0))):
                self.observer.diverged(f"the {names[name]} is {logs[name]} at step {state.global_step}")

    def on_save(self, args: Any, *_: Any, **__: Any) -> None:
        self.plan.report(Observations(resumes=not args.save_only_model and self.plan.checkpoint is not None))

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_evaluate = control.should_save = control.should_training_stop = False

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.plan.stop(Observations(never_steps=True))

    def _end(self) -> None:
        self.finish()
        self.plan.end()
