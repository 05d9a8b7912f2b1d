"""Activation checkpointing: a layer's activations are dropped, and computed again in the backward pass."""

from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When

_KEYWORDS: dict[Value, Any] = {"full": {}, "partial": {"every_n_layers": 2}, "offload": {"offload": True}}


class Checkpointing(Strategy):
    key = "checkpointing"
    order = 30

    def options(self, context: Context) -> list[Option]:
        def reason(value: str) -> str | None:
            if not context.model.supports_checkpointing:
                return "this model has no checkpointing"
            if not set(_KEYWORDS[value]) <= set(context.model.checkpointing_keywords):
                return "the installed transformers is too old for it"
            if value == "offload" and context.card is None:
                return "on a CPU the activations are in RAM already"
            return None

        # A layer's input is 2 of the 34 bytes that it keeps for each hidden unit (Korthikanti et al. 2022), and
        # one layer is whole at a time. A second forward pass adds a third to a step.
        one_layer = 1 / (context.model.layers or 1)
        kept = min(2 / 34 + one_layer, 1)

        def option(value: str, when: When, label: str, share: float, slowdown: float, **more: Any) -> Option:
            effect = {"leaves": {"activations": share}, "slowdown": slowdown, **more}
            return Option(value, when, unavailable=reason(value), label=label, **effect)

        return [
            Option("off"),
            option("full", When.MEMORY_BINDS, "checkpointing", kept, 4 / 3, is_expected=True),
            option("partial", When.MEMORY_BINDS, "half checkpointing", (1 + kept) / 2, 7 / 6),
            option("offload", When.LAST_RESORT, "checkpoints in RAM", one_layer, 1.5, moves_to_ram=True),
        ]

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        if value != "off" and recipe["method"] == "head":
            return "a frozen body keeps no activations to checkpoint"
        return None

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        if (keywords := setup.checkpointing) is None:
            return None
        if keywords.get("offload"):
            return "offload"
        return "partial" if keywords.get("every_n_layers", 1) > 1 else "full"

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        argument = context.model.checkpointing_argument
        if value == "off":
            return setup.merge(training={argument: False})
        # The reentrant kind gives adapters no gradient when the layer's input needs none.
        keywords = {"use_reentrant": False, **_KEYWORDS[value]}
        return setup.merge(training={argument: True, f"{argument}_kwargs": keywords})
