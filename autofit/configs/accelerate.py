"""The YAML file that `accelerate config` writes: how many processes run, and how they share the model."""

from collections.abc import Mapping
from typing import Any

from autofit.configs import read, trainer
from autofit.configs.values import Settings, by_key_name, is_on, patterns

_HARMLESS = patterns(
    """compute_environment debug downcast_bf16 enable_cpu_affinity gpu_ids machine_rank main_* rdzv_* same_network
    tpu_* use_cpu ipex_config mpirun_config deepspeed_* zero3_init_flag"""
)
_KINDS = ("no", "false", "multi_gpu", "multi_cpu", "deepspeed", "fsdp")


def is_launcher(values: Mapping[str, Any]) -> bool:
    return bool(values.keys() & {"compute_environment", "distributed_type"})


class AccelerateFile:
    def __init__(self, values: Mapping[str, Any], source: str, unsupported: dict[str, str]) -> None:
        settings = Settings(unsupported=unsupported)
        settings.add(by_key_name(values, source), source)
        # YAML reads a bare NO as false.
        kind = str(settings.take(read.as_given, "distributed_type") or "no").lower()
        if kind not in _KINDS:
            unsupported["distributed_type"] = f"autofit cannot run {kind.upper()}"
        self.processes = settings.take(read.count, "num_processes")
        self.machines = settings.take(read.count, "num_machines")
        self.precision = settings.take(read.one_of("no", "false", "fp16", "bf16", "fp8"), "mixed_precision")
        if self.precision == "fp8":
            unsupported["mixed_precision"] = "autofit cannot run fp8"
        fsdp = settings.take(read.mapping, "fsdp_config") or {}
        deepspeed = settings.take(read.mapping, "deepspeed_config") or {}
        dynamo = settings.take(read.mapping, "dynamo_config") or {}
        self.arguments = trainer.fsdp(fsdp, version=1) if kind == "fsdp" else {}
        if is_on(backend := dynamo.get("dynamo_backend")):
            self.arguments |= {"torch_compile": True, "torch_compile_backend": str(backend).lower()}
        # The DeepSpeed config that accelerate makes of its keys, or the path of one.
        self.deepspeed: dict[str, Any] | str | None = None
        if kind == "deepspeed":
            settings.add(by_key_name(deepspeed, source), source)
            self.deepspeed = settings.take(str, "deepspeed_config_file") or _deepspeed(settings)
        settings.take_matching(_HARMLESS)
        settings.refuse_the_rest()

    def over(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Trainer takes the launcher's precision only where it has none of its own."""
        if self.precision in ("fp16", "bf16") and not (arguments.get("fp16") or arguments.get("bf16")):
            arguments = {**arguments, self.precision: True}
        return {**arguments, **self.arguments}


def _deepspeed(settings: Settings) -> dict[str, Any]:
    stage = settings.take(read.as_given, "zero_stage")
    zero = {
        "stage": 2 if stage is None else stage,
        "stage3_gather_16bit_weights_on_model_save": bool(settings.take(read.flag, "zero3_save_16bit_model")),
    }
    for name in ("offload_optimizer", "offload_param"):
        zero[name] = {
            "device": settings.take(read.word, f"{name}_device") or "none",
            "nvme_path": settings.take(str, f"{name}_nvme_path"),
        }
    if settings.take(read.flag, "zero3_init_flag") is False and str(stage) == "3":
        settings.unsupported["zero3_init_flag"] = "without it every rank loads the whole model first"
    others = settings.take_each(read.each(read.as_given, "gradient_accumulation_steps gradient_clipping"))
    return {"zero_optimization": zero, **others}
