"""Turns a user's own Trainer, DeepSpeed and PEFT configs into a Setup, without importing those libraries."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autofit.errors import BadInput
from autofit.formats import model as config_model
from autofit.formats import trainer as config_trainer
from autofit.formats.deepspeed import DeepSpeedFile
from autofit.formats.documents import read_document
from autofit.formats.values import Settings, by_key_name, checked, is_on, mapping
from autofit.setup import Frozen, Setup, Value


class UserConfig(Frozen):
    """The run that a user's config files describe."""

    setup: Setup
    # The same run in the flags' words. A choice that the files leave open has no key.
    recipe: dict[str, Value]
    seq_len: int | None
    # "key: why", for each key that could affect memory and that a dry run cannot take into account.
    unaccounted: list[str]


def read_configs(paths: Sequence[Path], *, hidden_size: int | None, world_size: int) -> UserConfig:
    """One run from any mix of TrainingArguments, DeepSpeed and PEFT files, in any order."""
    files = _Files()
    for path in paths:
        files.add(read_document(path, "--config"), Path(path))
    return files.resolve(hidden_size, world_size)


def from_arguments(training: Mapping[str, Any], *, hidden_size: int | None, world_size: int) -> UserConfig:
    """The run that `TrainingArguments.to_dict()` describes."""
    files = _Files(has_trainer=True)
    files.add_flat(by_key_name(training, "TrainingArguments"), "TrainingArguments", Path())
    return files.resolve(hidden_size, world_size)


_DEEPSPEED_MARKS = {
    "zero_optimization", "train_micro_batch_size_per_gpu", "gradient_clipping", "steps_per_print", "bfloat16",
}  # fmt: skip
# Headings under which scripts group flat keys.
_GROUPS = (
    "training_args", "training_arguments", "training", "trainer", "args", "model_args", "model", "data_args",
    "model_init_kwargs",
)  # fmt: skip
_SECTION_NAMES = {
    "lora": "peft_config",
    "lora_config": "peft_config",
    "peft": "peft_config",
    "bnb_config": "quantization_config",
}


@dataclass
class _Files:
    settings: Settings = field(default_factory=Settings)
    has_trainer: bool = False
    deepspeed: DeepSpeedFile | None = None
    # The error for a `deepspeed` path that leads nowhere. A DeepSpeed file given beside it stands in.
    missing_deepspeed: str | None = None

    def add(self, document: dict[str, Any], path: Path) -> None:
        source = str(path)
        values = by_key_name(document, source)
        if "model_type" in values and values.keys() & {"architectures", "transformers_version", "vocab_size"}:
            raise BadInput(f"--config {path} is a model's config; give it as MODEL instead")
        if values.keys() & {"compute_environment", "distributed_type"}:
            raise BadInput(
                f"--config {path} is accelerate's launcher config; give the TrainingArguments or the "
                "DeepSpeed config, and the number of cards with --gpus"
            )
        if _is_deepspeed(values):
            self._add_deepspeed(values, source)
        elif config_model.is_adapter_config(values) and not config_trainer.trainer_keys(values):
            self.settings.add({"peft_config": values}, source)
        else:
            self.add_flat(values, source, path.expanduser().parent)

    def add_flat(self, values: dict[str, Any], source: str, folder: Path) -> None:
        for group in _GROUPS:
            if isinstance(values.get(group), Mapping):
                self.add_flat(by_key_name(values.pop(group), source), f"{source} ({group})", folder)
        for other, name in _SECTION_NAMES.items():
            if isinstance(values.get(other), Mapping):
                self.settings.add({name: values.pop(other)}, source)
        if config_model.is_adapter_config(values):
            adapter = {
                key: values.pop(key) for key in ("peft_type", "r", "bias", "task_type") if key in values
            }
            self.settings.add({"peft_config": adapter}, source)
        self.has_trainer |= bool(config_trainer.trainer_keys(values))
        if is_on(deepspeed := values.pop("deepspeed", None)):
            self._follow(deepspeed, source, folder)
        self.settings.add(config_trainer.with_one_name_each(values), source)

    def _follow(self, deepspeed: object, source: str, folder: Path) -> None:
        if not isinstance(deepspeed, str | Path) or str(deepspeed).lstrip().startswith("{"):
            self._add_deepspeed(checked(mapping, deepspeed, "deepspeed", source), f"{source} (deepspeed)")
            return
        named = str(deepspeed).strip()
        # Trainer itself looks in the working directory.
        places = (folder / named, Path(named), folder / named.replace("\\", "/"))
        if path := next(filter(os.path.isfile, places), None):
            self._add_deepspeed(read_document(path, "the DeepSpeed config"), str(path))
        else:
            self.missing_deepspeed = (
                f"{source}: deepspeed names {named}, which is neither beside it nor in the working "
                "directory; correct the path, or give that file with another --config"
            )

    def _add_deepspeed(self, document: Mapping[str, Any], source: str) -> None:
        added = DeepSpeedFile(document, source)
        if self.deepspeed and self.deepspeed.config != added.config:
            raise BadInput(f"{self.deepspeed.source} and {source} are different DeepSpeed configs; give one")
        self.deepspeed = added

    def resolve(self, hidden_size: int | None, world_size: int) -> UserConfig:
        if self.missing_deepspeed and not self.deepspeed:
            raise BadInput(self.missing_deepspeed)
        settings = self.settings
        sources = sorted({source for given in settings.given.values() for _, source in given})
        given = config_trainer.take_arguments(settings)
        arguments = config_trainer.DEFAULTS | given if self.has_trainer else given
        deepspeed = None
        if self.deepspeed:
            if self.has_trainer:
                self.deepspeed.check_against(given, world_size)
            else:
                arguments = self.deepspeed.arguments(world_size)
            plain = config_trainer.DEFAULTS | {"per_device_train_batch_size": 1}
            deepspeed = self.deepspeed.completed(plain | arguments, hidden_size, world_size)
            arguments |= _overruled_by(deepspeed, arguments, settings.unaccounted)
            settings.unaccounted.extend(self.deepspeed.unaccounted)
        setup = Setup(
            model=config_model.take_loading(settings),
            peft=config_model.take_adapter(settings),
            training=config_trainer.for_dry_run(arguments),
            deepspeed=deepspeed,
        )
        seq_len = config_trainer.take_seq_len(settings)
        if setup == Setup() and seq_len is None:
            raise BadInput(
                f"--config {', '.join(sources) or 'file'} has no key that autofit reads from "
                "TrainingArguments, DeepSpeed or PEFT, such as per_device_train_batch_size, "
                "zero_optimization or peft_type"
            )
        config_trainer.list_the_rest(settings)
        unaccounted = sorted(set(settings.unaccounted))
        return UserConfig(setup=setup, recipe=_recipe(setup), seq_len=seq_len, unaccounted=unaccounted)


