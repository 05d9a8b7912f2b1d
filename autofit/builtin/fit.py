"""What a winner's arguments and its model carry, so that a Trainer of the user's own is held to it."""

from typing import Any, NamedTuple

from autofit.builtin.base import Trainable
from autofit.result import SearchResult
from autofit.setup import Setup, Workload
from autofit.tasks import TASKS


class Fit(NamedTuple):
    # The micro-batch and the accumulation of the user's own settings, if they gave any.
    own_batch: tuple[int, int] | None
    # Whether the model divides its loss by the labels of the whole step.
    counts_labels: bool
    # The most positions of a prediction, and of an input. None where evaluation gives only a loss.
    lengths: tuple[int | None, int] | None
    # What the fit leaves to a rank.
    spare_ram_bytes: int | None
    # Whether no token attends to padding on its right.
    is_causal: bool = False
    # The Setup as it runs here, as a dict.
    setup: Any = None


def fit_of(result: SearchResult, setup: Setup) -> Fit:
    best, budget, task = result.best, result.budget, TASKS.get(result.workload.task)
    assert best is not None
    # The Trainers of the other tasks, and packing, split a step in ways of their own.
    is_plain = (task is None or task.trainer == Trainable.trainer_class) and not setup.packs
    own, used = result.own_setup if is_plain else None, best.phases.get("evaluation", best).ram_bytes or 0
    is_causal = task is not None and task.peft_task == "CAUSAL_LM"
    # An export of an earlier release has neither the model's class nor the probe's answer.
    counts_labels = setup.counts_labels if result.workload.auto_class else is_causal
    return Fit(
        own_batch=setup.as_batches_of(own) if own else None,
        counts_labels=own.counts_labels if own else counts_labels,
        is_causal=is_causal,
        lengths=predicted_lengths(result.workload),
        spare_ram_bytes=budget.ram_bytes and max(budget.ram_bytes - used, 0) // budget.gpus,
    )


def predicted_lengths(workload: Workload) -> tuple[int | None, int] | None:
    task = TASKS.get(workload.task)
    if task is None or task.name == "embedding":
        return None
    if task.new_head:
        return workload.seq_len if task.labels_tokens else None, workload.seq_len
    return workload.target_len or workload.seq_len, workload.seq_len
