"""A user's DeepSpeed config: brought up to date, checked, and completed as Trainer would complete it."""

import difflib
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from autofit.errors import BadInput
from autofit.formats import deepspeed_keys as known
from autofit.formats.trainer import DEFAULTS
from autofit.formats.values import (
    by_key_name,
    checked,
    flag,
    is_auto,
    is_on,
    mapping,
    number,
    shown,
    whole,
)

_MICRO, _ACCUM, _TOTAL = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"
# The length of training depends on the data and has no effect on memory.
_ASSUMED_STEPS = 1000


class DeepSpeedFile:
    """One config, under today's key names and with "auto" still in it."""

    def __init__(self, document: Mapping[str, Any], source: str) -> None:
        self.source = source
        self.unaccounted: list[str] = []
        self.config = self._checked(self._renamed(by_key_name(document, source)), known.KEYS, "")
        self._check_features()

    def arguments(self, world_size: int) -> dict[str, Any]:
        """The TrainingArguments that this file decides when it stands alone."""
        micro, accum, total = (self._given(key) for key in (_MICRO, _ACCUM, _TOTAL))
        if total:
            micro = micro or max(total // (world_size * (accum or 1)), 1)
            accum = accum or max(total // (world_size * micro), 1)
            if total != micro * accum * world_size:
                raise BadInput(
                    f"{self.source}: {_TOTAL} {total} is not micro-batch {micro} × accumulation {accum} × "
                    f'{world_size} GPU(s); change --gpus, or set {_TOTAL} to "auto"'
                )
        arguments = {
            "per_device_train_batch_size": micro,
            "gradient_accumulation_steps": accum,
            "fp16": self._given("fp16.enabled") if "fp16" in self.config else False,
            "bf16": self._given("bf16.enabled") if "bf16" in self.config else False,
            "max_grad_norm": self._given("gradient_clipping"),
        }
        return {key: value for key, value in arguments.items() if value is not None}

    def check_against(self, given: Mapping[str, Any], world_size: int) -> None:
        """Refuses what Trainer refuses: a value here that differs from its TrainingArguments."""
        arguments = DEFAULTS | dict(given)
        mismatches = [
            f"{path} is {shown(self._given(path))} but {name} is {shown(value)}"
            + (" by default" if name in DEFAULTS and name not in given else "")
            for path, (name, value) in _from_trainer(arguments, world_size).items()
            if value is not None and self._given(path) not in (None, value)
        ]
        if mismatches:
            raise BadInput(
                f"{self.source} contradicts the TrainingArguments, which Trainer refuses: "
                f'{"; ".join(mismatches)}. Make them equal, or write "auto" in the DeepSpeed config'
            )

    def completed(
        self, arguments: Mapping[str, Any], hidden_size: int | None, world_size: int
    ) -> dict[str, Any]:
        """The config for `deepspeed.initialize`."""
        values = {path: value for path, (_, value) in _from_trainer(arguments, world_size).items()}
        steps = values["scheduler.params.total_num_steps"] or _ASSUMED_STEPS
        values["scheduler.params.total_num_steps"] = steps
        values["scheduler.params.warmup_num_steps"] = _warmup_steps(arguments, steps)
        values["scheduler.params.warmup_min_lr"] = 0
        config = _filled(self.config, values | self._from_hidden_size(hidden_size), "")
        config |= {key: values[key] for key in (_MICRO, _ACCUM, _TOTAL)}
        for name in ("fp16", "bf16"):
            if values[f"{name}.enabled"]:
                config[name] = config.get(name, {}) | {"enabled": True}
        if values["fp16.enabled"] and values["bf16.enabled"]:
            raise BadInput(f"{self.source}: fp16 and bf16 are both enabled; keep one")
        if "optimizer" not in config:
            config["zero_allow_untested_optimizer"] = True
        return config

    def _given(self, path: str) -> Any:
        """The value at a dotted path, or None where it is absent or "auto"."""
        value = _at(self.config, path)
        return None if is_auto(value) else value

    def _from_hidden_size(self, hidden_size: int | None) -> dict[str, Any]:
        width = hidden_size or 0
        sizes = {"zero_optimization.reduce_bucket_size": width * width}
        if self._given("zero_optimization.stage") == 3:
            sizes["zero_optimization.stage3_prefetch_bucket_size"] = int(0.9 * width * width)
            sizes["zero_optimization.stage3_param_persistence_threshold"] = 10 * width
        for path in sizes:
            if not width and is_auto(_at(self.config, path)):
                raise BadInput(
                    f'{self.source}: {path} is "auto", which needs a model with a hidden_size; write a number'
                )
        return sizes

    def _section(self, value: object, path: str) -> dict[str, Any]:
        return by_key_name(checked(mapping, value, path, self.source), self.source)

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

        def take_flag(key: str) -> bool | None:
            return (
                checked(flag, zero.pop(key), f"zero_optimization.{key}", self.source) if key in zero else None
            )

        pinned = take_flag("cpu_offload_use_pin_memory")
        for old, new in known.OFFLOAD_FLAGS.items():
            if take_flag(old):
                zero.setdefault(new, {"device": "cpu", "pin_memory": pinned})
        return config | {"zero_optimization": zero}

    def _checked(self, values: dict[str, Any], readers: known.Readers, prefix: str) -> dict[str, Any]:
        """The keys that a dry run can use, with their types. The others are listed, where they matter."""
        result: dict[str, Any] = {}
        for key, value in values.items():
            path = prefix + key
            reader = readers.get(key)
            if path in known.UNACCOUNTED:
                if is_on(value) and (key, value) not in known.NEUTRAL_VALUES:
                    self.unaccounted.append(f"{path}: {known.UNACCOUNTED[path]}")
            elif isinstance(reader, Mapping):
                result[key] = self._checked(self._section(value, path), reader, f"{path}.")
            elif reader is not None:
                result[key] = "auto" if is_auto(value) else checked(reader, value, path, self.source)
            elif prefix.endswith(".params."):
                # Each optimizer and scheduler has parameters of its own.
                result[key] = _as_number(value)
            elif path not in known.HARMLESS and not key.startswith(("_", "$")):
                near = difflib.get_close_matches(key, list(readers), n=1, cutoff=0.85)
                hint = f"; did you mean {near[0]}?" if near else ""
                self.unaccounted.append(f"{path}: autofit does not know this key{hint}")
        return result

    def _check_features(self) -> None:
        optimizer = self.config.get("optimizer")
        if optimizer is not None and "type" not in optimizer:
            raise BadInput(f'{self.source}: optimizer has no type; add one, such as "type": "AdamW"')
        if optimizer and optimizer["type"].lower() in known.REMOVED_OPTIMIZERS:
            self.unaccounted.append(
                f"optimizer.type: DeepSpeed no longer has {optimizer['type']}; counted as AdamW"
            )
            shared = known.OPTIMIZER_PARAMS.keys() & optimizer.get("params", {}).keys()
            params = {key: optimizer["params"][key] for key in sorted(shared)}
            self.config["optimizer"] = {"type": "AdamW", "params": params}
        ratio = self._given("zero_optimization.offload_optimizer.ratio")
        if ratio is not None and (ratio > 1 or (ratio < 1 and self._given("zero_optimization.stage") != 3)):
            raise BadInput(
                f"{self.source}: offload_optimizer.ratio is {ratio}; it must be 1, or from 0 to 1 at stage 3"
            )


def _from_trainer(arguments: Mapping[str, Any], world_size: int) -> dict[str, tuple[str, Any]]:
    """Each DeepSpeed key that Trainer fills in, with the argument's name and value. None is unknown."""
    micro, accum = arguments["per_device_train_batch_size"], arguments["gradient_accumulation_steps"]
    steps = int(arguments.get("max_steps", 0)) or None
    names = {
        _MICRO: "per_device_train_batch_size",
        _ACCUM: "gradient_accumulation_steps",
        "gradient_clipping": "max_grad_norm",
        "optimizer.params.lr": "learning_rate",
        "optimizer.params.eps": "adam_epsilon",
        "optimizer.params.weight_decay": "weight_decay",
        "scheduler.params.warmup_max_lr": "learning_rate",
    }
    return {path: (name, arguments[name]) for path, name in names.items()} | {
        _TOTAL: (f"batch × accumulation × {world_size} GPU(s)", micro * accum * world_size),
        "optimizer.params.betas": (
            "adam_beta1, adam_beta2",
            [arguments["adam_beta1"], arguments["adam_beta2"]],
        ),
        "fp16.enabled": ("fp16", arguments["fp16"] or arguments.get("fp16_full_eval", False)),
        "bf16.enabled": ("bf16", arguments["bf16"] or arguments.get("bf16_full_eval", False)),
        "scheduler.params.total_num_steps": ("max_steps", steps),
        "scheduler.params.warmup_num_steps": ("warmup_steps", _warmup_steps(arguments, steps)),
    }


def _warmup_steps(arguments: Mapping[str, Any], steps: int | None) -> int | None:
    warmup = arguments.get("warmup_steps") or arguments.get("warmup_ratio", 0)
    if 0 < warmup < 1:
        return math.ceil(steps * warmup) if steps else None
    return max(int(warmup), 1)


def _at(config: Mapping[str, Any], path: str) -> Any:
    *sections, key = path.split(".")
    for section in sections:
        config = config.get(section, {})
    return config.get(key)


def _filled(section: Mapping[str, Any], values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """A copy with each "auto" replaced. One that Trainer has no value for gets DeepSpeed's default."""
    result: dict[str, Any] = {}
    for key, value in section.items():
        if isinstance(value, Mapping):
            result[key] = _filled(value, values, f"{prefix}{key}.")
        elif not is_auto(value):
            result[key] = value
        elif prefix + key in values:
            result[key] = values[prefix + key]
    return result


def _as_number(value: object) -> object:
    readers: tuple[Callable[[object], object], ...] = (whole, number)
    for read in readers:
        with suppress(ValueError):
            return read(value)
    return value
