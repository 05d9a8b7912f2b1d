"""Parquet and Arrow files. They are read and not mapped, since mapped pages count as the process's memory."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from autofit.sizes import MIB

_BATCH_BYTES = 2 * MIB
_BATCH_ROWS = 1024


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import parquet

    with path.open("rb") as source, parquet.ParquetFile(source, buffer_size=MIB, pre_buffer=False) as file:
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            size = _rows_at_once(group.num_rows, group.total_byte_size)
            for batch in file.iter_batches(size, [index], use_threads=False):
                yield from _rows(batch)


def arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        reader = _arrow_reader(file)
        is_stream = not hasattr(reader, "get_batch")
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            yield from _rows(batch)


def stored_class_names(path: Path, is_parquet: bool) -> dict[str, list[str]]:
    """The names that `datasets` stored with the columns of class numbers."""
    from pyarrow import parquet

    with path.open("rb") as file:
        schema = parquet.read_schema(file) if is_parquet else _arrow_reader(file).schema
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    import datasets

    return class_names(datasets.Features.from_arrow_schema(schema))


def class_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    inner = {column: getattr(feature, "feature", feature) for column, feature in features.items()}
    return {column: feature.names for column, feature in inner.items() if hasattr(feature, "names")}


def _arrow_reader(file: IO[bytes]) -> Any:
    """`datasets` writes the stream format, and pandas and Polars the file format."""
    from pyarrow import ipc

    is_file_format = file.read(6) == b"ARROW1"
    file.seek(0)
    return ipc.open_file(file) if is_file_format else ipc.open_stream(file)


def _rows_at_once(rows: int, size: int) -> int:
    return min(max(rows * _BATCH_BYTES // max(size, 1), 1), _BATCH_ROWS)


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    import pyarrow

    size = _rows_at_once(batch.num_rows, batch.nbytes)
    for start in range(0, batch.num_rows, size):
        yield from batch.slice(start, size).to_pylist()
    pyarrow.default_memory_pool().release_unused()
