"""The user's data as a stream of rows, whatever it was stored in."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from autofit.data.limits import MAX_COLUMNS, too_wide
from autofit.errors import BadInput, first_line

# A row, after the place where the user will find it, such as "data.csv, line 7".
Record = tuple[str, Mapping[str, Any]]

# How far to look for a first value of each column, where all rows have the same columns.
_PREVIEW_ROWS = 32
_PREVIEW_CHARS = 10_000
_MOST_NOTES = 50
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
    # False where a later row may have columns that the first ones lack, as in JSON.
    has_schema: bool = True
    # What was left out or guessed in opening the data, in sentences.
    notes: list[str] = field(default_factory=list)
    # Whether the data also has a validation split, which these rows are not from.
    has_validation: bool = False

    @cached_property
    def examples(self) -> dict[str, Any]:
        """Each column with its first value. A nested column is named `outer.inner`."""
        found: dict[str, Any] = {}
        spellings: dict[str, str] = {}
        filled: set[str] = set()
        for place, row in islice(self.records(), _PREVIEW_ROWS if self.has_schema else None):
            if filled.issuperset(row):
                continue
            for name, value in _flat(row).items():
                name = spellings.setdefault(plain_name(name), name)
                if is_blank(found.get(name)):
                    found[name] = value[:_PREVIEW_CHARS] if isinstance(value, str) else value
            filled |= {name for name, value in row.items() if not is_blank(value)}
            if len(found) > MAX_COLUMNS:
                raise too_wide(place)
        if not found:
            raise BadInput(f"{self.name} has no samples; give data with at least one row")
        return found


class Notes:
    """What reading left out or changed, with the rows that it concerns."""

    def __init__(self) -> None:
        # Of the row that is being read, and of the last one that got a note.
        self.place = self.last_place = ""
        self._rows: dict[str, tuple[int, str, str]] = {}

    def add(self, what: str) -> None:
        count, first, last = self._rows.get(what, (0, self.place, ""))
        if count or len(self._rows) < _MOST_NOTES:
            self._rows[what] = count if last == self.place else count + 1, first, self.place
        self.last_place = self.place

    def sentences(self) -> list[str]:
        return [
            f"{what} ({first})." if count == 1 else f"{what} ({count:,} rows, the first at {first})."
            for what, (count, first, _) in self._rows.items()
        ]


def numbered(rows: Iterable[object], name: object) -> Iterator[tuple[str, object]]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts the row's place before what is wrong with it."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}{' ' if str(error).startswith('has no ') else ': '}{error}") from None


@contextmanager
def as_bad_input(problem: str, step: str, *kinds: type[Exception]) -> Iterator[None]:
    """Puts a library's error in a message of ours. With no `kinds` it takes any, for code that fails in any way."""
    try:
        yield
    except BadInput:
        raise
    except kinds or Exception as error:  # noqa: B030
        raise BadInput(f"{problem} ({first_line(error.__cause__ or error)}); {step}") from error


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """A column's name without the differences in case and spacing that people don't mean."""
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff").strip().casefold())


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return value != value
    return value is None or (isinstance(value, list) and not value)


def optional(row: Mapping[str, Any], column: str, absent: object = None) -> Any:
    """The row's value in a column, however this row spells the name."""
    if column in row:
        return row[column]
    return {plain_name(name): value for name, value in _flat(row).items()}.get(plain_name(column), absent)


def as_text(value: object) -> str:
    if isinstance(value, bytes):  # Some writers of Parquet do not mark their text as text.
        with suppress(UnicodeDecodeError):
            value = value.decode()
    if isinstance(value, str) and value.isascii():
        return "" if value.isspace() else value
    if isinstance(value, Mapping | list | bytes):
        raise BadInput(f"{shown(value)} is not text; correct it, or choose another --text-column")
    # JSON can hold half of a surrogate pair, which tokenizers refuse.
    return "" if is_blank(value) else str(value).encode(errors="replace").decode()


def shown(value: object) -> str:
    """A value short enough for a message."""
    text = repr(value[:100] if isinstance(value, str | bytes | list) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def listed(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")


def _flat(row: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, dict) and _MEDIA_KEYS.isdisjoint(value):
            flat |= {f"{name}.{inner}": item for inner, item in _flat(value).items()}
        else:
            flat[str(name)] = value
    return flat
