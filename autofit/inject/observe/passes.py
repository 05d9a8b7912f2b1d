"""Follow a Trainer's forward and backward passes in a trial, and learn whether its micro-batch may change."""

import copy
from collections.abc import Sized
from functools import partial, update_wrapper
from typing import Any

import torch

from autofit.inject.batching.loss_structure import COMPARES, CannotSplit, Loss, loss_of
from autofit.inject.batching.micro_batches import OWN_BATCHES, MicroBatches
from autofit.inject.batching.own_code import is_own
from autofit.inject.events import Observations
from autofit.inject.loss_only import loss_only
from autofit.inject.observe.observer import Observer
from autofit.inject.phases import Phases
from autofit.nested import plain_tensors
from autofit.setup import Setup


class Passes(Phases):
    """`size` and `grad_accum` are those of the passes, which a changed micro-batch makes unlike the Trainer's."""

    def __init__(self, trainer: Any, observer: Observer, generates: bool) -> None:
        super().__init__(trainer, observer.mark)
        self.observer, self.plan, arguments = observer, observer.plan, trainer.args
        own_size, own_steps = arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps
        found = [one for one in trainer.callback_handler.callbacks if isinstance(one, MicroBatches)]
        self.changed = next((one for one in found if one.applies()), None)
        self.size = self.changed.size if self.changed else own_size
        self.grad_accum = -(-own_size * own_steps // self.size)
        self._brings_schedule = trainer.lr_scheduler is not None
        self._last: tuple[Any, ...] = ()
        self._held: torch.Tensor | None = None
        # DeepSpeed counts its passes by itself, and a generation serves a fixed number of them.
        shortens = self.plan.mode == "time" and not self.plan.whole and not trainer.is_deepspeed_enabled
        most_passes = observer.micro_steps(Setup())
        if shortens and not generates:
            arguments.gradient_accumulation_steps = min(own_steps, -(-most_passes * self.size // own_size))
        self._skipped = own_steps - arguments.gradient_accumulation_steps
        if self.changed:
            self.changed.own = own_size, arguments.gradient_accumulation_steps
            self.changed.refuses = self._stop
            if shortens:
                self.changed.most_passes = most_passes

    def _stop(self, reason: str) -> None:
        self.plan.report(Observations(keeps_batch=reason, compares_samples=reason == COMPARES))
        self.plan.refuse(f"a micro-batch of {self.size} would change its training: {reason}")

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        super().on_train_begin(*args, **kwargs)
        trainer, loader = self.trainer, kwargs["train_dataloader"]
        self._has_one_batch = isinstance(loader.dataset, Sized) and len(loader) < 2
        owner, name = (self.changed, "step") if self.changed else (trainer, "training_step")
        setattr(owner, name, partial(self._pass, getattr(owner, name)))
        trainer.training_step = partial(self._batch, trainer.training_step)
        trainer.compute_loss = update_wrapper(partial(self._loss, trainer.compute_loss), trainer.compute_loss)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.micro_step = -1

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        """A batch of the Trainer's may be several passes, or none."""

    def _pass(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        self.micro_step += 1
        self.mark("forward")
        return step(*args, **kwargs)

    def _batch(self, step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Trainer fetches all of a step's batches before it starts, so those that are skipped count too."""
        if self._skipped and self._held is None:
            size_bytes = self._skipped * sum(tensor.nbytes for tensor in plain_tensors(inputs))
            self._held = torch.empty(size_bytes, dtype=torch.uint8, device=self.trainer.args.device)
        loss = step(model, inputs, *args, **kwargs)
        if self.changed and self.changed.largest < self.changed.own[0] and not self._has_one_batch:
            self._stop(OWN_BATCHES)
        return loss

    def _loss(self, compute: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.observer.recorder is not None:
            self._last = compute, model, copy.copy(inputs), args, kwargs
        return compute(model, inputs, *args, **kwargs)

    @property
    def last_batch(self) -> Any:
        return self._last[2] if self._last else {}

    def report_loss(self) -> bool:
        """Once the figures are taken, since watching a pass changes its memory. True if it has several terms."""
        try:
            loss = (self.changed and self.changed.loss) or self._watched()
        except CannotSplit as error:
            self.plan.report(Observations(keeps_batch=str(error), compares_samples=str(error) == COMPARES))
            return False
        except Exception:  # A trial at another micro-batch will tell.
            return False
        found = Observations(
            loss="sum" if loss.is_sum else "mean of samples" if loss.is_mean_of_samples else "mean of labels",
            has_own_loss=bool(loss.own_names),
        )
        if not hasattr(self.trainer.args, "steps_per_generation"):
            found = found.replace(needs_run=self._why_not_by_hand(loss))
        elif found.loss == "mean of labels":  # It cuts its own batches, and so they cannot be weighted.
            found = found.replace(keeps_batch="its loss is a mean over each batch's own tokens")
        self.plan.report(found)
        return loss.terms > 1

    def _watched(self) -> Loss:
        if not self._last:
            raise CannotSplit("its training step does not call compute_loss")
        compute, model, inputs, args, kwargs = self._last
        with self.trainer.compute_loss_context_manager(), loss_only(self.trainer.model):
            forward = partial(compute, model, inputs, *args, **kwargs)
            return loss_of(forward, inputs, self.size, kwargs.get("num_items_in_batch"))

    def _why_not_by_hand(self, loss: Loss) -> str | None:
        trainer = self.trainer
        is_given_count = self._last and self._last[-1].get("num_items_in_batch") is not None
        if not (loss.is_sum and is_given_count):
            return "Trainer's own accumulation would not always give this loss the same gradient"
        makers = ("get_train_dataloader", "create_scheduler", "create_optimizer_and_scheduler")
        # A framework's own methods follow the arguments. A script's may not.
        methods = [getattr(type(trainer), name) for name in makers]
        has_own_maker = any(is_own(one.__module__, one.__code__.co_filename) for one in methods)
        if has_own_maker or self._brings_schedule or trainer.args.dataloader_drop_last:
            return "its loader or its schedule may depend on the batch size in its TrainingArguments"
        return None
