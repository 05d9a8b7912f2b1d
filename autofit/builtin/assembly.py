"""A trainable and a Setup made real on a device: its TrainingArguments, its model and its Trainer."""

import copy
import dataclasses
import inspect
import logging
import os
import pkgutil
import warnings
from functools import cached_property, partial
from typing import Any

from autofit.builtin.base import Trainable
from autofit.devices.base import Device
from autofit.errors import BadInput, Unsupported
from autofit.inject import apply
from autofit.registry import installed
from autofit.setup import LOADING_ENV, Setup


class Assembly:
    def __init__(self, trainable: Trainable, setup: Setup, device: Device) -> None:
        self.trainable, self.setup, self.device = trainable, setup, device
        self._arguments: Any = None

    @cached_property
    def entered(self) -> Setup:
        """The Setup as it runs here. The environment, the allocator, its cap and the process group are set up once."""
        os.environ.update(LOADING_ENV | self.setup.env)
        setup = self.device.enter(self.setup)
        # An earlier Trainer in this process leaves this behind, and it would switch FSDP on for all.
        os.environ.pop("ACCELERATE_USE_FSDP", None)
        apply.start(setup, self.device.collectives, self.device.available_bytes)
        return setup

    def arguments(self, **overrides: Any) -> Any:
        _ = self.entered
        kind = self._arguments_class()
        if unknown := sorted(overrides.keys() - fields_of(kind)):
            raise BadInput(f"neither Trainer nor TrainingArguments takes {', '.join(unknown)}")
        keywords = copy.deepcopy(self._keywords(kind)) | overrides
        logging.getLogger("transformers.training_args").addFilter(_is_not_about_fsdp1)
        # Kept: transformers knows of ZeRO-3 only while the arguments are alive.
        self._arguments = kind(**keywords)
        if self._arguments.n_gpu > 1:
            self._arguments._n_gpu = 1  # Trainer would spread one process over every visible card.
        return self._arguments

    def _arguments_class(self) -> Any:
        return pkgutil.resolve_name(self.trainable.arguments_class)

    def _keywords(self, kind: Any) -> dict[str, Any]:
        known = fields_of(kind)
        keywords = {
            next(filter(known.__contains__, apply.spellings(key)), key): value
            for key, value in {**self.trainable.default_arguments, **self.entered.training}.items()
        }
        if gone := sorted(keywords.keys() - known):
            if not self.device.computes:
                raise Unsupported(f"the installed TrainingArguments has no {', '.join(gone)}")
            warnings.warn(f"the installed transformers has no {', '.join(gone)}; left out", stacklevel=2)
        return {key: value for key, value in keywords.items() if key in known} | {
            "deepspeed": self.entered.deepspeed
        }

    def model(self) -> Any:
        if self._arguments is None:
            self.arguments()  # ZeRO-3 loads a model partitioned only if these exist first.
        from autofit.inject.sharding import shard
        from autofit.models import frameworks

        model = self.trainable.load(self.entered, self.device)
        self.device.loaded(model)
        frameworks.after_loading(model, self.entered)
        model = apply.add_adapters(model, self.entered)
        apply.prepare(model, self.entered, installed(self.setup.hooks))
        frameworks.after_adapters(model, self.entered, self.device.computes)
        if self.setup.shards_while_loading:
            shard(model, self.entered, self.device.name)
        return self.trainable.for_trainer(model, self.device)

    def trainer(self, *, collated: bool = False, **keywords: Any) -> Any:
        """With `collated`, the datasets and the collator are used as they are."""
        _ = self.entered
        from transformers import Trainer, set_seed

        from autofit.models import frameworks

        if clash := [name for name in ("args", "model_init") if name in keywords]:
            raise BadInput(
                f"trainer() makes its own {clash[0]}; pass the settings as keywords, or to find(args=...)"
            )
        names = inspect.signature(Trainer.__init__).parameters
        parts = {name: keywords.pop(name) for name in list(keywords) if name in names}
        # The collator picks the model's inputs, and may need columns that the model does not take.
        arguments = self.arguments(**{"remove_unused_columns": False, **keywords})
        if not collated:
            collator = parts.get("data_collator")
            for name in ("train_dataset", "eval_dataset") if collator is None else ():
                # An empty tuple holds the place of samples that are held out later.
                if parts.get(name) is not None and not (isinstance(parts[name], tuple) and not parts[name]):
                    parts[name] = self.trainable.dataset(parts[name], held_out=name == "eval_dataset")
            parts["data_collator"] = partial(self.trainable.collate, collator=collator)
        logging.getLogger("transformers.modeling_utils").addFilter(_is_not_about_the_mask)
        if "processing_class" not in parts and self.device.computes:
            parts["processing_class"] = self.trainable.processor
        if "model" not in parts:
            set_seed(arguments.seed)  # Adapters and new heads start from random values.
            parts["model"] = self.model()
        trainer = self._trainer_of(args=arguments, **parts)
        frameworks.attach(trainer, self.entered)
        apply.attach(trainer, self.entered, installed(self.setup.hooks))
        return trainer

    def _trainer_of(self, **parts: Any) -> Any:
        return self.trainable.trainer(self.entered, self.device, **parts)


def fields_of(kind: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(kind) if field.init}


def _is_not_about_the_mask(record: logging.LogRecord) -> bool:
    """A causal model padded on the right needs no attention mask, whatever transformers advises."""
    return "strongly recommend passing in an `attention_mask`" not in record.getMessage()


def _is_not_about_fsdp1(record: logging.LogRecord) -> bool:
    """FSDP2 does not gather a layer again for its checkpoint, whatever transformers warns."""
    return "introduces a redundant AllGather" not in record.getMessage()
