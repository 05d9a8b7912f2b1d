"""An export's lengths were chosen for the search's data. They must not cut away much more of other data."""

import copy
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from autofit.builtin.base import Trainable
from autofit.description import DataProfile
from autofit.errors import BadInput
from autofit.result import SearchResult
from autofit.setup import OWN_TASK, Workload

# Of the average sample. More data like the search's loses a few hundredths, where a sample passes its longest.
_MOST_LOST_BEYOND = 0.1
# They give a mean share to within a few hundredths.
_MOST_COLLATED = 500


def check_lengths(
    result: SearchResult, trainable: Trainable, data: Any, collator: Any = None, cut_share: float = 1
) -> None:
    """After a search with no data, a length that the user chose stands.

    Where it is known that at most `cut_share` of the rows are cut, and those are few, the data is not read again.
    """
    workload, searched = trainable.workload, result.data
    if workload.task == OWN_TASK or (searched is None and not workload.default_lengths):
        return
    allowed = (_most_lost(searched, workload) if searched else 0) + _MOST_LOST_BEYOND
    if cut_share <= allowed:
        return
    from autofit.builtin.task import UNCUT_TASKS
    from autofit.samples.profile import Measurement
    from autofit.tasks import get_task
    from autofit.tasks.embedding import fitted_lengths

    task = get_task(workload.task)
    is_streamed = not isinstance(data, str | Path) and not hasattr(data, "__len__")
    if collator is not None and (task.name in UNCUT_TASKS or not task.has_length):
        return
    if is_streamed or not (task.has_length or task.has_target):
        return
    if collator is None:
        measured = Measurement(data, workload, trainable.config)
        inputs, targets, lost = measured.inputs, measured.targets, measured.lost_share(workload)
    else:
        inputs, targets = _collated_lengths(data, collator)
        kept = workload.seq_len / inputs
        if workload.target_len:
            kept = np.minimum(kept, workload.target_len / targets)
        lost = float(1 - kept.clip(max=1).mean())
    if lost <= allowed:
        return
    flags, longest = f"--seq-len {workload.seq_len}", f"{inputs.max():,} tokens"
    if task.has_target:
        flags += f" --target-len {workload.target_len}"
        longest += f", and its longest target {targets.max():,}"
    source = shlex.quote(str(data)) if isinstance(data, str | Path) else "SOURCE"
    if len(workload.columns) > 1:
        fitted = ", ".join(map(str, fitted_lengths(workload, 0)))
        raise BadInput(
            f"this recipe is for a sample's texts of {fitted} tokens, which would cut away {lost:.0%} of a text "
            f"in the average sample; the data's longest have {', '.join(map(str, measured.texts.max(axis=0)))}. "
            f"Search again with --data {source}"
        )
    raise BadInput(
        f"this recipe is for {flags}, which would cut away {lost:.0%} of the average sample; the data's longest has {longest}. "
        f"Search again with --data {source}, and add {flags} only if you want that cut"
    )


def _collated_lengths(data: Any, collator: Any) -> Any:
    """The tokens in the input and in the target of an even spread of the rows, each collated alone."""
    lengths = []
    for index in range(0, len(data), -(-len(data) // _MOST_COLLATED)):
        batch = collator([copy.copy(data[index])])
        mask = batch.get("attention_mask")
        tokens = np.shape(batch.get("input_ids", [1]))[-1] if mask is None else mask.sum()
        lengths.append((int(tokens), np.shape(batch.get("labels", [1]))[-1]))
    return np.array(lengths).clip(min=1).T


def _most_lost(searched: DataProfile, workload: Workload) -> float:
    """A bound on the share that the search's data lost: as if every sample that was cut were the longest."""
    kept = min(1, workload.seq_len / max(searched.longest, 1))
    if searched.longest_target and workload.target_len:
        kept = min(kept, workload.target_len / searched.longest_target)
    return (searched.cut * (1 - kept) + searched.skipped) / (searched.samples + searched.skipped)
