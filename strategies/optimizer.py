"""The optimizer, whose state is two fp32 numbers per weight under AdamW."""

from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When

_TRAINER_NAMES = {"adamw": "adamw_torch_fused", "adamw-8bit": "adamw_bnb_8bit", "adafactor": "adafactor"}
_OTHER_NAMES = {"adamw_torch": "adamw", "adam": "adamw", "adamw_8bit": "adamw-8bit"}


class Optimizer(Strategy):
    key = "optimizer"
    order = 40
    changes_training = True
    code = "8-bit AdamW in the place of torch's"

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
        is_torchs = context.own.training.get("optim") in ("adam", "adamw")
        if context.model.has_own_loop and value == "adamw-8bit" and is_torchs:
            return self.apply("adamw", recipe, setup, context).merge(hooks={self.name: value})
        return setup.merge(training={"optim": _TRAINER_NAMES[str(value)]})

    def install(self, value: Value) -> None:
        """Asked for torch's Adam or AdamW, the program gets that of bitsandbytes with the same settings."""
        import torch

        def new(kind: Any, *args: Any, **kwargs: Any) -> Any:
            # A copy and an unpickled one come with no arguments.
            if kind not in (torch.optim.Adam, torch.optim.AdamW) or not (args or kwargs):
                return object.__new__(kind)
            import bitsandbytes

            own = object.__new__(kind)
            own.__init__(*args, **kwargs)
            if own.defaults["amsgrad"] or own.defaults["maximize"]:
                raise RuntimeError("8-bit AdamW has no amsgrad and no maximize")
            is_decoupled = kind is torch.optim.AdamW or own.defaults.get("decoupled_weight_decay")
            settings = {name: own.defaults[name] for name in ("lr", "betas", "eps", "weight_decay")}
            made = bitsandbytes.optim.AdamW8bit if is_decoupled else bitsandbytes.optim.Adam8bit
            return made(own.param_groups, **settings)

        for kind in (torch.optim.Adam, torch.optim.AdamW):
            kind.__new__ = staticmethod(new)  # type: ignore[method-assign, assignment]
