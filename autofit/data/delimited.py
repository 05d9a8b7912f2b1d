"""CSV and TSV as spreadsheets and people write them. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO

from autofit.data import limits
from autofit.data.table import Record, plain_name, shown
from autofit.data.text_files import STRAY_MARKS, open_text
from autofit.errors import BadInput

_DELIMITERS = (",", ";", "\t", "|")
# For a file of one column, where commas are part of the text.
_NO_DELIMITER = "\x1f"
# How far to look for the header, and how much of each line tells its delimiter.
_HEADER_SEARCH_LINES, _HEADER_SEARCH_CHARS = 30, 100_000
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
# Enough values of the outer columns to have met a file's labels, and longer than a label is.
_MOST_LABELS, _LABEL_CHARS = 1000, 100


@dataclass(frozen=True)
class DelimitedFile:
    path: Path
    encoding: str
    delimiter: str
    header: tuple[str, ...]
    header_line: int
    has_quoting: bool = True
    # Whether any line above the header is not blank.
    has_title: bool = False

    @classmethod
    def inspect(cls, path: Path, encoding: str, known: Collection[str]) -> "DelimitedFile":
        """Find the delimiter and the header. Titles above a header with a `known` name are skipped."""
        with open_text(path, encoding) as file:
            starts = islice(_lines(file, path), _HEADER_SEARCH_LINES)
            lines = [line[:_HEADER_SEARCH_CHARS].rstrip("\n") for line in starts]
        delimiters: tuple[str, ...] = _DELIMITERS
        if lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
            delimiters, lines[0] = (hint[1],), ""
        candidates = []
        for number, line in enumerate(lines, 1):
            splits = [cls(path, encoding, mark, _split(line, mark), number) for mark in delimiters]
            best = max(splits, key=lambda split: (split._knows(known), split._width, len(split.header)))
            if best._width and (best._knows(known) or not line.startswith("#")):
                candidates.append(best)
        if not candidates:
            raise BadInput(f"{path} has no header line; its first line must name the columns")
        first = candidates[0]
        found = next((row for row in candidates if row._knows(known)), first)
        # A title is narrower than its table. Otherwise the known word is only a value in some row.
        if found._width <= first._width > 1 or len(lines[first.header_line - 1]) == _HEADER_SEARCH_CHARS:
            found = first
        has_title = any(line.strip("".join(_DELIMITERS) + " ") for line in lines[: found.header_line - 1])
        return replace(found, has_title=has_title)._checked()

    @property
    def _width(self) -> int:
        return sum(map(bool, self.header))

    def _knows(self, known: Collection[str]) -> bool:
        return any(plain_name(name) in known for name in self.header)

    def _checked(self) -> "DelimitedFile":
        """With the whole header, of which the search saw only the start."""
        file = replace(self, delimiter=_NO_DELIMITER) if len(self.header) == 1 else self
        if file.delimiter in ("\t", _NO_DELIMITER) and file._quotes_are_text():
            file = replace(file, has_quoting=False)
        _, names, _ = next(replace(self, has_quoting=file.has_quoting)._rows())
        file = replace(file, header=tuple(" ".join(name.strip('"').splitlines()) for name in names))
        place = f"{self.path}, line {self.header_line}"
        if file._width > limits.MAX_COLUMNS:
            raise limits.too_wide(place)
        for name, count in Counter(filter(None, file.header)).items():
            if count > 1:
                raise BadInput(f"{place}: two columns are named {name}; rename one")
        return file

    def _quotes_are_text(self) -> bool:
        """Such files are often written with no quoting at all. Two stray quote marks then enclose whole rows."""
        enclosed = whole = 0
        try:
            for _, cells, lines in self._rows():
                if len(lines) > 1 and self.delimiter != _NO_DELIMITER:
                    filled = [line for line in lines if line.strip()]
                    enclosed += len(filled)
                    whole += sum(line.count(self.delimiter) + 1 == len(cells) for line in filled)
        except BadInput:
            return True
        # Of a real cell's lines, only one has the row's other cells beside it.
        return whole > enclosed / 2

    def records(self) -> Iterator[Record]:
        labels: dict[int, set[str]] = {0: set(), -1: set()}
        for line, cells, lines in islice(self._rows(), 1, None):
            if not any(cells) or tuple(cells) == self.header:
                continue
            place = f"{self.path}, line {line}"
            for at, seen in labels.items():
                if len(seen) < _MOST_LABELS and 0 < len(cells[at]) < _LABEL_CHARS and "\n" not in cells[at]:
                    seen.add(cells[at])
            if len(lines) > 1 and self._are_rows(lines, labels):
                raise BadInput(
                    f"{place}: a quote mark opens a cell that runs to line {line + len(lines) - 1}, but each of "
                    'those lines reads as a row; put the text in quotes, and write a quote mark inside it as ""'
                )
            cells += [""] * (len(self.header) - len(cells))
            if any(cells[len(self.header) :]):
                raise BadInput(
                    f"{place} has {len(cells)} cells but the header has {len(self.header)}: {shown(cells)}; "
                    f"put double quotes around text that contains {self.delimiter!r}"
                )
            named = enumerate(zip(self.header, cells, strict=False))
            # pandas has the same name for a column with none.
            yield place, {name or f"Unnamed: {at}": value for at, (name, value) in named if name or value}

    def _are_rows(self, lines: Sequence[str], labels: dict[int, set[str]]) -> bool:
        """Whether each line has a row's cells, and several start or end with a value that rows have there."""
        rows = [line.split(self.delimiter) for line in lines if line.strip()]
        if len(self.header) == 1 or any(len(row) != len(self.header) for row in rows):
            return False
        return any(sum(row[at].strip() in seen for row in rows) > 1 for at, seen in labels.items())

    def _rows(self) -> Iterator[tuple[int, list[str], list[str]]]:
        """From the header on, each row's line number, its cells, and its lines as they are in the file."""
        # `limits` has the real limit, which is for a whole row.
        csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_SAMPLE_BYTES))
        line, lines, size = self.header_line, list[str](), 0

        def kept(file: IO[str]) -> Iterator[str]:
            nonlocal size
            for text in islice(_lines(file, self.path), self.header_line - 1, None):
                lines.append(text)
                size += limits.size_in_utf8(text)
                if size > limits.MAX_SAMPLE_BYTES:
                    raise limits.too_large(f"{self.path}, line {line}")
                yield text

        with open_text(self.path, self.encoding) as file:
            reader = csv.reader(
                kept(file),
                delimiter=self.delimiter,
                quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
                skipinitialspace=True,
                strict=True,
            )
            try:
                for cells in reader:
                    yield line, [_trimmed(value) for value in cells], lines
                    line, lines, size = line + len(lines), [], 0
            except csv.Error as error:
                raise BadInput(
                    f"{self.path}, line {line}: a quoted cell does not end properly ({error}); "
                    'close the quote, and write a quote mark inside it as ""'
                ) from None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limits.MAX_SAMPLE_BYTES + 1), ""), 1):
        if len(line) > limits.MAX_SAMPLE_BYTES:
            raise limits.too_large(f"{path}, line {number}")
        yield line


def _split(line: str, delimiter: str) -> tuple[str, ...]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return tuple(map(_trimmed, cells))


def _trimmed(value: str) -> str:
    """A cell of several lines keeps its indentation."""
    value = value.strip(STRAY_MARKS).rstrip()
    return value if "\n" in value else value.lstrip()
