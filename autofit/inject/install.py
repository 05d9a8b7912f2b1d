"""Runs as each Python of a command starts."""

from importlib import import_module

from autofit.hooks.startup import when_imported
from autofit.inject import intercept
from autofit.inject.plan import Plan
from autofit.inject.sandbox import files, ranks, services, shells
from autofit.inject.sandbox.overlay import Overlay
from autofit.inject.sandbox.reads import Reads


def install() -> None:
    plan = Plan.read()
    ranks.install(plan)
    if not plan.is_confined:
        shells.install(plan)
    files.install(Overlay(plan, Reads(plan).note))
    services.install(plan)
    # By name, since it imports torch.
    when_imported("torch", lambda _: import_module("autofit.inject.observe.loops").install(plan))
    # After the trial's hooks, so that they see the arguments as they are changed.
    intercept.install(plan.changes)
