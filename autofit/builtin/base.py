"""What trains. A built-in task and a user's own nn.Module have this interface."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from autofit.description import Description
from autofit.devices.base import Device
from autofit.errors import BadInput
from autofit.job import Job
from autofit.setup import OWN_TASK, Setup, Workload

Batch = Mapping[str, Any]


class Trainable(ABC):
    # A transformers config, and a tokenizer or a processor, where the trainable has them.
    config: Any = None
    processor: Any = None
    trainer_class = "autofit.builtin.trainer:WeightedTrainer"
    arguments_class = "transformers:TrainingArguments"
    # What the arguments are unless the Setup sets them.
    default_arguments: Mapping[str, Any] = {}

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    @abstractmethod
    def describe(self, job: Job, data: Any) -> Description:
        """Settle the task and the lengths, and gather the facts that strategies ask for."""

    @abstractmethod
    def load(self, setup: Setup, device: Device) -> Any:
        """The model on the device's device, before its adapters and hooks."""

    def for_trainer(self, model: Any, device: Device) -> Any:
        """The adapted model as Trainer gets it."""
        return model

    def trainer(self, setup: Setup, device: Device, **parts: Any) -> Any:
        """The Trainer of these parts: the model, the arguments, the data and so on."""
        return pkgutil.resolve_name(self.trainer_class).of(self, setup, device, **parts)

    @abstractmethod
    def worst_batch(self, size: int) -> Batch:
        """The batch of this size that takes the most memory."""

    @abstractmethod
    def collate(self, rows: Any, collator: Callable[[Any], Any] | None) -> Batch:
        """Rows as a batch, by the user's collator where there is one."""

    def dataset(self, data: Any, *, held_out: bool = False, most: int | None = None) -> Any:
        """The user's data as rows that `collate` takes. Data for evaluation is `held_out`, and comes second."""
        return data

    def count_scored(self, batch: Batch) -> Any:
        """How many terms the batch's loss is the mean of. None where that is not known."""
        return None

    @abstractmethod
    def missing_weights(self, checkpoint: Path, saved: Mapping[str, list[int]], setup: Setup) -> list[str]:
        """The weights that a user who loads this checkpoint would not get. `saved` has its tensors' shapes."""


def require_builder(workload: Workload) -> None:
    if workload.in_memory and workload.builder is None:
        raise BadInput(
            "this export is for a model that was in memory, which is not stored; pass it again in Python, "
            "as in autofit.load(folder, model), or give the folder that you have saved it in"
        )
    if workload.task == OWN_TASK and workload.builder and workload.builder.batch is None:
        raise BadInput(
            "a model of your own needs batch=, a function of batch size and length that returns its inputs"
        )
    if workload.task == OWN_TASK and workload.builder is None:
        raise BadInput(
            f"this export is for a model built by {workload.model}(), which is not stored; "
            "pass it again in Python, as in autofit.load(folder, build, batch=...)"
        )


def trainable_of(workload: Workload) -> Trainable:
    require_builder(workload)
    path = "module:TrainableModule" if workload.task == OWN_TASK else "task:TrainableTask"
    if workload.in_memory:
        path = "loaded:TrainableLoaded"
    trainable: Trainable = pkgutil.resolve_name(f"autofit.builtin.{path}")(workload)
    return trainable
