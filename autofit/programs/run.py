"""One Setup made real in this process: its TrainingArguments, its model and its Trainer."""

import copy
import dataclasses
import inspect
import logging
import os
import warnings
from functools import cached_property
from typing import Any

from autofit.backends import deepspeed_support, launch
from autofit.backends.base import Device, open_device
from autofit.errors import BadInput
from autofit.hardware.budget import Budget
from autofit.setup import Setup, Workload

# Renamed in transformers 5.x; an export from either side of that works on the other.
_RENAMED = {
    "activation_checkpointing": "gradient_checkpointing",
    "activation_checkpointing_kwargs": "gradient_checkpointing_kwargs",
}
_READS_LOGITS = ("compute_metrics", "compute_loss_func", "label_smoothing_factor")


class Run:
    def __init__(
        self,
        workload: Workload,
        setup: Setup,
        budget: Budget,
        cap_bytes: int | None,
        device_class: str | None = None,
    ) -> None:
        self.workload, self.setup, self.budget = workload, setup, budget
        self._cap_bytes, self._device_class = cap_bytes, device_class
        self._arguments: Any = None

    @cached_property
    def device(self) -> Device:
        """The device, entered: environment, allocator, cap and process group are set up once."""
        os.environ.update(self.setup.env)
        device = open_device(self.budget, self._device_class)
        device.enter(self.setup, self._cap_bytes)
        deepspeed_support.activate(self.setup)
        launch.join_group(device.backend, even_alone=self.setup.deepspeed is not None)
        return device

    @cached_property
    def config(self) -> Any:
        from autofit.programs.model_config import load_config

        return None if self.workload.own else load_config(self.workload)

    @cached_property
    def processor(self) -> Any:
        from autofit.programs.dataset import load_processor

        return None if self.workload.own else load_processor(self.workload)

    def arguments(self, **overrides: Any) -> Any:
        _ = self.device
        from transformers import TrainingArguments

        known = {field.name for field in dataclasses.fields(TrainingArguments)}
        if unknown := sorted(overrides.keys() - known):
            raise BadInput(f"neither Trainer nor TrainingArguments takes {', '.join(unknown)}")
        keywords = {
            key if key in known else _RENAMED.get(key, key): value
            for key, value in self.setup.training.items()
        }
        if gone := sorted(keywords.keys() - known):
            warnings.warn(f"the installed transformers has no {', '.join(gone)}; left out", stacklevel=2)
        keywords = {key: value for key, value in keywords.items() if key in known}
        keywords = copy.deepcopy({**keywords, "deepspeed": self.setup.deepspeed}) | overrides
        # Kept: transformers knows of ZeRO-3 only while the arguments are alive.
        self._arguments = TrainingArguments(**keywords)
        if self._arguments.n_gpu > 1:
            self._arguments._n_gpu = 1  # Trainer would spread one process over every visible card.
        return self._arguments

    def model(self) -> Any:
        if self._arguments is None:
            self.arguments()  # ZeRO-3 loads a model partitioned only if these exist first.
        from autofit.programs.loading import load_model

        return load_model(self.workload, self.setup, copy.deepcopy(self.config), self.device.name)

    def trainer(self, **keywords: Any) -> Any:
        _ = self.device
        from transformers import Trainer, set_seed

        from autofit.programs.batches import Collator, WorstCase

        if clash := [name for name in ("args", "model_init") if name in keywords]:
            raise BadInput(
                f"trainer() makes its own {clash[0]}; pass the settings as keywords, or to find(args=...)"
            )
        if not self.setup.returns_logits and (
            readers := [name for name in _READS_LOGITS if keywords.get(name)]
        ):
            raise BadInput(
                f"{readers[0]} needs logits, which this recipe never holds; search with loss='standard'"
            )
        if keywords.get("compute_metrics"):
            keywords = {"prediction_loss_only": False, "eval_accumulation_steps": 1, **keywords}
            warnings.warn(
                "compute_metrics keeps every prediction in RAM, which is not in the fit", stacklevel=3
            )
        names = inspect.signature(Trainer.__init__).parameters
        parts = {name: keywords.pop(name) for name in list(keywords) if name in names}
        # The collator picks the model's inputs, and may need columns that the model does not take.
        arguments = self.arguments(**{"remove_unused_columns": False, **keywords})
        if not isinstance(parts.get("data_collator"), WorstCase):
            if parts.get("data_collator") is None:
                parts |= {
                    name: self._encoded(parts[name])
                    for name in ("train_dataset", "eval_dataset")
                    if name in parts
                }
            parts["data_collator"] = Collator(self.workload, self.config, parts.get("data_collator"))
        logging.getLogger("transformers.modeling_utils").addFilter(_is_not_about_the_mask)
        parts.setdefault("processing_class", self.processor)
        if "model" not in parts:
            set_seed(arguments.seed)  # Adapters and new heads start from random values.
            parts["model"] = self.model()
        return Trainer(args=arguments, **parts)

    def _encoded(self, data: Any) -> Any:
        from autofit.programs.dataset import prepare

        if data is None or self.workload.own is not None:
            return data
        return prepare(data, self.workload, self.config)


def _is_not_about_the_mask(record: logging.LogRecord) -> bool:
    """A causal model padded on the right needs no attention mask, whatever transformers advises."""
    return "strongly recommend passing in an `attention_mask`" not in record.getMessage()
