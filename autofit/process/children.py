"""Inside a Host: start children that share its imports, and learn how they ended."""

import ctypes
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

# Forking a process that has loaded torch is sound on Linux only. Elsewhere each child imports again.
CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
_PR_SET_PDEATHSIG = 1

_STARTED: dict[int, "BaseProcess | subprocess.Popen[bytes]"] = {}


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def fork(function: str, argument: str, log: str) -> int:
    process = CONTEXT.Process(target=_logged, args=(function, argument, log))
    process.start()
    _STARTED[process.pid] = process
    return int(process.pid)


def execute(command: list[str], env: dict[str, str], log: str) -> int:
    with Path(log).open("ab") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env={**os.environ, **env})
    _STARTED[process.pid] = process
    return process.pid


def exit_status(pid: int) -> int | None:
    """None while it runs; the signal's number, negated, if one ended it."""
    process = _STARTED[pid]
    return process.poll() if isinstance(process, subprocess.Popen) else process.exitcode


def _logged(function: str, argument: str, log: str) -> None:
    die_with_parent()
    with Path(log).open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    pkgutil.resolve_name(function)(argument)
