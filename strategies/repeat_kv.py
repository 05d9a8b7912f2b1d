"""Repeat grouped keys and values for every query head, where no fused kernel would take them as they are."""

from functools import cache
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When

# From this torch the memory-efficient kernel takes grouped heads. Before it only the flash kernel does,
# which needs 16 bits and compute capability 8.0; the rest falls back to a length × length matrix for every head.
GROUPED_SINCE = (2, 14)


@cache
def torch_version() -> tuple[int, ...]:
    return tuple(int(part) for part in version("torch").split(".")[:2])


class RepeatKv(Strategy):
    key = "repeat_kv"
    order = 61
    code = "the repeated keys"

    def options(self, context: Context) -> list[Option]:
        card, reason = context.card, None
        if not context.model.grouped_heads:
            reason = "this model has no grouped keys and values"
        is_quadratic = card is not None and not card.has_flash_attention and torch_version() < GROUPED_SINCE
        return [
            Option("off"),
            Option(
                "on",
                When.ALWAYS if is_quadratic else When.ON_REQUEST,
                unavailable=reason,
                label="repeated keys",
                # The matrices are about half of a layer's activations at 1,024 tokens, and more beyond.
                leaves={"activations": 0.5} if is_quadratic else {},
            ),
        ]

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        if value == "on" and recipe["attention"] != "sdpa":
            return "only sdpa attention keeps them grouped"
        return None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if value == "on":
            return setup.merge(hooks={self.name: value})
        card = context.card
        if card and context.model.grouped_heads and recipe["attention"] == "sdpa":
            # With a mask transformers repeats them itself, so only a batch with no padding falls back.
            has_flash = card.has_flash_attention and context.budget.system == "linux"
            if torch_version() < GROUPED_SINCE and (recipe["precision"] == "fp32" or not has_flash):
                return setup.replace(pads=False)
        return setup

    def prepare(self, value: Value, model: Any) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register("sdpa", _attention)
        for module in model.modules():
            if getattr(module, "num_key_value_groups", 1) > 1:
                module.repeats_kv = True


def _attention(module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Other models in the process get transformers' own."""
    from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

    if getattr(module, "repeats_kv", False):
        key, value = (repeat_kv(tensor, module.num_key_value_groups) for tensor in (key, value))
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
