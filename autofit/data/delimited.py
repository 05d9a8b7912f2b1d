"""CSV and TSV as spreadsheets and people write them. Every cell stays text."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO

from autofit.data.limits import MAX_SAMPLE_CHARS, too_large
from autofit.data.table import Record, plain_name, shown
from autofit.data.text_files import STRAY_MARKS, open_text
from autofit.errors import BadInput

_DELIMITERS = (",", ";", "\t", "|")
# For a file of one column, where commas are part of the text.
_NO_DELIMITER = "\x1f"
_HEADER_SEARCH_LINES = 30
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)


@dataclass(frozen=True)
class DelimitedFile:
    path: Path
    encoding: str
    delimiter: str
    header: tuple[str, ...]
    header_line: int
    has_quoting: bool = True
    # The first line above the header that is not blank.
    title: str = ""

    @classmethod
    def inspect(cls, path: Path, encoding: str, known: Collection[str]) -> "DelimitedFile":
        """Find the delimiter and the header. Titles above a header with a `known` name are skipped."""
        with open_text(path, encoding) as file:
            lines = [line[:100_000].rstrip("\n") for line in islice(_lines(file, path), _HEADER_SEARCH_LINES)]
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
        if found._width <= first._width > 1:
            found = first
        above = (line.strip("".join(_DELIMITERS) + " ") for line in lines[: found.header_line - 1])
        return replace(found, title=next(filter(None, above), ""))._checked()

    @property
    def _width(self) -> int:
        return sum(map(bool, self.header))

    def _knows(self, known: Collection[str]) -> bool:
        return any(plain_name(name) in known for name in self.header)

    def _checked(self) -> "DelimitedFile":
        names = [name for name in self.header if name]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise BadInput(f"{self.path}, line {self.header_line}: two columns are named {twice}; rename one")
        file = replace(self, delimiter=_NO_DELIMITER) if len(self.header) == 1 else self
        if file.delimiter in ("\t", _NO_DELIMITER):
            # Such files are often written with no quoting at all, so that a quote mark is text.
            try:
                for _ in file._rows():
                    pass
            except BadInput:
                return replace(file, has_quoting=False)
        return file

    def records(self) -> Iterator[Record]:
        for line, cells in self._rows():
            if not any(cells) or tuple(cells) == self.header:
                continue
            place = f"{self.path}, line {line}"
            cells += [""] * (len(self.header) - len(cells))
            if any(cells[len(self.header) :]):
                raise BadInput(
                    f"{place} has {len(cells)} cells but the header has {len(self.header)}: {shown(cells)}; "
                    f"put double quotes around text that contains {self.delimiter!r}"
                )
            named = enumerate(zip(self.header, cells, strict=False))
            # pandas has the same name for a column with none.
            yield place, {name or f"Unnamed: {at}": value for at, (name, value) in named if name or value}

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_SAMPLE_CHARS))
        with open_text(self.path, self.encoding) as file:
            reader = csv.reader(
                islice(_lines(file, self.path), self.header_line, None),
                delimiter=self.delimiter,
                quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
                skipinitialspace=True,
                strict=True,
            )
            line = self.header_line + 1
            try:
                for cells in reader:
                    yield line, [_trimmed(value) for value in cells]
                    line = self.header_line + reader.line_num + 1
            except csv.Error as error:
                if "field limit" in str(error):
                    raise too_large(f"{self.path}, line {line}") from None
                raise BadInput(
                    f"{self.path}, line {line}: a quoted cell does not end properly ({error}); "
                    'close the quote, and write a quote mark inside it as ""'
                ) from None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_SAMPLE_CHARS + 1), ""), 1):
        if len(line) > MAX_SAMPLE_CHARS:
            raise too_large(f"{path}, line {number}")
        yield line


def _split(line: str, delimiter: str) -> tuple[str, ...]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return tuple(map(_trimmed, cells))


def _trimmed(value: str) -> str:
    """A cell of several lines keeps its indentation."""
    value = value.strip(STRAY_MARKS).rstrip()
    return value if "\n" in value else value.lstrip()
