"""Inside a ForkServer: start children that share its imports, and learn how they ended."""

import ctypes
import mmap
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1

_STARTED: dict[int, "BaseProcess | subprocess.Popen[bytes]"] = {}
# What the server calls when its caller has died, once no child is left.
AT_END: list[Callable[[], None]] = []


@cache
def context() -> Any:
    """Fork where that is sound. Else each child imports again.

    It is on Linux, unless an import has started CUDA, or NVML does not start again in a fork, as under WSL2.
    """
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    needs_nvml = os.environ.get("CUDA_VISIBLE_DEVICES") != "-1" and _nvml_starts()
    if (pid := os.fork()) == 0:
        has_cuda = "torch" in sys.modules and sys.modules["torch"].cuda._is_in_bad_fork()
        os._exit(has_cuda or (needs_nvml and not _nvml_starts()))
    return multiprocessing.get_context("spawn" if os.waitpid(pid, 0)[1] else "fork")


def _nvml_starts() -> bool:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return bool(nvml.nvmlInit_v2() == 0 and nvml.nvmlShutdown() == 0)


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def fork(function: str, argument: str, env: dict[str, str], log: str) -> int:
    process = context().Process(target=_logged, args=(function, argument, env, log))
    process.start()
    _STARTED[process.pid] = process
    return int(process.pid)


def execute(
    command: list[str], env: Mapping[str, str | None], log: str, confine: Callable[[], None] = lambda: None
) -> int:
    """A variable that is None is unset."""

    def prepare() -> None:
        die_with_parent()
        confine()

    whole = {name: value for name, value in {**os.environ, **env}.items() if value is not None}
    with Path(log).open("ab") as file:
        before_exec = prepare if sys.platform == "linux" else None
        process = subprocess.Popen(command, stdout=file, stderr=file, env=whole, preexec_fn=before_exec)
    _STARTED[process.pid] = process
    return process.pid


def exit_status(*pids: int) -> int | None:
    """That of the first to fail, or 0 once all have ended, or else None. A signal gives its number, negated."""
    started = [_STARTED[pid] for pid in pids]
    statuses = [child.poll() if isinstance(child, subprocess.Popen) else child.exitcode for child in started]
    return next(filter(None, statuses), None if None in statuses else 0)


def _logged(function: str, argument: str, env: dict[str, str], log: str) -> None:
    die_with_parent()
    os.environ.update(env)
    with Path(log).open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if "torch" in sys.modules and "AUTOFIT_VIRTUAL_FOLDER" not in env:  # RAM is not measured there.
        _map_what_the_parent_has()
    pkgutil.resolve_name(function)(argument)


def _map_what_the_parent_has() -> None:
    """Touch the library pages that the parent has in memory, so that this process weighs what a new one would.

    A fork starts with none of them mapped, and would seem about 100 MB smaller than the run that it vouches for.
    """
    parent, page = Path("/proc", str(os.getppid())), mmap.PAGESIZE
    with suppress(OSError), (parent / "pagemap").open("rb", buffering=0) as pagemap:
        for line in Path("/proc/self/maps").read_text().splitlines():
            extent, permissions, *_, name = line.split()
            if ".so" in name and permissions.startswith("r"):
                start, end = (int(address, 16) for address in extent.split("-"))
                entries = os.pread(pagemap.fileno(), (end - start) // page * 8, start // page * 8)
                # The top bit of each 8-byte entry says whether the page is present.
                for index, flags in enumerate(entries[7::8] if sys.byteorder == "little" else entries[::8]):
                    if flags & 0x80:
                        ctypes.string_at(start + index * page, 1)
