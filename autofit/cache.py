"""Results that are kept in the cache folder, under keys that change with the installed software."""

import hashlib
import json
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from autofit.cache_folder import cache_folder, write_whole
from autofit.registry import registry
from autofit.setup import Plain

LIBRARIES = ("torch", "transformers", "accelerate", "peft", "deepspeed", "bitsandbytes")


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
