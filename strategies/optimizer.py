"""The optimizer, whose state is two fp32 numbers per weight under AdamW."""

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When

_TRAINER_NAMES: dict[Value, str] = {
    "adamw": "adamw_torch_fused",
    "adamw-8bit": "adamw_bnb_8bit",
    "adafactor": "adafactor",
}


class Optimizer(Strategy):
    key = "optimizer"
    order = 40

    def options(self, context: Context) -> list[Option]:
        return [
            Option("adamw"),
            Option(
                "adamw-8bit",
                When.MEMORY_BINDS,
                "Adam's state is rounded to 8 bits",
                cost=10,
                needs=("bitsandbytes",),
                label="8-bit AdamW",
            ),
            Option(
                "adafactor", When.ON_REQUEST, "another optimizer, with no momentum", 20, label="Adafactor"
            ),
        ]

    def when(self, option: Option, recipe: Recipe) -> When:
        if option.value == "adamw-8bit" and recipe["method"] != "full":
            return When.LAST_RESORT  # There is little state to shrink.
        return option.when

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        return setup.merge(training={"optim": _TRAINER_NAMES[value]})
