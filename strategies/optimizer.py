"""The optimizer, whose state is two fp32 numbers per weight under AdamW."""

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When

_TRAINER_NAMES = {"adamw": "adamw_torch_fused", "adamw-8bit": "adamw_bnb_8bit", "adafactor": "adafactor"}
_OTHER_NAMES = {"adamw_torch": "adamw", "adam": "adamw", "adamw_8bit": "adamw-8bit"}


class Optimizer(Strategy):
    key = "optimizer"
    order = 40
    changes_training = True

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
                leaves={"optimizer": 1 / 4},
            ),
            Option(
                "adafactor", When.ON_REQUEST, "another optimizer, with no momentum", 20, label="Adafactor"
            ),
        ]

    def when(self, option: Option, recipe: Recipe) -> When:
        if option.value == "adamw-8bit" and recipe["method"] != "full":
            return When.LAST_RESORT  # There is little state to shrink.
        return option.when

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        deepspeed, name = setup.deepspeed or {}, setup.training.get("optim", "adamw")
        # DeepSpeed's own optimizer takes the place of Trainer's, and so does its CPU Adam under offload.
        is_offloaded = setup.zero.get("offload_optimizer", {}).get("device", "none") != "none"
        if "optimizer" in deepspeed or (is_offloaded and deepspeed.get("zero_force_ds_cpu_optimizer", True)):
            name = deepspeed.get("optimizer", {}).get("type", "adamw").lower()
        names = {argument: value for value, argument in _TRAINER_NAMES.items()} | _OTHER_NAMES
        return names.get(name, str(name))

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        return setup.merge(training={"optim": _TRAINER_NAMES[str(value)]})
