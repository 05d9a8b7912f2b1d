"""The user's data as a stream of rows, whatever it was stored in."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from autofit.errors import BadInput

# A row, after the place where the user will find it, such as "data.csv, line 7".
Record = tuple[str, Mapping[str, Any]]

_PREVIEW_ROWS = 32
# An image or a clip is a mapping with these keys, but it is one value and not a group of columns.
_MEDIA_KEYS = frozenset({"path", "bytes", "array"})


@dataclass(frozen=True)
class Table:
    name: str
    # Each call starts again from the first row.
    records: Callable[[], Iterator[Record]]
    # What relative paths of images and audio start from.
    folder: Path = Path()
    # For columns of class numbers whose names are stored with the data.
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # The rows as an object that a Trainer can take, where they came as one.
    dataset: Any = None

    @cached_property
    def examples(self) -> dict[str, Any]:
        """Each column with its first value. A nested column is named `outer.inner`."""
        found: dict[str, Any] = {}
        for _, row in islice(self.records(), _PREVIEW_ROWS):
            for name, value in _flat(row).items():
                if is_blank(found.get(name)):
                    found[name] = value
        if not found:
            raise BadInput(f"{self.name} has no samples; give data with at least one row")
        return found


def plain_name(name: str) -> str:
    """A column's name without the differences in case and spacing that people don't mean."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return value != value
    return value is None or (isinstance(value, list) and not value)


def cell(row: Mapping[str, Any], column: str) -> Any:
    """The row's value in a column, however this row spells the name. KeyError where it has none."""
    if column in row:
        return row[column]
    return {plain_name(name): value for name, value in _flat(row).items()}[plain_name(column)]


def shown(value: Any) -> str:
    """A value short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _flat(row: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, Mapping) and _MEDIA_KEYS.isdisjoint(value):
            flat |= {f"{name}.{inner}": item for inner, item in _flat(value).items()}
        else:
            flat[str(name)] = value
    return flat
