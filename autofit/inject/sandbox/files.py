"""Send a command's writes to a scratch folder. It reads back what it wrote, and the user's files stay as they are."""

import builtins
import io
import os
import pathlib
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from autofit.hooks.startup import when_imported
from autofit.hooks.upstream import lookup, replace
from autofit.inject.sandbox.overlay import Overlay

_READERS = "stat lstat access readlink chdir statvfs getxattr listxattr"
_CHANGERS = "chmod chown utime truncate setxattr removexattr"
_REMOVERS = "remove unlink rmdir"
_OTHERS = "mkdir symlink link rename listdir scandir"
# Libraries that open files in compiled code: the function, and its path's position and name.
_COMPILED_WRITERS = (
    ("torch:save", 1, "f"),
    ("safetensors.torch:save_file", 1, "filename"),
    ("safetensors.numpy:save_file", 1, "filename"),
    ("transformers.tokenization_utils_base:PreTrainedTokenizerBase.save_pretrained", 1, "save_directory"),
    ("pyarrow.parquet.core:ParquetWriter.__init__", 1, "where"),
    ("pyarrow.csv:write_csv", 1, "output_file"),
    ("huggingface_hub.file_download:xet_get", 0, "incomplete_path"),
)
_COMPILED_READERS = (
    ("torch:load", 0, "f"),
    ("safetensors:safe_open", 0, "filename"),
    ("tokenizers:Tokenizer.from_file", 0, "path"),
    ("pyarrow:memory_map", 0, "path"),
    ("pyarrow:input_stream", 0, "source"),
    ("soundfile:read", 0, "file"),
    ("soundfile:info", 0, "file"),
    ("torchvision.io.image:read_file", 0, "path"),
)


class _Builtin:
    """Like a built-in function, it does not become a method in a class, and is pickled by its name."""

    def __init__(self, module: Any, name: str, function: Callable[..., Any]) -> None:
        update_wrapper(self, getattr(module, name))
        self._function, self._name, self.__module__ = function, name, module.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def install(overlay: Overlay) -> None:
    functions: dict[str, Any] = {"open": overlay.os_open, "replace": overlay.rename}
    for names, method in ((_READERS, overlay.read), (_CHANGERS, overlay.change), (_REMOVERS, overlay.remove)):
        functions |= {name: partial(method, getattr(os, name)) for name in names.split() if hasattr(os, name)}
    functions |= {name: getattr(overlay, name) for name in _OTHERS.split()}
    for name, function in functions.items():
        redirected = _Builtin(os, name, function)
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if getattr(os, name) in supported:
                supported.add(redirected)
        # Before Python 3.11, pathlib keeps references of its own.
        if getattr(accessor := getattr(pathlib, "_NormalAccessor", None), name, None) is getattr(os, name):
            setattr(accessor, name, redirected)
        setattr(os, name, redirected)
    redirected = _Builtin(io, "open", overlay.open)
    if getattr(accessor, "open", None) is io.open:
        accessor.open = redirected  # type: ignore[union-attr]
    builtins.open = io.open = redirected
    replace("shutil:rmtree", update_wrapper(partial(overlay.remove, shutil.rmtree), shutil.rmtree))
    when_imported(
        "sqlite3", partial(_redirect, "sqlite3:connect", 0, "database", partial(_database, overlay))
    )
    for functions_, move in ((_COMPILED_WRITERS, overlay.to_write), (_COMPILED_READERS, overlay.to_read)):
        for path, position, name in functions_:
            when_imported(path.partition(":")[0], partial(_redirect, path, position, name, move))


def _database(overlay: Overlay, name: Any) -> Any:
    address = urlsplit(str(name))
    if address.path in ("", ":memory:") or "mode=memory" in address.query:
        return name
    if address.scheme != "file":
        return overlay.to_write(name, keep=True)
    move = overlay.to_read if "mode=ro" in address.query else partial(overlay.to_write, keep=True)
    return f"file:{quote(move(unquote(address.path)))}?{address.query}"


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
