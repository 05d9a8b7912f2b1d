"""Offload: the optimizer's state lives in RAM. Under ZeRO-3 the weights may too, or the state may be on an NVMe drive."""

from dataclasses import replace
from functools import partial
from typing import Any

from autofit.plugin import Candidate, Context, Option, Recipe, Setup, Strategy, Value, When

# The hook's values: without ZeRO the kind of RAM, and with it DeepSpeed less its needless copies.
PAGEABLE, PINNED, LEAN_ZERO = "pageable", "pinned", "lean-zero"
# Optimizers of the user's own that state_in_ram.py can step too.
_ALSO_IN_PIECES = ("adamax", "nadam", "radam", "rmsprop", "sgd")


class Offload(Strategy):
    key = "offload"
    order = 51
    code = "the lean offload to RAM"

    def options(self, context: Context) -> list[Option]:
        usual = last = When.ON_REQUEST
        if context.budget.on_gpu:
            usual, last = When.MEMORY_BINDS, When.LAST_RESORT
        # The card keeps the 16-bit weights, or under "all" the few layers that are gathered. Gradients leave it
        # bucket by bucket. The slowdowns are assumed: the host steps, and every byte crosses the bus.
        state, in_ram = {"optimizer": 0.0, "gradients": 0.0}, partial(Option, moves_to_ram=True)
        everything = state | {"weights": 0.1}
        return [
            Option("none"),
            in_ram("optimizer", usual, label="optimizer in RAM", leaves=state, slowdown=2),
            in_ram("all", last, label="weights+optimizer in RAM", leaves=everything, slowdown=3),
            Option("nvme", When.ON_REQUEST, "wears a drive, and needs libaio", 5, label="optimizer on NVMe"),
        ]

    def beside(self, option: Option, recipe: Recipe) -> Option:
        """Without ZeRO the gradients stay on the card, and the bus is crossed once a step."""
        if option.value == "optimizer" and recipe["zero"] == 0:
            return replace(option, leaves={"optimizer": 0.0}, slowdown=1.5)
        return option

    def when(self, option: Option, recipe: Recipe) -> When:
        if option.value == "optimizer" and recipe["method"] != "full":
            return max(option.when, When.LAST_RESORT)  # There is little state to move.
        return option.when

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        if value == "optimizer" and recipe.get("fsdp", "off") != "off":
            return "FSDP has an offload of its own, --fsdp offload"
        has_pieces = recipe["zero"] == 0 and recipe["optimizer"] in _ALSO_IN_PIECES
        if value == "optimizer" and recipe["optimizer"] != "adamw" and not has_pieces:
            return "only plain AdamW's state is offloaded"
        if value in ("all", "nvme") and recipe["zero"] != 3:
            return f"--offload {value} needs --zero 3"
        return None

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        # DeepSpeed ignores optimizer offload at stage 0, and parameter offload below stage 3.
        optimizer, parameters = (
            setup.zero.get(name, {}).get("device", "none") if int(recipe["zero"]) >= stage else "none"
            for name, stage in (("offload_optimizer", 1), ("offload_param", 3))
        )
        if recipe["zero"] == 3 and "nvme" in (optimizer, parameters):
            return "nvme"
        if parameters == "none":
            return None if optimizer == "none" and self.name not in setup.hooks else "optimizer"
        return "parameters" if optimizer == "none" else "all"

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if setup.deepspeed is None:
            memory = PINNED if recipe.get("pin_memory") == "on" else PAGEABLE
            return setup if value == "none" else setup.merge(hooks={self.name: memory})
        optimizer = {"device": {"none": "none", "nvme": "nvme"}.get(str(value), "cpu")}
        if value == "nvme":
            optimizer["nvme_path"] = "autofit-nvme"  # Relative to where training starts.
        elif value != "none" and not context.job.stock and context.own.deepspeed is None:
            # A user's own file is sized as DeepSpeed alone would run it.
            setup = setup.merge(hooks={self.name: LEAN_ZERO})
        zero = {"offload_optimizer": optimizer}
        if recipe["zero"] == 3:
            zero["offload_param"] = {"device": "cpu" if value in ("all", "nvme") else "none"}
        # torch's fused AdamW runs on the host too, so DeepSpeed's own, which needs a compiler, is not forced.
        return setup.merge(deepspeed={"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False})

    def diagnose(self, setup: Setup, candidate: Candidate, context: Context) -> str | None:
        is_offloaded = setup.zero.get("offload_optimizer", {}).get("device", "none") != "none"
        if setup.zero.get("stage") not in (1, 2) or not is_offloaded or self.name in setup.hooks:
            return None
        way_round = "The same recipe from a search without your config file, trained through its recipe.py,"
        if candidate.peak_phase == "load" and context.budget.on_gpu:
            return (
                "As it starts, DeepSpeed copies the weights on the card before it moves that copy to RAM. "
                f"ZeRO stage 3 does not. {way_round} has no such copy either."
            )
        if candidate.outcome == "host_oom":
            return (
                "DeepSpeed keeps up to two further copies of the weights in RAM, and makes one more to save. "
                f"{way_round} takes 16 bytes a weight."
            )
        return None

    def attach(self, value: Value, trainer: Any) -> None:
        if value == LEAN_ZERO:
            from .lean_zero import make_lean

            make_lean(trainer)
        if value != LEAN_ZERO:
            from .state_in_ram import offload_state

            offload_state(trainer, pins=value == PINNED)

    def install(self, value: Value) -> None:
        from .state_in_ram import offload_every_optimizer

        offload_every_optimizer(pins=value == PINNED)
