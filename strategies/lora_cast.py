"""PEFT's cast of each adapter's input to fp32. Autocast casts it straight back, and keeps a copy for every adapter."""

from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When


class LoraCast(Strategy):
    key = "lora_cast"
    order = 55
    code = "LoRA without its input cast"

    def options(self, context: Context) -> list[Option]:
        # Two Llama layers keep 15% fewer bytes without it, on a CPU. The slowdown is a dry run's, of Llama-3.1-8B.
        always = Option("always", leaves={"activations": 1 / 0.85}, slowdown=1.1)
        return [Option("needed"), always]

    def when(self, option: Option, recipe: Recipe) -> When:
        return When.ON_REQUEST if option.value == "always" and not _is_needless(recipe) else option.when

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        return "always" if _is_needless(recipe) and self.name not in setup.hooks else None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        return setup.merge(hooks={self.name: value}) if value == "needed" and _is_needless(recipe) else setup

    def prepare(self, value: Value, model: Any) -> None:
        for module in model.modules():
            if hasattr(module, "lora_A"):
                module.cast_input_dtype_enabled = _OutsideAutocast()


def _is_needless(recipe: Recipe) -> bool:
    """QLoRA's layers make no cast under autocast, and ZeRO and FSDP give the adapters 16 bits."""
    is_sharded = recipe["zero"] != 0 or recipe["fsdp"] != "off"
    return recipe["method"] == "lora" and recipe["precision"] in ("fp16", "bf16") and not is_sharded


class _OutsideAutocast:
    """In the place of PEFT's switch. The model may be called without autocast too, as when it generates."""

    def __bool__(self) -> bool:
        import torch

        return not (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"))
