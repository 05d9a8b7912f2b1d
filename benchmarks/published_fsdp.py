"""FSDP as the published runs set it up: Trainer's arguments, and the wrapping of their plain loops."""

from typing import Any

import torch
from scores import Row
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from autofit.inject.sharding import layers

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def training_arguments(row: Row) -> Row:
    given = row["fsdp"]
    config = {"version": int(row["sharding"][-1]), "cpu_offload": given.get("cpu_offload", False)}
    if row["sharding"] == "fsdp2":
        config["reshard_after_forward"] = _reshards(given)
        # autofit's own wrapping keeps the output layer with the root, as FSDP1 did. Liger's loss reads it there.
        config["shard_while_loading"] = "stands_for" in given and "liger" in row
    else:
        config |= {
            "reshard_after_forward": given.get("strategy", "FULL_SHARD"),
            "backward_prefetch": given.get("backward_prefetch", "BACKWARD_PRE"),
            "use_orig_params": given.get("use_orig_params", False),
            "sync_module_states": False,  # It changes no peak, and only one rank runs.
        }
    accumulation = {"gradient_accumulation_kwargs": {"sync_each_batch": syncs_each_batch(row)}}
    return {"fsdp": True, "fsdp_config": config, "accelerator_config": accumulation}


def _reshards(given: Row) -> bool:
    return given.get("reshard_after_forward", given.get("strategy", "FULL_SHARD") == "FULL_SHARD")


def syncs_each_batch(row: Row) -> bool:
    return row["fsdp"].get("sync") == "every micro-step"


def wrapped(model: Any, row: Row, device: str) -> Any:
    given = row["fsdp"]
    types = {name: _DTYPES.get(given.get(name)) for name in ("param_dtype", "reduce_dtype")}
    if row["sharding"] == "fsdp1":
        from peft.utils.other import fsdp_auto_wrap_policy

        by_layer = ModuleWrapPolicy({type(layer) for layer in layers(model)})
        return fsdp.FullyShardedDataParallel(
            model,
            sharding_strategy=fsdp.ShardingStrategy[given.get("strategy", "FULL_SHARD")],
            cpu_offload=fsdp.CPUOffload(given.get("cpu_offload", False)),
            auto_wrap_policy=fsdp_auto_wrap_policy(model) if row.get("lora") else by_layer,
            mixed_precision=fsdp.MixedPrecision(**types),
            use_orig_params=given.get("use_orig_params", False),
            device_id=torch.device(device),
        )
    keywords = {
        "mesh": init_device_mesh(torch.device(device).type, (row["gpu_count"],)),
        "mp_policy": fsdp.MixedPrecisionPolicy(**types),
        "offload_policy": fsdp.CPUOffloadPolicy() if given.get("cpu_offload") else fsdp.OffloadPolicy(),
    }
    for layer in layers(model):
        fsdp.fully_shard(layer, reshard_after_forward=_reshards(given), **keywords)
    return fsdp.fully_shard(model, **keywords)
