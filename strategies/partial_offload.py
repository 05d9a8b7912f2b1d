"""ZeRO-3 partial offload: a share of the optimizer stays on the card, so spare VRAM relieves host RAM."""

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When


class PartialOffload(Strategy):
    key = "offload_percent"
    order = 53

    def options(self, context: Context) -> list[Option]:
        when = When.LAST_RESORT if context.budget.on_gpu else When.ON_REQUEST
        return [Option(100)] + [
            Option(percent, when, "needs a C++ compiler", cost=1, label=f"{percent}% offloaded")
            for percent in (75, 50, 25)
        ]

    def when(self, option: Option, recipe: Recipe) -> When:
        return option.when if option.value == 100 or recipe["method"] == "full" else When.ON_REQUEST

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        if value != 100 and (recipe["zero"], recipe["offload"]) != (3, "optimizer"):
            return "partial offload needs --zero 3 --offload optimizer"
        return None

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        return round(100 * float(setup.zero.get("offload_optimizer", {}).get("ratio", 1)))

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if value == 100:
            return setup
        return setup.merge(
            deepspeed={
                "zero_optimization": {"offload_optimizer": {"ratio": int(value) / 100}},
                # DeepSpeed splits only its own CPU Adam between the host and the card.
                "zero_force_ds_cpu_optimizer": True,
            }
        )
