"""Take a transformers Trainer of any class through a few steps on its worst batch, its evaluation and its save."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from autofit.errors import AutofitError
from autofit.hooks.upstream import wrap
from autofit.inject import facts
from autofit.inject.batching.loss_structure import has_batch_norm
from autofit.inject.observe.batches import WorstBatches
from autofit.inject.observe.generation import Generation, without_vllm
from autofit.inject.observe.loops import EVALUATION_BATCHES
from autofit.inject.observe.observer import Observer
from autofit.inject.observe.passes import Passes
from autofit.inject.observe.recorder import plain_tensors
from autofit.inject.phases import Callback
from autofit.inject.plan import Plan

# fp16's loss scale may have to halve many times before a step is applied.
MOST_STEPS = 64
# Axolotl's callbacks that take more memory long after the steps of a trial.
_ACTING_LATER = {
    "LISACallback": "LISA trains other layers later, and the optimizer's state grows with each",
    "ReLoRACallback": "ReLoRA merges its adapter into the weights later",
}


def install(observer: Observer, batches: WorstBatches, take_over: Callable[[], None]) -> None:
    plan = observer.plan

    def initialise(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        take_over()
        arguments = kwargs.get("args", args[1] if len(args) > 1 else None)
        if arguments is not None:
            _leave_no_trace(arguments, plan)
            without_vllm(arguments, plan)
        original(trainer, *args, **kwargs)

    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        Trial(trainer, observer, batches)
        # A checkpoint of the user's would start it past the few steps that it takes.
        return original(
            trainer,
            None,
            *args[1:],
            **{name: value for name, value in kwargs.items() if name != "resume_from_checkpoint"},
        )

    wrap("transformers.trainer:Trainer.__init__", initialise)
    wrap("transformers.trainer:Trainer.train", train)


def _leave_no_trace(arguments: Any, plan: Plan) -> None:
    if "wandb" in (arguments.report_to or ()) and find_spec("wandb"):
        # Trainer would have started a run, and the command's own callbacks may log to it. services.py disables it.
        wandb = import_module("wandb")
        _ = wandb.run or wandb.init()
    arguments.output_dir = str(Path(plan.folder, "output"))
    arguments.report_to, arguments.push_to_hub, arguments.disable_tqdm = [], False, True


def _what_comes_later(callback: Any) -> str | None:
    if getattr(getattr(callback, "cfg", None), "fake_quant_after_n_steps", None):
        return "fake quantisation starts later; leave out fake_quant_after_n_steps for this estimate"
    return _ACTING_LATER.get(type(callback).__name__)


class Trial(Callback):
    def __init__(self, trainer: Any, observer: Observer, batches: WorstBatches) -> None:
        self.trainer, self.observer, self.batches, self.plan = trainer, observer, batches, observer.plan
        arguments = trainer.args
        self.generation = Generation(trainer, observer)
        self.passes = Passes(trainer, observer, shortens=not self.generation.is_in_training)
        self._reads_logits = bool(
            trainer.compute_metrics
            or getattr(trainer, "compute_loss_func", None)
            or arguments.label_smoothing_factor
        )
        self._has_saved = self._is_evaluating = self._takes_loss = False
        self._scale = 1.0
        _leave_no_trace(arguments, self.plan)
        arguments.max_steps, arguments.metric_for_best_model = MOST_STEPS, None
        arguments.auto_find_batch_size = arguments.eval_on_start = False
        arguments.save_only_model |= arguments.save_strategy == "no"
        if trainer.compute_metrics is not None:  # It would get a part of the data, and worthless predictions.
            trainer.compute_metrics = lambda *_, **__: {}
        for callback in list(trainer.callback_handler.callbacks):
            kind = type(callback)
            if kind.__module__.startswith("transformers.integrations") or "EarlyStopping" in kind.__name__:
                trainer.remove_callback(callback)
            if later := _what_comes_later(callback):
                self.plan.tell(unjudged=f"only its first steps were run, and {later}")
        trainer.add_callback(self)
        trainer.add_callback(self.passes)
        observer.model = trainer.model

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.plan.tell(**self._facts())
        self.batches.applies = lambda: True
        self.batches.goes_on = lambda given: not self._is_evaluating or given < EVALUATION_BATCHES
        with suppress(AutofitError):
            wrap("transformers.loss.loss_utils:fixed_cross_entropy", self._standard_loss)
        if hasattr(transformers.trainer_pt_utils, "EvalLoopContainer"):
            wrap("transformers.trainer_pt_utils:EvalLoopContainer.add", self._keep_predictions)

    def _standard_loss(self, loss: Any, *args: Any, **kwargs: Any) -> Any:
        self._takes_loss = True
        return loss(*args, **kwargs)

    def _keep_predictions(self, add: Any, container: Any, tensors: Any) -> None:
        """Predictions pile up over the whole evaluation, and each batch is joined to a copy of the pile."""
        total = self.batches.length if self.batches.length < 2**62 else EVALUATION_BATCHES
        size_bytes = sum(tensor.nbytes for tensor in plain_tensors(tensors))
        moved_every = self.trainer.args.eval_accumulation_steps
        skipped = max(min(total, moved_every or total) - EVALUATION_BATCHES, 0)
        if not hasattr(container, "autofit_pile"):
            container.autofit_pile = torch.empty(
                skipped * size_bytes, dtype=torch.uint8, device=self.trainer.args.device
            )
            in_ram = total * (2 if moved_every or not self.observer.on_card else 1) - 2 * EVALUATION_BATCHES
            self.plan.emit(
                "pile", resident_bytes=max(in_ram, 0) * size_bytes, allocated_bytes=2 * skipped * size_bytes
            )
        copy = torch.empty_like(container.autofit_pile)
        add(container, tensors)
        del copy

    def _loss_scale(self) -> float:
        scaler = self.trainer.accelerator.scaler
        return 1.0 if scaler is None else float(scaler.get_scale())

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        observer, self._is_evaluating = self.observer, False
        self._scale = self._loss_scale()
        if observer.applied >= observer.plain_steps and self._has_saved and self.generation.is_known:
            observer.trace_next_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        observer = self.observer
        is_skipped = self.trainer.accelerator.optimizer_step_was_skipped or self._loss_scale() < self._scale
        observer.stepped(self.passes.grad_accum, not is_skipped)
        if observer.has_trace:
            self.plan.tell(reads_logits=self._reads_logits or not self._takes_loss)
            self.passes.report_loss()
            self.plan.end(refusals=facts.live_refusals(self.trainer, self.plan.probes))
        if state.global_step >= MOST_STEPS:
            self.plan.stop(unjudged=f"only {observer.applied} of its first {MOST_STEPS} steps were applied")
        # The last plain step then runs in the allocator's cache as evaluation and saving left it.
        saves = observer.applied == observer.plain_steps - 1 and not self._has_saved
        self._has_saved |= saves
        self._is_evaluating = control.should_evaluate = saves and self.trainer.eval_dataset is not None
        control.should_save, control.should_training_stop = saves, False

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._is_evaluating = True

    def on_save(self, *_: Any, **__: Any) -> None:
        self._is_evaluating = False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_evaluate = control.should_save = control.should_training_stop = False

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.plan.stop(never_steps=True)

    def _facts(self) -> dict[str, Any]:
        trainer, arguments = self.trainer, self.trainer.args
        plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
        return {
            "trainer": type(trainer).__name__,
            "setup": facts.setup_of(trainer, self.passes.size, self.passes.grad_accum).to_dict(),
            "model": facts.describe_model(trainer.model).to_dict(),
            "world_size": arguments.world_size * max(arguments.n_gpu, 1),
            "samples": len(trainer.train_dataset) if hasattr(trainer.train_dataset, "__len__") else None,
            "has_batch_norm": has_batch_norm(trainer.model),
            "optimizer": type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__,
            "loads_on_one_rank": os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() == "true",
            "zero_stage": plugin.deepspeed_config.get("zero_optimization", {}).get("stage", 0)
            if plugin
            else None,
            "missing_modules": [
                name
                for name in ("deepspeed", "bitsandbytes", "peft", "flash_attn", "liger_kernel")
                if not find_spec(name)
            ],
            "evaluation_multiple": getattr(arguments, "num_generations_eval", None)
            or getattr(arguments, "num_generations", 1),
        }
