"""What a user's config says about the model: how it is loaded, and its PEFT adapter."""

import re
from collections.abc import Mapping
from typing import Any

from autofit.configs.values import (
    Reader,
    Settings,
    as_given,
    by_key_name,
    checked,
    count,
    flag,
    is_auto,
    mapping,
    number,
    one_of,
    patterns,
    whole_or_number,
    word,
)
from autofit.errors import BadInput

FLASH_KEYS = ("use_flash_attention_2", "use_flash_attn", "flash_attention")
DTYPES = {
    "float32": "float32", "fp32": "float32", "float": "float32",
    "float16": "float16", "fp16": "float16", "half": "float16",
    "bfloat16": "bfloat16", "bf16": "bfloat16",
}  # fmt: skip


def dtype_name(value: object) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError("float32, float16 or bfloat16")
    return DTYPES[name]


def modules(value: object) -> str | list[str]:
    """Module names from a list or from `q_proj,v_proj`. Any other text is PEFT's regular expression."""
    if isinstance(value, str):
        if not re.fullmatch(r"[\w.,\s]+|all-linear", value):
            return value
        value = value.replace(",", " ").split()
    if not isinstance(value, list | tuple | set) or not all(isinstance(name, str) for name in value):
        raise ValueError("a list of module names")
    return "all-linear" if list(value) in (["all"], ["all-linear"]) else sorted(value)


QUANTIZATION: dict[str, Reader] = {
    "load_in_4bit": flag,
    "load_in_8bit": flag,
    "bnb_4bit_quant_type": one_of("nf4", "fp4"),
    "bnb_4bit_use_double_quant": flag,
    "bnb_4bit_compute_dtype": dtype_name,
    "bnb_4bit_quant_storage": lambda value: word(value).removeprefix("torch."),
    "llm_int8_skip_modules": modules,
}
LORA: dict[str, Reader] = {
    "r": count,
    "lora_alpha": whole_or_number,
    "lora_dropout": number,
    "target_modules": modules,
    "exclude_modules": modules,
    "modules_to_save": modules,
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
    "target_modules": ("lora_target_modules", "target_modules"),
    "target_parameters": ("lora_target_parameters",),
    "modules_to_save": ("lora_modules_to_save", "modules_to_save"),
    "task_type": ("lora_task_type",),
    "use_dora": ("use_dora",),
    "use_rslora": ("use_rslora",),
}
# A saved adapter records where it came from, and that it is frozen; a new one is trained. The last three have a
# value in every saved LoRA config, and mean something only beside another key.
_BOOKKEEPING = patterns(
    """base_model_name_or_path revision auto_mapping peft_version inference_mode
    megatron_core qalora_group_size runtime_config"""
)


def is_adapter_config(values: dict[str, Any]) -> bool:
    return "peft_type" in values or ("r" in values and bool(values.keys() & {"lora_alpha", "target_modules"}))


def attention(name: str | None, key: str, settings: Settings) -> dict[str, Any]:
    """The keyword of from_pretrained. Every build of FlashAttention keeps the same tensors."""
    if name is None or name in ("eager", "sdpa"):
        return {"attn_implementation": name} if name else {}
    if "flash" not in name:
        settings.unsupported[key] = f"autofit cannot run {name} attention"
    return {"attn_implementation": "flash_attention_2"}


def take_loading(settings: Settings, stored_dtype: str) -> dict[str, Any]:
    """Keywords of from_pretrained."""
    dtype = settings.take(
        lambda value: stored_dtype if is_auto(value) else dtype_name(value), "dtype", "torch_dtype"
    )
    flash = settings.take(flag, *FLASH_KEYS)
    kernel = settings.take(word, "attn_implementation") or ("flash" if flash else None)
    loading = {"dtype": dtype, "quantization_config": _take_quantization(settings)}
    loading |= attention(kernel, "attn_implementation", settings)
    return {key: value for key, value in loading.items() if value}


def _take_quantization(settings: Settings) -> dict[str, Any] | None:
    for section, source in settings.given.pop("quantization_config", []):
        values = by_key_name(checked(mapping, section, "quantization_config", source), source)
        if (method := values.get("quant_method", "bitsandbytes")) != "bitsandbytes":
            settings.unsupported["quantization_config"] = f"autofit cannot quantise weights with {method}"
        settings.add({key: value for key, value in values.items() if key in QUANTIZATION}, source)
    config = settings.take_each(QUANTIZATION)
    if settings.take(flag, "use_bnb_nested_quant"):
        config["bnb_4bit_use_double_quant"] = True
    if config.get("load_in_4bit") and config.get("load_in_8bit"):
        raise BadInput("the config asks for both 4-bit and 8-bit weights; keep one")
    return config if config.get("load_in_4bit") or config.get("load_in_8bit") else None


def take_lora(settings: Settings, names: Mapping[str, str]) -> dict[str, Any]:
    """LoraConfig's keys, each from under a framework's name for it."""
    values = {key: settings.take(LORA[key], name) for key, name in names.items()}
    return {key: value for key, value in values.items() if value is not None}


def take_adapter(settings: Settings, wanted: bool | None) -> dict[str, Any] | None:
    """The PEFT config, from an adapter_config.json or from a script's lora_r-style keys."""
    own = Settings(unsupported=settings.unsupported)
    for section, source in settings.given.pop("peft_config", []):
        values = by_key_name(checked(mapping, section, "peft_config", source), source)
        own.add({"peft_type": "LORA"} | _with_peft_names(values), source)
    for key, names in _SCRIPT_NAMES.items():
        for name in names:
            for value, source in settings.given.pop(name, []):
                own.add({key: value}, source)
    if wanted is False or not (wanted or own.given):
        return None
    own.take_matching(_BOOKKEEPING)
    peft_type = (own.take(word, "peft_type") or "lora").upper()
    if peft_type != "LORA":
        return {"peft_type": peft_type} | own.take_each(dict.fromkeys(own.given, as_given))
    config = {"peft_type": peft_type} | own.take_each(LORA)
    if str(own.take(as_given, "init_lora_weights")).lower() not in ("none", "true", "false", "gaussian"):
        own.unsupported["init_lora_weights"] = "this initialisation takes memory of its own at the start"
    own.refuse_the_rest()
    return config


def _with_peft_names(values: dict[str, Any]) -> dict[str, Any]:
    names = {name: key for key, script_names in _SCRIPT_NAMES.items() for name in script_names}
    names |= {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout"}
    is_lora = str(values.get("peft_type", "LORA")).upper() == "LORA"
    return {names.get(key, key): value for key, value in values.items()} if is_lora else values
