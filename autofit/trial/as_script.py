"""The whole-run check's first start, which trains as a script of the user's own would: through recipe.py."""

import importlib.util
import sys
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from autofit.builtin.assembly import Assembly
from autofit.builtin.base import Trainable
from autofit.builtin.fit import predicted_lengths
from autofit.devices.base import Device
from autofit.export.folder import RECIPE, recipe_files
from autofit.result import SearchResult
from autofit.setup import Setup


class AsScript(Assembly):
    def __init__(
        self, trainable: Trainable, setup: Setup, device: Device, result: SearchResult, folder: Path
    ) -> None:
        """`folder` is this rank's own, for the files."""
        super().__init__(trainable, setup, device)
        self._result, self._folder = result, folder

    @cached_property
    def _recipe(self) -> Any:
        """It is written afresh, since the export's own copy may be anyone's code."""
        workload, device = self.trainable.workload, self.device
        result = self._result.replace(
            setup=self.entered,
            budget=device.budget.replace(vram_bytes=device.cap_bytes),
            workload=workload if device.computes else workload.replace(adapter=None),
        )
        self._folder.mkdir()
        for name, text in recipe_files(result).items():
            (self._folder / name).write_text(text, "utf-8")
        spec = importlib.util.spec_from_file_location("recipe", self._folder / RECIPE)
        assert spec is not None and spec.loader is not None
        sys.modules[spec.name] = recipe = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(recipe)
        if not (device.computes and workload.has_weights):  # The weights are random, or have no values.
            recipe.RECIPE.load = lambda *_: self.trainable.load(self.entered, device)
        return recipe

    def arguments(self, **overrides: Any) -> Any:
        return self._recipe.training_arguments(**overrides)

    def model(self) -> Any:
        return self._recipe.load_model(trust_remote_code=self.trainable.workload.trust_remote_code)

    def _trainer_of(self, **parts: Any) -> Any:
        from transformers import Trainer

        if self.trainable.trainer_class != Trainable.trainer_class:  # The task's loss is that Trainer's.
            return super()._trainer_of(**parts)
        setup = self.setup
        # Predictions that a user's settings keep are counted apart, and Liger gives none.
        if predicted_lengths(self.trainable.workload) and not (
            setup.kept_predictions or setup.training.get("use_liger_kernel")
        ):
            parts |= {"preprocess_logits_for_metrics": _likeliest, "compute_metrics": _count}
        trainer = Trainer(**parts)
        trainer.prediction_step = partial(_first_output, trainer.prediction_step)
        trainer.cached_bytes = lambda batch: 0
        return trainer


def _first_output(step: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
    """Trainer fails on a model's further outputs where they hold a None, so a script has to leave them out too."""
    loss, outputs, labels = step(*args, **kwargs)
    return loss, outputs[0] if isinstance(outputs, tuple) else outputs, labels


def _likeliest(logits: Any, labels: Any) -> Any:
    return logits.argmax(-1)


def _count(evaluation: Any, compute_result: bool = True) -> dict[str, int]:
    return {"predictions": len(evaluation.predictions)}
