"""Activation checkpointing: a layer's activations are dropped, and computed again in the backward pass."""

from typing import Any

from autofit.plugin import Candidate, Context, Option, Recipe, Setup, Strategy, Value, When

_KEYWORDS: dict[Value, Any] = {
    "full": {},
    "partial": {"every_n_layers": 2},
    "offload": {"offload": True},
    "non-reentrant": {},
}
# The hook's value for a loop that does its own checkpointing, and is to keep the checkpoints in RAM.
_ONLY_IN_RAM = "in-ram"
# For a loop whose model has no blocks to count.
_ASSUMED_LAYERS = 8
_TEXT_TASKS = ("causal-lm", "masked-lm", "seq2seq", "sequence-classification", "token-classification", "dpo")


class Checkpointing(Strategy):
    key = "checkpointing"
    order = 30
    code = "the checkpointing of its blocks"

    def options(self, context: Context) -> list[Option]:
        def reason(value: str) -> str | None:
            if context.model.has_own_loop:
                if value != "offload" and not (context.model.layers or _is_own(value, context)):
                    return "its model has no list of repeated blocks"
            elif not context.model.supports_checkpointing:
                return "this model has no checkpointing"
            elif not set(_KEYWORDS[value]) <= set(context.model.checkpointing_keywords):
                return "the installed transformers is too old for it"
            if value == "offload" and context.card is None:
                return "on a CPU the activations are in RAM already"
            if value == "non-reentrant" and not _is_reentrant(context):
                return "it differs from full only on an 8-bit base"
            return None

        # A layer's input is 2 of the 34 bytes that it keeps for each hidden unit (Korthikanti et al. 2022), and
        # one layer is whole at a time. A second forward pass adds a third to a step.
        one_layer = 1 / (context.model.layers or (_ASSUMED_LAYERS if context.model.has_own_loop else 1))
        kept = min(2 / 34 + one_layer, 1)

        def option(value: str, when: When, label: str, share: float, slowdown: float, **more: Any) -> Option:
            effect = {"leaves": {"activations": share}, "slowdown": slowdown, **more}
            return Option(value, when, unavailable=reason(value), label=label, **effect)

        return [
            Option("off"),
            option("full", When.MEMORY_BINDS, "checkpointing", kept, 4 / 3, is_expected=True),
            option("partial", When.MEMORY_BINDS, "half checkpointing", (1 + kept) / 2, 7 / 6),
            option("offload", When.LAST_RESORT, "checkpoints in RAM", one_layer, 1.5, moves_to_ram=True),
            # An 8-bit layer's inputs are 14 of those 34 bytes.
            option("non-reentrant", When.ON_REQUEST, "non-reentrant checkpointing", kept + 14 / 34, 4 / 3),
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
        if keywords.get("every_n_layers", 1) > 1:
            return "partial"
        return "non-reentrant" if _is_reentrant(context) and not keywords.get("use_reentrant") else "full"

    def diagnose(self, setup: Setup, candidate: Candidate, context: Context) -> str | None:
        if (
            not _is_reentrant(context)
            or setup.checkpointing is None
            or setup.checkpointing.get("use_reentrant")
        ):
            return None
        return (
            "bitsandbytes keeps the input of each 8-bit layer where checkpointing cannot drop it. With "
            "use_reentrant: true in gradient_checkpointing_kwargs it is dropped, at the same speed."
        )

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        argument = context.model.checkpointing_argument
        if value == "off":
            return setup.merge(training={argument: False})
        if context.model.has_own_loop:
            is_on = context.own.checkpointing is not None
            setup = setup.merge(training={argument: is_on or _is_own(value, context)})
            if _is_own(value, context):
                return setup
            return setup.merge(hooks={self.name: _ONLY_IN_RAM if is_on and value == "offload" else value})
        keywords = {"use_reentrant": _is_reentrant(context) and value != "non-reentrant", **_KEYWORDS[value]}
        if keywords["use_reentrant"] and context.budget.world_size > 1:  # DDP would see each gradient twice.
            setup = setup.merge(training={"ddp_find_unused_parameters": False})
        return setup.merge(training={argument: True, f"{argument}_kwargs": keywords})

    def install(self, value: Value) -> None:
        from .recompute import keep_activations_in_ram, recompute_blocks

        if value != _ONLY_IN_RAM:
            recompute_blocks(every=2 if value == "partial" else 1)
        if value in ("offload", _ONLY_IN_RAM):
            keep_activations_in_ram()


def _is_own(value: Value, context: Context) -> bool:
    """Whether a loop of the user's own does it by itself, already or once its option is set."""
    has_option = context.model.checkpointing_argument in context.model.own_options
    return value == "full" and (has_option or context.own.checkpointing is not None)


def _is_reentrant(context: Context) -> bool:
    """bitsandbytes keeps an 8-bit layer's input on its node of the graph, and only the reentrant kind builds no graph.

    That kind gives adapters no gradient where a layer's input needs none. transformers sees to that for text alone.
    """
    quantization = context.own.model.get("quantization_config") or context.model.quantization_config
    return bool(quantization.get("load_in_8bit")) and context.model.task in _TEXT_TASKS
