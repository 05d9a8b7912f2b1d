"""The trial of a user's own Trainer, of any class: it gets its worst batch, leaves no trace, and is described."""

import os
import sys
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from autofit.errors import AutofitError
from autofit.hooks.upstream import wrap
from autofit.inject import facts
from autofit.inject.batching.loss_structure import has_batch_norm
from autofit.inject.events import Observations
from autofit.inject.observe.batches import ENDLESS, Batches, WorstBatches
from autofit.inject.observe.driver import UNDISTURBED, Driver
from autofit.inject.observe.generation import Generation, without_vllm
from autofit.inject.observe.observer import EVALUATION_BATCHES
from autofit.inject.observe.passes import Passes
from autofit.inject.observe.rest import AFTERWARDS, Rest
from autofit.inject.observe.shortener import Shortener
from autofit.inject.plan import Plan
from autofit.nested import plain_tensors

# Axolotl's callbacks that take more memory long after the steps of a trial.
_ACTING_LATER = {
    "LISACallback": "LISA trains other layers later, and the optimizer's state grows with each",
    "ReLoRACallback": "ReLoRA merges its adapter into the weights later",
}
# An evaluation whose predictions pile up runs whole, where as many steps would take no longer than this.
_WHOLE_EVALUATION_S = 10.0
_OPTIONAL_MODULES = ("deepspeed", "bitsandbytes", "peft", "flash_attn", "liger_kernel")


