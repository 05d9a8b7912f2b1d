"""Send a command's writes to a scratch folder. It reads back what it wrote, and the user's files stay as they are."""

# pathlib calls the functions that this module replaces.
# ruff: noqa: PTH100, PTH118, PTH120
from __future__ import annotations

import builtins
import errno
import hashlib
import io
import os
import pathlib
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial, update_wrapper
from types import SimpleNamespace
from typing import Any

from autofit.process.startup import when_imported
from autofit.process.upstream import lookup, replace

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_READERS = "stat lstat access readlink chdir statvfs getxattr listxattr"
_CHANGERS = "chmod chown utime truncate setxattr"
# Libraries that open files in compiled code: the function, and its path's position and name.
_COMPILED_WRITERS = (
    ("torch:save", 1, "f"),
    ("safetensors.torch:save_file", 1, "filename"),
    ("safetensors.numpy:save_file", 1, "filename"),
    ("transformers.tokenization_utils_base:PreTrainedTokenizerBase.save_pretrained", 1, "save_directory"),
    ("pyarrow.parquet.core:ParquetWriter.__init__", 1, "where"),
    ("huggingface_hub.file_download:xet_get", 0, "incomplete_path"),
)
_COMPILED_READERS = (
    ("torch:load", 0, "f"),
    ("safetensors:safe_open", 0, "filename"),
    ("pyarrow:memory_map", 0, "path"),
    ("pyarrow:input_stream", 0, "source"),
)

_os = SimpleNamespace(**vars(os))
_open = io.open


def _exists(path: str) -> bool:
    return bool(_os.access(path, os.F_OK)) or _mode(path) != 0


def _mode(path: str) -> int:
    try:
        return int(_os.lstat(path).st_mode)
    except (OSError, ValueError):
        return 0


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), path)


def _make_folders(path: str) -> None:
    if not _exists(path):
        _make_folders(os.path.dirname(path))
        with suppress(FileExistsError):
            _os.mkdir(path)


