"""The Assembly whose arguments, model and Trainer go to the user, with their own settings where they gave any."""

from typing import Any

from autofit.builtin.assembly import Assembly, fields_of
from autofit.builtin.base import Trainable
from autofit.builtin.fit import fit_of
from autofit.configs.trainer import metrics_key
from autofit.devices.base import Device
from autofit.errors import BadInput
from autofit.inject.apply import loading_keywords
from autofit.registry import installed
from autofit.result import SearchResult
from autofit.setup import CHECKPOINTING, Setup

_READS_LOGITS = ("compute_loss_func", "label_smoothing_factor")


class Handover(Assembly):
    def __init__(
        self, trainable: Trainable, setup: Setup, device: Device, result: SearchResult, given: Any = None
    ) -> None:
        """`given` is the user's own TrainingArguments, of any subclass, for all that the Setup does not say."""
        super().__init__(trainable, setup, device)
        self._given = given
        self._fit = fit_of(result, setup)

    def arguments(self, **overrides: Any) -> Any:
        return self._with_fit(super().arguments(**overrides))

    def model(self) -> Any:
        return self._with_fit(super().model())

    def _with_fit(self, carrier: Any) -> Any:
        from autofit.builtin.own_trainer import put_fit_on

        return put_fit_on(carrier, self._fit, self.setup, installed(self.setup.hooks))

    def trainer(self, *, collated: bool = False, **keywords: Any) -> Any:
        _ = self.entered
        from autofit.builtin.own_trainer import RequireMetric
        from autofit.builtin.sliced_logits import needs_logits

        for reader in () if self.setup.returns_logits else filter(keywords.get, _READS_LOGITS):
            raise needs_logits(reader)
        if keywords.get("compute_metrics"):
            if self._fit.lengths is None:
                raise BadInput(
                    "compute_metrics would never be called, since this model's evaluation gives only a loss"
                )
            keywords = {"prediction_loss_only": False, **keywords}
        trainer = super().trainer(collated=collated, **keywords)
        if metrics_key({"metric_for_best_model": trainer.args.metric_for_best_model}):
            trainer.add_callback(RequireMetric(trainer))
        return trainer

    def _trainer_of(self, **parts: Any) -> Any:
        from transformers import Trainer

        # With the user's own settings, the samples and the gradients are those of Trainer itself.
        return super()._trainer_of(**parts) if self._fit.own_batch is None else Trainer(**parts)

    def _arguments_class(self) -> Any:
        kind = super()._arguments_class()
        return type(self._given) if isinstance(self._given, kind) else kind

    def _keywords(self, kind: Any) -> dict[str, Any]:
        fitted = super()._keywords(kind)
        if self._given is None:
            return fitted
        names = [name for name in fields_of(kind) if not name.startswith(CHECKPOINTING)]
        own = {name: getattr(self._given, name) for name in names if hasattr(self._given, name)}
        if "model_init_kwargs" in own:  # TRL loads a model that it is given by name, and cuts the samples.
            own["max_length"], loading = self.trainable.workload.seq_len, own["model_init_kwargs"]
            if loading or self.setup.model != {"dtype": "float32"}:
                own["model_init_kwargs"] = loading_keywords(self.setup.model, loading or {})
        # A switch that the user left unset, such as tf32, does more when it is False.
        unset = {name for name, value in own.items() if value is None and fitted.get(name) is False}
        return own | {name: value for name, value in fitted.items() if name not in unset}
