"""Load the transformers model that a Setup describes."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from autofit.devices.base import Device
from autofit.errors import BadInput
from autofit.inject import apply, sharding
from autofit.models import quantization
from autofit.setup import Setup, Workload
from autofit.sizes import GIB
from autofit.tasks import get_task

_HEAD_SETTINGS = {"num_labels", "label2id", "id2label", "problem_type"}
# A task may add a few tensors to the model's body, as a pooler is 2 of a one-layer BERT's 23.
_MOST_NEW_SHARE = 0.2


def load_model(workload: Workload, setup: Setup, config: Any, device: Device) -> Any:
    quantization.refuse_the_unsized(workload, config, setup, device.budget.card)
    partitioned = setup.zero.get("stage") == 3
    apply.before_loading()
    # accelerate's own FSDP moves a layer at a time to the card. Only quantising needs the card sooner.
    stays_in_ram = setup.fsdp is not None and not setup.shards_while_loading
    place = "cpu" if stays_in_ram and "quantization_config" not in setup.model else device.name
    # A virtual card's checkpoints are blank, so every model has one there.
    if device.loads_checkpoints and (workload.has_weights or not device.computes):
        with sharding.keeping_shards(setup) if setup.shards_while_loading else nullcontext():
            model, report = _from_pretrained(workload, setup, config, None if partitioned else place)
        if device.computes:
            _refuse_other_weights(workload, model, report)
        return model
    if partitioned:
        return from_config(workload, setup, config)
    is_fp8 = quantization.method(config) == "fp8"
    model = skeleton(workload, setup, config)
    if (card := device.budget.card) and place != "cpu" and not setup.shards_while_loading:
        # from_pretrained takes one block of the model's size, and frees it for the weights to land in.
        size = sum(
            tensor.numel() * _bits(tensor) / 8 if _bits(tensor) else tensor.nbytes
            for tensor in set(model.state_dict(keep_vars=True).values())
        )
        torch.empty(int(min(size, card.memory_bytes - 1.2 * GIB)), dtype=torch.uint8, device=device.name)
    keep = sharding.shard_keeper(model, setup, device.computes) if setup.shards_while_loading else None
    materialise(model, torch.device(place), keep)
    if is_fp8:  # Dequantising a matrix holds its bytes and two fp32 copies.
        linear = (part for part in model.base_model.modules() if apply.is_linear(part))
        largest = max((part.weight.numel() for part in linear), default=0)
        torch.empty(9 * largest, dtype=torch.uint8, device=device.name)
    if device.computes:
        model.initialize_weights()
    return model


def _from_pretrained(workload: Workload, setup: Setup, config: Any, device: str | None) -> Any:
    """The model, and the report of its loading. With no device, ZeRO-3 places the weights."""
    keywords = apply.loading_keywords(setup.model, {"ignore_mismatched_sizes": bool(workload.overrides)})
    settings = quantization.bitsandbytes_settings(config, setup)
    if quantization.stored(config):
        config.quantization_config = quantization.for_loading(config, setup)
        keywords.pop("quantization_config", None)
    if device is not None and (device != "cpu" or settings):
        keywords["device_map"] = {"": device}  # Straight onto the card, with no whole copy in RAM.
    source = str(Path(workload.model).parent) if os.path.isfile(workload.model) else workload.model  # noqa: PTH113
    keywords.update(config=config, revision=workload.revision, trust_remote_code=workload.trust_remote_code)
    with _initialising_only_new_modules() if device is None or setup.shards_while_loading else nullcontext():
        return auto_class(workload, config).from_pretrained(source, output_loading_info=True, **keywords)


def _refuse_other_weights(workload: Workload, model: Any, report: dict[str, Any]) -> None:
    """from_pretrained gives random values to whatever the files lack. That is meant only after `--set`."""
    if workload.overrides.keys() - _HEAD_SETTINGS:
        return
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    body = {name for name, _ in model.named_parameters() if name.startswith(prefix)}
    random = body & {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if len(random) > _MOST_NEW_SHARE * len(body):
        raise BadInput(
            f"the weights in {workload.model} do not match its config: {len(random)} of {len(body)} tensors would be random, "
            f"such as {min(random)}; put that model's own weights there"
        )


def _initialising_only_new_modules() -> AbstractContextManager[Any]:
    """from_pretrained initialises loaded modules too, and Whisper's code for that fails on empty shards."""
    initialise = transformers.PreTrainedModel.initialize_weights

    def skipping(model: Any) -> None:
        for module in model.modules():
            loaded = [getattr(weight, "_is_hf_initialized", False) for weight in module.parameters()]
            if loaded and all(loaded) and next(module.buffers(), None) is None:
                module._is_hf_initialized = True
        initialise(model)

    return mock.patch.object(transformers.PreTrainedModel, "initialize_weights", skipping)


