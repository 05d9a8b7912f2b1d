"""Get startup.py's hooks into every Python of a user's command, and notice one that runs without them."""

import hashlib
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from autofit.hooks import startup

_SITE = Path(__file__).with_name("site")
# Python starts in a tenth of a second of CPU time, and importing torch takes over a second. A slow disk takes longer.
_START_CPU_S, _START_S = 1.0, 8.0
# Listing a process's open files is slow.
_LOOK_EVERY_S = 0.5

ADVICE = (
    "The hooks come through the variables PYTHONPATH, LD_PRELOAD and AUTOFIT_*, so keep those: add to PYTHONPATH "
    "without replacing it, leave out python -I, -E and -S, and start autofit inside any container or job"
)


def environment(mark: Path, cache: Path, base: Mapping[str, str]) -> dict[str, str]:
    """Each Python with the hooks then holds `mark` open. Without a C compiler, they depend on PYTHONPATH."""
    env = {startup.MARK_VARIABLE: str(mark), "AUTOFIT_SITECUSTOMIZE": str(_SITE / "sitecustomize.py")}
    if sys.platform == "linux":
        with suppress(OSError, subprocess.CalledProcessError):
            library = _compiled(cache)
            if not re.search(r"[\s:]", library):  # LD_PRELOAD has no way to quote these.
                env["LD_PRELOAD"] = ":".join(filter(None, [base.get("LD_PRELOAD"), library]))
    return env


def _compiled(cache: Path) -> str:
    source = _SITE / "preload.c"
    stem = f"{platform.machine()}-{_digest(source)}"
    # A damaged library would crash every program, so its name has its own checksum.
    for library in cache.glob(f"{stem}-*.so"):
        if library.stem == f"{stem}-{_digest(library)}":
            return str(library.absolute())
    with tempfile.TemporaryDirectory(dir=cache) as staging:
        # With no C library of its own, it loads into programs that were built against any.
        flags = ["-O2", "-shared", "-fPIC", "-nostdlib", "-fno-stack-protector"]
        built, compiler = Path(staging, "preload.so"), shlex.split(os.environ.get("CC") or "cc")
        subprocess.run([*compiler, *flags, source, "-o", built], capture_output=True, check=True)
        return str(built.replace(cache / f"{stem}-{_digest(built)}.so").absolute())


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def holds(process: psutil.Process, mark: Path) -> bool:
    return any(file.path == str(mark) for file in process.open_files())


class Lookout:
    def __init__(self, mark: Path) -> None:
        self._mark, self._looked = mark, 0.0
        # When each was first seen without the hooks, and the CPU time that it had taken then.
        self._since: dict[psutil.Process, tuple[float, float]] = {}

    def why_unhooked(self, processes: Iterable[psutil.Process]) -> str | None:
        """Where one of these is a Python that has had the time to load the hooks, and has not."""
        if (now := time.monotonic()) < self._looked + _LOOK_EVERY_S:
            return None
        self._looked, before, self._since = now, self._since, {}
        for process in processes:
            with suppress(psutil.Error):
                program = process.exe()
                if Path(program).name.lower().startswith("python") and not holds(process, self._mark):
                    cpu_s = sum(process.cpu_times()[:2])
                    since, had_cpu_s = self._since[process] = before.get(process, (now, cpu_s))
                    if cpu_s - had_cpu_s > _START_CPU_S or now - since > _START_S:
                        return f"it runs {program} without autofit's hooks. {ADVICE}"
        return None
