"""The Assembly whose arguments, model and Trainer go to the user, with their own settings where they gave any."""

import dataclasses
from functools import cached_property
from typing import Any

from autofit.builtin.assembly import RENAMED, Assembly
from autofit.builtin.base import Trainable
from autofit.configs.trainer import metrics_key
from autofit.devices.base import Device
from autofit.errors import BadInput
from autofit.result import SearchResult
from autofit.setup import OWN_TASK, Setup

_READS_LOGITS = ("compute_metrics", "compute_loss_func", "label_smoothing_factor")


class Handover(Assembly):
    def __init__(
        self, trainable: Trainable, setup: Setup, device: Device, result: SearchResult, theirs: Any = None
    ) -> None:
        """`theirs` is the user's own TrainingArguments, of any subclass, for all that the Setup does not say."""
        super().__init__(trainable, setup, device)
        self._result, self._theirs = result, theirs
        # The Trainers of the other tasks, and packing, split a step in ways of their own.
        is_plain = trainable.trainer_class == Trainable.trainer_class and not setup.packs
        self._own = result.own_setup if is_plain else None
        if self._own is not None:
            trainable.trainer_class = "autofit.builtin.own_trainer:StockTrainer"

    def arguments(self, **overrides: Any) -> Any:
        arguments = super().arguments(**overrides)
        return self._fit.put_on(arguments)

    def model(self) -> Any:
        model = super().model()
        return self._fit.put_on(model)

    def trainer(self, *, collated: bool = False, **keywords: Any) -> Any:
        _ = self.entered
        from autofit.builtin.own_trainer import RequireMetric, needs_logits

        for reader in () if self.setup.returns_logits else filter(keywords.get, _READS_LOGITS):
            raise needs_logits(reader)
        if keywords.get("compute_metrics"):
            if self._fit.shape is None:
                raise BadInput(
                    "compute_metrics would never be called, since this model's evaluation gives only a loss"
                )
            keywords = {"prediction_loss_only": False, **keywords}
        trainer = super().trainer(collated=collated, **keywords)
        if metrics_key({"metric_for_best_model": trainer.args.metric_for_best_model}):
            trainer.add_callback(RequireMetric(trainer))
        return trainer

    def _trainer_of(self, **parts: Any) -> Any:
        if self._own is not None and self.trainable.workload.task == OWN_TASK:
            return Trainable.trainer(self.trainable, self.entered, self.device, **parts)
        return super()._trainer_of(**parts)

    def _arguments_class(self) -> Any:
        kind = super()._arguments_class()
        return type(self._theirs) if isinstance(self._theirs, kind) else kind

    def _keywords(self, kind: Any) -> dict[str, Any]:
        fitted = super()._keywords(kind)
        if self._theirs is None:
            return fitted
        names = {field.name for field in dataclasses.fields(kind) if field.init} - {
            *RENAMED,
            *RENAMED.values(),
        }
        theirs = {name: getattr(self._theirs, name) for name in names if hasattr(self._theirs, name)}
        if "model_init_kwargs" in theirs:  # TRL loads a model that it is given by name, and cuts the samples.
            theirs |= {"model_init_kwargs": self._loading(theirs["model_init_kwargs"])}
            theirs |= {"max_length": self.trainable.workload.seq_len}
        # A switch that they left unset, such as tf32, does more when it is False.
        unset = {name for name, value in theirs.items() if value is None and fitted.get(name) is False}
        return theirs | {name: value for name, value in fitted.items() if name not in unset}

    def _loading(self, theirs: dict[str, Any] | None) -> dict[str, Any] | None:
        from transformers import BitsAndBytesConfig

        loading = dict(self.setup.model)
        if quantization := loading.get("quantization_config"):
            loading["quantization_config"] = BitsAndBytesConfig(**quantization)
        return {**(theirs or {}), **loading} if theirs or loading != {"dtype": "float32"} else theirs

    @cached_property
    def _fit(self) -> Any:
        from autofit.builtin.own_trainer import Fit
        from autofit.builtin.predictions import Shape
        from autofit.tasks import TASKS

        setup, own, best, budget = self.setup, self._own, self._result.best, self.device.budget
        assert best is not None
        step, task = setup.batch_size * setup.grad_accum, TASKS.get(self.trainable.workload.task)
        own_batch = None
        if own is not None:  # A flag may have asked for another effective batch.
            own_batch = (
                (own.batch_size, own.grad_accum) if own.batch_size * own.grad_accum == step else (step, 1)
            )
        used, shape = best.phases.get("evaluation", best).ram_bytes or 0, Shape.of(self.trainable)
        return Fit(
            batch=(setup.batch_size, setup.grad_accum),
            own_batch=own_batch,
            counts_labels=own.counts_labels if own else task is not None and task.peft_task == "CAUSAL_LM",
            returns_logits=setup.returns_logits,
            shape=shape and tuple(shape),
            kept_predictions=setup.kept_predictions,
            spare_ram_bytes=budget.ram_bytes and max(budget.ram_bytes - used, 0) // budget.gpus,
        )
