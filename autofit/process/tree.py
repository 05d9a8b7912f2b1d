"""A process and everything that it started."""

import ctypes
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from autofit.process.status import status_bytes

_PR_SET_CHILD_SUBREAPER = 36
# A process may start another between being listed and being killed.
_MOST_SWEEPS = 20


def adopt_orphans() -> None:
    """What a child of this process leaves behind, as with nohup or setsid, then stays in its family."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def family(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def below(pid: int) -> list[psutil.Process]:
    """Its descendants that are alive."""
    return list(filter(_is_alive, family(pid)[1:]))


def is_running(pid: int) -> bool:
    try:
        return _is_alive(psutil.Process(pid))
    except psutil.Error:
        return False


def kill_below(pid: int) -> None:
    for _ in range(_MOST_SWEEPS):
        if not (processes := below(pid)) or not kill(processes):
            return


def kill(processes: list[psutil.Process]) -> bool:
    """Kill them all, and wait a little until their memory is free again. Returns whether they have ended."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    end = time.monotonic() + 10
    while any(map(_is_alive, processes)) and time.monotonic() < end:
        time.sleep(0.01)
    return time.monotonic() < end


def _is_alive(process: psutil.Process) -> bool:
    try:
        # Its first thread turns zombie while the others are still giving memory back.
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_zombie
    except psutil.Error:
        return False


def resident_bytes(processes: list[psutil.Process], *, count_mapped: bool) -> int:
    """RAM in use. Mapped files can be dropped at any time, so they count only where asked."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss - (0 if count_mapped else status_bytes(process.pid, "RssFile"))
    return total


def counted_again(processes: list[psutil.Process], *, count_mapped: bool) -> dict[int, int]:
    """For each, what `resident_bytes` counts of its pages beyond its share. A fork has most of them with its parent.

    The kernel walks each process's page tables for this, which takes milliseconds a gigabyte.
    """
    parents = {process.pid: process for process in processes}
    found = {}
    for process in processes if len(processes) > 1 else ():
        with suppress(psutil.Error):
            pid, parent = process.pid, parents.get(process.ppid())
            share = sum(status_bytes(pid, name, "smaps_rollup") for name in ("Pss_Anon", "Pss_Shmem"))
            is_fork = (
                parent is not None and parent.exe() == process.exe() and parent.cmdline() == process.cmdline()
            )
            names = ["RssAnon", "RssShmem", *(["RssFile"] if count_mapped and is_fork else [])]
            found[pid] = max(sum(status_bytes(pid, name) for name in names) - share, 0) if share else 0
    return found


def cpu_seconds(processes: Iterable[psutil.Process]) -> dict[int, float]:
    """What each has taken so far, by its pid."""
    taken = {}
    for process in processes:
        with suppress(psutil.Error):
            taken[process.pid] = sum(process.cpu_times()[:2])
    return taken


def growth(before: dict[int, float], after: dict[int, float]) -> dict[int, float]:
    return {pid: figure - before.get(pid, 0) for pid, figure in after.items()}
