"""Files of text, streamed in whatever encoding and compression they were saved."""

import codecs
import io
import lzma
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, cast

from autofit.data.limits import KEPT_CHARS
from autofit.data.table import Record
from autofit.errors import BadInput

# By suffix, under pyarrow's names.
COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".xz": "xz",
}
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


def _open_bytes(path: Path) -> IO[bytes]:
    compression = COMPRESSIONS.get(path.suffix.lower())
    if compression is None:
        return path.open("rb")
    if compression == "xz":
        return cast(IO[bytes], lzma.open(path))
    import pyarrow

    return cast(IO[bytes], pyarrow.input_stream(str(path), compression))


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
    """Each line that is not blank, with its indentation."""
    with open_text(path, encoding) as file:
        read = partial(file.readline, KEPT_CHARS)
        for number, line in enumerate(iter(read, ""), 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = read()
            if text := line.rstrip().strip(STRAY_MARKS).rstrip():
                yield f"{path}, line {number}", {"text": text}