class Overlay:
    """Copies on write, as overlayfs does. All its state is in files, which the command's processes share."""

    def __init__(self, redirects: Mapping[str, str], folder: str) -> None:
        self._redirects = sorted(redirects.items(), key=lambda rule: -len(rule[0]))
        self._removed = os.path.join(folder, "removed")

    def _locate(self, path: Any, dir_fd: int | None = None) -> tuple[str, str] | None:
        """The path in full and its copy's, or None where it is used as it is."""
        if not isinstance(path, (str, bytes, os.PathLike)) or not (name := os.fsdecode(path)):  # noqa: UP038, RUF100
            return None
        if dir_fd is not None and _exists(link := f"/proc/self/fd/{dir_fd}"):
            name = os.path.join(_os.readlink(link), name)
        name = os.path.abspath(name)
        for folder, scratch in self._redirects:
            if (name + os.sep).startswith(folder.rstrip(os.sep) + os.sep) or not folder:
                return (
                    (name, scratch + os.sep + os.path.splitdrive(name)[1].lstrip(os.sep)) if scratch else None
                )
        return None

    def _marker(self, name: str) -> str:
        return os.path.join(self._removed, hashlib.sha256(os.fsencode(name)).hexdigest())

    def _is_removed(self, name: str) -> bool:
        if not _os.access(self._removed, os.F_OK):
            return False
        return any(
            _os.access(self._marker(str(part)), os.F_OK) for part in (name, *pathlib.PurePath(name).parents)
        )

    def to_read(self, path: Any, dir_fd: int | None = None) -> Any:
        if (found := self._locate(path, dir_fd)) is None:
            return path
        name, copy = found
        if self._is_removed(name):
            return copy
        mode = _mode(copy)
        return copy if mode and not (stat.S_ISDIR(mode) and _exists(name)) else path

    def to_write(self, path: Any, dir_fd: int | None = None, keep: bool = False) -> Any:
        """With `keep`, the copy starts with the file's content."""
        if (found := self._locate(path, dir_fd)) is None:
            return path
        name, copy = found
        _make_folders(os.path.dirname(copy))
        if not _exists(copy) and _os.access(name, os.F_OK) and not self._is_removed(name):
            mode = _os.stat(name).st_mode
            if stat.S_ISDIR(mode):
                _make_folders(copy)
            elif not stat.S_ISREG(mode):
                return path
            elif keep:
                with _open(name, "rb") as source, _open(copy, "wb") as target:
                    shutil.copyfileobj(source, target)
        return copy

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") is None:  # An opener calls os.open.
            writes = set(mode) & set("wax+")
            file = self.to_write(file, keep="w" not in mode) if writes else self.to_read(file)
        return _open(file, mode, *args, **kwargs)

    def os_open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        if flags & _WRITE_FLAGS:
            return _os.open(self.to_write(path, dir_fd, not flags & os.O_TRUNC), flags, mode, dir_fd=dir_fd)
        return _os.open(self.to_read(path, dir_fd), flags, mode, dir_fd=dir_fd)

    def read(self, function: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self.to_read(path, kwargs.get("dir_fd")), *args, **kwargs)

    def change(self, function: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self.to_write(path, kwargs.get("dir_fd"), keep=True), *args, **kwargs)

    def mkdir(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        return self.change(_os.mkdir, path, *args, **kwargs)

    def symlink(self, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        if found := self._locate(dst):
            src = self.to_read(os.path.join(os.path.dirname(found[0]), src))
        return _os.symlink(src, self.to_write(dst, keep=True), *args, **kwargs)

    def link(self, src: Any, dst: Any, **kwargs: Any) -> Any:
        return _os.link(self.to_write(src, keep=True), self.to_write(dst, keep=True), **kwargs)

    def remove(self, function: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if (found := self._locate(path, kwargs.get("dir_fd"))) is None:
            return function(path, *args, **kwargs)
        name, copy = found
        is_there = _exists(name) and not self._is_removed(name)
        if _exists(copy) or not is_there:
            function(copy, *args, **kwargs)
        if is_there:
            self._hide(name)
        return None

    def _hide(self, name: str) -> None:
        _make_folders(self._removed)
        _open(self._marker(name), "w").close()

    def rename(self, src: Any, dst: Any, **kwargs: Any) -> None:
        found = self._locate(src, kwargs.get("src_dir_fd"))
        is_original = found is not None and _exists(found[0]) and not self._is_removed(found[0])
        source = self.to_write(src, kwargs.get("src_dir_fd"), keep=True)
        if found and is_original and stat.S_ISDIR(_mode(found[0])):
            for entry in self.listdir(found[0]):
                inner = os.path.join(found[0], entry)
                self.rename(inner, os.path.join(source, entry))
        _os.replace(source, self.to_write(dst, kwargs.get("dst_dir_fd")), **kwargs)
        if found and is_original:
            self._hide(found[0])

    def listdir(self, path: Any = ".") -> Any:
        with self.scandir(path) as entries:
            return [entry.name for entry in entries]

    def scandir(self, path: Any = ".") -> Any:
        path = "." if path is None else path
        found = self._locate(path)
        if found is None or not (_exists(found[1]) or _exists(self._removed)):
            return _os.scandir(path)
        name, copy = found
        folders = [name] * (_exists(name) and not self._is_removed(name)) + [copy] * _exists(copy)
        if not folders:
            raise _error(errno.ENOENT, path)
        entries = {
            entry.name: _Entry(entry, os.fspath(path))
            for folder in folders
            for entry in list(_os.scandir(folder))
            if folder == copy or not self._is_removed(entry.path)
        }
        return _Entries(iter(entries.values()))


class _Entry:
    """An os.DirEntry under the path that was asked for."""

    def __init__(self, entry: Any, folder: Any) -> None:
        self._entry = entry
        self.name = os.fsencode(entry.name) if isinstance(folder, bytes) else entry.name
        self.path = os.path.join(folder, self.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self.path


class _Entries(ExitStack):
    def __init__(self, entries: Iterator[_Entry]) -> None:
        super().__init__()
        self._entries = entries

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)


class _Builtin:
    """Like a built-in function, it does not become a method in a class, and is pickled by its name."""

    def __init__(self, module: Any, name: str, function: Callable[..., Any]) -> None:
        update_wrapper(self, getattr(module, name))
        self._function, self._name, self.__module__ = function, name, module.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def install(redirects: Mapping[str, str], folder: str) -> None:
    overlay = Overlay(redirects, folder)
    functions: dict[str, Any] = {"open": overlay.os_open, "replace": overlay.rename}
    for names, method in (
        (_READERS, overlay.read),
        (_CHANGERS, overlay.change),
        ("remove unlink rmdir", overlay.remove),
    ):
        functions |= {name: partial(method, getattr(os, name)) for name in names.split() if hasattr(os, name)}
    functions |= {
        name: getattr(overlay, name) for name in ["mkdir", "symlink", "link", "rename", "listdir", "scandir"]
    }
    for name, function in functions.items():
        redirected = _Builtin(os, name, function)
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            supported.update([redirected] * (getattr(os, name) in supported))
        # Before Python 3.11, pathlib keeps references of its own.
        if getattr(accessor := getattr(pathlib, "_NormalAccessor", None), name, None) is getattr(os, name):
            setattr(accessor, name, redirected)
        setattr(os, name, redirected)
    builtins.open = io.open = _Builtin(io, "open", overlay.open)
    if getattr(accessor, "open", None) is _open:
        accessor.open = io.open  # type: ignore[union-attr]
    replace("shutil:rmtree", update_wrapper(partial(overlay.remove, shutil.rmtree), shutil.rmtree))
    when_imported(
        "sqlite3", lambda _: _redirect("sqlite3:connect", 0, "database", partial(_database, overlay))
    )
    for functions_, move in ((_COMPILED_WRITERS, overlay.to_write), (_COMPILED_READERS, overlay.to_read)):
        for path, position, name in functions_:
            when_imported(path.partition(":")[0], partial(_redirect, path, position, name, move))


def _database(overlay: Overlay, name: Any) -> Any:
    return name if str(name).startswith((":memory:", "file:")) else overlay.to_write(name, keep=True)


def _redirect(path: str, position: int, name: str, move: Callable[[Any], Any], *_: Any) -> None:
    def moved(given: Any) -> Any:
        return type(given)(move(given)) if isinstance(given, pathlib.PurePath) else move(given)

    def call(*args: Any, **kwargs: Any) -> Any:
        if name in kwargs:
            kwargs[name] = moved(kwargs[name])
        elif len(args) > position:
            args = (*args[:position], moved(args[position]), *args[position + 1 :])
        return original(*args, **kwargs)

    with suppress(Exception):  # A version without this function has no need of it.
        original = lookup(path)
        replace(path, update_wrapper(call, original, updated=()))
