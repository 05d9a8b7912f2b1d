"""Inside a ForkServer: long-lived workers, each of which may crash or hang without harm to the others."""

import os
import pkgutil
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

import psutil

from autofit.errors import BadInput, Unsupported, first_line
from autofit.process import tree
from autofit.process.children import context, die_with_parent
from autofit.process.payload import unpack
from autofit.sizes import MIB

TIME_LIMIT_S = 600
# A dry run's garbage is not collected, which would take a tenth of its time. A worker with this much is replaced.
_MOST_GARBAGE_BYTES = 400 * MIB


@dataclass(frozen=True)
class Failure:
    reason: str
    is_bad_input: bool = False
    is_unsupported: bool = False

    @property
    def of_dry_run(self) -> str:
        return self.reason if self.is_unsupported else f"the dry run failed: {self.reason}"


class _Worker:
    def __init__(self) -> None:
        self.pipe, its_end = context().Pipe()
        self.process = context().Process(target=_serve, args=(its_end,))
        self.process.start()
        its_end.close()
        self.key, self._end = "", 0.0

    def start(self, key: str, payload: bytes) -> None:
        self.pipe.send_bytes(payload)
        self.key, self._end = key, time.monotonic() + TIME_LIMIT_S

    def is_done(self) -> bool:
        return bool(self.pipe.poll()) or time.monotonic() > self._end

    def result(self) -> Any:
        try:
            return self.pipe.recv() if self.pipe.poll() else Failure(f"no answer in {TIME_LIMIT_S} s")
        except (EOFError, OSError):
            self.process.join()
            return Failure(f"its process ended with status {self.process.exitcode}")

    def is_bloated(self) -> bool:
        own, server = (
            tree.resident_bytes([psutil.Process(pid)], count_mapped=False)
            for pid in (self.process.pid, os.getpid())
        )
        return own - server > _MOST_GARBAGE_BYTES

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


_IDLE: list[_Worker] = []
_BUSY: list[_Worker] = []


def run_all(
    payloads: dict[str, bytes], workers: int, spare: dict[str, bytes] | None = None
) -> dict[str, Any]:
    """Each payload is (`module:function`, arguments). Returns each one's result, or its Failure.

    Workers that are left over take the `spare` ones. Those are not waited for, so a later call may return them.
    """
    results: dict[str, Any] = {}
    running = {worker.key for worker in _BUSY}
    waiting = [one for one in {**payloads, **(spare or {})}.items() if one[0] not in running]
    while True:
        for worker in [worker for worker in _BUSY if worker.is_done()]:
            _BUSY.remove(worker)
            results[worker.key] = result = worker.result()
            # After a failure, a library may have been left half set up.
            if isinstance(result, Failure) or worker.is_bloated():
                worker.stop()
            else:
                _IDLE.append(worker)
        while waiting and len(_BUSY) < workers:
            _BUSY.append(worker := _IDLE.pop() if _IDLE else _Worker())
            worker.start(*waiting.pop(0))
        if payloads.keys() <= results.keys():
            return results
        wait([worker.pipe for worker in _BUSY], timeout=1)


def _serve(pipe: Any) -> None:
    die_with_parent()
    while True:
        payload = pipe.recv_bytes()
        try:
            function, args = unpack(payload)
            result = pkgutil.resolve_name(function)(*args)
        except Unsupported as error:
            result = Failure(str(error), is_unsupported=True)
        except BadInput as error:
            result = Failure(str(error), is_bad_input=True)
        except Exception as error:
            traceback.print_exc()
            result = Failure(first_line(error))
        pipe.send(result)


def run_once(payload: bytes) -> Any:
    """Run one payload in a worker that ends with it, and so gives back whatever it took, such as a GPU."""
    (result,) = run_all({"": payload}, workers=1).values()
    while _IDLE:
        _IDLE.pop().stop()
    return result
