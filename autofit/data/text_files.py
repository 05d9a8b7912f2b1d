"""Files of text, streamed in whatever encoding and compression they were saved."""

import io
import lzma
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, cast

import chardet

from autofit.data.limits import PIECE_CHARS
from autofit.data.table import Record

COMPRESSIONS = (".gz", ".gzip", ".bz2", ".zst", ".zstd", ".lz4", ".xz")
# pyarrow's names, where they are not the suffix.
_CODECS = {".gz": "gzip", ".zst": "zstd"}
# Of a longer line, one part is judged at a time.
_LINE_BYTES = 4096
# A little plain text tells chardet the language of a lone accent. A kilobyte of it drowns a line of Russian.
_PLAIN_BYTES = 80
# Files joined with `cat` keep their byte order marks, and DOS tools end a file with Ctrl-Z.
STRAY_MARKS = "\ufeff\x1a"
_THROUGH_LAST_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)


def open_bytes(path: Path) -> IO[bytes]:
    suffix = path.suffix.lower()
    if suffix not in COMPRESSIONS:
        return path.open("rb")
    if suffix == ".xz":
        return cast(IO[bytes], lzma.open(path))
    import pyarrow

    stream = pyarrow.input_stream(path.open("rb"), _CODECS.get(suffix, suffix[1:]))
    return cast(IO[bytes], io.BufferedReader(stream))


def open_text(path: Path, encoding: str) -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), encoding=encoding)


def encoding_of(file: IO[bytes]) -> str | None:
    """None where the file is not text. chardet gets the lines that are not plain ASCII, however late they come."""
    sample, plain = bytearray(), b""
    for line in iter(partial(file.readline, _LINE_BYTES), b""):
        if not line.isascii() or b"\0" in line:
            sample += line
        elif len(plain) < _PLAIN_BYTES:
            plain += line
        if len(sample) > chardet.DEFAULT_MAX_BYTES:
            break
    if 0 < len(sample) < _LINE_BYTES:
        sample += plain[:_PLAIN_BYTES]
    return chardet.detect(sample, prefer_superset=True, compat_names=False)["encoding"]


def encoding_notes(path: Path, encoding: str) -> list[str]:
    return [] if encoding.startswith("utf-8") else [f"{path} is not UTF-8, and is read as {encoding}."]


def first_words(text: str) -> str:
    """The start of a longer text less its last word, which may go on. All of it where it has no spaces."""
    match = _THROUGH_LAST_WORD.match(text)
    return match[0] if match else text


def text_records(path: Path, encoding: str) -> Iterator[Record]:
    """Each line that is not blank, with its indentation. A line of megabytes comes in several pieces."""
    number, rest = 1, ""
    with open_text(path, encoding) as file:
        while line := rest + file.readline(PIECE_CHARS):
            goes_on = len(line) >= PIECE_CHARS and not line.endswith("\n")
            piece = first_words(line) if goes_on else line
            if text := piece.rstrip().strip(STRAY_MARKS).rstrip():
                yield f"{path}, line {number}", {"text": text}
            rest = line[len(piece) :]
            if line.endswith("\n"):
                number += 1
