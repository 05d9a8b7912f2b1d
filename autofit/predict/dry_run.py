"""A dry run: the trainable's real Trainer on fake tensors, through two steps, evaluation and saving."""

import tempfile
from collections.abc import Callable

from autofit.builtin.assembly import Assembly
from autofit.builtin.base import Trainable
from autofit.builtin.worst_case import for_steps, trainer_of
from autofit.devices.fake.device import Fake
from autofit.hardware.budget import Budget
from autofit.predict import overheads
from autofit.setup import Setup
from autofit.trace.base import Trace

# The first step allocates the optimizer's state. The second stands for all later ones.
STEPS = 2


def dry_run(
    trainable: Trainable,
    setup: Setup,
    budget: Budget,
    rank: int = 0,
    *,
    every_layer: bool = False,
    steps: int = STEPS,
) -> Trace:
    def train(device: Fake) -> None:
        keywords = {"most_micro_steps": 2, "evaluation_batches": 1, **for_steps(steps, saves=True)}
        with tempfile.TemporaryDirectory() as output:
            trainer_of(Assembly(trainable, setup, device), output, [], device.mark, **keywords).train()

    trace = traced(train, budget, rank, every_layer=every_layer)
    trace.fixed_ram = overheads.fixed_ram(setup, budget)
    return trace


def traced(train: Callable[[Fake], None], budget: Budget, rank: int, *, every_layer: bool = False) -> Trace:
    """Alike layers are skipped. Where that fails, all are run."""
    device = Fake(budget, rank, skips_layers=not every_layer)
    try:
        with device:
            train(device)
        return device.whole_trace()
    except Exception:
        if device.alike is None:
            raise
        return traced(train, budget, rank, every_layer=True)
