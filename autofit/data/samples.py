"""Encoded samples in a temporary file. It is read and not mapped, since mapped pages count as the process's memory."""

import os
import pickle
import struct
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

from autofit.cache import cache_folder
from autofit.errors import AutofitError

_PLACE = struct.Struct("QQ")


class SampleFile:
    """Takes no memory for each row, and is gone when the process ends, however it does."""

    def __init__(self) -> None:
        # Not in the system's temporary folder, which is often held in RAM.
        self._folder = cache_folder("samples")
        self._rows, self._places = (tempfile.TemporaryFile(dir=self._folder) for _ in range(2))  # noqa: SIM115
        self._count = self._size = 0
        self._lock = threading.Lock()

    def append(self, row: Mapping[str, Any]) -> None:
        data = pickle.dumps(row)
        with self._writing():
            self._rows.write(data)
            self._places.write(_PLACE.pack(self._size, len(data)))
        self._count, self._size = self._count + 1, self._size + len(data)

    def flush(self) -> None:
        with self._writing():
            self._rows.flush()
            self._places.flush()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Any]:
        start, size = _PLACE.unpack(
            self._read(self._places, range(self._count)[index] * _PLACE.size, _PLACE.size)
        )
        return dict(pickle.loads(self._read(self._rows, start, size)))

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

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise AutofitError(
                f"cannot write the encoded samples to {self._folder}: {error.strerror}; point AUTOFIT_CACHE to another disk"
            ) from None
