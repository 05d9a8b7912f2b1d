"""A trainable and a Setup made real on a device: its TrainingArguments, its model and its Trainer."""

import copy
import dataclasses
import inspect
import logging
import os
import pkgutil
import warnings
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from autofit.builtin.base import Trainable
from autofit.devices.base import Device
from autofit.errors import BadInput, Unsupported
from autofit.inject import apply
from autofit.plugin import Strategy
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
        apply.start(setup, self.device.collectives, self.device.available_bytes)
        return setup

    def arguments(self, **overrides: Any) -> Any:
        _ = self.entered
        kind = self._arguments_class()
        # Kept: transformers knows of ZeRO-3 only while the arguments are alive.
        self._arguments = make_arguments(kind, self._keywords(kind), overrides)
        return self._arguments

    def _arguments_class(self) -> Any:
        return pkgutil.resolve_name(self.trainable.arguments_class)

    def _keywords(self, kind: Any) -> dict[str, Any]:
        keywords, gone = keywords_for(kind, self.entered, self.trainable.default_arguments)
        if gone and not self.device.computes:
            raise Unsupported(f"the installed TrainingArguments has no {', '.join(gone)}")
        if gone:
            warnings.warn(f"the installed transformers has no {', '.join(gone)}; left out", stacklevel=2)
        return keywords

    def model(self) -> Any:
        if self._arguments is None:
            self.arguments()  # ZeRO-3 loads a model partitioned only if these exist first.
        model = self.trainable.load(self.entered, self.device)
        self.device.loaded(model)
        model = adapted(
            model, self.entered, installed(self.setup.hooks), self.device.name, self.device.computes
        )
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


def keywords_for(kind: Any, setup: Setup, defaults: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The Setup's keywords as this class of arguments spells them, and the names that it lacks."""
    known = fields_of(kind)
    keywords = {
        next(filter(known.__contains__, apply.spellings(key)), key): value
        for key, value in {**defaults, **setup.training, "deepspeed": setup.deepspeed}.items()
    }
    return {key: value for key, value in keywords.items() if key in known}, sorted(keywords.keys() - known)


def make_arguments(kind: Any, keywords: Mapping[str, Any], overrides: Mapping[str, Any]) -> Any:
    known = fields_of(kind)
    overrides = {
        next(filter(known.__contains__, apply.spellings(key)), key): value for key, value in overrides.items()
    }
    if unknown := sorted(overrides.keys() - known):
        raise BadInput(f"neither Trainer nor {kind.__name__} takes {', '.join(unknown)}")
    # An earlier Trainer in this process, or a config of accelerate's, would decide these in the recipe's place.
    for name in ("USE_FSDP", "USE_DEEPSPEED", "MIXED_PRECISION", "GRADIENT_ACCUMULATION_STEPS"):
        os.environ.pop(f"ACCELERATE_{name}", None)
    logging.getLogger("transformers.training_args").addFilter(_is_not_about_fsdp1)
    arguments = kind(**copy.deepcopy(dict(keywords)) | overrides)
    if arguments.n_gpu > 1:
        arguments._n_gpu = 1  # Trainer would put a batch on every card in sight.
    return arguments


def adapted(model: Any, setup: Setup, strategies: Mapping[str, Strategy], device: str, computes: bool) -> Any:
    """A loaded model with its adapters and its hooks, and sharded."""
    from autofit.inject.sharding import shard
    from autofit.models import frameworks

    if setup.framework:
        frameworks.after_loading(model, setup)
    model = apply.add_adapters(model, setup)
    apply.prepare(model, setup, strategies)
    if setup.framework:
        frameworks.after_adapters(model, setup, computes)
    if setup.shards_while_loading:
        shard(model, setup, device)
    return model


def fields_of(kind: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(kind) if field.init}


def _is_not_about_the_mask(record: logging.LogRecord) -> bool:
    """A causal model padded on the right needs no attention mask, whatever transformers advises."""
    return "strongly recommend passing in an `attention_mask`" not in record.getMessage()


def _is_not_about_fsdp1(record: logging.LogRecord) -> bool:
    """FSDP2 does not gather a layer again for its checkpoint, whatever transformers warns."""
    return "introduces a redundant AllGather" not in record.getMessage()
