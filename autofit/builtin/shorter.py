"""Steps on shorter batches than the worst. Dry runs and trials end with some, to time the data's usual lengths."""

import copy
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch

from autofit.builtin.assembly import Assembly
from autofit.builtin.base import Batch
from autofit.builtin.worst_case import worst_batch
from autofit.nested import map_nested
from autofit.setup import Workload
from autofit.tasks import get_task
from autofit.trace.epoch import Shape


def shorten_steps(trainer: Any, assembly: Assembly, next_shape: Callable[[], Shape | None]) -> None:
    """Before each step, `next_shape` gives the shape of all its micro-batches, or None to leave them as they are."""
    fetch = trainer.get_batch_samples

    def shortened(batches: Iterator[Batch], count: int, *rest: Any) -> Any:
        if (shape := next_shape()) is None:
            return fetch(batches, count, *rest)
        batch = dict(_batch_of(shape, assembly))
        batches = (map_nested(torch.Tensor, torch.clone, batch) for _ in islice(batches, count))
        if not assembly.setup.packs:
            return fetch(batches, count, *rest)
        # The shape is that of packed rows, which must not be packed again with the next micro-batch's.
        apart = [fetch(batches, 1, *rest) for _ in range(count)]
        return [packed for (packed,), _ in apart], apart[0][1]

    trainer.get_batch_samples = shortened


def _batch_of(shape: Shape, assembly: Assembly) -> Batch:
    rows, *lengths = shape
    trainable = copy.copy(assembly.trainable)
    trainable.workload = _at_lengths(trainable.workload, lengths)
    return worst_batch(trainable, assembly.setup, rows)


def _at_lengths(workload: Workload, lengths: list[int]) -> Workload:
    if workload.columns:
        counts = (count for count, _ in workload.columns)
        return workload.replace(columns=tuple(zip(counts, lengths, strict=True)))
    task = get_task(workload.task)
    return workload.replace(
        seq_len=lengths[0] if task.has_length else workload.seq_len,
        target_len=lengths[-1] if task.has_target else None,
    )
