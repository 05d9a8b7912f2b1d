"""A dry run: the program's real Trainer on fake tensors, through two steps, evaluation and saving."""

import tempfile
from collections.abc import Callable
from typing import Any

from autofit.backends.fake.backend import Fake
from autofit.backends.fake.trace import Trace
from autofit.hardware.budget import Budget
from autofit.predict import overheads
from autofit.programs.base import Program
from autofit.programs.run import Run
from autofit.programs.worst_case import Schedule, trainer_of
from autofit.setup import Setup

# The first step allocates the optimizer's state. The second stands for all later ones.
STEPS = 2


def dry_run(
    program: Program,
    setup: Setup,
    budget: Budget,
    rank: int = 0,
    *,
    every_layer: bool = False,
    steps: int = STEPS,
) -> Trace:
    def train(backend: Fake) -> None:
        schedule = Schedule(lambda state: state.global_step == steps, saves=True)
        keywords: dict[str, Any] = {"most_micro_steps": 2, "evaluation_batches": 1, "logging_strategy": "no"}
        with tempfile.TemporaryDirectory() as output:
            trainer_of(Run(program, setup, backend), output, [schedule], backend.mark, **keywords).train()

    trace = traced(train, budget, rank, every_layer=every_layer)
    trace.fixed_ram = overheads.fixed_ram(setup, budget)
    return trace


def traced(train: Callable[[Fake], None], budget: Budget, rank: int, *, every_layer: bool = False) -> Trace:
    """Alike layers are skipped. Where that fails, all are run."""
    backend = Fake(budget, rank, skips_layers=not every_layer)
    try:
        with backend:
            train(backend)
        return backend.whole_trace()
    except Exception:
        if backend.alike is None:
            raise
        return traced(train, budget, rank, every_layer=True)
