"""What a user's config says about the model: how it is loaded, and its PEFT adapter."""

import re
from collections.abc import Callable
from typing import Any

from autofit.errors import BadInput
from autofit.formats.values import (
    Settings,
    as_given,
    by_key_name,
    checked,
    count,
    flag,
    is_auto,
    is_on,
    mapping,
    number,
    one_of,
    whole,
    word,
)

_DTYPES = {
    "float32": "float32", "fp32": "float32", "float": "float32",
    "float16": "float16", "fp16": "float16", "half": "float16",
    "bfloat16": "bfloat16", "bf16": "bfloat16",
}  # fmt: skip


def _dtype(value: object) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError("float32, float16 or bfloat16")
    return _DTYPES[name]


def _modules(value: object) -> str | list[str]:
    """Module names from a list or from `q_proj,v_proj`. Any other text is PEFT's regular expression."""
    if isinstance(value, str):
        if not re.fullmatch(r"[\w.,\s]+|all-linear", value):
            return value
        value = value.replace(",", " ").split()
    if not isinstance(value, list | tuple | set) or not all(isinstance(name, str) for name in value):
        raise ValueError("a list of module names")
    return "all-linear" if list(value) in (["all"], ["all-linear"]) else sorted(value)


def _alpha(value: object) -> float:
    return whole(value) if number(value).is_integer() else number(value)


_QUANTIZATION: dict[str, Callable[[object], Any]] = {
    "load_in_4bit": flag,
    "load_in_8bit": flag,
    "bnb_4bit_quant_type": one_of("nf4", "fp4"),
    "bnb_4bit_use_double_quant": flag,
    "bnb_4bit_compute_dtype": _dtype,
    "bnb_4bit_quant_storage": lambda value: word(value).removeprefix("torch."),
    "llm_int8_skip_modules": _modules,
}
_LORA: dict[str, Callable[[object], Any]] = {
    "r": count,
    "lora_alpha": _alpha,
    "lora_dropout": number,
    "target_modules": _modules,
    "exclude_modules": _modules,
    "modules_to_save": _modules,
    "bias": one_of("none", "all", "lora_only"),
    "task_type": lambda value: word(value).upper(),
    "rank_pattern": mapping,
    "alpha_pattern": mapping,
    **dict.fromkeys(["use_dora", "use_rslora", "fan_in_fan_out", "lora_bias", "ensure_weight_tying"], flag),
    **dict.fromkeys(["layers_to_transform", "layers_pattern", "layer_replication"], as_given),
    **dict.fromkeys(["trainable_token_indices", "target_parameters"], as_given),
}
# Training scripts' names for LoraConfig's keys.
_SCRIPT_NAMES = {
    "r": ("lora_r", "lora_rank"),
    "lora_alpha": ("lora_alpha",),
    "lora_dropout": ("lora_dropout",),
    "target_modules": ("lora_target_modules", "lora_target", "target_modules"),
    "modules_to_save": ("lora_modules_to_save", "modules_to_save"),
    "task_type": ("lora_task_type",),
    "use_dora": ("use_dora",),
    "use_rslora": ("use_rslora",),
}
# A saved adapter records where it came from, and that it is frozen; a new one is trained.
_BOOKKEEPING = ("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode")
# These have a value in every saved LoRA config, and mean something only beside another key.
_DEPENDENT = ("megatron_core", "qalora_group_size", "runtime_config")


def is_adapter_config(values: dict[str, Any]) -> bool:
    return "peft_type" in values or ("r" in values and bool(values.keys() & {"lora_alpha", "target_modules"}))


def take_loading(settings: Settings) -> dict[str, Any]:
    """Keywords of from_pretrained."""
    dtype = settings.take(lambda value: "auto" if is_auto(value) else _dtype(value), "dtype", "torch_dtype")
    if dtype == "auto":
        settings.unaccounted.append('dtype: "auto" is whatever the checkpoint was saved in; name the type')
    flash = settings.take(flag, "use_flash_attention_2", "use_flash_attn", "flash_attention")
    loading = {
        "dtype": None if dtype == "auto" else dtype,
        "attn_implementation": settings.take(word, "attn_implementation") or (flash and "flash_attention_2"),
        "quantization_config": _take_quantization(settings),
    }
    return {key: value for key, value in loading.items() if value}


def _take_quantization(settings: Settings) -> dict[str, Any] | None:
    for section, source in settings.given.pop("quantization_config", []):
        values = by_key_name(checked(mapping, section, "quantization_config", source), source)
        if (method := values.get("quant_method", "bitsandbytes")) != "bitsandbytes":
            settings.unaccounted.append(f"quantization_config: {method} weights are counted unquantised")
            continue
        settings.add({key: value for key, value in values.items() if key in _QUANTIZATION}, source)
    config = settings.take_each(_QUANTIZATION)
    if settings.take(flag, "use_bnb_nested_quant"):
        config["bnb_4bit_use_double_quant"] = True
    if bits := settings.take(one_of("4", "8"), "quantization_bit"):
        config[f"load_in_{bits}bit"] = True
    if config.get("load_in_4bit") and config.get("load_in_8bit"):
        raise BadInput("the config asks for both 4-bit and 8-bit weights; keep one")
    return config if config.get("load_in_4bit") or config.get("load_in_8bit") else None


def take_adapter(settings: Settings) -> dict[str, Any] | None:
    """The PEFT config, from an adapter_config.json or from a script's lora_r-style keys."""
    own = Settings(unaccounted=settings.unaccounted)
    for section, source in settings.given.pop("peft_config", []):
        values = by_key_name(checked(mapping, section, "peft_config", source), source)
        own.add({"peft_type": "LORA"} | _with_peft_names(values), source)
    for key, names in _SCRIPT_NAMES.items():
        for name in names:
            for value, source in settings.given.pop(name, []):
                own.add({key: value}, source)
    if settings.take(flag, "lora_target_linear"):
        own.given["target_modules"] = [("all-linear", "lora_target_linear")]

    wanted = settings.take(flag, "use_peft", "use_lora", "lora_enable")
    if method := settings.take(one_of("full", "lora", "qlora"), "finetuning_type", "adapter"):
        wanted = method != "full"
    if wanted is False or not (wanted or own.given):
        return None

    own.discard(*_BOOKKEEPING, *_DEPENDENT)
    peft_type = (own.take(word, "peft_type") or "lora").upper()
    if peft_type != "LORA":
        return {"peft_type": peft_type} | own.take_each(dict.fromkeys(own.given, as_given))
    config = {"peft_type": peft_type} | own.take_each(_LORA)
    if own.take(lambda value: str(value).lower(), "init_lora_weights") not in (
        None,
        "true",
        "false",
        "gaussian",
    ):
        settings.unaccounted.append(
            "init_lora_weights: this initialisation takes memory of its own at the start"
        )
    settings.unaccounted.extend(
        f"{key}: the adapter is counted as plain LoRA, without this key"
        for key, given in own.given.items()
        if any(is_on(value) for value, _ in given)
    )
    return config


def _with_peft_names(values: dict[str, Any]) -> dict[str, Any]:
    names = {name: key for key, script_names in _SCRIPT_NAMES.items() for name in script_names}
    names |= {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout"}
    is_lora = str(values.get("peft_type", "LORA")).upper() == "LORA"
    return {names.get(key, key): value for key, value in values.items()} if is_lora else values
