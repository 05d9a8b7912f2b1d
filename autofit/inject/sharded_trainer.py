"""Let a Trainer train, save and resume a model that `sharding` has loaded.

accelerate would gather the optimizer's state and the frozen weights in the first rank's RAM. Here each rank saves
its own shards, and only what trains is gathered, for the copy that from_pretrained can load.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from autofit.errors import BadInput
from autofit.hooks.upstream import replace

# Trainer knows a sharded checkpoint by these folders.
_WEIGHTS, _OPTIMIZER = "pytorch_model_fsdp_0", "optimizer_0"


def attach(trainer: Any) -> None:
    if not trainer.is_fsdp_enabled:  # On a CPU accelerate would take DDP in its place.
        state = trainer.accelerator.state
        state.distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
        trainer.is_fsdp_enabled = True
    trainer.accelerator.get_state_dict = partial(_gathered, trainer.args.should_save)
    trainer.train = update_wrapper(partial(_train, trainer.train), trainer.train)


def _train(train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for function in (save_fsdp_model, load_fsdp_model, save_fsdp_optimizer, load_fsdp_optimizer):
            replace(f"transformers.trainer:{function.__name__}", function, stack)
        return train(*args, **kwargs)


def _changing(model: Any) -> dict[str, Any]:
    """The weights that train, and the buffers. Evaluation leaves some gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    tensors = model.state_dict(keep_vars=True)
    frozen = {
        name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad
    }
    return {name: tensor for name, tensor in tensors.items() if name not in frozen}


@torch.no_grad()
def _gathered(keeps: bool, model: Any, *_: Any, **__: Any) -> dict[str, torch.Tensor]:
    tensors = _changing(model)
    if not hasattr(model, "peft_config"):
        tensors = model.state_dict(keep_vars=True)
    whole: dict[int, torch.Tensor | None] = {}  # Tied weights stay tied.
    for tensor in tensors.values():
        if id(tensor) not in whole:
            gathered = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            whole[id(tensor)] = gathered.cpu() if keeps else None
            del gathered
    return {name: kept for name, tensor in tensors.items() if (kept := whole[id(tensor)]) is not None}


def _local(value: Any) -> Any:
    return value.to_local().detach() if isinstance(value, DTensor) else value


def _file(checkpoint: str, folder: str) -> Path:
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    return Path(checkpoint, folder, f"rank-{rank}-of-{ranks}.pt")


def _write(value: Any, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"shards": value}, file)
    torch.distributed.barrier()  # The first rank goes on to mark the checkpoint as complete.


def _read(file: Path) -> Any:
    if not file.is_file():
        raise BadInput(f"{file} is missing: a sharded run resumes on as many devices as it was saved from")
    return torch.load(file, map_location="cpu", mmap=True, weights_only=True)["shards"]


def save_fsdp_model(plugin: Any, accelerator: Any, model: Any, checkpoint: str, **_: Any) -> None:
    _write({name: _local(tensor) for name, tensor in _changing(model).items()}, _file(checkpoint, _WEIGHTS))


@torch.no_grad()
def load_fsdp_model(plugin: Any, accelerator: Any, model: Any, checkpoint: str, **_: Any) -> Any:
    saved = _read(_file(checkpoint, _WEIGHTS))
    for name, tensor in _changing(model).items():
        _local(tensor).copy_(saved[name])
    return model.load_state_dict({}, strict=False)._replace(missing_keys=[])


def save_fsdp_optimizer(plugin: Any, accelerator: Any, optimizer: Any, model: Any, checkpoint: str) -> None:
    saved = optimizer.state_dict()
    saved["state"] = {
        index: {name: _local(value) for name, value in state.items()}
        for index, state in saved["state"].items()
    }
    _write(saved, _file(checkpoint, _OPTIMIZER))


@torch.no_grad()
def load_fsdp_optimizer(
    plugin: Any, accelerator: Any, optimizer: Any, model: Any, checkpoint: str, **_: Any
) -> None:
    saved = _read(_file(checkpoint, _OPTIMIZER))
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for index, state in saved["state"].items():
        for name in state.keys() - {"step"}:
            own, state[name] = state[name], torch.empty_like(weights[index])
            _local(state[name]).copy_(own)
    optimizer.load_state_dict(saved)
