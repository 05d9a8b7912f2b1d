"""ZeRO-3's sub-groups: it steps, and offloads, one at a time, so their size sets the step's temporaries."""

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When

DEEPSPEED_DEFAULT = 1_000_000_000
# Enough sub-groups that a partial offload can be set in steps of about 3%.
FITTED_COUNT = 32


class SubGroup(Strategy):
    key = "sub_group"
    order = 54

    def options(self, context: Context) -> list[Option]:
        return [Option("fitted"), Option("large", When.ON_REQUEST, label="large sub-groups")]

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        return "only --zero 3 has sub-groups" if value == "large" and recipe["zero"] != 3 else None

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        is_large = setup.zero.get("sub_group_size", DEEPSPEED_DEFAULT) >= DEEPSPEED_DEFAULT
        return "large" if recipe["zero"] == 3 and is_large else None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if recipe["zero"] != 3:
            return setup
        fitted = context.model.parameters // (context.budget.ranks.data_parallel * FITTED_COUNT)
        size = DEEPSPEED_DEFAULT if value == "large" else min(max(fitted, 1), DEEPSPEED_DEFAULT)
        return setup.merge(deepspeed={"zero_optimization": {"sub_group_size": size}})
