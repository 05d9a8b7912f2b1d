"""Ways to import torch only once for many runs."""

import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from autofit.process.fork_server import ForkServer


@contextmanager
def shared_helpers() -> Iterator[None]:
    """Calls of autofit share their helper processes, which take longer to start than most cases take to run."""
    start, started = ForkServer.__init__, {}

    def reuse(server: ForkServer, env: dict[str, str], preload: list[str], deadline: Any) -> None:
        # By the variables' names, so that all virtual cards share one. Each trial is told its card anew.
        key = (*env, *preload)
        if key not in started:
            start(server, env, preload, deadline)
            started[key] = server
        server.__dict__ = started[key].__dict__

    try:
        with mock.patch.multiple(ForkServer, __init__=reuse, close=lambda _: None):
            yield
    finally:
        for server in started.values():
            server.close()


def in_a_fork(function: Callable[..., Any], *args: Any, limit_s: float | None = None) -> Any:
    """The function's result. DeepSpeed and accelerate keep global state, so no two runs share a process."""
    reading, writing = multiprocessing.Pipe(duplex=False)

    def serve() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Trainer prints its metrics.
        warnings.simplefilter("ignore")
        writing.send(function(*args))

    child = multiprocessing.get_context("fork").Process(target=serve)
    child.start()
    writing.close()
    try:
        if not reading.poll(limit_s):
            raise ChildProcessError(f"it took more than {limit_s:g} s")
        return reading.recv()
    except EOFError:
        child.join()
        raise ChildProcessError(f"the process died with code {child.exitcode}") from None
    finally:
        child.kill()
        child.join()
