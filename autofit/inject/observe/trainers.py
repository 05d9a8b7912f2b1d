"""The trial of a user's own Trainer, of any class: it gets its worst batch, leaves no trace, and is described."""

import os
from collections.abc import Callable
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
from autofit.inject.observe.batches import ENDLESS, WorstBatches
from autofit.inject.observe.driver import UNDISTURBED, Driver
from autofit.inject.observe.generation import Generation, without_vllm
from autofit.inject.observe.observer import EVALUATION_BATCHES, Observer
from autofit.inject.observe.passes import Passes
from autofit.inject.plan import Plan
from autofit.nested import plain_tensors

# Axolotl's callbacks that take more memory long after the steps of a trial.
_ACTING_LATER = {
    "LISACallback": "LISA trains other layers later, and the optimizer's state grows with each",
    "ReLoRACallback": "ReLoRA merges its adapter into the weights later",
}
_OPTIONAL_MODULES = ("deepspeed", "bitsandbytes", "peft", "flash_attn", "liger_kernel")


def install(observer: Observer, batches: WorstBatches, take_over: Callable[[], None]) -> None:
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
        return CommandDriver(trainer, observer, batches).train(partial(original, trainer), *args, **kwargs)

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


class CommandDriver(Driver):
    has_own_batches = False

    def __init__(self, trainer: Any, observer: Observer, batches: WorstBatches) -> None:
        self.trainer, self.batches, arguments = trainer, batches, trainer.args
        self.generation = Generation(trainer, observer)
        self.passes = Passes(trainer, observer, self.generation.is_in_training)
        super().__init__(observer, self.passes.grad_accum, saves=True)
        has_own_loss = getattr(trainer, "compute_loss_func", None) or arguments.label_smoothing_factor
        self._reads_logits = bool(trainer.compute_metrics or has_own_loss)
        self._takes_loss = self._is_evaluating = False
        self._on_card = self._in_ram = 0  # Of the predictions that pile up.
        _leave_no_trace(arguments, self.plan)
        vars(arguments).update(UNDISTURBED)
        arguments.save_only_model |= arguments.save_strategy == "no"
        if trainer.compute_metrics is not None:  # It would get a part of the data, and worthless predictions.
            trainer.compute_metrics = lambda *_, **__: {}
        for callback in list(trainer.callback_handler.callbacks):
            kind = type(callback)
            if kind.__module__.startswith("transformers.integrations") or "EarlyStopping" in kind.__name__:
                trainer.remove_callback(callback)
            if later := _what_comes_later(callback):
                self.plan.report(Observations(unjudged=f"only its first steps were run, and {later}"))
        trainer.add_callback(self)
        trainer.add_callback(self.passes)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.observer.check_devices({self.trainer.args.device.type})
        super().on_train_begin()
        self.plan.report(self._description())
        self.batches.applies = lambda: True
        self.batches.goes_on = lambda batches: not self._is_evaluating or batches.given < EVALUATION_BATCHES
        with suppress(AutofitError):
            wrap("transformers.loss.loss_utils:fixed_cross_entropy", self._standard_loss)
        if hasattr(transformers.trainer_pt_utils, "EvalLoopContainer"):
            wrap("transformers.trainer_pt_utils:EvalLoopContainer.add", self._keep_predictions)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        super().on_step_end(args, state, control)
        self._is_evaluating = control.should_evaluate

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
        skipped = max(min(total, moved_every or total) - EVALUATION_BATCHES, 0)
        if not hasattr(container, "autofit_pile"):
            container.autofit_pile = torch.empty(
                skipped * size_bytes, dtype=torch.uint8, device=self.trainer.args.device
            )
            in_ram = total * (2 if moved_every or not self.observer.on_card else 1) - 2 * EVALUATION_BATCHES
            self._on_card += 2 * skipped * size_bytes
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
