"""The user's data as the samples that a Trainer takes. Memory stays flat while they are made and read."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from autofit.data.labels import Classes
from autofit.data.samples import SampleFile
from autofit.data.table import Record
from autofit.errors import BadInput
from autofit.samples.profile import example
from autofit.samples.reading import Reading
from autofit.tasks.classification import check_class_count
from autofit.tasks.tokens import Row

_LARGEST_KEPT = 64


class Samples:
    """A torch dataset. Images and audio are decoded one at a time, as they are read."""

    def __init__(self, reading: Reading, records: Iterable[Record], *, came_encoded: bool) -> None:
        task, limit = reading.task, reading.workload.seq_len
        self._task, self._file, self._encoder = task, SampleFile(), None if came_encoded else reading.encoder
        self.classes: Classes | None = None if came_encoded else reading.classes
        # Of the inputs after the cut: all their tokens, and how many samples are as long as the length allows.
        self.tokens = self.at_limit = 0
        unscored, first_unscored, largest = 0, "", list[tuple[int, int]]()
        for place, row in records:
            if task.first_scored(row) >= limit:
                unscored, first_unscored = unscored + 1, first_unscored or place
                continue
            length = min(task.input_length(row), limit)
            self.tokens += length
            if length == limit:
                self.at_limit += 1
            push = heapq.heappush if len(largest) < _LARGEST_KEPT else heapq.heappushpop
            push(largest, (_size(row), len(self._file)))
            self._file.append(row)
        self._file.flush()
        # The indexes of the samples that take the most memory, the largest first.
        self.largest = [index for _, index in sorted(largest, reverse=True)]
        self.notes, self.has_validation = reading.notes, reading.table.has_validation
        # No more than this share of the rows has lost anything to the lengths.
        self.cut_share = 1.0 if came_encoded else (reading.rows_cut + unscored) / max(reading.rows_encoded, 1)
        if unscored:
            cut = f"{limit} tokens end before the answer starts"
            if not len(self):
                raise BadInput(
                    f"in every sample of {reading.table.name}, {cut}; search with a longer --seq-len, or pass --loss-on all"
                )
            self.notes.append(f"Rows are left out where {cut} ({unscored:,}, the first at {first_unscored}).")
        if not len(self):
            raise reading.no_samples()
        self.example = () if came_encoded else example(reading, self._file[0], reading.workload)

    def __len__(self) -> int:
        return len(self._file)

    def __getitem__(self, index: int) -> Row:
        row = self._file[index]
        return row if self._encoder is None else self._task.finish(row, self._encoder)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))


def samples_of(reading: Reading, most: int | None = None) -> Any:
    """A dataset whose rows the task's `collate` takes. With `most`, only that many from the start."""
    task, table, workload, config = reading.task, reading.table, reading.workload, reading.config
    if task.is_encoded(table.examples):
        if table.dataset is not None:
            return table.dataset
        return Samples(reading, islice(reading.ready_rows(), most), came_encoded=True)
    if reading.classes is not None:
        if reading.classes.are_scores and config.num_labels != 1:
            raise BadInput(
                f"the labels in {table.name} are scores, not classes; search again with this --data, or with --set num_labels=1"
            )
        check_class_count(reading.classes.count, config)
    samples = Samples(reading, islice(reading.training_rows(reading.samples()), most), came_encoded=False)
    # What the model cannot take is better refused now than in the first training step.
    task.collate([samples[0]], config, workload)
    return samples


def _size(row: Row) -> int:
    """Tokens, or the bytes of an image or a clip."""
    size = 0
    for value in row.values():
        if isinstance(value, dict):
            size += len(value["bytes"]) or Path(value["path"]).stat().st_size
        else:
            size += len(value) if isinstance(value, list) else np.size(value)
    return size
