"""Time a command and watch its memory from outside, with nothing of autofit's."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Metered:
    status: int
    seconds: float
    # The resident size of the whole process tree, shared pages counted once for each process.
    ram_bytes: int
    output: str


def metered(
    command: Sequence[object],
    env: dict[str, str] | None = None,
    cwd: Path | None = None,
    poll_s: float = 0.01,
    each_poll: Callable[[], None] = lambda: None,
) -> Metered:
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        arguments = [str(word) for word in command]
        process = psutil.Popen(
            arguments, env={**os.environ, **(env or {})}, cwd=cwd, stdout=output, stderr=subprocess.STDOUT
        )
        tree, listed = [process], 0.0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                if time.perf_counter() - listed > 0.25:
                    tree, listed = [process, *process.children(recursive=True)], time.perf_counter()
                peak = max(peak, sum(_resident_bytes(member) for member in tree if member.is_running()))
            peak = max(peak, _high_water_bytes(process.pid))
            each_poll()
            time.sleep(poll_s)
        seconds = time.perf_counter() - start
        output.seek(0)
        return Metered(os.waitstatus_to_exitcode(ended[1]), seconds, peak, output.read())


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
