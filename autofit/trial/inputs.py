"""The files that a command's run depended on, and whether they are still as they were."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from autofit.export.writing import MANIFEST
from autofit.inject.sandbox.overlay import names_in
from autofit.inject.sandbox.reads import FILE, HUB, MODULES, UNSEEN
from autofit.secrets import hide_secrets
from autofit.source import file_stamp

_MODULE_SUFFIXES = (".py", ".so", ".pyd", ".pth", ".dist-info", ".egg-info")


@dataclass(frozen=True)
class Inputs:
    # Those of inject/sandbox/reads.py, compressed, since importing transformers takes thousands.
    entries: bytes = b""
    # Of their stamps. None where not all that the run read is known.
    digest: str | None = None

    @classmethod
    def of(cls, noted: Path, command: Sequence[str], scratch: Iterable[str], start_ns: int) -> "Inputs":
        """`scratch` are the folders that hold only what the trial wrote."""
        if not noted.exists() or not is_python(command[0]):
            return cls()
        named = [Path(part).absolute() for word in command for part in (word, word.partition("=")[2])]
        found = {*names_in(noted.read_bytes()), *(f"{FILE}{path}" for path in named if os.path.isfile(path))}  # noqa: PTH113
        folders = tuple(folder + os.sep for folder in scratch)
        entries = sorted(entry for entry in found if not (entry[1:] + os.sep).startswith(folders))
        text = "\0".join(entries)
        if any(entry[0] == UNSEEN for entry in entries) or hide_secrets(text, command) != text:
            return cls()
        if any(_changed_since(Path(entry[1:]), start_ns) for entry in entries if entry[0] == FILE):
            return cls()
        return cls(zlib.compress(os.fsencode(text)), _digest(entries))

    def are_unchanged(self) -> bool:
        if self.digest is None:
            return False
        return _digest(os.fsdecode(zlib.decompress(self.entries)).split("\0")) == self.digest


def is_python(program: str) -> bool:
    """What a shell or another wrapper reads cannot be seen."""
    with suppress(OSError), (path := Path(shutil.which(program) or program)).open("rb") as file:
        first_line = file.readline(500)
        return b"python" in (first_line if first_line.startswith(b"#!") else os.fsencode(path.name.lower()))
    return False


def _changed_since(path: Path, start_ns: int) -> bool:
    with suppress(OSError):
        return path.is_file() and path.stat().st_ctime_ns >= start_ns
    return False


def _digest(entries: Iterable[str]) -> str:
    stamps = [_stamp(entry[0], Path(entry[1:])) for entry in entries]
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()


def _stamp(kind: str, path: Path) -> object:
    if kind == HUB:  # It may have a newer revision, which nothing here shows.
        return date.today()
    with suppress(OSError):
        if kind == FILE:
            return "folder" if path.is_dir() else file_stamp(path)
        if kind == MODULES:
            return sorted(one.name for one in path.iterdir() if _is_module(one))
        return sorted({one.name for one in path.iterdir() if not _is_exports(one)} - {"__pycache__"})
    return None


def _is_module(path: Path) -> bool:
    return path.suffix in _MODULE_SUFFIXES or os.path.exists(path / "__init__.py")  # noqa: PTH110


def _is_exports(path: Path) -> bool:
    """An export of autofit's, or a folder that holds nothing else."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            return (path / MANIFEST).exists() or all(map(_is_exports, path.iterdir()))
    return False