def auto_class(workload: Workload, config: Any) -> Any:
    return getattr(transformers, get_task(workload.task).auto_class_for(config))


def from_config(workload: Workload, setup: Setup, config: Any) -> Any:
    keywords = {key: value for key, value in setup.model.items() if key != "quantization_config"}
    keywords["dtype"] = getattr(torch, keywords.get("dtype", "float32"))
    if quantization.stored(config):
        config = quantization.without(copy.deepcopy(config))
    keywords["trust_remote_code"] = workload.trust_remote_code
    return auto_class(workload, config).from_config(config, **keywords)


def skeleton(workload: Workload, setup: Setup, config: Any) -> Any:
    """The model on the meta device, with the layers and types that from_pretrained would give it."""
    with torch.device("meta"):
        model = from_config(workload, setup, config)
    kept = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if setup.model.get("dtype") == "float16":
        kept |= set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, parameter in model.named_parameters() if kept else ():
        if any(f".{part}." in f".{name}." for part in kept):
            parameter.data = parameter.data.float()
    if keywords := quantization.bitsandbytes_settings(config, setup):
        from transformers.quantizers import AutoHfQuantizer

        settings = transformers.BitsAndBytesConfig(**keywords)
        model.hf_quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=False)
        model.hf_quantizer.preprocess_model(model, device_map={"": "cpu"})
        model.hf_quantizer.postprocess_model(model)
    return model


def materialise(model: Any, device: torch.device, loaded: Callable[[Any, Any], None] | None = None) -> None:
    """Give a skeleton's tensors memory on the device, quantising one layer at a time as loading does."""
    made: dict[int, tuple[Any, torch.nn.Parameter]] = {}  # Tied weights stay tied.
    dtype = model.config.dtype
    for module, name, old in list(_parameters(model)):
        if id(old) not in made:
            if _bits(old):
                values = torch.empty(old.shape, dtype=dtype, device=device).normal_(std=0.02)
                new = _quantised(old, values)
                module._is_hf_initialized = new._is_hf_initialized = True
            else:
                own_dtype = dtype if _bits(getattr(module, "weight", None)) else old.dtype
                values = torch.zeros(old.shape, dtype=own_dtype, device=device)
                new = torch.nn.Parameter(values, requires_grad=old.requires_grad)
            del values
            if loaded is not None:
                loaded(module, new)
            made[id(old)] = old, new
        module._parameters[name] = made[id(old)][1]
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[name] = torch.zeros(buffer.shape, dtype=buffer.dtype, device=device)
        for name, value in vars(module).items():  # Such as Llama 4's rotary table, which is no buffer.
            if type(value) is torch.Tensor and value.is_meta:
                vars(module)[name] = torch.zeros(value.shape, dtype=value.dtype, device=device)


def _bits(weight: Any) -> int:
    """The width that bitsandbytes gives a weight; 0 for any other."""
    return 4 if hasattr(weight, "bnb_quantized") else 8 if hasattr(weight, "SCB") else 0


def _quantised(like: Any, values: torch.Tensor) -> Any:
    if _bits(like) == 4:
        return type(like)(values, requires_grad=False, **vars(like)).to(values.device)
    from bitsandbytes.functional import int8_vectorwise_quant

    rows, scales, _ = int8_vectorwise_quant(values.half())
    return type(like)(rows, requires_grad=False, CB=rows, SCB=scales)


def _parameters(model: Any) -> Iterator[tuple[Any, str, Any]]:
    """In the order of their names, as from_pretrained loads them. It decides where the holes are."""
    for _, module in sorted(model.named_modules(), key=lambda named: _natural_order(named[0])):
        for name, parameter in sorted(module._parameters.items()):
            if parameter is not None:
                yield module, name, parameter


def _natural_order(path: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in path.split(".")]
