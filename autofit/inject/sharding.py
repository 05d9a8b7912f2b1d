"""Load a model under FSDP2 so that no rank ever holds more than its own share and one layer.

accelerate would load all of it into RAM, on the first rank or, for 4-bit weights, on every one. Here each rank
reads a tensor at a time, keeps its rows of it, and leaves a placeholder of the whole shape for PEFT to look at.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from autofit.hooks.upstream import replace, wrap
from autofit.setup import Setup


def layers(model: Any) -> list[Any]:
    """The repeated layers that share no weight. Each is gathered as a whole."""
    named = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    uses, found = _uses(model), dict[str, Any]()
    for path, module in model.named_modules():
        is_layer = type(module).__name__ in named or any(
            kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__
        )
        if is_layer and path.rpartition(".")[2].isdigit() and not path.startswith(tuple(found)):
            found[f"{path}."] = module
    return [layer for layer in found.values() if all(uses[id(weight)] == 1 for weight in layer.parameters())]


def _uses(model: Any) -> Counter[int]:
    return Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))


def shard_keeper(model: Any, setup: Setup, random: bool = False) -> Callable[[Any, Any], None]:
    """A function for each weight as it is loaded, with its module. It cuts the layers' matrices down to this rank's."""
    inside = {id(module) for layer in layers(model) for module in layer.modules()}
    in_ram = (setup.fsdp or {}).get("cpu_offload")

    def keep(module: Any, weight: Any) -> None:
        if id(module) not in inside or not isinstance(weight, torch.nn.Parameter) or weight.dim() < 2:
            return
        shard = _own_rows(weight.data).to("cpu" if in_ram else weight.device, copy=True)
        if random and not hasattr(weight, "bnb_quantized"):
            shard.normal_(std=0.02)
        vars(weight).update(shard=shard, _is_hf_initialized=True)
        # Not a number, so that a model which is used without being sharded does not seem to work.
        blank = weight.data.new_full((), torch.nan if weight.is_floating_point() else 0)
        weight.data = blank.expand(weight.shape)

    return keep


def _own_rows(whole: torch.Tensor) -> torch.Tensor:
    rows = -(-len(whole) // torch.distributed.get_world_size())
    return whole[rows * torch.distributed.get_rank() :][:rows]


@contextmanager
def keeping_shards(setup: Setup) -> Iterator[None]:
    """Around from_pretrained."""
    keepers: dict[int, Callable[[Any, Any], None]] = {}

    def set_weight(original: Any, model: Any, name: str, *args: Any, **kwargs: Any) -> None:
        original(model, name, *args, **kwargs)
        if id(model) not in keepers:
            keepers[id(model)] = shard_keeper(model, setup)
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if not getattr(weight := getattr(module, attribute, None), "is_meta", True):
            keepers[id(model)](module, weight)

    # Its threads would read far ahead, and with accelerate's variable only the first rank would read at all.
    env = {"HF_DEACTIVATE_ASYNC_LOAD": "1", "FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}
    with ExitStack() as stack, mock.patch.dict(os.environ, env):
        wrap("transformers.core_model_loading:set_param_for_module", set_weight, stack)
        replace("transformers.modeling_utils:caching_allocator_warmup", lambda *_: None, stack)
        yield


def shard(model: Any, setup: Setup, device: str) -> None:
    """Hand each layer to FSDP, and then the rest. The output layer stays with the rest, for losses that read it."""
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    config, dtype = setup.fsdp or {}, setup.mixed_dtype and getattr(torch, setup.mixed_dtype)
    keywords: dict[str, Any] = {
        "mesh": init_device_mesh(torch.device(device).type, (torch.distributed.get_world_size(),)),
        "mp_policy": fsdp.MixedPrecisionPolicy(param_dtype=dtype or None),
    }
    if config.get("cpu_offload") and device != "cpu":
        keywords["offload_policy"] = fsdp.CPUOffloadPolicy(config.get("cpu_offload_pin_memory", True))
    units = layers(model)
    first = next((module for module in model.modules() if isinstance(module, torch.nn.Embedding)), None)
    is_text = getattr(model, "main_input_name", None) == "input_ids"  # Other models have none to ask for.
    if is_text and first and first is model.get_input_embeddings() and _uses(model)[id(first.weight)] == 1:
        units.append(first)
    for unit in units:
        weights = list(unit.parameters())
        for weight in weights:
            if (own := vars(weight).pop("shard", None)) is not None:
                weight.data = weight.data.new_empty(weight.shape)
                _own_rows(weight.data).copy_(own)
                del own
        fsdp.fully_shard(unit, reshard_after_forward=config.get("reshard_after_forward", True), **keywords)
        for weight in weights:
            weight.data = weight.data.new_empty(0)
    fsdp.fully_shard(model, **keywords)
