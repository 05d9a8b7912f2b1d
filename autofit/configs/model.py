"""What a user's config says about the model: how it is loaded, and its PEFT adapter."""

import re
from typing import Any

from autofit.configs import read
from autofit.configs.values import Settings, by_key_name, checked, is_auto, patterns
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


QUANTIZATION: dict[str, read.Reader] = {
    **read.each(read.flag, "load_in_4bit load_in_8bit"),
    "bnb_4bit_quant_type": read.one_of("nf4", "fp4"),
    "bnb_4bit_use_double_quant": read.flag,
    "bnb_4bit_compute_dtype": dtype_name,
    "bnb_4bit_quant_storage": lambda value: read.word(value).removeprefix("torch."),
    "llm_int8_skip_modules": modules,
}
LORA: dict[str, read.Reader] = {
    "r": read.count,
    "lora_alpha": read.whole_or_number,
    "lora_dropout": read.number,
    **read.each(modules, "target_modules exclude_modules modules_to_save"),
    "bias": read.one_of("none", "all", "lora_only"),
    "task_type": lambda value: read.word(value).upper(),
    **read.each(read.mapping, "rank_pattern alpha_pattern"),
    **read.each(read.flag, "use_dora use_rslora fan_in_fan_out lora_bias ensure_weight_tying"),
    **read.each(read.as_given, "layers_to_transform layers_pattern layer_replication"),
    **read.each(read.as_given, "trainable_token_indices target_parameters"),
}
# Training scripts' names for LoraConfig's keys.
_PREFIXED = ("r", "target_modules", "target_parameters", "modules_to_save", "task_type")
_AS_IN_PEFT = ("lora_alpha", "lora_dropout", "target_modules", "modules_to_save", "use_dora", "use_rslora")
_SCRIPT_NAMES = {f"lora_{key}": key for key in _PREFIXED} | {"lora_rank": "r"}
_SCRIPT_NAMES |= {key: key for key in _AS_IN_PEFT}
# Under a heading, the prefix may be missing.
_SECTION_NAMES = _SCRIPT_NAMES | {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout"}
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


def take_loading(settings: Settings, stored_dtype: str, default_dtype: str) -> dict[str, Any]:
    """Keywords of from_pretrained."""
    keys = ("dtype", "torch_dtype")
    dtype = settings.take(lambda value: stored_dtype if is_auto(value) else dtype_name(value), *keys)
    flash = settings.take(read.flag, *FLASH_KEYS)
    kernel = settings.take(read.word, "attn_implementation") or ("flash" if flash else None)
    loading = {"dtype": dtype or default_dtype, "quantization_config": _take_quantization(settings)}
    loading |= attention(kernel, "attn_implementation", settings)
    return {key: value for key, value in loading.items() if value}


def _take_quantization(settings: Settings) -> dict[str, Any] | None:
    for section, source in settings.given.pop("quantization_config", []):
        values = by_key_name(checked(read.mapping, section, "quantization_config", source), source)
        if (method := values.get("quant_method", "bitsandbytes")) != "bitsandbytes":
            settings.unsupported["quantization_config"] = f"autofit cannot quantise weights with {method}"
        settings.add({key: value for key, value in values.items() if key in QUANTIZATION}, source)
    config = settings.take_each(QUANTIZATION)
    if settings.take(read.flag, "use_bnb_nested_quant"):
        config["bnb_4bit_use_double_quant"] = True
    if config.get("load_in_4bit") and config.get("load_in_8bit"):
        raise BadInput("the config asks for both 4-bit and 8-bit weights; keep one")
    return config if config.get("load_in_4bit") or config.get("load_in_8bit") else None


def take_adapter(settings: Settings, wanted: bool | None) -> dict[str, Any] | None:
    """The PEFT config, from an adapter_config.json or from a script's lora_r-style keys."""
    own = Settings(unsupported=settings.unsupported)
    for section, source in settings.given.pop("peft_config", []):
        values = by_key_name(checked(read.mapping, section, "peft_config", source), source)
        if str(values.get("peft_type", "LORA")).upper() == "LORA":
            values = {_SECTION_NAMES.get(key, key): value for key, value in values.items()}
        own.add({"peft_type": "LORA"} | values, source)
    for name, key in _SCRIPT_NAMES.items():
        for value, source in settings.given.pop(name, []):
            own.add({key: value}, source)
    if wanted is False or not (wanted or own.given):
        return None
    own.take_matching(_BOOKKEEPING)
    peft_type = (own.take(read.word, "peft_type") or "lora").upper()
    if peft_type != "LORA":
        return {"peft_type": peft_type} | own.take_each(dict.fromkeys(own.given, read.as_given))
    config = {"peft_type": peft_type} | own.take_each(LORA)
    if str(own.take(read.as_given, "init_lora_weights")).lower() not in ("none", "true", "false", "gaussian"):
        own.unsupported["init_lora_weights"] = "this initialisation takes memory of its own at the start"
    own.refuse_the_rest()
    return config
