"""The one reader of users' settings: from their files or their TrainingArguments to a Setup. It imports no library."""

from collections.abc import Callable, Mapping
from typing import Any

from autofit.configs import model, trainer
from autofit.configs.accelerate import AccelerateFile
from autofit.configs.deepspeed import DeepSpeedFile
from autofit.configs.editing import Edits, edited_values
from autofit.configs.files import ConfigFile, Files, sections, value_at
from autofit.configs.framework import Environment
from autofit.configs.read import count, flag, mapping
from autofit.configs.values import Settings, by_key_name, checked, is_on
from autofit.errors import BadInput
from autofit.frozen import Frozen
from autofit.ranks import Ranks
from autofit.setup import Setup

_SECTION_NAMES = dict.fromkeys(["lora", "lora_config", "peft"], "peft_config")
_SECTION_NAMES |= dict.fromkeys(["bnb_config", "quantization"], "quantization_config")


class UserConfig(Frozen):
    """The run that a user's settings describe."""

    setup: Setup
    model: str | None = None
    adapter: str | None = None
    seq_len: int | None = None
    target_len: int | None = None
    max_pixels: int | None = None
    overrides: dict[str, Any] | None = None
    on_cpu: bool = False
    evaluates: bool = False
    states_batch: bool = False
    # Whether they turn off the cut at a length, so that only the data can give one.
    is_uncut: bool = False
    # These three are as in Settings.
    unsupported: dict[str, str] = {}
    savings: list[str] = []
    assumed: dict[str, str] = {}


def read(files: Files, environment: Environment, edits: Mapping[ConfigFile, Edits] = {}) -> UserConfig:
    """With `edits`, what the files would describe once those are made."""

    def values(document: ConfigFile) -> dict[str, Any]:
        return edited_values(document.values, edits.get(document, {}))

    settings, framework = Settings(unsupported=dict(files.unsupported)), files.framework
    settings.gathers_predictions = files.metrics_key is not None
    for document in files.adapters:
        settings.add({"peft_config": document.values}, document.source)
    for document in files.flat:
        for keys, section in sections(values(document)):
            _add(settings, section, document.source + "".join(f" ({key})" for key in keys))
    launcher = None
    if files.launcher:
        launcher = AccelerateFile(values(files.launcher), files.launcher.source, settings.unsupported)
    deepspeed = _deepspeed(files, values, launcher, settings)

    has_trainer = bool(framework.name or files.keys.keys() & trainer.MARKS)
    job: dict[str, Any] = {
        "model": settings.take(str, *framework.model_keys),
        "adapter": framework.adapter_key and settings.take(str, framework.adapter_key),
        "seq_len": _take_length(settings, framework.length_keys) or framework.default_length,
        "target_len": settings.take(count, "max_target_length"),
        "max_pixels": settings.take(count, *framework.pixel_keys),
        "overrides": settings.take(mapping, *framework.override_keys),
        "on_cpu": bool(settings.take(flag, "use_cpu")),
    }
    stated = arguments = framework.arguments(settings, environment)
    arguments = trainer.DEFAULTS | arguments if has_trainer else arguments
    arguments = launcher.over(arguments) if launcher else arguments
    if deepspeed is not None:
        arguments = deepspeed.arguments(arguments, Ranks(environment.world_size))
    training = _completed(arguments)
    setup = Setup(training=training, deepspeed=deepspeed.config if deepspeed else None)
    if not framework.name:
        setup = setup.replace(
            generation=trainer.take_generation(settings, "per_device_eval_batch_size" in stated)
        )
    setup = framework.complete(setup, settings, environment)
    # A saved adapter brings its own rank and targets.
    if environment.adapter is not None and (setup.peft is not None or files.is_object or not framework.name):
        setup = setup.replace(peft=environment.adapter)
    _check(setup, settings)
    settings.take_matching(trainer.HARMLESS)
    settings.take_matching(framework.harmless)
    settings.refuse_the_rest()
    return UserConfig(
        setup=setup,
        **job,
        evaluates="per_device_eval_batch_size" in arguments,
        states_batch=trainer.BATCH in arguments,
        is_uncut=_is_uncut(files),
        unsupported=settings.unsupported,
        savings=settings.savings,
        assumed=settings.assumed,
    )


def processes(files: Files) -> tuple[int | None, int | None]:
    """How many processes accelerate's config starts, and on how many machines."""
    launcher = files.launcher and AccelerateFile(files.launcher.values, files.launcher.source, {})
    return (launcher.processes, launcher.machines) if launcher else (None, None)


def _add(settings: Settings, section: Mapping[str, Any], source: str) -> None:
    values = by_key_name(section, source)
    for other, name in _SECTION_NAMES.items():
        if isinstance(values.get(other), Mapping):
            settings.add({name: values.pop(other)}, source)
    if model.is_adapter_config(values):
        keys = [key for key in ("peft_type", "r", "bias", "task_type") if key in values]
        settings.add({"peft_config": {key: values.pop(key) for key in keys}}, source)
    renamed = {name: values.pop(other) for other, name in trainer.OTHER_NAMES.items() if other in values}
    settings.add(values | renamed, source)


def _deepspeed(
    files: Files,
    values: Callable[[ConfigFile], dict[str, Any]],
    launcher: AccelerateFile | None,
    settings: Settings,
) -> DeepSpeedFile | None:
    named = settings.given.pop("deepspeed", [])
    if launcher and isinstance(launcher.deepspeed, dict):
        if files.deepspeed:
            source = files.deepspeed[0].source
            raise BadInput(f"{source} and accelerate's config both set DeepSpeed up; keep one")
        return DeepSpeedFile(launcher.deepspeed, "accelerate's deepspeed_config", settings)
    if files.deepspeed is None or files.deepspeed[1]:  # It is in place, or a search has added or removed it.
        inline = [checked(mapping, value, "deepspeed", source) for value, source in named if is_on(value)]
        return DeepSpeedFile(inline[0], f"{named[0][1]} (deepspeed)", settings) if inline else None
    document, at = files.deepspeed[0], files.deepspeed_named_at
    if at is not None and not is_on(value_at(values(at[0]), at[1])):
        return None
    return DeepSpeedFile(values(document), document.source, settings)


def _take_length(settings: Settings, keys: tuple[str, ...]) -> int | None:
    for key in keys:
        if length := settings.take(trainer.length, key):
            settings.take(lambda _: None, *keys)
            return length
    return None


def _is_uncut(files: Files) -> bool:
    """For TRL, an empty max_length is not its default."""
    places = files.places("max_length") if files.framework.name == "trl" else ()
    return any(value_at(document.values, keys) is None for keys, document in places)


def _completed(arguments: dict[str, Any]) -> dict[str, Any]:
    """Without TrainingArguments, the rest is plain training."""
    plain = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "fp16": False, "bf16": False}
    arguments = plain | arguments
    if arguments["fp16"] and arguments["bf16"]:
        raise BadInput("the config sets both fp16 and bf16, which Trainer refuses; keep one")
    arguments.setdefault("per_device_eval_batch_size", arguments["per_device_train_batch_size"])
    return arguments


def _check(setup: Setup, settings: Settings) -> None:
    if "quantization_config" in setup.model and setup.zero.get("stage") == 3:
        settings.unsupported["zero_optimization.stage"] = "ZeRO-3 cannot partition quantised weights"
    is_fp32 = setup.mixed_dtype is None and setup.model.get("dtype") == "float32"
    if is_fp32 and "flash" in setup.model.get("attn_implementation", ""):
        raise BadInput("the config asks for FlashAttention, which has no fp32; set bf16 or fp16")
