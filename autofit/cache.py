"""The user's cache folder. Anything in it may be missing or damaged; it is then computed again."""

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

LIBRARIES = ("torch", "transformers", "accelerate", "peft", "deepspeed", "bitsandbytes")


def cache_folder(name: str) -> Path:
    """A folder of the cache, or a temporary one where the cache cannot be written."""
    folder = (
        Path(os.environ.get("AUTOFIT_CACHE") or platformdirs.user_cache_dir("autofit")).expanduser() / name
    )
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if folder.is_dir() and os.access(folder, os.W_OK) else _stand_in(name)


@cache
def _stand_in(name: str) -> Path:

    folder = tempfile.mkdtemp(prefix=f"autofit-{name}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def library_versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {}
    for name in LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    return versions


@cache
def _software() -> str:
    """Changes with any library, strategy or source file of ours that could change a result."""
    modules = [
        *LIBRARIES,
        *("trl", "liger_kernel"),
        *sorted({type(strategy).__module__ for strategy in registry().strategies.values()}),
    ]
    origins = [Path(spec.origin) for module in modules if (spec := _spec(module)) and spec.origin]
    files = [*origins, *sorted(Path(__file__).parent.rglob("*.py"))]
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return _digest(json.dumps([library_versions(), stamps]))


def _spec(module: str) -> Any:
    with suppress(ImportError, ValueError):
        return find_spec(module)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def key_of(*parts: Any) -> str:
    """A name for these values under the installed software."""

    def plain(value: Any) -> Any:
        return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)

    return _digest(json.dumps([_software(), parts], sort_keys=True, default=plain))


def recall(key: str) -> Any:
    with suppress(OSError, ValueError):
        checksum, _, text = (cache_folder("dry-runs") / key).read_text("utf-8").partition("\n")
        if checksum == _digest(key + text):
            return json.loads(text)
    return None


def remember(key: str, value: Any) -> None:
    text, folder = json.dumps(value), cache_folder("dry-runs")
    with suppress(OSError):  # A full disk costs only speed.
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=folder, delete=False) as file:
            file.write(f"{_digest(key + text)}\n{text}")
        Path(file.name).replace(folder / key)
