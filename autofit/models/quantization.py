"""Checkpoints whose weights are stored quantised, and what from_pretrained makes of them."""

from collections.abc import Mapping
from typing import Any

from autofit.errors import Unsupported
from autofit.hardware.cards import Card
from autofit.setup import Setup, Workload

# transformers can turn these back into 16-bit weights as it loads them.
DEQUANTISED = ("mxfp4", "fp8")


def stored(config: Any) -> dict[str, Any]:
    """The checkpoint's own quantization_config, or nothing."""
    for part in (config, config.get_text_config(decoder=True)):
        if settings := getattr(part, "quantization_config", None):
            return dict(settings if isinstance(settings, Mapping) else settings.to_dict())
    return {}


def bits(settings: Mapping[str, Any]) -> int | None:
    """The width of bitsandbytes' weights. None for any other method."""
    return 4 if settings.get("load_in_4bit") else 8 if settings.get("load_in_8bit") else None


def method(config: Any) -> str | None:
    if not (settings := stored(config)):
        return None
    name = settings.get("quant_method") or "an unnamed method"
    return "bitsandbytes" if bits(settings) else str(getattr(name, "value", name)).lower()


def bitsandbytes_settings(config: Any, setup: Setup) -> dict[str, Any]:
    """Keywords of BitsAndBytesConfig. A checkpoint's own win, but for the type to compute in."""
    own, wanted = stored(config), setup.model.get("quantization_config") or {}
    if not bits(own):
        return dict(wanted)
    own = {key: value for key, value in own.items() if key.startswith(("load_in", "bnb_", "llm_int8"))}
    computes_in = setup.mixed_dtype or setup.model.get("dtype", "float32")
    own["bnb_4bit_compute_dtype"] = wanted.get("bnb_4bit_compute_dtype") or computes_in
    if new_head := wanted.get("llm_int8_skip_modules"):
        own["llm_int8_skip_modules"] = sorted({*new_head, *(own.get("llm_int8_skip_modules") or ())})
    return own


def refuse_the_unsized(workload: Workload, config: Any, setup: Setup, card: Card | None) -> None:
    name = method(config)
    if name in (None, "bitsandbytes"):
        return
    instead = "give the unquantised model, which --method qlora stores in 4 bits"
    if name not in DEQUANTISED:
        raise Unsupported(
            f"{workload.model} is quantised with {name}, whose kernels autofit cannot size; {instead}, "
            "or judge your own script with `autofit estimate -- COMMAND` on the card"
        )
    if setup.model.get("quantization_config"):
        raise Unsupported(f"bitsandbytes cannot quantise the {name} weights of {workload.model}; {instead}")
    if name == "fp8" and card and card.has_fp8 and not stored(config).get("dequantize"):
        raise Unsupported(
            f"on {card.name} the weights of {workload.model} stay in FP8, with kernels from the Hub that autofit "
            "cannot size; pass --set dequantize=true to train on 16-bit weights"
        )


def for_loading(config: Any, setup: Setup) -> dict[str, Any]:
    """The quantization_config that a quantised checkpoint is loaded with."""
    if method(config) == "bitsandbytes":
        return {"quant_method": "bitsandbytes", **bitsandbytes_settings(config, setup)}
    return {**stored(config), "dequantize": True}


def without(config: Any) -> Any:
    """The config, changed to that of the same model unquantised."""
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    return config
