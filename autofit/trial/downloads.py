"""Let a trial add to the user's download caches, and change nothing that is in them.

The trial writes to a staging folder inside each cache, and inject/sandbox/overlay.py links what is new into its place.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from autofit.inject.sandbox.overlay import ADDED_FILE, copy_in, names_in

_HUB_VARIABLES = (
    "HF_HUB_CACHE HUGGINGFACE_HUB_CACHE TRANSFORMERS_CACHE SENTENCE_TRANSFORMERS_HOME KERNELS_CACHE"
)
# How the entries of a Hub cache begin. Only these are added, since its variable may name any folder.
_HUB_ENTRIES = ("models--", "datasets--", "spaces--", "kernels--", "blobs")
_ANY_ENTRY = ("",)


@dataclass(frozen=True)
class DownloadCache:
    root: Path
    # How the names begin that may be added to it.
    entries: tuple[str, ...]
    staging: Path
    # The folders that did not exist before, the innermost first.
    made: tuple[Path, ...]

    @property
    def copies(self) -> str:
        return str(self.staging / "files")

    def close(self) -> None:
        """Leave in the cache what the trial added and kept. Nothing of the trial may be running."""
        added: list[str] = []
        with suppress(OSError):
            added = names_in((self.staging / ADDED_FILE).read_bytes())
            (self.staging / ADDED_FILE).unlink()
        for path in map(Path, reversed(dict.fromkeys(added))):
            copy = Path(copy_in(self.copies, str(path)))
            with suppress(OSError):
                if copy.is_symlink() or copy.is_file():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    copy.replace(path)
                elif copy.is_dir():
                    path.mkdir(parents=True, exist_ok=True)
                elif path.is_dir() and not path.is_symlink():
                    path.rmdir()
                else:
                    path.unlink()
        shutil.rmtree(self.staging, ignore_errors=True)
        with suppress(OSError):
            for folder in self.made:
                folder.rmdir()


def _named(variable: str, default: Path) -> Path:
    return Path(os.path.expandvars(os.environ.get(variable) or default)).expanduser()


def _cache_home() -> Path:
    return _named("XDG_CACHE_HOME", Path.home() / ".cache")


def _hub_home() -> Path:
    return _named("HF_HOME", _cache_home() / "huggingface")


def datasets_cache() -> Path:
    return _real(_named("HF_DATASETS_CACHE", _hub_home() / "datasets"))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _known_caches() -> dict[Path, tuple[str, ...]]:
    hubs = {_named(variable, _hub_home() / "hub") for variable in _HUB_VARIABLES.split()}
    torch_hub = _named("TORCH_HOME", _cache_home() / "torch") / "hub"
    others = [
        torch_hub,
        _named("MODELSCOPE_CACHE", Path.home() / ".cache/modelscope/hub") / "models",
        Path.home() / ".cache/clip",
        _cache_home() / "whisper",
    ]
    # A large entry may have been moved to another disk, with a link in its place.
    entries = [torch_hub / "checkpoints", *(entry for hub in hubs for entry in hub.glob("*--*"))]
    here = Path.cwd()
    others += [path for path in entries if os.path.islink(path) and not _real(path).is_relative_to(here)]  # noqa: PTH114
    return {
        **{_real(path): _ANY_ENTRY for path in others if not here.is_relative_to(_real(path))},
        **{_real(path): _HUB_ENTRIES for path in hubs},
    }


def open_caches() -> list[DownloadCache]:
    """Those that can be written. Close them in this order."""
    caches: list[DownloadCache] = []
    for root, entries in _known_caches().items():
        with suppress(OSError):
            made = tuple(folder for folder in (root, *root.parents) if not folder.exists())
            root.mkdir(parents=True, exist_ok=True)
            staging = Path(tempfile.mkdtemp(prefix=".autofit-", dir=root))
            caches.insert(0, DownloadCache(root, entries, staging, made))
    return caches
