"""Load the transformers model that a Setup describes."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from autofit.blocks import is_expert_stack
from autofit.devices.base import Device
from autofit.hub import restore_hub_id
from autofit.inject import apply, sharding
from autofit.models import quantization
from autofit.models.pretrained import first_place, pretrained_of
from autofit.setup import Setup, Workload
from autofit.sizes import GIB


def load_model(workload: Workload, setup: Setup, config: Any, device: Device) -> Any:
    quantization.refuse_the_unsized(workload, config, setup, device.budget.card)
    apply.before_loading()
    # A virtual card's checkpoints are blank, so every model has one there.
    if device.loads_checkpoints and (workload.has_weights or not device.computes):
        return pretrained_of(workload).load(setup, config, device.name, has_values=device.computes)
    if setup.zero.get("stage") == 3:
        restore_hub_id(model := from_config(workload, setup, config), workload.model, workload.revision)
        return model
    is_fp8, place = quantization.method(config) == "fp8", first_place(setup, device.name)
    model = skeleton(workload, setup, config)
    restore_hub_id(model, workload.model, workload.revision)
    if (card := device.budget.card) and place != "cpu" and setup.warms_up and not setup.shards_while_loading:
        # from_pretrained takes one block of the model's size, and frees it for the weights to land in.
        size = sum(
            tensor.numel() * _bits(tensor) / 8 if _bits(tensor) else tensor.nbytes
            for tensor in set(model.state_dict(keep_vars=True).values())
        )
        torch.empty(int(min(size, card.memory_bytes - 1.2 * GIB)), dtype=torch.uint8, device=device.name)
    keep = sharding.shard_keeper(model, setup, device.computes) if setup.shards_while_loading else None
    materialise(model, torch.device(place), keep, joins_experts=not setup.warms_up)
    if is_fp8:  # Dequantising a matrix holds its bytes and two fp32 copies.
        linear = (part for part in model.base_model.modules() if apply.is_linear(part))
        largest = max((part.weight.numel() for part in linear), default=0)
        torch.empty(9 * largest, dtype=torch.uint8, device=device.name)
    if device.computes:
        model.initialize_weights()
    return model


def auto_class(workload: Workload, config: Any) -> Any:
    return pretrained_of(workload).auto_class(config)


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


def materialise(
    model: Any,
    device: torch.device,
    loaded: Callable[[Any, Any], None] | None = None,
    joins_experts: bool = False,
) -> None:
    """Give a skeleton's tensors memory on the device, quantising one layer at a time as loading does.

    Joining experts counts only where they then shrink. Otherwise it happens in the room of later weights.
    """
    made: dict[int, tuple[Any, torch.nn.Parameter]] = {}  # Tied weights stay tied.
    dtype, pieces = model.config.dtype, list[torch.Tensor]()
    for module, name, old in list(_parameters(model)):
        if id(old) not in made:
            if _bits(old):
                values = torch.empty(old.shape, dtype=dtype, device=device).normal_(std=0.02)
                new = _quantised(old, values)
                module._is_hf_initialized = new._is_hf_initialized = True
            else:
                own_dtype = dtype if _bits(getattr(module, "weight", None)) else old.dtype
                values = torch.zeros(old.shape, dtype=own_dtype, device=device)
                if is_expert_stack(module, values):  # They may be quantised before the model is initialised.
                    values.normal_(std=0.02)
                    # from_pretrained reads each expert's matrices, stacks them, and joins the stacks.
                    pieces += [torch.empty_like(values) for _ in range(2 * joins_experts)]
                # from_pretrained also lets those train that the model froze, such as Whisper's positions.
                new = torch.nn.Parameter(values, requires_grad=own_dtype.is_floating_point)
            del values
            if loaded is not None:
                loaded(module, new)
            module.register_parameter(name, new)  # As from_pretrained does, so that hooks see it.
            made[id(old)] = old, getattr(module, name)
            del new
            pieces.clear()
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
