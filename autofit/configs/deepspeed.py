"""A user's DeepSpeed config: brought up to date, checked, and with "auto" for all that Trainer fills in."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from autofit.configs import read
from autofit.configs.values import Settings, by_key_name, checked, is_auto, is_on, shown, unknown_key
from autofit.errors import BadInput
from autofit.ranks import Ranks
from autofit.setup import Setup, differences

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
_KEYS: Readers = {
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

_RENAMED_ZERO_KEYS = {"stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save"}
_RENAMED_ZERO_KEYS |= {key.removeprefix("stage3_"): key for key in _ZERO if key.startswith("stage3_")}
_OFFLOAD_FLAGS = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "cpu_offload_params": "offload_param",
}

# Logging and bookkeeping. They are left out of the Setup, so that a dry run writes no logs.
_HARMLESS = frozenset(
    """
    steps_per_print wall_clock_breakdown memory_breakdown dump_state flops_profiler comms_logger timers
    tensorboard wandb comet csv_monitor log_level checkpoint dataloader_drop_last disable_allgather
    disable_python_gc autotuning fp16.opt_level zero_optimization.load_from_fp32_weights
    zero_optimization.log_trace_cache_warnings zero_optimization.enable_sanity_checks
    """.split()  # noqa: SIM905
)

# Values that turn a feature off although they are not zero.
_NEUTRAL_VALUES = (("zero_hpz_partition_size", 1), ("sequence_parallel_size", 1), ("mics_shard_size", -1))

MICRO, ACCUM, TOTAL = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"
# Each key that Trainer fills in, and the argument that it has to equal.
_ARGUMENTS = {
    MICRO: "per_device_train_batch_size",
    ACCUM: "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "fp16.enabled": "fp16",
    "bf16.enabled": "bf16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
}
_BETAS, _OLDER_PINNING = "optimizer.params.betas", "cpu_offload_use_pin_memory"
_ALSO_FILLED = (
    "scheduler.params.warmup_min_lr",
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_prefetch_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
)
_MARKS = {"zero_optimization", MICRO, "gradient_clipping", "steps_per_print", TOTAL}
_SECTIONS = {"fp16", "bf16", "bfloat16", "optimizer", "activation_checkpointing"}


def is_deepspeed(values: Mapping[str, Any]) -> bool:
    if "zero_optimization" in values:
        return True
    is_marked = values.keys() & _MARKS or any(isinstance(values.get(key), Mapping) for key in _SECTIONS)
    others = values.keys() - _KEYS.keys() - _HARMLESS - _SECTIONS
    plain = [key for key in others if not key.startswith(("_", "$")) and not isinstance(values[key], Mapping)]
    return bool(is_marked) and not plain


class DeepSpeedFile:
    def __init__(self, document: Mapping[str, Any], source: str, settings: Settings) -> None:
        self.source, self._settings = source, settings
        zero = document.get("zero_optimization")
        self._has_older_names = not isinstance(zero, Mapping) or bool(zero.keys() & _OFFLOAD_FLAGS.keys())
        # The values that were written out where Trainer would fill them in, by their dotted path.
        self._stated: dict[str, Any] = {}
        self.config = self._checked(self._renamed(by_key_name(document, source)), _KEYS, "")
        self.config |= dict.fromkeys((MICRO, ACCUM, TOTAL), "auto")
        if "type" not in self.config.get("optimizer", {"type": ""}):
            raise BadInput(f'{source}: optimizer has no type; add one, such as "type": "AdamW"')
        zero = self.config.get("zero_optimization", {})
        ratio = zero.get("offload_optimizer", {}).get("ratio", 1)
        if ratio > 1 or (ratio < 1 and zero.get("stage") != 3):
            raise BadInput(
                f"{source}: offload_optimizer.ratio is {ratio}; it must be 1, or from 0 to 1 at stage 3"
            )

    def arguments(self, given: Mapping[str, Any], ranks: Ranks) -> dict[str, Any]:
        """The TrainingArguments that this file decides. As Trainer does, it refuses those that differ."""
        stated = [(key, name, self._stated[key]) for key, name in _ARGUMENTS.items() if key in self._stated]
        if betas := self._stated.get(_BETAS):
            stated += [(_BETAS, "adam_beta1", betas[0]), (_BETAS, "adam_beta2", betas[1])]
        # The length of the schedule depends on the data, so only Trainer can compare it.
        if mismatches := [
            f"{path} is {shown(value)} but {name} is {shown(given[name])}"
            for path, name, value in stated
            if given.get(name, value) != value and not path.endswith("_num_steps")
        ]:
            raise BadInput(
                f"{self.source} contradicts the TrainingArguments or their defaults, which Trainer refuses: "
                f'{"; ".join(mismatches)}. Make them equal, or write "auto" in the DeepSpeed config'
            )
        arguments = {name: value for _, name, value in stated} | dict(given)
        if total := self._stated.get(TOTAL):
            largest = max(total // ranks.effective_batch(1, arguments.get(ACCUM) or 1), 1)
            micro = arguments.setdefault(_ARGUMENTS[MICRO], largest)
            accum = arguments.setdefault(ACCUM, ranks.grad_accum(total, micro))
            if total != ranks.effective_batch(micro, accum):
                raise BadInput(
                    f"{self.source}: {TOTAL} {total} is not micro-batch {micro} × accumulation {accum} × "
                    f'{ranks.data_parallel} GPU(s); change --gpus, or set {TOTAL} to "auto"'
                )
        return arguments

    def edits(self, old: Setup, new: Setup, ranks: Ranks) -> dict[tuple[str, ...], Any]:
        """What turns the file from one Setup's into another's, with the batch and the rates that it writes out."""
        differing = differences(old.deepspeed or {}, new.deepspeed or {})
        changes = {path: value for path, value in differing.items() if value is not None}
        others = {path: value for path, value in changes.items() if path[0] != "zero_optimization"}
        if changes != others and self._has_older_names:
            changes = {("zero_optimization",): new.zero, **others}
        batch = {MICRO: new.batch_size, ACCUM: new.grad_accum, TOTAL: ranks.effective_batch(*new.batch)}
        changes |= {(key,): value for key, value in batch.items() if self._stated.get(key, value) != value}
        if (rate := new.training.get("learning_rate")) and rate != old.training.get("learning_rate"):
            paths = [path for path in self._stated if _ARGUMENTS.get(path) == "learning_rate"]
            changes |= {tuple(path.split(".")): rate for path in paths}
        return changes

    def _section(self, value: object, path: str) -> dict[str, Any]:
        return by_key_name(checked(read.mapping, value, path, self.source), self.source)

    def _renamed(self, config: dict[str, Any]) -> dict[str, Any]:
        if "bfloat16" in config:
            config.setdefault("bf16", config.pop("bfloat16"))
        zero = config.get("zero_optimization")
        if zero is None:
            return config
        if isinstance(zero, bool):
            zero = {"stage": int(zero), "allgather_bucket_size": config.pop("allgather_size", None)}
        zero = self._section(zero, "zero_optimization")
        for old, new in _RENAMED_ZERO_KEYS.items():
            if old in zero:
                zero.setdefault(new, zero.pop(old))
        older = {
            key: checked(read.flag, zero.pop(key), f"zero_optimization.{key}", self.source)
            for key in (_OLDER_PINNING, *_OFFLOAD_FLAGS)
            if key in zero
        }
        for old, new in _OFFLOAD_FLAGS.items():
            if older.get(old):
                zero.setdefault(new, {"device": "cpu", "pin_memory": older.get(_OLDER_PINNING)})
        return config | {"zero_optimization": zero}

    def _checked(self, values: dict[str, Any], readers: Readers, prefix: str) -> dict[str, Any]:
        """The keys that are run, with their types. An "auto" that Trainer leaves is DeepSpeed's default."""
        result: dict[str, Any] = {}
        for key, value in values.items():
            path = prefix + key
            # Each optimizer and scheduler has parameters of its own.
            reader = readers.get(key, _as_number if prefix.endswith(".params.") else None)
            if isinstance(reader, Mapping):
                result[key] = self._checked(self._section(value, path), reader, f"{path}.")
            elif path == "activation_checkpointing":
                why = "transformers' models do not use DeepSpeed's; set gradient_checkpointing"
                self._settings.assumed[path] = why
            elif reader is None:
                is_harmless = path in _HARMLESS or key.startswith(("_", "$"))
                # bf16 scales no loss, and DeepSpeed passes over what was copied there from fp16.
                is_harmless |= prefix == "bf16." and ("scale" in key or "hysteresis" in key)
                if is_on(value) and not is_harmless and (key, value) not in _NEUTRAL_VALUES:
                    self._settings.unsupported[path] = unknown_key(key, readers)
            elif path in (*_ARGUMENTS, TOTAL, _BETAS) or (is_auto(value) and path in _ALSO_FILLED):
                result[key] = "auto"
                if not is_auto(value):
                    self._stated[path] = checked(reader, value, path, self.source)
            elif not is_auto(value):
                result[key] = checked(reader, value, path, self.source)
        return result


def _as_number(value: object) -> object:
    with suppress(ValueError):
        return read.whole_or_number(value)
    return value
