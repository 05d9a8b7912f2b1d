"""The user's data as the samples that a Trainer takes. Memory stays flat while they are made and read."""

import heapq
import os
import pickle
import struct
import tempfile
import threading
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from autofit.cache_folder import cache_folder
from autofit.data.labels import Classes
from autofit.data.table import Record
from autofit.errors import AutofitError, BadInput
from autofit.samples.profile import example
from autofit.samples.reading import Reading
from autofit.tasks.classification import check_class_count
from autofit.tasks.tokens import Row

_LARGEST_KEPT = 64
_PLACE = struct.Struct("QQ")


class _SampleFile:
    """Takes no memory for each row, and is gone when the process ends, however it does.

    It is read and not mapped, since mapped pages count as the process's memory.
    """

    def __init__(self) -> None:
        # Not in the system's temporary folder, which is often held in RAM.
        self._folder = cache_folder("samples")
        self._rows, self._places = (tempfile.TemporaryFile(dir=self._folder) for _ in range(2))  # noqa: SIM115
        self._count = self._size = 0
        self._lock = threading.Lock()

    def append(self, row: Row) -> None:
        data = pickle.dumps(row)
        try:
            for file, content in ((self._rows, data), (self._places, _PLACE.pack(self._size, len(data)))):
                file.write(content)
                file.flush()
        except OSError as error:
            raise AutofitError(
                f"cannot write the encoded samples to {self._folder}: {error.strerror}; point AUTOFIT_CACHE to another disk"
            ) from None
        self._count, self._size = self._count + 1, self._size + len(data)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Any]:
        place = self._read(self._places, range(self._count)[index] * _PLACE.size, _PLACE.size)
        return dict(pickle.loads(self._read(self._rows, *_PLACE.unpack(place))))

    def __reduce__(self) -> tuple[Any, ...]:
        """A DataLoader's worker that is spawned, as on Windows and macOS, cannot open the file. It gets a list."""
        return list, ([self[index] for index in range(self._count)],)

    def __del__(self) -> None:
        self._rows.close()
        self._places.close()

    def _read(self, file: IO[bytes], start: int, size: int) -> bytes:
        if hasattr(os, "pread"):  # Forked workers of a DataLoader share the file's position.
            return os.pread(file.fileno(), size, start)
        with self._lock:
            file.seek(start)
            return file.read(size)


class Samples:
    """A torch dataset. Images and audio are decoded one at a time, as they are read."""

    def __init__(self, reading: Reading, records: Iterable[Record], *, came_encoded: bool) -> None:
        task, limit = reading.task, reading.workload.seq_len
        self._task, self._file, self._encoder = task, _SampleFile(), None if came_encoded else reading.encoder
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
        # The indexes of the samples that take the most memory, the largest first.
        self.largest = [index for _, index in sorted(largest, reverse=True)]
        self.notes, self.has_validation = reading.notes, reading.table.has_validation
        # No more than this share of the rows has lost anything to the lengths.
        self.cut_share = 1.0 if came_encoded else (reading.rows_cut + unscored) / max(reading.rows_encoded, 1)
        cut = f"{limit} tokens end before the answer starts"
        if unscored and not len(self):
            step = "search with a longer --seq-len, or pass --loss-on all"
            raise BadInput(f"in every sample of {reading.table.name}, {cut}; {step}")
        if unscored:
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
        if isinstance(value, Path):
            size += value.stat().st_size
        else:
            size += len(value) if isinstance(value, list | bytes) else np.size(value)
    return size
