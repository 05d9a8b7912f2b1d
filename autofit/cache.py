"""The user's cache folder. Anything in it may be missing or damaged, and its disk may be full; that costs only time."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import platformdirs

from autofit.registry import registry
from autofit.setup import Plain
from autofit.sizes import MIB

LIBRARIES = ("torch", "transformers", "accelerate", "peft", "deepspeed", "bitsandbytes")
# The virtual GPU's library and the compiler's files for it take a few megabytes.
_ROOM_BYTES = 64 * MIB


def cache_folder(name: str, room_bytes: int = _ROOM_BYTES) -> Path:
    """A folder of the cache, or a temporary one where the cache cannot be written or its disk has no such room."""
    folder = (
        Path(os.environ.get("AUTOFIT_CACHE") or platformdirs.user_cache_dir("autofit")).expanduser() / name
    )
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) and (room_bytes == 0 or _has_room(folder, room_bytes)):
            return folder.absolute()
    (folder := _stand_in() / name).mkdir(parents=True, exist_ok=True)
    return folder


def _has_room(folder: Path, room_bytes: int) -> bool:
    """Raises where a quota or the inodes are used up, which the free space does not show."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"\0")
    return shutil.disk_usage(folder).free >= room_bytes


@cache
def _stand_in() -> Path:
    folder = tempfile.mkdtemp(prefix="autofit-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@cache
def library_versions() -> dict[str, str]:
    """Of those that are installed."""
    versions = {}
    for name in (*LIBRARIES, "trl", "liger-kernel", "flash-attn"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@cache
def _software() -> str:
    """Changes with any library, strategy or source file of ours that could change a result."""
    strategies = sorted({type(strategy).__module__ for strategy in registry().strategies.values()})
    files = sorted(Path(__file__).parent.rglob("*.py"))
    for module in (*LIBRARIES, "trl", "liger_kernel", *strategies):
        with suppress(ImportError, ValueError):
            if (spec := find_spec(module)) and spec.origin:
                files.append(Path(spec.origin))
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return _digest(json.dumps([library_versions(), stamps]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def key_of(*parts: object) -> str:
    """A name for these values under the installed software."""

    def plain(value: Any) -> Any:
        if isinstance(value, Plain):
            return value.to_dict()
        return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)

    return _digest(json.dumps([_software(), parts], sort_keys=True, default=plain))


def recall(key: str, folder: str = "dry-runs") -> Any:
    with suppress(OSError, ValueError):
        checksum, _, text = (cache_folder(folder, room_bytes=0) / key).read_text("utf-8").partition("\n")
        if checksum == _digest(key + text):
            return json.loads(text)
    return None


def remember(key: str, value: object, folder: str = "dry-runs") -> None:
    text = json.dumps(value)
    with suppress(OSError):  # A full disk costs only speed.
        write_whole(cache_folder(folder, room_bytes=0) / key, f"{_digest(key + text)}\n{text}".encode())


def recall_all(folder: str) -> list[Any]:
    """The undamaged entries of a folder, in the order of their keys."""
    with suppress(OSError):
        keys = sorted(path.name for path in cache_folder(folder, room_bytes=0).iterdir())
        return [value for key in keys if (value := recall(key, folder)) is not None]
    return []


def write_whole(path: Path, content: bytes) -> None:
    """Readers find all of it or nothing, and a failure leaves nothing. Only this user can read it."""
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
