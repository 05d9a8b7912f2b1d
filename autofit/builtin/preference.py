"""TRL's DPOTrainer, on a model that is loaded and samples that are encoded already."""

from contextlib import ExitStack, nullcontext
from typing import Any

import transformers
from datasets import Dataset
from trl import DPOTrainer

from autofit.builtin.base import Trainable
from autofit.builtin.trainer import WeightedTrainer
from autofit.devices.base import Device
from autofit.hooks.upstream import lookup, replace
from autofit.inject.sharding import shard
from autofit.setup import Setup
from autofit.tasks.tokens import pad_id

lookup("trl:DPOTrainer._prepare_dataset")


class PreferenceTrainer(WeightedTrainer, DPOTrainer):  # type: ignore[misc]
    # Whether it keeps to what TRL's own does with memory.
    is_stock = False

    @classmethod
    def of(cls, trainable: Trainable, setup: Setup, device: Device, **parts: Any) -> Any:
        # Under LoRA the reference is the model without its adapter.
        reference = None if setup.peft else trainable.load(setup, device).requires_grad_(False)
        if reference is not None and setup.shards_while_loading:
            shard(reference, setup, device.name)
        rows, tokenizer = parts.pop("train_dataset", None), parts.pop("processing_class", None)
        trainer = cls(
            trainable.count_scored,
            ref_model=reference,
            # It looks at a first row, and insists on a tokenizer.
            train_dataset=Dataset.from_dict({"input_ids": [[0]]}),
            processing_class=tokenizer or _padding_only(pad_id(trainable.config)),
            **parts,
        )
        trainer.train_dataset, trainer.processing_class = rows, tokenizer
        trainer.is_stock = setup.stock
        if (
            not (setup.stock or trainable.workload.adapter)
            and setup.peft
            and "ref" in trainer.model.peft_config
        ):
            trainer.model.delete_adapter("ref")  # TRL's copy of an adapter that does nothing yet.
        return trainer

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        # TRL turns checkpointing off for the reference, and then on again for every layer and with no offload.
        with ExitStack() as stack:
            if not self.is_stock:
                replace(
                    "trl.trainer.dpo_trainer:disable_gradient_checkpointing", lambda *_: nullcontext(), stack
                )
            return super().compute_loss(*args, **kwargs)

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset

    def _send_telemetry(self) -> None:
        """A search would report each of its trials."""

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """TRL's would go in every checkpoint, and takes its data for a `datasets.Dataset`."""


def _padding_only(padding: int) -> Any:
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"<pad>": padding}, unk_token="<pad>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
