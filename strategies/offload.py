"""ZeRO offload: the optimizer, and under stage 3 the weights too, live in host RAM or on an NVMe drive."""

from functools import partial

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When


class Offload(Strategy):
    key = "offload"
    order = 51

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

    def when(self, option: Option, recipe: Recipe) -> When:
        if option.value == "optimizer" and recipe["method"] != "full":
            return max(option.when, When.LAST_RESORT)  # There is little state to move.
        return option.when

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        if value == "optimizer" and recipe["zero"] == 0:
            return "offload needs --zero 1, 2 or 3"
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
            return None if optimizer == "none" else "optimizer"
        return "parameters" if optimizer == "none" else "all"

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if setup.deepspeed is None:
            return setup
        optimizer = {"device": {"none": "none", "nvme": "nvme"}.get(str(value), "cpu")}
        if value == "nvme":
            optimizer["nvme_path"] = "autofit-nvme"  # Relative to where training starts.
        zero = {"offload_optimizer": optimizer}
        if recipe["zero"] == 3:
            zero["offload_param"] = {"device": "cpu" if value in ("all", "nvme") else "none"}
        # torch's fused AdamW runs on the host too, so DeepSpeed's own, which needs a compiler, is not forced.
        return setup.merge(deepspeed={"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False})