def install(rest: Rest, batches: WorstBatches, take_over: Callable[[], None]) -> None:
    observer = rest.observer

    def initialise(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        take_over()
        arguments = kwargs.get("args", args[1] if len(args) > 1 else None)
        if arguments is not None:
            _leave_no_trace(arguments, observer.plan)
            without_vllm(arguments, observer.plan)
        original(trainer, *args, **kwargs)

    def train(
        original: Any, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """A checkpoint of the user's would start it past the few steps that it takes."""
        if rest.has_begun:
            _undisturbed(trainer, observer.plan)
            trainer.add_callback(Shortener(trainer, rest, batches, is_later=True))
            result = original(trainer, None, *args, **kwargs)
        else:
            result = CommandDriver(trainer, rest, batches).train(partial(original, trainer), *args, **kwargs)
        observer.enter(AFTERWARDS)
        batches.goes_on = lambda given: observer.plan.whole or given.given < _evaluated(given, rest)
        return result

    wrap("transformers.trainer:Trainer.__init__", initialise)
    wrap("transformers.trainer:Trainer.train", train)


def _leave_no_trace(arguments: Any, plan: Plan) -> None:
    if "wandb" in (arguments.report_to or ()) and find_spec("wandb"):
        # Trainer would have started a run, and the command's own callbacks may log to it. services.py disables it.
        wandb = import_module("wandb")
        _ = wandb.run or wandb.init()
    arguments.output_dir = str(plan.output)
    arguments.report_to, arguments.push_to_hub, arguments.disable_tqdm = [], False, True


def _what_comes_later(callback: Any) -> str | None:
    if getattr(getattr(callback, "cfg", None), "fake_quant_after_n_steps", None):
        return "fake quantisation starts later; leave out fake_quant_after_n_steps for this estimate"
    return _ACTING_LATER.get(type(callback).__name__)


def _undisturbed(trainer: Any, plan: Plan) -> None:
    """A run that is long enough for a trial keeps its length, and so its epochs."""
    arguments, settings = trainer.args, dict(UNDISTURBED)
    samples = len(trainer.train_dataset) if isinstance(trainer.train_dataset, Sized) else 0
    step = arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
    steps = arguments.max_steps if arguments.max_steps > 0 else arguments.num_train_epochs * (samples // step)
    if steps >= settings["max_steps"]:
        del settings["max_steps"]
    _leave_no_trace(arguments, plan)
    vars(arguments).update(settings)
    if trainer.compute_metrics is not None:  # It would get a part of the data, and worthless predictions.
        trainer.compute_metrics = lambda *_, **__: {}
    for callback in list(trainer.callback_handler.callbacks):
        kind = type(callback)
        is_ours = isinstance(callback, Driver | Passes | Shortener)
        if (
            is_ours
            or kind.__module__.startswith("transformers.integrations")
            or "EarlyStopping" in kind.__name__
        ):
            trainer.remove_callback(callback)


def _evaluated(batches: Batches, rest: Rest) -> int:
    return batches.length if batches.length <= rest.whole_evaluation else EVALUATION_BATCHES


class CommandDriver(Driver):
    has_own_batches = False

    def __init__(self, trainer: Any, rest: Rest, batches: WorstBatches) -> None:
        self.trainer, self.rest, self.batches = trainer, rest, batches
        arguments, observer = trainer.args, rest.observer
        self.shortener = Shortener(trainer, rest, batches, is_later=False)
        self.generation = Generation(trainer, observer)
        self.passes = Passes(trainer, observer, self.generation.is_in_training)
        super().__init__(observer, self.passes.grad_accum, saves=True)
        has_own_loss = getattr(trainer, "compute_loss_func", None) or arguments.label_smoothing_factor
        self._reads_logits = bool(trainer.compute_metrics or has_own_loss)
        self._takes_loss = self._is_evaluating = False
        self._on_card = self._in_ram = 0  # Of the predictions that pile up.
        _undisturbed(trainer, self.plan)
        arguments.save_only_model |= arguments.save_strategy == "no"
        for callback in trainer.callback_handler.callbacks:
            if later := _what_comes_later(callback):
                self.plan.report(Observations(unjudged=f"only its first steps were run, and {later}"))
        trainer.add_callback(self)
        trainer.add_callback(self.shortener)
        trainer.add_callback(self.passes)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.observer.check_devices({self.trainer.args.device.type})
        super().on_train_begin()
        self.plan.report(self._description())
        self.batches.applies = lambda: True
        self.batches.goes_on = self._goes_on
        with suppress(AutofitError):
            wrap("transformers.loss.loss_utils:fixed_cross_entropy", self._standard_loss)
        if hasattr(transformers.trainer_pt_utils, "EvalLoopContainer"):
            wrap("transformers.trainer_pt_utils:EvalLoopContainer.add", self._keep_predictions)

    def _goes_on(self, batches: Batches) -> bool:
        """A callback of the user's may evaluate too, on a loader of its own."""
        is_evaluation = self._is_evaluating or self.shortener.is_between_steps
        is_evaluation &= batches.loader.dataset is not self.shortener.data
        return not is_evaluation or self.plan.whole or batches.given < _evaluated(batches, self.rest)

    def on_step_begin(self, args: Any, *_: Any, **__: Any) -> None:
        if not self.rest.has_begun:
            super().on_step_begin(args)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.rest.has_begun:
            self.observer.stepped()
            return
        super().on_step_end(args, state, control)
        self._is_evaluating = control.should_evaluate
        # A reward may come from a service, which the steps that are still to be measured need.
        if control.should_save and not self.generation.is_in_training:
            self.rest.seal.close()

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        if not self.rest.has_begun:
            super().on_log(*args, **kwargs)

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        if not self.rest.has_begun:
            super().on_epoch_end(*args, **kwargs)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if not self.rest.has_begun:
            super().on_train_end()

    def _end(self) -> None:
        self.finish()
        self.rest.scale = self.shortener.own_accumulation / self.trainer.args.gradient_accumulation_steps
        if not self.rest.begin(sys._getframe(1)):
            self.rest.report()
            self.plan.end()
        self.batches.gives_worst = not self.plan.whole

    def on_save(self, args: Any, *_: Any, **__: Any) -> None:
        super().on_save(args)
        self._is_evaluating = False

    def has_seen_enough(self) -> bool:
        return super().has_seen_enough() and (self.generation.is_known or self.plan.mode == "resume")

    def finish(self) -> None:
        if self.plan.records:
            has_another_loss = self.passes.report_loss()  # That one may be of the logits.
            reads_logits = self._reads_logits or has_another_loss or not self._takes_loss
            refusals = facts.live_refusals(self.trainer, self.plan.probes, self.passes.last_batch)
            self.plan.report(Observations(reads_logits=reads_logits, refusals=refusals))

    def _standard_loss(self, loss: Any, *args: Any, **kwargs: Any) -> Any:
        self._takes_loss = True
        return loss(*args, **kwargs)

    def _keep_predictions(self, add: Any, container: Any, tensors: Any) -> None:
        """Predictions pile up over the whole evaluation, and each batch is joined to a copy of the pile."""
        total = self.batches.length if self.batches.length < ENDLESS else EVALUATION_BATCHES
        size_bytes = sum(tensor.nbytes for tensor in plain_tensors(tensors))
        moved_every = self.trainer.args.eval_accumulation_steps
        if not hasattr(container, "autofit_pile") and self.shortener.step_s * total < _WHOLE_EVALUATION_S:
            # Each new pile is larger than the blocks that earlier ones have left, which only all of them show.
            self.rest.whole_evaluation = max(self.rest.whole_evaluation, total)
        evaluated = total if total <= self.rest.whole_evaluation or self.plan.whole else EVALUATION_BATCHES
        skipped = max(min(total, moved_every or total) - evaluated, 0)
        if not hasattr(container, "autofit_pile"):
            container.autofit_pile = torch.empty(
                skipped * size_bytes, dtype=torch.uint8, device=self.trainer.args.device
            )
            in_ram = total * (2 if moved_every or not self.observer.on_card else 1) - 2 * evaluated
            self._on_card += 2 * max(min(total, moved_every or total) - 1, 0) * size_bytes
            self._in_ram += max(in_ram, 0) * size_bytes
            self.plan.report(Observations(piled_bytes=self._on_card, piled_ram_bytes=self._in_ram))
        copy = torch.empty_like(container.autofit_pile)
        add(container, tensors)
        del copy

    def _description(self) -> Observations:
        trainer, arguments = self.trainer, self.trainer.args
        setup = facts.setup_of(trainer, self.passes.size, self.passes.grad_accum)
        return Observations(
            trainer=type(trainer).__name__,
            setup=setup,
            model=facts.describe_trainer(trainer),
            world_size=arguments.world_size * max(arguments.n_gpu, 1),
            samples=len(trainer.train_dataset) if hasattr(trainer.train_dataset, "__len__") else None,
            has_batch_norm=has_batch_norm(trainer.model),
            optimizer=type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__,
            loads_on_one_rank=os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() == "true",
            zero_stage=setup.zero.get("stage", 0) if setup.deepspeed else None,
            missing_modules=tuple(name for name in _OPTIONAL_MODULES if not find_spec(name)),
            evaluation_multiple=getattr(arguments, "num_generations_eval", None)
            or getattr(arguments, "num_generations", 1),
        )
