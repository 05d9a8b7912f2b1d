"""Options that no coarse estimate can judge. They are tried on the finalists alone, and on a card if need be.

A dry run cannot see compiled code. A search plans with the recipe less that, and only a trial gives the verdict.
"""

from autofit.devices.virtual import card
from autofit.hardware.budget import Budget
from autofit.hardware.machine import probe
from autofit.hardware.resolve import resolve
from autofit.job import Job
from autofit.plugin import Context, Recipe, Strategy
from autofit.predict.predictor import Predictor
from autofit.registry import registry, stand_in
from autofit.result import Candidate, Figures, Prediction
from autofit.search.resolved import ResolvedJob
from autofit.search.space import ACCUM
from autofit.setup import Setup, Workload
from autofit.sizes import MIB

# Assumed, on the safe side: what compiling a layer adds to a process's resident size.
COMPILER_BYTES = 600 * MIB


def with_a_card(job: Job, *, runs_trials: bool) -> Job:
    """The job on a virtual GPU, where its pins ask for what only a trial can judge and it would have none."""
    context = Context(job, Budget())
    asks = any(
        set(job.pins.get(strategy.key, ())) - {str(strategy.options(context)[0].value)}
        for strategy in registry().strategies.values()
        if type(strategy).stand_in is not Strategy.stand_in
    )
    if not asks or job.predict or job.device != "auto":
        return job
    budget = resolve(job, probe(), runs_trials=False).budget
    if not budget.on_gpu or (budget.here and runs_trials) or card.why_unavailable():
        return job
    return job.replace(device="virtual")


def variants(resolved: ResolvedJob, winner: Candidate | None) -> list[Recipe]:
    """The winner with each option that the pins allow and the search has left out, and with all of them."""
    if winner is None:
        return []
    space = resolved.space
    recipe = {key: value for key, value in winner.recipe.items() if key != ACCUM}
    changes = [
        {key: value}
        for key, allowed in space.allowed.items()
        for value, choice in allowed.items()
        if choice.option.finalists_only and key in resolved.job.pins and value != recipe[key]
    ]
    together = [{key: value for change in changes for key, value in change.items()}] * (len(changes) > 1)
    return [recipe | change for change in changes + together if not space.conflict(recipe | change)]


def expected(predictor: Predictor, workload: Workload, setup: Setup, budget: Budget) -> Figures | None:
    """Speed and RAM for the trial of a Setup that has no dry run: those of its stand-in, with the compiler's RAM."""
    if (seen := stand_in(setup)) == setup:
        return None
    (prediction,) = predictor.exact([(workload, seen, budget)])
    if not isinstance(prediction, Prediction):
        return None
    figures, extra_bytes = prediction.figures, COMPILER_BYTES * budget.gpus
    return Figures(
        samples_per_s=figures.samples_per_s,
        ram_bytes=(figures.ram_bytes or 0) + extra_bytes,
        phases={
            name: type(usage)(ram_bytes=(usage.ram_bytes or 0) + extra_bytes)
            for name, usage in figures.phases.items()
        },
    )


def expected_of(resolved: ResolvedJob, recipe: Recipe) -> Figures | None:
    return expected(
        resolved.session.predictor, resolved.workload, resolved.space.setup(recipe), resolved.budget
    )
