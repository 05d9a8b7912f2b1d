"""Settle a workload's lengths and classes from the user's data."""

import math
import warnings
from itertools import groupby
from pathlib import Path

import numpy as np

from autofit.data.labels import Classes
from autofit.data.table import Table
from autofit.description import DataProfile, SampleLengths
from autofit.errors import BadInput
from autofit.job import Job
from autofit.library_types import ModelConfig
from autofit.models.config import load_config, position_limit
from autofit.samples.profile import Lengths, Measurement
from autofit.setup import Workload
from autofit.sizes import round_up
from autofit.source import exists
from autofit.tasks import get_task

# A length that is not given covers every sample. But a few outliers should not cost every batch its size, so
# above the first figure it stops at twice the 99th percentile. Books would fit nothing, so it ends at the second.
_ALWAYS_COVERED = 2048
_LONGEST_CHOSEN = 8192
# A shorter column's length is a multiple of this, so that alike columns run as one and later data has some room.
_COLUMN_STEP = 16
# A head of this many classes is narrower than any model's layers.
_FEW_CLASSES = 100


def sized_for(
    data: object, job: Job, workload: Workload, table: Table | None = None
) -> tuple[Workload, DataProfile, SampleLengths | None, list[str]]:
    """The workload of the worst batch that the data can make, its profile and lengths, and what the user should know.

    `table` is the data, where it has been opened already.
    """
    task, config = get_task(workload.task), load_config(workload)
    measured, notes = Measurement(table or data, workload, config), []
    # T5's positions are relative, so its n_positions is a usual length and no limit.
    limit = (position_limit(config) or (getattr(config, "n_positions", None),))[0]
    if task.has_length:
        fate = "split" if measured.is_plain.all() else "cut"
        length, note = _length(measured.inputs, job.seq_len, limit, "--seq-len", "sample", fate)
        workload, notes = workload.replace(seq_len=length), [note]
    if task.has_target:
        length, note = _length(measured.targets, job.target_len, limit, "--target-len", "target", "cut")
        workload, notes = workload.replace(target_len=length), [*notes, note]
    if measured.texts.size:
        workload, note = _with_columns(workload, measured)
        notes.append(note)
    profile, left_out = measured.profile(workload)
    if isinstance(data, str | Path) and exists(Path(data)):
        profile = profile.replace(path=str(Path(data).absolute()))
    if profile.labels and task.new_head:
        workload = with_classes(workload, config, Classes(profile.labels, profile.label_names))
    return workload, profile, measured.lengths(workload), [*filter(None, notes), *left_out]


def _length(
    lengths: Lengths, given: int | None, limit: int | None, flag: str, what: str, fate: str
) -> tuple[int, str]:
    """The length and a note on it. A longer sample's `fate` is to be "cut" or "split"."""
    if given:
        return given, ""
    longest = max(int(lengths.max()), 2)
    usual = max(_ALWAYS_COVERED, 64 * math.ceil(2 * np.percentile(lengths, 99, method="lower") / 64))
    length = min(longest, usual, _LONGEST_CHOSEN, limit or longest)
    if length == longest:
        return length, f"Sized for the data's longest {what}, {longest} tokens; longer ones will be {fate}."
    why = "the most that is chosen unasked" if length < usual else "well above the 99th percentile"
    step = f"; {flag} {min(longest, limit or longest)} {fate}s less"
    if length == limit:
        why, step = "the model's limit", ""
    return length, f"Sized for {length} tokens, {why}. The longest {what} has {longest}{step}."


def _with_columns(workload: Workload, measured: Measurement) -> tuple[Workload, str]:
    """Each text of a sample at its own longest. A --seq-len beyond the data gives all of them as many times more."""
    longest = measured.texts.max(axis=0)
    if measured.lists_negatives:
        longest[2:] = longest[2:].max(initial=0)
    room = max(workload.seq_len / longest.max(), 1)
    lengths = [min(round_up(math.ceil(length * room), _COLUMN_STEP), workload.seq_len) for length in longest]
    columns = tuple((len(list(run)), length) for length, run in groupby(lengths))
    anchor, positive, *negatives = lengths
    note = f"Anchors are sized for {anchor} tokens{',' if negatives else ' and'} positives for {positive}"
    if negatives:
        sizes = " or ".join(map(str, dict.fromkeys(negatives)))
        note += (
            f", and {f'up to {len(negatives)} negatives' if negatives[1:] else 'one negative'} for {sizes}"
        )
    return workload.replace(negatives=len(negatives), columns=columns), f"{note}."


def with_classes(workload: Workload, config: ModelConfig, classes: Classes) -> Workload:
    """The workload whose head has these classes. Their names go in the config, which is saved with the model."""
    overrides = dict(workload.overrides)
    if classes.count != config.num_labels:
        wanted = overrides.setdefault("num_labels", classes.count)
        if wanted < classes.count:
            raise BadInput(f"the data has {classes.count} classes, more than --set num_labels={wanted}")
    if classes.names and list(classes.names) != [config.id2label.get(at) for at in range(config.num_labels)]:
        count = overrides.get("num_labels", config.num_labels)
        spare = (f"LABEL_{at}" for at in range(len(classes.names), count))
        overrides["label2id"] = {name: number for number, name in enumerate([*classes.names, *spare])}
    return workload.replace(overrides=overrides)


def retrained_for(classes: Classes, workload: Workload, config: ModelConfig) -> Workload:
    """An export's workload for the classes of the data that it now trains on, which the search may not have seen."""
    fits = classes.count <= config.num_labels and classes.are_scores == (config.num_labels == 1)
    is_stored = list(classes.names) == [config.id2label.get(at) for at in range(config.num_labels)]
    if fits and (is_stored or not classes.names):
        return workload
    if classes.count > max(config.num_labels, _FEW_CLASSES):
        text = f"The data has {classes.count} classes and the fit had {config.num_labels}, so it may take more memory."
        warnings.warn(text, stacklevel=2)
    overrides = {key: value for key, value in workload.overrides.items() if key != "label2id"}
    workload = workload.replace(overrides={**overrides, "num_labels": classes.count})
    return with_classes(workload, load_config(workload), classes)
