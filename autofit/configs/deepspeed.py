"""A user's DeepSpeed config: brought up to date, checked, and with "auto" for all that Trainer fills in."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from autofit.configs import deepspeed_keys as known
from autofit.configs import read
from autofit.configs.values import Settings, by_key_name, checked, is_auto, is_on, shown, unknown_key
from autofit.errors import BadInput
from autofit.ranks import Ranks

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
    others = values.keys() - known.KEYS.keys() - known.HARMLESS - _SECTIONS
    plain = [key for key in others if not key.startswith(("_", "$")) and not isinstance(values[key], Mapping)]
    return bool(is_marked) and not plain


class DeepSpeedFile:
    def __init__(self, document: Mapping[str, Any], source: str, settings: Settings) -> None:
        self.source, self._settings = source, settings
        # The values that were written out where Trainer would fill them in, by their dotted path.
        self._stated: dict[str, Any] = {}
        self.config = self._checked(self._renamed(by_key_name(document, source)), known.KEYS, "")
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

    def stated_batch(self, micro: int, accum: int, ranks: Ranks) -> dict[tuple[str, ...], int]:
        """The batch keys that are written out, and that this batch changes."""
        values = {MICRO: micro, ACCUM: accum, TOTAL: ranks.effective_batch(micro, accum)}
        return {(key,): value for key, value in values.items() if self._stated.get(key, value) != value}

    def stated_rate(self, rate: float) -> dict[tuple[str, ...], float]:
        """The learning rates that are written out, each with this one."""
        paths = [path for path in self._stated if _ARGUMENTS.get(path) == "learning_rate"]
        return {tuple(path.split(".")): rate for path in paths}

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
        for old, new in known.RENAMED_ZERO_KEYS.items():
            if old in zero:
                zero.setdefault(new, zero.pop(old))
        older = {
            key: checked(read.flag, zero.pop(key), f"zero_optimization.{key}", self.source)
            for key in (_OLDER_PINNING, *known.OFFLOAD_FLAGS)
            if key in zero
        }
        for old, new in known.OFFLOAD_FLAGS.items():
            if older.get(old):
                zero.setdefault(new, {"device": "cpu", "pin_memory": older.get(_OLDER_PINNING)})
        return config | {"zero_optimization": zero}

    def _checked(self, values: dict[str, Any], readers: known.Readers, prefix: str) -> dict[str, Any]:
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
                is_harmless = path in known.HARMLESS or key.startswith(("_", "$"))
                if is_on(value) and not is_harmless and (key, value) not in known.NEUTRAL_VALUES:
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
