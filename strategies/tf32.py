"""TF32: fp32 matrix products on the tensor cores of Ampere and later cards."""

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value


class Tf32(Strategy):
    key = "tf32"
    order = 80
    changes_training = True

    def options(self, context: Context) -> list[Option]:
        reason = (
            None if context.card and context.card.has_tf32 else "TF32 needs a card of compute capability 8.0"
        )
        gives_up = "matrix products keep 10 bits of mantissa"
        return [Option("off"), Option("on", gives_up=gives_up, cost=1, unavailable=reason, label="TF32")]

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        return "TF32 speeds up only fp32" if value == "on" and recipe["precision"] != "fp32" else None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        return setup.merge(training={"tf32": value == "on"})
