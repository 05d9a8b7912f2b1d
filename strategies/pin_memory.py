"""Pinned host memory for offload. Copies are faster, but torch rounds each block up to a power of two."""

from autofit.plugin import Candidate, Context, Option, Recipe, Setup, Strategy, Value, When

from .offload import PINNED


class PinMemory(Strategy):
    key = "pin_memory"
    order = 52

    def options(self, context: Context) -> list[Option]:
        reason = None if context.budget.on_gpu else "there is no GPU to pin memory for"
        # Pinned memory crosses the bus about twice as fast, and copies are taken as half of an offloaded step.
        return [
            Option("off"),
            Option("on", When.MEMORY_BINDS, unavailable=reason, label="pinned", slowdown=0.75),
        ]

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        offloads = recipe["offload"] != "none" or recipe.get("fsdp") == "offload"
        return "only offloaded memory is pinned" if value == "on" and not offloads else None

    def remedy(self, value: Value, candidate: Candidate) -> Value | None:
        """WSL and containers limit pinning well below the RAM that is free."""
        return "off" if value == "on" and candidate.outcome in ("host_oom", "gpu_oom") else None

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        if setup.fsdp and setup.fsdp.get("cpu_offload") and context.budget.on_gpu:
            return "on" if setup.fsdp.get("cpu_offload_pin_memory", True) else None
        if setup.hooks.get("offload") == PINNED:
            return "on"
        sections = [setup.zero.get(name, {}) for name in ("offload_optimizer", "offload_param")]
        is_pinned = any(
            part.get("device", "none") != "none" and part.get("pin_memory", True) for part in sections
        )
        return "on" if is_pinned and recipe["offload"] != "none" and context.budget.on_gpu else None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if setup.fsdp is not None and recipe.get("fsdp") == "offload":
            return setup.merge(training={"fsdp_config": {"cpu_offload_pin_memory": value == "on"}})
        if setup.deepspeed is None:
            return setup
        sections = [name for name in ("offload_optimizer", "offload_param") if name in setup.zero]
        return setup.merge(
            deepspeed={"zero_optimization": {name: {"pin_memory": value == "on"} for name in sections}}
        )
