"""The user's cache folder. Anything in it may be missing or damaged, and its disk may be full; that costs only time."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from autofit.sizes import MIB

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


def write_whole(path: Path, content: bytes) -> None:
    """Readers find all of it or nothing, and a failure leaves nothing. Only this user can read it."""
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
