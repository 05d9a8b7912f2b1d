"""Runs as each Python of a command starts."""

from __future__ import annotations

from importlib import import_module

from autofit.process.startup import when_imported
from autofit.programs import intercept
from autofit.trial.inside import files, ranks, services
from autofit.trial.inside.plan import Plan


def install() -> None:
    plan = Plan.read()
    ranks.install(plan)
    files.install(plan.redirects, plan.folder)
    services.install(plan)
    # By name, since these import torch.
    when_imported("torch", lambda _: import_module("autofit.trial.inside.loops").install(plan))
    # After the trial's hooks, so that they see the arguments as they are changed.
    intercept.apply(plan.changes)
