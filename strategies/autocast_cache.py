"""Autocast's cache, which holds a 16-bit copy of every trainable weight through the forward pass."""

from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When


class AutocastCache(Strategy):
    key = "autocast_cache"
    order = 81
    code = "autocast without its cache"

    def options(self, context: Context) -> list[Option]:
        leaves = {"weight_copies": 1 / (context.model.layers or 1)}  # Those of the layer that runs.
        return [Option("on"), Option("off", When.MEMORY_BINDS, label="no cast cache", leaves=leaves)]

    def when(self, option: Option, recipe: Recipe) -> When:
        # Without checkpointing the backward pass keeps the copies anyway, and adapters' copies are small.
        pointless = recipe["checkpointing"] == "off" or recipe["method"] != "full"
        return When.ON_REQUEST if option.value == "off" and pointless else option.when

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        is_sharded = recipe["zero"] != 0 or recipe.get("fsdp", "off") != "off"
        if value == "off" and (recipe["precision"] not in ("fp16", "bf16") or is_sharded):
            return "only fp16 and bf16 without ZeRO or FSDP use autocast"
        return None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        return setup.merge(hooks={self.name: value}) if value == "off" else setup

    def prepare(self, value: Value, model: Any) -> None:
        # accelerate enters autocast inside the outermost module's call, so the hook goes on its children.
        # Leaving autocast restores the setting.
        for module in model.modules():
            if module is not model and next(module.parameters(recurse=False), None) is not None:
                module.register_forward_pre_hook(_switch_off)


def _switch_off(module: Any, args: Any) -> None:
    import torch

    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        torch.set_autocast_cache_enabled(False)
