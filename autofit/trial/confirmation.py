"""Whether a command's own options did what their names suggested, and left the rest of its training as it was."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from autofit.inject.events import Observations
from autofit.result import Candidate
from autofit.setup import Setup

_NOT_FOR_MEMORY = ("crashed", "unsupported")


class Refutation(NamedTuple):
    # That of the option to blame.
    role: str
    reason: str
    # Whether the option works, and the training changes with it.
    changes_training: bool = False


def refutation(wanted: Candidate, changes: Setup, own: Observations, seen: Observations) -> Refutation | None:
    """`own` is of the command as it is, and `seen` of its run with the changes."""
    names = [*changes.arguments, *(key for keys in changes.files.values() for key in keys)]
    if not names:
        return None
    given, batch = " and ".join(name.rstrip("=") for name in names), seen.setup.batch
    size, grad_accum = int(wanted.recipe["batch_size"]), int(wanted.recipe["grad_accum"])
    sets_batch = (size, grad_accum) != own.setup.batch
    if not seen.script:  # It did not come to a backward pass.
        role = "batch" if sets_batch else "checkpointing"
        role = "accumulation" if grad_accum != own.setup.grad_accum and len(names) > 1 else role
        return (
            Refutation(role, f"it did not start with {given}") if wanted.outcome in _NOT_FOR_MEMORY else None
        )
    if not seen.steps:
        return None
    if batch[0] != size:
        return Refutation("batch", f"with {given} its micro-batch was {batch[0]}, and not {size}")
    if batch[1] != grad_accum:
        return Refutation(
            "accumulation", f"with {given} a step had {math.prod(batch)} samples, and not {size * grad_accum}"
        )
    if sets_batch and math.prod(batch) == math.prod(own.setup.batch):
        if not _are_alike(own.rates, seen.rates):
            return Refutation("accumulation", f"its learning rate changes with {given}", True)
        if own.loss_weight and seen.loss_weight and not math.isclose(own.loss_weight, seen.loss_weight):
            return Refutation("accumulation", "it does not divide its loss by its accumulation", True)
    switches = [
        *changes.arguments.values(),
        *(one for keys in changes.files.values() for one in keys.values()),
    ]
    is_recorded = "bf16" in seen.setup.training
    if (
        any(str(value) in ("", "True") for value in switches)
        and is_recorded
        and seen.setup.checkpointing is None
    ):
        return Refutation("checkpointing", f"with {given} nothing was computed again")
    return None


def _are_alike(own: Sequence[float], new: Sequence[float]) -> bool:
    """A schedule's length may move by a step, so only the first rate has to be the same to the last digits."""
    return not (own and new) or (
        math.isclose(own[0], new[0], rel_tol=1e-3)
        and all(
            math.isclose(old - own[0], one - new[0], rel_tol=0.1) for old, one in zip(own, new, strict=False)
        )
    )
