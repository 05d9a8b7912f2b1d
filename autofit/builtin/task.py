"""A transformers model on one of the built-in tasks."""

import copy
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from autofit.builtin import describe
from autofit.builtin.base import Batch, Trainable
from autofit.builtin.task_choice import require_same_task
from autofit.data.labels import Classes
from autofit.description import Description
from autofit.devices.base import Device
from autofit.inject import apply, one_row
from autofit.job import Job
from autofit.models import adapter, language, loading, quantization
from autofit.models.config import load_config
from autofit.registry import installed
from autofit.setup import Setup, Workload
from autofit.tasks import Task, get_task
from autofit.tasks.base import model_classes
from autofit.tasks.tokens import IGNORED

# The batches that a user's collator makes for these are used as they are.
UNCUT_TASKS = ("dpo", "embedding", "image-text")
_INPUT_KEYS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_TARGET_KEYS = ("labels", "decoder_input_ids", "decoder_attention_mask")


class TrainableTask(Trainable):
    # Those of the training data. The head follows them until the model is loaded.
    _classes: Classes | None = None
    _is_loaded = False

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        if workload.task:  # It is settled by `describe`.
            self.trainer_class, self.arguments_class = self.task.trainer, self.task.arguments_class
            self.default_arguments = self.task.default_arguments
            describe.require_library(self.task)

    @cached_property
    def task(self) -> Task:
        return get_task(self.workload.task)

    @cached_property
    def config(self) -> Any:
        return load_config(self.workload)

    @cached_property
    def processor(self) -> Any:
        from autofit.models.processor import load_processor

        return load_processor(self.workload)

    def describe(self, job: Job, data: Any) -> Description:
        description = describe.describe_task(job, self.workload, data)
        workload = description.workload
        config = load_config(workload)
        auto_class, _ = model_classes(get_task(workload.task).auto_classes, config)
        changes = _config_changes(workload, config)
        return description.replace(workload=workload.replace(auto_class=auto_class, config_changes=changes))

    def load(self, setup: Setup, device: Device) -> Any:
        self._is_loaded = True
        with apply.while_loading(setup, installed(setup.hooks)):
            model = loading.load_model(self.workload, setup, copy.deepcopy(self.config), device)
        if device.computes and self.task.has_target:
            language.prompt_model(model, self.processor, self.workload)
        return model

    def for_trainer(self, model: Any, device: Device) -> Any:
        if self.workload.adapter and device.computes:
            adapter.load_weights(model, self.workload.adapter)
        return model

    def worst_batch(self, size: int) -> Batch:
        rows = [self.task.sample(self.config, self.workload, index) for index in range(size)]
        batch = self.task.collate(rows, self.config, self.workload)
        if self.task.peft_task == "CAUSAL_LM":
            # As from a stock collator, where every row after the first is a token short.
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
            for name, fill in (("attention_mask", 0), ("completion_mask", 0), ("labels", IGNORED)):
                if name in batch:
                    batch[name][1:, -1] = fill
        return batch

    def dataset(self, data: Any, *, held_out: bool = False, most: int | None = None) -> Any:
        from autofit.samples.dataset import Samples, samples_of
        from autofit.samples.reading import Reading
        from autofit.samples.sizing import retrained_for

        if isinstance(data, Samples) and most is None:
            return data
        reading = Reading(
            data, self.workload, self.config, held_out=held_out, classes=self._classes if held_out else None
        )
        require_same_task(self.workload, reading.table)
        reading.processor = self.processor
        if self.task.new_head and not held_out and not self.task.is_encoded(reading.table.examples):
            self._classes = reading.classes
            if self._classes is not None and not self._is_loaded:
                self.workload = reading.workload = retrained_for(self._classes, self.workload, self.config)
                self.config = reading.config = load_config(self.workload)
        if self.task.peft_task == "SEQ_CLS" and getattr(self.processor, "pad_token_id", None) is not None:
            # A decoder classifies from the last token that is no padding, and Trainer tells it the tokenizer's.
            self.config.get_text_config().pad_token_id = self.processor.pad_token_id
        return samples_of(reading, most)

    def count_scored(self, batch: Batch) -> Any:
        return self.task.count_scored(dict(batch))

    def collate(self, rows: Any, collator: Callable[[Any], Any] | None) -> Batch:
        if collator is None:
            return self.task.collate(rows, self.config, self.workload)
        batch = dict(collator(rows))
        if self.task.name in UNCUT_TASKS:
            _warn("makes the batches as it likes; they may take more memory than the fit's")
            return batch
        if "input_ids" in batch and len(batch["input_ids"]) != len(rows):
            _warn("packs several samples into one row, which the fit did not; it may take more memory")
            return batch
        return self._without_mask(self._cut(batch))

    def _cut(self, batch: dict[str, Any]) -> dict[str, Any]:
        workload = self.workload
        caps = dict.fromkeys(_INPUT_KEYS, workload.seq_len) if "input_ids" in batch else {}
        if caps or workload.target_len:
            caps |= dict.fromkeys(_TARGET_KEYS, workload.target_len or workload.seq_len)
        if self.task.new_head and not self.task.labels_tokens:
            caps.pop("labels", None)
        for key, cap in caps.items():
            value = batch.get(key)
            if isinstance(value, torch.Tensor) and value.dim() == 2 and value.shape[1] > cap:
                _warn(f"gives samples longer than the {cap} tokens that were fitted; they are cut to that")
                batch[key] = value[:, :cap].contiguous()
        return batch

    def _without_mask(self, batch: dict[str, Any]) -> dict[str, Any]:
        """A causal model is faster with no mask, and a batch of one row was fitted with none."""
        mask = batch.get("attention_mask")
        if self.task.peft_task != "CAUSAL_LM" or not isinstance(mask, torch.Tensor):
            return batch
        if one_row.is_needless(mask, batch):
            del batch["attention_mask"]
        elif len(mask) == 1 or mask.dim() != 2:
            _warn("passes an attention mask, which the fit did not; it takes more memory at long lengths")
        return batch

    def missing_weights(self, checkpoint: Path, saved: Mapping[str, list[int]], setup: Setup) -> list[str]:
        """On the meta device where it can be, so that a model which only fits partitioned is checked too."""
        if setup.peft is None:
            keywords = {"trust_remote_code": self.workload.trust_remote_code, "output_loading_info": True}
            _, report = loading.auto_class(self.workload, self.config).from_pretrained(checkpoint, **keywords)
            return list(report["missing_keys"])
        import peft

        base = loading.skeleton(self.workload, Setup(), self.config)
        model = peft.get_peft_model(base, peft.PeftConfig.from_pretrained(str(checkpoint)))
        wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        return [name for name, tensor in wanted.items() if saved.get(name) != list(tensor.shape)]


def _config_changes(workload: Workload, config: Any) -> dict[str, Any]:
    """The keywords with which from_pretrained would make this config of the model's own."""
    own = load_config(workload.replace(overrides={}, task=""))
    if hasattr(text := own.get_text_config(), "use_cache"):
        text.use_cache = True
    changes = _differing(own, config)
    if quantization.stored(config):
        changes["quantization_config"] = quantization.for_loading(config, Setup())
    return changes


def _differing(old: Any, new: Any) -> dict[str, Any]:
    """The names of the classes are left to the script, which makes the labels."""
    before = old.to_dict()
    found = {
        key: _differing(getattr(old, key), getattr(new, key)) if key in new.sub_configs else value
        for key, value in new.to_dict().items()
        if value != before.get(key) and key not in ("id2label", "label2id")
    }
    return found | ({"num_labels": new.num_labels} if new.num_labels != old.num_labels else {})


def _warn(what: str) -> None:
    warnings.warn(f"Your data_collator {what}.", stacklevel=2)
