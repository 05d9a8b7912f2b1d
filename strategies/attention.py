"""The attention kernel. The eager one keeps a length × length matrix for every head."""

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When


class Attention(Strategy):
    key = "attention"
    order = 60

    def options(self, context: Context) -> list[Option]:
        kernels = context.model.attention_kernels

        def lacks(kernel: str) -> str | None:
            if not context.model.from_transformers:
                return "your builder chooses the attention"
            return None if kernel in kernels else f"this model has no {kernel} attention"

        no_flash = lacks("flash")
        if no_flash is None and not (context.card and context.card.has_flash_attention):
            no_flash = "FlashAttention needs a card of compute capability 8.0"
        # Where no fused kernel takes the model's heads, sdpa falls back to fp32 and eager can be leaner.
        eager_when = When.LAST_RESORT if context.card else When.ON_REQUEST
        # Eager attention writes and reads its matrix; fused kernels train 1.2 to 3 times as fast (Dao et al. 2022).
        eager = Option("eager", eager_when, label="eager attention", slowdown=1.2)
        return [
            Option("sdpa", unavailable=lacks("sdpa")),
            eager if "sdpa" in kernels else Option("eager"),
            Option(
                "flash",
                When.ON_REQUEST,
                needs=("flash_attn",) if context.budget.here else (),
                unavailable=no_flash,
                label="FlashAttention",
            ),
        ]

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        return "FlashAttention has no fp32" if value == "flash" and recipe["precision"] == "fp32" else None

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        name = setup.model.get("attn_implementation")
        if name is None:  # As transformers chooses.
            return "sdpa" if "sdpa" in context.model.attention_kernels else "eager"
        return "flash" if "flash" in name else str(name)

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if not context.model.from_transformers:
            return setup
        return setup.merge(model={"attn_implementation": "flash_attention_2" if value == "flash" else value})
