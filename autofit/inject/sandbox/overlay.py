"""A view of the file system in which every write goes to a copy, as in overlayfs.

All its state is in files, which the command's processes share.
"""

# pathlib calls the functions that files.py replaces with these.
# ruff: noqa: PTH118, PTH120
import errno
import io
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from autofit.inject.plan import Plan

# Beside a download cache's copies: the list of what is new in that cache.
ADDED_FILE = "added"
_UNFINISHED = (".incomplete", ".partial", ".lock", ".tmp")
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Linux's MAXSYMLINKS.
_MOST_LINKS = 40

_os = SimpleNamespace(**vars(os))
_open = io.open


def _mode(path: str) -> int:
    """0 where nothing is there."""
    try:
        return int(_os.lstat(path).st_mode)
    except (OSError, ValueError):
        return 0


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), path)


def _make_folders(path: str) -> None:
    if not _mode(path):
        _make_folders(os.path.dirname(path))
        with suppress(FileExistsError):
            _os.mkdir(path)


def _erase(path: str) -> None:
    if stat.S_ISDIR(mode := _mode(path)):
        for entry in _os.listdir(path):
            _erase(os.path.join(path, entry))
        _os.rmdir(path)
    elif mode:
        _os.unlink(path)


def append_name(file: str, name: str) -> None:
    with _open(file, "ab") as names:
        names.write(os.fsencode(name) + b"\0")


def names_in(listed: bytes) -> list[str]:
    return [os.fsdecode(name) for name in listed.split(b"\0")[:-1]]


def copy_in(scratch: str, name: str) -> str:
    return scratch + os.sep + os.path.splitdrive(name)[1].lstrip(os.sep)


