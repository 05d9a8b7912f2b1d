"""Runs as each Python of a command starts."""

import os
import time
from functools import partial
from importlib import import_module

from autofit.hooks.loopback import meet_on_files, only_loopback
from autofit.hooks.startup import when_imported
from autofit.inject import intercept
from autofit.inject.events import Observations
from autofit.inject.observe.settings import SettingsFinder
from autofit.inject.plan import Plan
from autofit.inject.sandbox import files, services, shells
from autofit.inject.sandbox.overlay import Overlay
from autofit.inject.sandbox.reads import Reads
from autofit.inject.sandbox.seal import Seal


def install() -> None:
    plan = Plan.read()
    _follow_ranks(plan)
    if not plan.is_confined:
        shells.install(plan)
    files.install(Overlay(plan, Reads(plan).note))
    services.install(plan)
    start = SettingsFinder(), Seal(plan), time.monotonic()
    # By name, since it imports torch.
    when_imported("torch", lambda _: import_module("autofit.inject.observe.loops").install(plan, *start))
    # After the trial's hooks, so that they see the arguments as they are changed.
    intercept.install(plan.changes)


def _follow_ranks(plan: Plan) -> None:
    """Follow a launcher into its ranks, and end those that need not run."""
    only_loopback()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        if plan.split.nodes > 1:  # The other machines' ranks are among those that do not run.
            os.environ["WORLD_SIZE"] = str(plan.split.world_size)
        _joins(plan, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    meet_on_files(str(plan.folder), partial(_launches, plan), partial(_joins, plan))


def _launches(plan: Plan, gpus: int, nodes: int) -> bool:
    if (gpus, nodes) not in ((1, 1), (plan.split.per_node, plan.split.nodes)):
        plan.stop(Observations(launches=(gpus, nodes)))
    return True


def _joins(plan: Plan, rank: int, world_size: int) -> bool:
    if world_size not in (1, plan.split.world_size):
        os.environ["RANK"] = "0"  # The caller may not be listening to any other.
        plan.stop(Observations(launches=(world_size, 1)))
    if rank not in plan.ranks:
        os._exit(0)
    return True
