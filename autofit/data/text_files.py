"""Plain text, JSON and JSON Lines, streamed in whatever encoding they were saved."""

import codecs
import gzip
import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast

from autofit.data.table import Record, shown
from autofit.errors import BadInput

# The most text that is held at once: one JSON value or one CSV cell.
VALUE_LIMIT_CHARS = 32 * 2**20
_CHUNK = 2**20
# UTF-32's marks come first because one of them starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# Western text in Windows-1252 has lone accented letters. Long runs of high bytes are another
# script, the pairs are UTF-8 mixed in, and the last five bytes are unassigned.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]|[\x81\x8d\x8f\x90\x9d]")
# Files joined with `cat` keep their byte order marks, and DOS tools end a file with Ctrl-Z.
STRAY_MARKS = "\ufeff\x1a"
_JSON_GAP = re.compile(rf"[\s,{STRAY_MARKS}]*")


def _open_bytes(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path, encoding: str) -> IO[str]:
    return io.TextIOWrapper(_open_bytes(path), encoding=encoding)


def detect_encoding(path: Path) -> str:
    with _open_bytes(path) as file:
        start = file.read(4096)
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    if b"\0" in start:
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) < len(start) / 8 or min(even, odd) > max(even, odd) / 8:
            raise BadInput(f"{path} has NUL bytes, so it is not plain text; save it as text in UTF-8")
        return "utf-16-be" if even > odd else "utf-16-le"
    line = _first_line_not_utf8(path)
    if line is None:
        return "utf-8"
    with _open_bytes(path) as file:
        if any(_NOT_WESTERN.search(chunk) for chunk in iter(lambda: file.read(_CHUNK), b"")):
            raise BadInput(f"{path}, line {line} is not UTF-8, and its encoding is unclear; save it as UTF-8")
    return "cp1252"


def _first_line_not_utf8(path: Path) -> int | None:
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    with _open_bytes(path) as file:
        try:
            while chunk := file.read(_CHUNK):
                line += decoder.decode(chunk).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
    return None


def text_records(path: Path, encoding: str) -> Iterator[Record]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if text := line.strip().strip(STRAY_MARKS):
                yield f"{path}, line {number}", {"text": text}


def json_records(path: Path, encoding: str) -> Iterator[Record]:
    """The rows of JSON Lines, of an array, or of one object that holds them all."""
    with open_text(path, encoding) as file:
        values = _JsonStream(path, file).values()
        first = list(islice(values, 2))
        if len(first) == 1 and (rows := _rows_inside(first[0][1], path)) is not None:
            first = [(f"{path}, row {number}", row) for number, row in enumerate(rows, 1)]
        for place, value in chain(first, values):
            if isinstance(value, str):
                yield place, {"text": value}
            elif not isinstance(value, dict | None):
                raise BadInput(
                    f'{place}: {shown(value)} is not a sample; write objects such as {{"text": ...}}'
                )
            elif value:
                yield place, value


def _rows_inside(value: Any, path: Path) -> list[Any] | None:
    """The rows of `{"data": [...]}`, or of a table saved by column. None for an ordinary row."""
    if not isinstance(value, dict) or not value or ".jsonl" in path.name.lower():
        return None
    lists = {
        name: rows
        for name, rows in value.items()
        if isinstance(rows, list)
        and rows
        and isinstance(rows[0], dict)
        and not {"role", "from"} & set(rows[0])
    }
    if len(lists) > 1 and "train" not in lists:
        raise BadInput(f"{path} holds several lists of rows ({', '.join(lists)}); name one of them train")
    if lists:
        return lists.get("train") or next(iter(lists.values()))
    # pandas writes each column as an object keyed by row number.
    columns = [
        list(column.values()) if isinstance(column, dict) and all(map(str.isdigit, column)) else column
        for column in value.values()
    ]
    if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        if set(value) & {"messages", "conversations", "tokens", "input_ids"}:
            return None
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return None


class _JsonStream:
    """Decodes one value at a time, so that a large array is never in memory as a whole."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self.path, self.file = path, file
        self.text, self.position, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(strict=False)

    def values(self) -> Iterator[tuple[str, Any]]:
        in_array = self._peek() == "["
        self._advance(self.position + in_array)
        while (start := self._peek()) and not (in_array and start == "]"):
            yield f"{self.path}, line {self.line}", self._decode()
        if in_array and not start:
            raise BadInput(f"{self.path} ends at line {self.line} before its closing ]; it may be cut short")
        self._advance(self.position + in_array)
        if self._peek():
            raise BadInput(
                f"{self.path}, line {self.line}: more follows the array; write one array, or an object a line"
            )

    def _peek(self) -> str:
        """The first character of the next value, or nothing at the end of the file."""
        while True:
            gap = _JSON_GAP.match(self.text, self.position)
            self._advance(gap.end() if gap else self.position)
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def _decode(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                # A value that the buffer cuts fails in an open string or in its last few characters.
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if is_cut and self._read_more():
                    continue
                raise self._broken(error) from None
            self._advance(end)
            return value

    def _broken(self, error: json.JSONDecodeError) -> BadInput:
        near = self.text[self.position : self.position + 80].partition("\n")[0]
        line = self.line + self.text.count("\n", self.position, error.pos)
        return BadInput(
            f"{self.path}, line {self.line}: {shown(near)} is not valid JSON "
            f"({error.msg.removesuffix(' at')} at line {line}); correct or remove it"
        )

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        held = len(self.text) - self.position
        if held >= VALUE_LIMIT_CHARS:
            raise BadInput(
                f"{self.path}, line {self.line}: one JSON value is over {VALUE_LIMIT_CHARS >> 20} MB; "
                "save the rows as JSON Lines or as one top-level array"
            )
        more = self.file.read(max(_CHUNK, held))
        if more:
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)
