"""JSON and JSON Lines, one row at a time.

pyarrow's reader, and so that of `datasets`, holds an array whole, wants one type for each key, and takes only UTF-8.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import IO, Any

from autofit.data import limits
from autofit.data.conversations import as_row, is_turn
from autofit.data.folders import chosen_split
from autofit.data.table import Record, listed, numbered, shown
from autofit.data.text_files import STRAY_MARKS, open_text
from autofit.errors import BadInput

_CHUNK = 2**20
_GAP = re.compile(rf"[\s,{STRAY_MARKS}]*")
# An opening bracket as 1 and a closing one as -1. Of the other bytes only quote marks are kept.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NO_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))
# A list under one of these names is one sample's value, and not a column of a table.
_LISTS_OF_ONE_SAMPLE = {"messages", "conversations", "tokens", "input_ids"}


@dataclass(frozen=True)
class _Member:
    """What a list or an object inside the file's one object is like."""

    length: int
    first: object
    # A list, or an object keyed by row number as pandas writes a column.
    is_sequence: bool


class JsonFile:
    def __init__(self, path: Path, encoding: str, splits: Sequence[str]) -> None:
        """`splits` names the list to take from an object that holds several, the best first."""
        self.path, self.encoding = path, encoding
        self.left_out: list[str] = []
        is_lines = {".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes}
        self._rows = None if is_lines else self._table(splits)

    def _table(self, splits: Sequence[str]) -> Callable[[], Iterator[object]] | None:
        """What gives the rows, where the file is one object that holds a table."""
        members: dict[str, _Member] = {}
        with self._stream() as stream:
            if stream.peek() != "{":
                return None
            for name in stream.entries():
                if name.isdigit() and stream.peek() == "{" and not members:
                    return self._items
                members[name] = _survey(stream)
                if len(members) > limits.MAX_COLUMNS:
                    return None
            if stream.peek():
                return None
        lists = [name for name, member in members.items() if member.is_sequence and _is_row(member.first)]
        of_one_sample = [members[name] for name in _LISTS_OF_ONE_SAMPLE & members.keys()]
        if of_one_sample and any(is_turn(member.first) for member in members.values()):
            return None
        if {"columns", "data"} <= members.keys() and isinstance(members["data"].first, list):
            return lambda: _named(list(map(str, self._items("columns"))), self._items("data"))
        lengths = {member.length if member.is_sequence else 0 for member in members.values()}
        is_table = len(lengths) == 1 and lengths != {0}
        if lists and not (is_table and len(lists) < len(members)):
            chosen = chosen_split(lists, splits)
            if chosen is None:
                raise BadInput(
                    f"{self.path} holds several lists of rows ({listed(lists)}); name one of them {splits[0]}"
                )
            self.left_out = [name for name in lists if name != chosen]
            return lambda: self._items(chosen)
        if not is_table or any(not isinstance(member.first, list) for member in of_one_sample):
            return None
        names = list(members)
        return lambda: _named(names, zip(*map(self._items, names), strict=True))

    def records(self) -> Iterator[Record]:
        for place, value in numbered(self._rows(), self.path) if self._rows else self._top_level():
            if isinstance(row := as_row(value), dict) and row:
                yield place, row
            elif value not in (None, [], {}):
                raise BadInput(
                    f'{place}: {shown(value)} is not a sample; write objects such as {{"text": ...}}'
                )

    def _top_level(self) -> Iterator[tuple[str, object]]:
        """Values one after another. An array is its rows, unless it is one conversation."""
        with self._stream() as stream:
            while start := stream.peek():
                place = stream.place
                if start != "[":
                    yield place, stream.value()
                    continue
                items = ((stream.place, stream.value()) for _ in stream.entries())
                first = next(items, (place, None))
                if not is_turn(first[1]):
                    yield from chain([first], items)
                    continue
                turns, size = [first[1]], stream.value_bytes
                for _, turn in items:
                    turns.append(turn)
                    size += stream.value_bytes
                    if size > limits.MAX_SAMPLE_BYTES:
                        raise limits.too_large(place)
                yield place, turns

    def _items(self, member: str | None = None) -> Iterator[Any]:
        """The values in this member of the file's object, or in the object itself."""
        with self._stream() as stream:
            for name in stream.entries():
                if member is None:
                    yield stream.value()
                elif name == member:
                    yield from (stream.value() for _ in stream.entries())
                    return
                else:
                    _survey(stream)

    @contextmanager
    def _stream(self) -> Iterator["_Stream"]:
        with open_text(self.path, self.encoding) as file:
            yield _Stream(self.path, file)


def _named(names: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[object]:
    return (dict(zip(names, row, strict=True)) for row in rows)


def _is_row(value: object) -> bool:
    return isinstance(value, dict) and not is_turn(value)


def _may_be_whole(text: str) -> bool:
    """False where the bracket that the text starts with is not closed in it."""
    if not text.startswith(("[", "{")):
        return True
    marks = text.encode("ascii", "replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = marks.translate(_STEPS, _NO_STRUCTURE).replace(b'""', b"")
    return 0 in accumulate(memoryview(re.sub(rb'"[^"]*"?', b"", marks)).cast("b"))


def _survey(stream: "_Stream") -> _Member:
    """Pass over the next value without holding it."""
    if stream.peek() not in ("[", "{"):
        stream.value()
        return _Member(0, None, False)
    length, first, is_sequence = 0, None, True
    for key in stream.entries():
        value = stream.value()
        first = value if first is None else first
        length, is_sequence = length + 1, is_sequence and key.isdigit()
    return _Member(length, first, is_sequence)


class _Stream:
    def __init__(self, path: Path, file: IO[str]) -> None:
        self.path, self.file = str(path), file
        self.text, self.position, self.line = "", 0, 1
        # The size of the value that was read last.
        self.value_bytes = 0
        self.decoder = json.JSONDecoder(strict=False)

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    def peek(self) -> str:
        """The first character of the next value, or nothing at the end of the file."""
        while True:
            gap = _GAP.match(self.text, self.position)
            self._advance(gap.end() if gap else self.position)
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def entries(self) -> Iterator[str]:
        """Enter the next object or array, and stop before each of its values, which the caller must read."""
        closing, index = "}" if self.peek() == "{" else "]", 0
        self.position += 1
        while (start := self.peek()) != closing:
            if not start:
                raise BadInput(
                    f"{self.path} ends at line {self.line} before its closing {closing}; it may be cut short"
                )
            key = str(index)
            if closing == "}":
                key = self.value()
                if not isinstance(key, str) or self.peek() != ":":
                    raise BadInput(
                        f"{self.place}: {shown(key)} is not valid JSON (expected a key and a colon); correct it"
                    )
                self.position += 1
                self.peek()
            yield key
            index += 1
        self.position += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
            except RecursionError:
                raise BadInput(f"{self.place}: {limits.TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                # A value that the buffer cuts fails in an open string or in its last few characters.
                in_string = error.msg.startswith("Unterminated")
                if (in_string or error.pos > len(self.text) - 16) and self._read_more():
                    # A parsed value takes up to 30 times its text, so one over the limit must never be parsed.
                    while len(self.text) > 2 * _CHUNK and not _may_be_whole(self.text) and self._read_more():
                        pass
                    continue
                raise self._broken(error) from None
            if isinstance(value, int | float) and end > len(self.text) - 3 and self._read_more():
                continue  # The number may go on.
            self.value_bytes = limits.size_in_utf8(self.text[self.position : end])
            if self.value_bytes > limits.MAX_SAMPLE_BYTES:
                raise limits.too_large(self.place)
            brackets = self.text.count("[", self.position, end) + self.text.count("{", self.position, end)
            if brackets > limits.MAX_NESTING and limits.nests_too_deeply(value):
                raise BadInput(f"{self.place}: {limits.TOO_DEEP}")
            self._advance(end)
            return value

    def _broken(self, error: json.JSONDecodeError) -> BadInput:
        near = self.text[self.position : self.position + 80].partition("\n")[0]
        line = self.line + self.text.count("\n", self.position, error.pos)
        return BadInput(
            f"{self.place}: {shown(near)} is not valid JSON "
            f"({error.msg.removesuffix(' at')} at line {line}); correct or remove it"
        )

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        held = len(self.text) - self.position
        if held >= limits.MAX_SAMPLE_BYTES:
            raise limits.too_large(self.place)
        more = self.file.read(min(max(_CHUNK, held // 2), limits.MAX_SAMPLE_BYTES - held))
        if more:
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)
