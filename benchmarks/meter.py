"""Time a command and watch its memory from outside, with nothing of autofit's."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil


@dataclass(frozen=True)
class Metered:
    status: int
    seconds: float
    # Of the whole process tree. Other work on the machine does not change it.
    cpu_s: float
    # The resident size of the whole process tree, shared pages counted once for each process.
    ram_bytes: int
    output: str
    errors: str


def metered(
    command: Sequence[object],
    env: dict[str, str] | None = None,
    cwd: Path | None = None,
    poll_s: float = 0.01,
    until: Callable[[], bool] = lambda: False,
) -> Metered:
    """`until` is called at each poll, and the command is killed once it returns True."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start, peak, cpu_s = time.perf_counter(), 0, {}
        arguments = [str(word) for word in command]
        process = psutil.Popen(
            arguments, env={**os.environ, **(env or {})}, cwd=cwd, stdout=output, stderr=errors
        )
        tree, listed = [process], 0.0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                if time.perf_counter() - listed > 0.25:
                    tree, listed = [process, *process.children(recursive=True)], time.perf_counter()
                    cpu_s.update((member.pid, sum(member.cpu_times()[:2])) for member in tree)
                peak = max(peak, sum(_resident_bytes(member) for member in tree if member.is_running()))
            peak = max(peak, _high_water_bytes(process.pid))
            if until():
                _kill([process, *process.children(recursive=True)])
            time.sleep(poll_s)
        status, seconds = os.waitstatus_to_exitcode(ended[1]), time.perf_counter() - start
        return Metered(status, seconds, sum(cpu_s.values()), peak, _text(output), _text(errors))


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _resident_bytes(process: psutil.Process) -> int:
    """Between vfork and exec a child has its parent's memory, and none of its own."""
    memory, parent = process.memory_info(), process.parent()
    is_borrowed = parent is not None and parent.pid != os.getpid() and parent.memory_info()[:2] == memory[:2]
    return 0 if is_borrowed else memory.rss


def _high_water_bytes(pid: int) -> int:
    """The kernel's mark has the spikes between two polls. That of wait4 would include this process's own size."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return 1024 * int(found[1])
    return 0
