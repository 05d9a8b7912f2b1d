"""DeepSpeed's config keys: the type of each that is run, their older names, and the harmless ones."""

from collections.abc import Mapping
from typing import TypeAlias

from autofit.configs import read

Readers: TypeAlias = Mapping[str, "read.Reader | Readers"]


def _stage(value: object) -> int:
    if str(value).strip().removesuffix(".0") not in ("0", "1", "2", "3"):
        raise ValueError("0, 1, 2 or 3")
    return read.whole(value)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value.strip()


def _betas(value: object) -> list[float]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("two numbers, such as [0.9, 0.999]")
    return [read.number(beta) for beta in value]


_OFFLOAD = {"device": read.one_of("none", "cpu", "nvme"), "nvme_path": _text, "buffer_count": read.whole}
_ZERO: Readers = {
    "stage": _stage,
    "reduce_bucket_size": read.count,
    "offload_optimizer": {
        **_OFFLOAD,
        **read.each(read.flag, "pin_memory pipeline_read pipeline_write fast_init"),
        **read.each(read.number, "ratio cpuadam_cores_perc"),
    },
    "offload_param": {**_OFFLOAD, "pin_memory": read.flag, **read.each(read.whole, "buffer_size max_in_cpu")},
    "leaf_module": read.mapping,
    **read.each(
        read.whole,
        """allgather_bucket_size sub_group_size stage3_prefetch_bucket_size stage3_max_live_parameters
        stage3_param_persistence_threshold stage3_model_persistence_threshold stage3_max_reuse_distance
        stage3_module_granularity_threshold""",
    ),
    **read.each(
        read.flag,
        """contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions
        overlap_comm compute_grad_norm retain_gpu_grad_partition_until_step elastic_checkpoint legacy_stage1
        stage3_gather_16bit_weights_on_model_save stage3_use_all_reduce_for_fetch_params parameter_alignment
        stage3_allgather_sequential ignore_unused_parameters round_robin_gradients memory_efficient_linear
        pipeline_loading_checkpoint override_module_apply save_muon_momentum_buffer_in_memory""",
    ),
}
_OPTIMIZER = {**read.each(read.number, "lr eps weight_decay"), "betas": _betas}
KEYS: Readers = {
    **read.each(read.count, "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"),
    **read.each(read.number, "gradient_clipping gradient_predivide_factor"),
    **read.each(read.flag, "prescale_gradients zero_allow_untested_optimizer zero_force_ds_cpu_optimizer"),
    "zero_optimization": _ZERO,
    "fp16": {
        **read.each(read.flag, "enabled auto_cast consecutive_hysteresis fp16_master_weights_and_grads"),
        **read.each(read.whole, "initial_scale_power loss_scale_window hysteresis"),
        **read.each(read.number, "loss_scale min_loss_scale"),
    },
    "bf16": {
        **read.each(read.flag, "enabled check_grad_overflow immediate_grad_update"),
        **read.each(read.flag, "bf16_master_weights_and_grads bf16_optimizer_states"),
    },
    "optimizer": {"type": read.identifier, "params": _OPTIMIZER, "legacy_fusion": read.flag},
    "scheduler": {"type": read.identifier, "params": read.each(read.number, "warmup_min_lr warmup_max_lr")},
    "communication_data_type": _text,
    "data_types": read.each(_text, "grad_accum_dtype param_dtype buffer_dtype")
    | {"keep_in_fp32_modules": read.as_given},
    "aio": read.mapping,
}

RENAMED_ZERO_KEYS = {"stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save"}
RENAMED_ZERO_KEYS |= {key.removeprefix("stage3_"): key for key in _ZERO if key.startswith("stage3_")}
OFFLOAD_FLAGS = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "cpu_offload_params": "offload_param",
}

# Logging and bookkeeping. They are left out of the Setup, so that a dry run writes no logs.
HARMLESS = frozenset(
    """
    steps_per_print wall_clock_breakdown memory_breakdown dump_state flops_profiler comms_logger timers
    tensorboard wandb comet csv_monitor log_level checkpoint dataloader_drop_last disable_allgather
    disable_python_gc autotuning fp16.opt_level zero_optimization.load_from_fp32_weights
    zero_optimization.log_trace_cache_warnings zero_optimization.enable_sanity_checks
    """.split()  # noqa: SIM905
)

# Values that turn a feature off although they are not zero.
NEUTRAL_VALUES = (("zero_hpz_partition_size", 1), ("sequence_parallel_size", 1), ("mics_shard_size", -1))