class Overlay:
    """A name is a path in full and without links. Its original is the user's file, and its copy is the trial's."""

    def __init__(self, plan: Plan, on_read: Callable[[Any], None]) -> None:
        redirects, self._downloads, self._on_read = plan.redirects, plan.downloads, on_read
        rules = [(root and os.path.join(root, ""), scratch) for root, scratch in redirects.items()]
        self._redirects = sorted(rules, key=lambda rule: -len(rule[0]))
        self._scratches = set(filter(None, redirects.values()))
        self._removed_file, self._removed_bytes = os.path.join(plan.folder, "removed"), 0
        self._removed: set[str] = set()

    def _scratch(self, name: str) -> str:
        return next(scratch for root, scratch in self._redirects if (name + os.sep).startswith(root))

    def _copy(self, name: str) -> str:
        """The name itself where it may be written."""
        return copy_in(scratch, name) if (scratch := self._scratch(name)) else name

    def _has_original(self, name: str) -> bool:
        return not self._is_removed(name) and bool(_mode(name))

    def _is_removed(self, name: str) -> bool:
        while self._removed and name not in self._removed and name != (parent := os.path.dirname(name)):
            name = parent
        return name in self._removed

    def _hide(self, name: str) -> None:
        if self._scratch(name) and self._has_original(name):
            append_name(self._removed_file, name)
            self._removed.add(name)

    def _read_removals(self) -> None:
        start = self._removed_bytes
        if _os.access(self._removed_file, os.F_OK) and _os.stat(self._removed_file).st_size > start:
            with _open(self._removed_file, "rb") as file:
                file.seek(start)
                listed = file.read()
            self._removed.update(names_in(listed))
            self._removed_bytes = start + listed.rfind(b"\0") + 1

    def _current(self, name: str) -> str:
        """The original or the copy, whichever the command sees."""
        copy = self._copy(name)
        if self._is_removed(name):
            return copy
        mode = _mode(copy)
        return copy if mode and not (stat.S_ISDIR(mode) and _mode(name)) else name

    def _resolve(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> tuple[str, bool]:
        """The name that a path leads to, and whether the kernel would come to the same file by that path."""
        self._read_removals()
        full = os.fsdecode(path)
        if dir_fd is not None and _mode(link := f"/proc/self/fd/{dir_fd}"):
            full = os.path.join(_os.readlink(link), full)
        if not os.path.isabs(full):  # noqa: PTH117
            full = os.path.join(_os.getcwd(), full)
        # The command may have come by a copy's own path, as after it has entered a new folder.
        start = next((scratch for scratch in self._scratches if full.startswith(scratch + os.sep)), "")
        name, is_direct, links = "", not start, 0
        parts = list(reversed(PurePath(full[len(start) :]).parts))
        while parts:
            part = parts.pop()
            name = os.path.dirname(name) if part == os.pardir else os.path.join(name, part)
            if name == "/proc":  # Only the kernel can follow the links there.
                return os.path.join(name, *reversed(parts)), is_direct
            current = self._current(name)
            is_direct &= current == name
            if (parts or follow) and stat.S_ISLNK(_mode(current)):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                parts += reversed(PurePath(_os.readlink(current)).parts)
                name = os.path.dirname(name)
        return name, is_direct

    def to_read(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        if not _is_path(path):
            return path
        name, is_direct = self._resolve(path, dir_fd, follow)
        self._on_read(path if is_direct and dir_fd is None else self._current(name))
        return path if is_direct else self._current(name)

    def to_write(self, path: Any, dir_fd: int | None = None, keep: bool = False, follow: bool = True) -> Any:
        """With `keep`, the copy starts with the file's content."""
        if not _is_path(path):
            return path
        name, is_direct = self._resolve(path, dir_fd, follow)
        return path if is_direct and not self._scratch(name) else self._prepare(name, keep)

    def _prepare(self, name: str, keep: bool) -> str:
        if (copy := self._copy(name)) == name:
            return name
        _make_folders(os.path.dirname(copy))
        if not _mode(copy) and self._has_original(name):
            if stat.S_ISDIR(mode := _mode(name)):
                _make_folders(copy)
            elif stat.S_ISLNK(mode):
                _os.symlink(_os.readlink(name), copy)
            elif not stat.S_ISREG(mode):  # A pipe or a socket holds nothing.
                return name
            elif keep:
                with _open(name, "rb") as source, _open(copy, "wb") as target:
                    shutil.copyfileobj(source, target)
        return copy

    def _made(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> None:
        if self._downloads and _is_path(path):
            self._add_to_cache(self._resolve(path, dir_fd, follow)[0])

    def _add_to_cache(self, name: str) -> None:
        """What is new in a download cache is linked to from there at once, for compiled code to read.

        When the trial has ended, trial/downloads.py puts the file in the link's place, or removes the link.
        """
        is_wanted = name.startswith(self._downloads) and not name.endswith(_UNFINISHED)
        if not is_wanted or _mode(name) or self._is_removed(name):
            return
        self._add_to_cache(os.path.dirname(name))
        mode = _mode(copy := self._copy(name))
        try:
            if stat.S_ISDIR(mode):
                _os.mkdir(name)
            else:
                _os.symlink(_os.readlink(copy) if stat.S_ISLNK(mode) else copy, name)
        except FileExistsError:  # Another process was first.
            return
        except OSError:  # It is moved there afterwards.
            pass
        append_name(os.path.join(os.path.dirname(self._scratch(name)), ADDED_FILE), name)

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") is not None:  # An opener calls os.open.
            return _open(file, mode, *args, **kwargs)
        if not set(mode) & set("wax+"):
            return _open(self.to_read(file), mode, *args, **kwargs)
        opened = _open(self.to_write(file, keep="w" not in mode), mode, *args, **kwargs)
        self._made(file)
        return opened

    def os_open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        follow = not flags & getattr(os, "O_NOFOLLOW", 0)
        if not flags & _WRITE_FLAGS:
            return _os.open(self.to_read(path, dir_fd, follow), flags, mode, dir_fd=dir_fd)
        copy = self.to_write(path, dir_fd, not flags & os.O_TRUNC, follow)
        opened = _os.open(copy, flags, mode, dir_fd=dir_fd)
        self._made(path, dir_fd)
        return opened

    def read(self, function: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = kwargs.get("follow_symlinks", function not in (_os.lstat, _os.readlink))
        return function(self.to_read(path, kwargs.get("dir_fd"), follow), *args, **kwargs)

    def change(self, function: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Through a descriptor where it can, since confine.py drops a change of mode or time by path."""
        copy = self.to_write(path, kwargs.get("dir_fd"), True, kwargs.get("follow_symlinks", True))
        if function is _os.truncate or function not in os.supports_fd or not _is_path(copy):
            return function(copy, *args, **kwargs)
        try:
            flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
            descriptor = _os.open(copy, flags, dir_fd=kwargs.get("dir_fd"))
        except (OSError, AttributeError):
            _os.lstat(copy, dir_fd=kwargs.get("dir_fd"))  # It raises if nothing is there.
            return function(copy, *args, **kwargs)
        try:
            others = {key: value for key, value in kwargs.items() if key not in ("dir_fd", "follow_symlinks")}
            return function(descriptor, *args, **others)
        finally:
            _os.close(descriptor)

    def mkdir(self, path: Any, *args: Any, **kwargs: Any) -> None:
        _os.mkdir(self.to_write(path, kwargs.get("dir_fd"), keep=True, follow=False), *args, **kwargs)
        self._made(path, kwargs.get("dir_fd"))

    def symlink(self, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        _os.symlink(src, self.to_write(dst, kwargs.get("dir_fd"), keep=True, follow=False), *args, **kwargs)
        self._made(dst, kwargs.get("dir_fd"), follow=False)

    def link(self, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self.to_write(src, kwargs.get("src_dir_fd"), keep=True)
        _os.link(source, self.to_write(dst, kwargs.get("dst_dir_fd"), keep=True, follow=False), **kwargs)
        self._made(dst, kwargs.get("dst_dir_fd"))

    def remove(self, function: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """For os.unlink, os.rmdir and shutil.rmtree."""
        name, _ = self._resolve(path, kwargs.get("dir_fd"), follow=False)
        mode, is_for_files = _mode(self._current(name)), function in (_os.remove, _os.unlink)
        if not os.fspath(path) or not mode or stat.S_ISDIR(mode) == is_for_files:
            # It is missing or of the other kind, and the function has its own way to say that.
            function(self.to_read(path, kwargs.get("dir_fd"), follow=False), *args, **kwargs)
        elif function is _os.rmdir and self.listdir(name):
            raise _error(errno.ENOTEMPTY, path)
        else:
            if _mode(copy := self._copy(name)):
                (function if is_for_files or function is _os.rmdir else _erase)(copy)
            self._hide(name)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        old, _ = self._resolve(src, src_dir_fd, follow=False)
        new, _ = self._resolve(dst, dst_dir_fd, follow=False)
        for name in self._tree(old):
            self._prepare(name, keep=True)
        if old != new and stat.S_ISDIR(_mode(self._current(new))) and self.listdir(new):
            raise _error(errno.ENOTEMPTY, dst)
        _make_folders(os.path.dirname(self._copy(new)))
        _os.replace(self._copy(old), self._copy(new))
        self._hide(old)
        self._hide(new)
        for name in self._tree(new) if new.startswith(self._downloads) else ():
            self._add_to_cache(name)

    def _tree(self, name: str) -> Iterator[str]:
        """It and all below it that has its copy in the same scratch folder."""
        yield name
        if (scratch := self._scratch(name)) and stat.S_ISDIR(_mode(self._current(name))):
            for entry in self.listdir(name):
                if self._scratch(inner := os.path.join(name, entry)) == scratch:
                    yield from self._tree(inner)

    def listdir(self, path: Any = ".") -> Any:
        with self.scandir(path) as entries:
            return [entry.name for entry in entries]

    def scandir(self, path: Any = ".") -> Any:
        path = "." if path is None else path
        if not _is_path(path):
            return _os.scandir(path)
        name, is_direct = self._resolve(path)
        copy = self._copy(name)
        if is_direct and (copy == name or not (_mode(copy) or self._removed)):
            return _os.scandir(path)
        folders = {name: self._has_original(name), copy: bool(_mode(copy))}
        if not any(folders.values()):
            raise _error(errno.ENOENT, path)
        stagings = set(map(os.path.dirname, self._scratches))
        entries = {
            entry.name: _Entry(entry, os.fspath(path))
            for folder in filter(folders.get, folders)
            for entry in list(_os.scandir(folder))
            if folder == copy or not (self._is_removed(entry.path) or entry.path in stagings)
        }
        return _Entries(iter(entries.values()))


def _is_path(path: Any) -> bool:
    """Not a descriptor, an open file or the empty path."""
    return isinstance(path, str | bytes | os.PathLike) and bool(os.fspath(path))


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

    # A link's copy may lead to an original, which the kernel would not find.
    def stat(self, *, follow_symlinks: bool = True) -> Any:
        return os.stat(self.path, follow_symlinks=follow_symlinks)  # noqa: PTH116

    def is_dir(self, *, follow_symlinks: bool = True) -> Any:
        is_followed = follow_symlinks and self._entry.is_symlink()
        return os.path.isdir(self.path) if is_followed else self._entry.is_dir(follow_symlinks=False)  # noqa: PTH112

    def is_file(self, *, follow_symlinks: bool = True) -> Any:
        is_followed = follow_symlinks and self._entry.is_symlink()
        return os.path.isfile(self.path) if is_followed else self._entry.is_file(follow_symlinks=False)  # noqa: PTH113


class _Entries(ExitStack):
    def __init__(self, entries: Iterator[_Entry]) -> None:
        super().__init__()
        self._entries = entries

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)
