"""A program and a Setup made real on a backend: its TrainingArguments, its model and its Trainer."""

import copy
import dataclasses
import inspect
import logging
import os
import pkgutil
import warnings
from functools import cached_property, partial
from typing import Any

from autofit.backends import deepspeed_support, launch
from autofit.backends.base import Backend
from autofit.errors import BadInput, Unsupported
from autofit.programs.base import Program
from autofit.registry import registry
from autofit.setup import LOADING_ENV, Setup

# Renamed in transformers 5.x; an export from either side of that works on the other.
_RENAMED = {
    "activation_checkpointing": "gradient_checkpointing",
    "activation_checkpointing_kwargs": "gradient_checkpointing_kwargs",
}
_READS_LOGITS = ("compute_metrics", "compute_loss_func", "label_smoothing_factor")


class Run:
    def __init__(self, program: Program, setup: Setup, backend: Backend, theirs: Any = None) -> None:
        """`theirs` is the user's own TrainingArguments, of any subclass, for all that the Setup does not say."""
        self.program, self.setup, self.backend, self._theirs = program, setup, backend, theirs
        self._arguments: Any = None

    @cached_property
    def entered(self) -> Setup:
        """The Setup as it runs here. The environment, the allocator, its cap and the process group are set up once."""
        os.environ.update(LOADING_ENV | self.setup.env)
        setup = self.backend.enter(self.setup)
        deepspeed_support.activate(setup, self.backend.available_bytes)
        # An earlier Trainer in this process leaves this behind, and it would switch FSDP on for all.
        os.environ.pop("ACCELERATE_USE_FSDP", None)
        collectives = self.backend.collectives
        if collectives == "nccl" and (setup.fsdp or {}).get("cpu_offload"):
            collectives = "cpu:gloo,cuda:nccl"  # The norm of the gradients is summed in RAM.
        launch.join_group(collectives, even_alone=setup.deepspeed is not None or setup.fsdp is not None)
        return setup

    def arguments(self, **overrides: Any) -> Any:
        setup = self.entered
        kind = pkgutil.resolve_name(self.program.arguments_class)
        kind = type(self._theirs) if isinstance(self._theirs, kind) else kind
        known = {field.name for field in dataclasses.fields(kind) if field.init}
        if unknown := sorted(overrides.keys() - known):
            raise BadInput(f"neither Trainer nor TrainingArguments takes {', '.join(unknown)}")
        keywords = {
            key if key in known else _RENAMED.get(key, key): value
            for key, value in {**self.program.default_arguments, **setup.training}.items()
        }
        if gone := sorted(keywords.keys() - known):
            if not self.backend.computes:
                raise Unsupported(f"the installed TrainingArguments has no {', '.join(gone)}")
            warnings.warn(f"the installed transformers has no {', '.join(gone)}; left out", stacklevel=2)
        keywords = {key: value for key, value in keywords.items() if key in known}
        keywords = (
            copy.deepcopy({**self._their_keywords(known), **keywords, "deepspeed": setup.deepspeed})
            | overrides
        )
        logging.getLogger("transformers.training_args").addFilter(_is_not_about_fsdp1)
        # Kept: transformers knows of ZeRO-3 only while the arguments are alive.
        self._arguments = kind(**keywords)
        if self._arguments.n_gpu > 1:
            self._arguments._n_gpu = 1  # Trainer would spread one process over every visible card.
        return self._arguments

    def _their_keywords(self, names: set[str]) -> dict[str, Any]:
        if self._theirs is None:
            return {}
        names = {name for name in names if hasattr(self._theirs, name)}
        keywords = {name: getattr(self._theirs, name) for name in names - {*_RENAMED, *_RENAMED.values()}}
        if "model_init_kwargs" in keywords:  # TRL loads a model that it is given by name with these.
            from transformers import BitsAndBytesConfig

            loading = dict(self.setup.model)
            if quantization := loading.get("quantization_config"):
                loading["quantization_config"] = BitsAndBytesConfig(**quantization)
            if keywords["model_init_kwargs"] or loading != {"dtype": "float32"}:
                keywords["model_init_kwargs"] = {**(keywords["model_init_kwargs"] or {}), **loading}
        return keywords

    def model(self) -> Any:
        if self._arguments is None:
            self.arguments()  # ZeRO-3 loads a model partitioned only if these exist first.
        from autofit.programs import frameworks
        from autofit.programs.loading import adapt

        model = self.program.load(self.entered, self.backend)
        self.backend.loaded(model)
        frameworks.after_loading(model, self.entered)
        model = adapt(model, self.entered)
        frameworks.after_adapters(model, self.entered, self.backend.computes)
        if self.setup.shards_while_loading:
            from autofit.programs.sharding import shard

            shard(model, self.entered, self.backend.device)
        return self.program.for_trainer(model, self.backend)

    def trainer(self, *, collated: bool = False, **keywords: Any) -> Any:
        """With `collated`, the datasets and the collator are used as they are."""
        _ = self.entered
        from transformers import Trainer, set_seed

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
        if not collated:
            collator = parts.get("data_collator")
            for name in ("train_dataset", "eval_dataset") if collator is None else ():
                # An empty tuple holds the place of samples that are held out later.
                if parts.get(name) is not None and not (isinstance(parts[name], tuple) and not parts[name]):
                    parts[name] = self.program.dataset(parts[name], held_out=name == "eval_dataset")
            parts["data_collator"] = partial(self.program.collate, collator=collator)
        logging.getLogger("transformers.modeling_utils").addFilter(_is_not_about_the_mask)
        if "processing_class" not in parts and self.backend.computes:
            parts["processing_class"] = self.program.processor
        if "model" not in parts:
            set_seed(arguments.seed)  # Adapters and new heads start from random values.
            parts["model"] = self.model()
        return self._attached(self.program.trainer(self.entered, self.backend, args=arguments, **parts))

    def _attached(self, trainer: Any) -> Any:
        from autofit.programs import frameworks

        frameworks.attach(trainer, self.entered)
        if self.setup.shards_while_loading:
            from autofit.programs.sharded_trainer import attach

            attach(trainer)
        for name, strategy in registry().strategies.items():
            if name in self.setup.hooks:
                strategy.attach(self.setup.hooks[name], trainer)
        return trainer


def _is_not_about_the_mask(record: logging.LogRecord) -> bool:
    """A causal model padded on the right needs no attention mask, whatever transformers advises."""
    return "strongly recommend passing in an `attention_mask`" not in record.getMessage()


def _is_not_about_fsdp1(record: logging.LogRecord) -> bool:
    """FSDP2 does not gather a layer again for its checkpoint, whatever transformers warns."""
    return "introduces a redundant AllGather" not in record.getMessage()