def _is_deepspeed(values: dict[str, Any]) -> bool:
    if "zero_optimization" in values:
        return True
    sections = {"fp16", "bf16", "optimizer", "activation_checkpointing"}
    if config_trainer.trainer_keys(values) - sections - {"gradient_accumulation_steps"}:
        return False
    has_section = any(isinstance(values.get(key), Mapping) for key in sections)
    return has_section or bool(values.keys() & {*_DEEPSPEED_MARKS, "train_batch_size"})


def _overruled_by(
    deepspeed: dict[str, Any], arguments: dict[str, Any], unaccounted: list[str]
) -> dict[str, Any]:
    """The TrainingArguments that differ from what was written once DeepSpeed runs the training."""
    changes: dict[str, Any] = {
        name: True for name in ("fp16", "bf16") if deepspeed.get(name, {}).get("enabled")
    }
    optim = arguments.get("optim")
    if optim is None or _OPTIMIZERS.get(optim) == "adamw":
        return changes
    offloaded = _offload(deepspeed.get("zero_optimization", {})) not in ("none", "parameters")
    if "optimizer" in deepspeed:
        unaccounted.append(f"optim: the DeepSpeed config's own optimizer is used instead of {optim}")
    elif offloaded and deepspeed.get("zero_force_ds_cpu_optimizer", True):
        unaccounted.append(f"optim: with optimizer offload, DeepSpeed's CPU optimizer replaces {optim}")
    else:
        return changes
    return changes | {"optim": config_trainer.DEFAULTS["optim"]}


# The flags' names for Trainer's and DeepSpeed's optimizers.
_OPTIMIZERS = {
    **dict.fromkeys(["adamw_torch", "adamw_torch_fused", "adam", "adamw"], "adamw"),
    **dict.fromkeys(["adamw_8bit", "adamw_bnb_8bit"], "adamw-8bit"),
}


def _recipe(setup: Setup) -> dict[str, Value]:
    training = setup.training
    optimizer = (setup.deepspeed or {}).get("optimizer", {}).get("type", training.get("optim", "")).lower()
    attention = setup.model.get("attn_implementation", "")
    choices = {
        "method": _method(setup),
        "precision": _precision(setup),
        "batch_size": training.get("per_device_train_batch_size"),
        "grad_accum": training.get("gradient_accumulation_steps"),
        "checkpointing": _checkpointing(setup) if "gradient_checkpointing" in training else None,
        "optimizer": _OPTIMIZERS.get(optimizer, optimizer) or None,
        "zero": setup.zero.get("stage", 0) if setup.deepspeed else None,
        "offload": _offload(setup.zero) if setup.deepspeed else None,
        "attention": "flash" if "flash" in attention else attention or None,
    }
    return {name: value for name, value in choices.items() if value is not None}


def _method(setup: Setup) -> str | None:
    if setup.peft is None:
        return None
    name = str(setup.peft["peft_type"]).lower()
    if name == "lora" and setup.model.get("quantization_config", {}).get("load_in_4bit"):
        return "qlora"
    return "prompt" if name == "prompt_tuning" else name


def _precision(setup: Setup) -> str | None:
    names = {"float16": "fp16", "bfloat16": "bf16"}
    loaded, mixed = names.get(setup.model.get("dtype", "")), names.get(setup.mixed_dtype or "")
    if setup.deepspeed is None and loaded:
        # PEFT keeps adapters in fp32, and DeepSpeed a master copy; otherwise nothing does.
        return (mixed or loaded) if setup.peft else f"pure-{loaded}"
    return mixed or ("fp32" if setup.training.keys() >= {"fp16", "bf16"} else None)


def _checkpointing(setup: Setup) -> str:
    keywords = setup.checkpointing
    if keywords is None:
        return "off"
    if keywords.get("offload"):
        return "offload"
    return "full" if keywords.get("every_n_layers") in (None, 1) else "partial"


def _offload(zero: Mapping[str, Any]) -> str:
    stage = zero.get("stage", 0)
    # DeepSpeed ignores optimizer offload at stage 0, and parameter offload below stage 3.
    optimizer = zero.get("offload_optimizer", {}).get("device", "none") if stage > 0 else "none"
    parameters = zero.get("offload_param", {}).get("device", "none") if stage == 3 else "none"
    if stage == 3 and "nvme" in (optimizer, parameters):
        return "nvme"
    if parameters == "none":
        return "none" if optimizer == "none" else "optimizer"
    return "parameters" if optimizer == "none" else "all"
