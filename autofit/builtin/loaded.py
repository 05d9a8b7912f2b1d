"""A transformers model that the user has loaded, on one of the built-in tasks. It is never loaded by its name."""

import gc
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from autofit.builtin.task import TrainableTask
from autofit.description import Description
from autofit.devices.base import Device
from autofit.devices.fake.device import Fake
from autofit.errors import BadInput
from autofit.hardware.budget import Budget
from autofit.inject import in_place
from autofit.inject.facts import describe_weights
from autofit.inject.loss_only import base_of
from autofit.job import Job
from autofit.models import language, loading, quantization
from autofit.models.adapter import trainable_config
from autofit.models.config import load_config
from autofit.models.loaded import ADAPTED
from autofit.models.pretrained import first_place
from autofit.setup import Setup

# What `load_config` settles for a task.
_FOR_THE_TASK = ("use_cache", "pad_token_id", "decoder_start_token_id")
_OWN_TRAINER = "build your Trainer with it, and pass that"


class TrainableLoaded(TrainableTask):
    def _model(self, device: Device) -> Any:
        assert self.workload.builder is not None
        return self.workload.builder.build(device.name, device.computes)

    def describe(self, job: Job, data: Any) -> Description:
        """As for its config, and then corrected by the model itself."""
        described = super().describe(job, data)
        workload, facts, notes = described.workload, described.facts, list(described.notes)
        config = load_config(workload)
        usual = loading.skeleton(workload, Setup(), quantization.without(config))
        with Fake(Budget()) as device:
            device.enter(Setup())
            model = self._model(device)
        if not isinstance(base := base_of(model), type(usual)):
            raise BadInput(
                f"{workload.task} trains a {type(usual).__name__}, and this is a {type(base).__name__}; "
                f"load it with {loading.auto_class(workload, config).__name__}, or {_OWN_TRAINER}"
            )
        _name_classes(base.config, config)
        adapter, trains = (
            _adapter_of(model),
            {name: one.requires_grad for name, one in model.named_parameters()},
        )
        frozen = [
            name for name, one in usual.named_parameters() if one.requires_grad and not trains.get(name, True)
        ]
        # Where nothing trains yet, or the weights are quantised, the model waits for adapters.
        is_partly_frozen = (
            bool(frozen) and any(trains.values()) and not (adapter or facts.quantization_config)
        )
        if is_partly_frozen:
            notes.append(
                f"{len(frozen)} of the model's {len(trains)} tensors are frozen. Only the others train, unless method= asks for adapters."
            )
        own, lists = describe_weights(model), _layer_lists(model, facts.layers)
        patterns = [
            {tuple(one.requires_grad for one in layer.parameters()) for layer in layers} for layers in lists
        ]
        facts = facts.replace(
            is_loaded=True,
            is_partly_frozen=is_partly_frozen,
            is_frozen=not any(trains.values()),
            adapter=adapter,
            parameters=own.parameters,
            largest_tensor=own.largest_tensor,
            dimensions=tuple(sorted({*facts.dimensions, *own.dimensions})),
            coarse_depths=facts.coarse_depths if {len(found) for found in patterns} == {1} else (),
        )
        return described.replace(facts=facts, notes=notes)

    def load(self, setup: Setup, device: Device) -> Any:
        self._is_loaded = True
        quantization.refuse_the_unsized(self.workload, self.config, setup, device.budget.card)
        model = self._model(device)
        base, text = base_of(model), self.config.get_text_config()
        layers, depth = (
            getattr(one.get_text_config(), "num_hidden_layers", None) for one in (base.config, text)
        )
        if depth != layers:  # A coarse estimate runs a few of its layers.
            for layer_list in _layer_lists(model, layers):
                del layer_list[depth:]
            gc.collect()
        for own, settled in ((base.config, self.config), (base.config.get_text_config(), text)):
            vars(own).update(
                {name: getattr(settled, name) for name in _FOR_THE_TASK if hasattr(settled, name)}
            )
        _name_classes(base.config, self.config)
        in_place.as_if_loaded_with(model, setup.model)
        model.to(first_place(setup, device.name))
        if device.computes and self.task.has_target:
            language.prompt_model(base, self.processor, self.workload)
        self._before = in_place.Before(model)
        return model

    def for_trainer(self, model: Any, device: Device) -> Any:
        base = base_of(model)
        self._before.record_on_model(model)
        if base is not model:
            vars(base)[ADAPTED] = model
        return model

    def missing_weights(self, checkpoint: Path, saved: Mapping[str, list[int]], setup: Setup) -> list[str]:
        """A class of the user's own may have other weights than its config says, so only its own are asked for."""
        if setup.peft is not None:
            return []
        with Fake(Budget()) as device:
            device.enter(Setup())
            kind = type(self._model(device))
        keywords = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        return list(kind.from_pretrained(checkpoint, **keywords)[1]["missing_keys"])


def _layer_lists(model: Any, layers: int | None) -> list[Any]:
    return [one for one in model.modules() if isinstance(one, torch.nn.ModuleList) and len(one) == layers]


def _name_classes(own: Any, settled: Any) -> None:
    """The head stays, and takes the names of the data's classes."""
    if settled.num_labels > own.num_labels or (settled.num_labels == 1) != (own.num_labels == 1):
        raise BadInput(
            f"the data needs a head of {settled.num_labels} outputs, and this model's has {own.num_labels}; "
            f"load it with num_labels={settled.num_labels}"
        )
    if not settled.id2label.items() <= own.id2label.items():
        own.id2label = own.id2label | settled.id2label
        own.label2id = {name: number for number, name in own.id2label.items()}


def _adapter_of(model: Any) -> dict[str, Any] | None:
    if not (configs := getattr(model, "peft_config", None)):
        return None
    config = (
        configs[getattr(model, "active_adapter", None)] if len(configs) > 1 else next(iter(configs.values()))
    )
    if config.peft_type != "LORA":
        raise BadInput(
            f"this model has a {config.peft_type.value} adapter, and autofit's own Trainer goes on only from LoRA; {_OWN_TRAINER}"
        )
    if not any(weight.requires_grad for weight in model.parameters()):
        raise BadInput("this model's adapter is frozen; load it with is_trainable=True")
    values = {
        name: sorted(value) if isinstance(value, set) else value for name, value in config.to_dict().items()
    }
    return trainable_config(values)
