"""Runs as each Python of a command starts."""

from __future__ import annotations

from importlib import import_module

from autofit.process.startup import when_imported
from autofit.programs import intercept
from autofit.trial.inside import files, ranks, services, shells
from autofit.trial.inside.overlay import Overlay
from autofit.trial.inside.plan import Plan


def install() -> None:
    plan = Plan.read()
    ranks.install(plan)
    if not plan.is_confined:
        shells.install(plan)
    files.install(Overlay(plan.redirects, plan.downloads, plan.folder))
    services.install(plan)
    # By name, since these import torch.
    when_imported("torch", lambda _: import_module("autofit.trial.inside.device").install(plan))
    when_imported("torch", lambda _: import_module("autofit.trial.inside.loops").install(plan))
    # After the trial's hooks, so that they see the arguments as they are changed.
    intercept.apply(plan.changes)
