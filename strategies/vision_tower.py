"""A vision-language model's image encoder. While it is frozen, nothing in it is kept for the backward pass."""

import re
from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When


class VisionTower(Strategy):
    key = "vision_tower"
    order = 5
    code = "the frozen vision tower"

    def options(self, context: Context) -> list[Option]:
        has_images = context.model.task == "image-text" and bool(context.model.vision_tower)
        trained = Option(
            "trained",
            When.ON_REQUEST,
            unavailable=None if has_images else "no vision tower takes part in this task",
            label="vision tower trained",
        )
        frozen = Option("frozen")
        return [frozen, trained] if has_images or self.key in context.job.pins else [frozen]

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        is_frozen = (setup.peft or {}).get("exclude_modules") or setup.framework.get("trains")
        return None if is_frozen else super().recognise(setup, recipe, context)

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        tower, peft = context.model.vision_tower, setup.peft
        if value == "trained" or not tower:
            return setup
        is_new_lora = peft and peft["peft_type"] == "LORA" and context.model.adapter is None
        if peft and is_new_lora and not peft.get("exclude_modules"):
            return setup.merge(peft={"exclude_modules": rf"({'|'.join(map(re.escape, tower))})(\..*)?"})
        if context.model.task != "image-text" and peft is None:
            # A tower that takes no part gets no gradients. Only DDP waits for them, and ZeRO keeps state for it.
            if context.budget.world_size == 1 and not recipe.get("zero"):
                return setup
            if context.job.stock:
                return setup.merge(training={"ddp_find_unused_parameters": True})
        return setup.merge(hooks={self.name: ",".join(tower)})

    def prepare(self, value: Value, model: Any) -> None:
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        for name in str(value).split(","):
            base.get_submodule(name).requires_grad_(False)
