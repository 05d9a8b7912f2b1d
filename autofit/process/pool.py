"""Inside a ForkServer: long-lived workers, each of which may crash or hang without harm to the others."""

import gc
import pkgutil
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from autofit.errors import BadInput, Unsupported, first_line
from autofit.process.children import context, die_with_parent
from autofit.process.payload import unpack

TIME_LIMIT_S = 600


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
        self.pipe, theirs = context().Pipe()
        self.process = context().Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


_IDLE: list[_Worker] = []


def run_all(payloads: list[bytes], workers: int) -> list[Any]:
    """Each payload is (`module:function`, arguments). Returns each one's result, or its Failure."""
    results: list[Any] = [None] * len(payloads)
    waiting = list(enumerate(payloads))
    busy: dict[Any, tuple[_Worker, int, float]] = {}
    while waiting or busy:
        while waiting and len(busy) < workers:
            worker = _IDLE.pop() if _IDLE else _Worker()
            index, payload = waiting.pop(0)
            worker.pipe.send_bytes(payload)
            busy[worker.pipe] = worker, index, time.monotonic() + TIME_LIMIT_S
        ready = wait(list(busy), timeout=1)
        for pipe in [pipe for pipe, (_, _, end) in busy.items() if pipe in ready or time.monotonic() > end]:
            worker, index, _ = busy.pop(pipe)
            try:
                results[index] = pipe.recv() if pipe in ready else Failure(f"no answer in {TIME_LIMIT_S} s")
            except (EOFError, OSError):
                worker.process.join()
                results[index] = Failure(f"its process ended with status {worker.process.exitcode}")
            if isinstance(results[index], Failure):
                worker.stop()  # A library may have been left half set up.
            else:
                _IDLE.append(worker)
    return results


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
        gc.collect()


def run_once(payload: bytes) -> Any:
    """Run one payload in a worker that ends with it, and so gives back whatever it took, such as a GPU."""
    (result,) = run_all([payload], workers=1)
    while _IDLE:
        _IDLE.pop().stop()
    return result
