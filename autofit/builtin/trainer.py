"""A Trainer whose update does not depend on how the effective batch is split."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer

from autofit.builtin.base import Batch, Trainable
from autofit.devices.base import Device
from autofit.samples.sampling import Shuffled
from autofit.setup import Setup

# From here on, the list that torch shuffles takes megabytes.
_MANY_SAMPLES = 50_000


class WeightedTrainer(Trainer):  # type: ignore[misc]
    """Weighs each micro-batch's mean loss by its share of the step's labels, over all ranks.

    Trainer leaves that to any model that takes keyword arguments, and many, such as BERT, take them and do not.
    """

    def __init__(self, count_scored: Callable[[Any], Any], **keywords: Any) -> None:
        super().__init__(**keywords)
        self._count_scored = count_scored
        self._mean_count: Any = None
        if self.compute_loss_func is None:
            self.model_accepts_loss_kwargs = False

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        sampler = super()._get_train_sampler(train_dataset)
        if type(sampler) is not torch.utils.data.RandomSampler or len(sampler) < _MANY_SAMPLES:
            return sampler
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return Shuffled(len(sampler), seed, lambda: int(self.state.epoch or 0))

    @classmethod
    def of(cls, trainable: Trainable, setup: Setup, device: Device, **parts: Any) -> Any:
        return cls(trainable.count_scored, **parts)

    def cached_bytes(self, batch: Batch) -> int:
        """What a step holds for each of its micro-batches, beyond the batch itself."""
        return 0

    def between_passes(self) -> None:
        """A step that passes over all its micro-batches first calls this after each, so that train.py can stop there."""

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        counts = [self._count_scored(batch) for batch in batches]
        self._mean_count = None
        if self.compute_loss_func is None and counts and counts[0] is not None:
            self._mean_count = self.accelerator.gather(
                torch.stack(counts).sum().to(self.args.device)
            ).float().mean() / len(counts)
        return batches, count

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **keywords: Any) -> Any:
        if return_outputs or self._mean_count is None or not model.training:
            return super().compute_loss(model, inputs, return_outputs, **keywords)
        weight = self._count_scored(inputs) / self._mean_count.clamp(min=1e-9)
        return super().compute_loss(model, inputs, **keywords) * weight
