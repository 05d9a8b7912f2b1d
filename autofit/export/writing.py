"""Replace autofit's files in a folder, all of them or none. Files that autofit did not write are never touched.

The new files are staged, and one rename makes them pending. From there on nothing needs space on the disk, and
whoever opens the folder next finishes what a killed process left.
"""

import hashlib
import json
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from autofit.cache_folder import cache_folder
from autofit.errors import AutofitError, BadInput

# The checksums of the files that autofit wrote here.
MANIFEST = ".autofit.json"
_STAGING, _PENDING = ".autofit-staging-", ".autofit-pending-"


def manifest(folder: Path) -> dict[str, list[str]]:
    with suppress(OSError, ValueError, AttributeError, TypeError, RecursionError):
        listed = json.loads((folder / MANIFEST).read_bytes())
        return {name: list(sums) for name, sums in listed.items() if Path(name).name == name}
    return {}


def edited_files(folder: Path) -> list[str]:
    """Those of autofit's files that are no longer as it wrote them."""
    readable = {name: sums for name, sums in manifest(folder).items() if (folder / name).is_file()}
    readable = {name: sums for name, sums in readable.items() if os.access(folder / name, os.R_OK)}
    return [name for name, sums in readable.items() if _checksum((folder / name).read_bytes()) not in sums]


def unused_name(folder: Path, stem: str) -> str:
    return next(name for number in count(1) if not os.path.lexists(folder / (name := f"{stem}-{number}")))


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def check_writable(folder: Path, names: Iterable[str]) -> None:
    """Refuse now what would fail, or would destroy something, after the search."""
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
        finish_pending(folder)
        written = manifest(folder)
        present = [name for name in names if os.path.lexists(folder / name)]
        foreign = [name for name in present if name not in written or (folder / name).is_dir()]
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise BadInput(f"--out {folder} cannot be written: {why}") from None
    if foreign:
        raise BadInput(
            f"--out {folder} already holds {', '.join(foreign)}, which autofit did not write; choose another folder"
        )


@contextmanager
def locked(folder: Path, purpose: str = "export", *, waits: bool = True) -> Iterator[None]:
    """One holder at a time. A thread that waits may take it again, and one that does not wait is refused."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock_file(folder, purpose), blocking=waits, is_singleton=waits))
        except Timeout:
            raise BadInput(f"another run is {purpose} into {folder}; choose another --output-dir") from None
        except OSError:  # A cache that is full, or has no locks, must not cost the work.
            pass
        yield


def lock_file(folder: Path, purpose: str) -> Path:
    return cache_folder("locks") / f"{purpose}-{_checksum(os.fsencode(folder.resolve()))}"


def write_files(
    folder: Path,
    contents: Mapping[str, str | bytes],
    names: tuple[str, ...],
    *,
    keep_earlier: bool = False,
    modes: Mapping[str, int] | None = None,
) -> list[str]:
    """Replace autofit's files among `names` with `contents`. Returns a note for each thing that is set aside.

    A file in `modes` gets no permission that its mode there lacks.
    """
    data = {name: text.encode() if isinstance(text, str) else text for name, text in contents.items()}
    with locked(folder):
        check_writable(folder, names)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for left in folder.glob(f"{_STAGING}*"):
                shutil.rmtree(left, ignore_errors=True)
            with tempfile.TemporaryDirectory(dir=folder, prefix=_STAGING) as staging:
                staged = Path(staging, "files")
                notes = _stage(folder, staged, data, names, keep_earlier)
                for name, mode in (modes or {}).items():  # Until now only we could enter the staging folder.
                    (staged / name).chmod((staged / name).stat().st_mode & mode)
                with _signals_held():
                    staged.rename(_pending(folder))
                    Path(staging).rmdir()
                    finish_pending(folder)
        except OSError as error:
            raise AutofitError(f"--out {folder} cannot be written: {error.strerror or error}") from None
    return notes


def _stage(
    folder: Path, staged: Path, data: Mapping[str, bytes], names: tuple[str, ...], keep_earlier: bool
) -> list[str]:
    before, notes = manifest(folder), []
    after = {name: sums for name, sums in before.items() if name not in names}
    after |= {name: [_checksum(content)] for name, content in data.items()}
    staged.mkdir()
    for name, content in {**data, MANIFEST: json.dumps(after, indent=2).encode()}.items():
        (staged / name).write_bytes(content)
    present = [name for name in before if (folder / name).is_file()]
    for name in edited_files(folder):
        if name in names:
            kept = unused_name(folder, f"{name}.edited")
            shutil.copy2(folder / name, staged / kept, follow_symlinks=False)
            notes.append(f"Your edited {name} is kept as {folder / kept}.")
    if keep_earlier and after.get(names[0]) != before.get(names[0]):
        (earlier := staged / unused_name(folder, "earlier")).mkdir()
        for name in (*present, MANIFEST):
            shutil.copy2(folder / name, earlier / name, follow_symlinks=False)
        notes.append(f"The earlier export is kept as {folder / earlier.name}.")
    return notes


def _pending(folder: Path) -> Path:
    """Named for this very folder, so that a download cannot swap its files after someone has read them."""
    return folder / f"{_PENDING}{folder.stat().st_ino}"


def finish_pending(folder: Path) -> None:
    """Move the pending files into place. It can be cut short at any point, and run again."""
    if not any(folder.glob(f"{_PENDING}*")):
        return
    with locked(folder):
        pending = _pending(folder)
        if copied := [path for path in folder.glob(f"{_PENDING}*") if path != pending]:
            raise BadInput(
                f"{folder} was copied while its files were being replaced; move those of {copied[0]} into it, and remove that folder"
            )
        if not pending.exists():  # Its writer held the lock, and has finished.
            return
        if (pending / MANIFEST).exists():
            for name in manifest(folder).keys() - manifest(pending).keys():
                (folder / name).unlink(missing_ok=True)
        for path in sorted(pending.iterdir(), key=lambda path: path.name == MANIFEST):
            path.replace(folder / path.name)
        pending.rmdir()


@contextmanager
def _signals_held() -> Iterator[None]:
    """Ctrl-C, SIGTERM and a closed terminal take effect afterwards."""
    arrived: list[int] = []
    try:
        with handling(("SIGINT", "SIGTERM", "SIGHUP"), arrived.append):
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


@contextmanager
def handling(names: Container[str], handle: Callable[[int], None]) -> Iterator[None]:
    """Those of these signals that the system has. Only the main thread may set handlers."""
    with ExitStack() as stack:
        for number in signal.Signals if threading.current_thread() is threading.main_thread() else ():
            if number.name in names:
                before = signal.signal(number, lambda got, _: handle(got))
                stack.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        yield


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
