"""Full fine-tuning: every weight trains."""

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value


class Full(Strategy):
    key = "method"
    order = 0
    changes_training = True

    def options(self, context: Context) -> list[Option]:
        return [Option("full", unavailable=context.model.why_only_adapters, label="full")]

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        rate = context.model.learning_rates.get("full", 5e-5)  # Trainer's default.
        return setup.merge(training={"learning_rate": rate})
