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
        self.pipe, its_end = context().Pipe()
        self.process = context().Process(target=_serve, args=(its_end,))
        self.process.start()
        its_end.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


_IDLE: list[_Worker] = []


def run_all(payloads: dict[str, bytes], workers: int) -> dict[str, Any]:
    """Each payload is (`module:function`, arguments). Returns each one's result, or its Failure."""
    results: dict[str, Any] = {}
    waiting = list(payloads)
    busy: dict[Any, tuple[_Worker, str, float]] = {}
    while waiting or busy:
        while waiting and len(busy) < workers:
            key = waiting.pop(0)
            worker = _IDLE.pop() if _IDLE else _Worker()
            worker.pipe.send_bytes(payloads[key])
            busy[worker.pipe] = worker, key, time.monotonic() + TIME_LIMIT_S
        ready = wait(list(busy), timeout=1)
        for pipe in [pipe for pipe, (_, _, end) in busy.items() if pipe in ready or time.monotonic() > end]:
            worker, key, _ = busy.pop(pipe)
            try:
                results[key] = pipe.recv() if pipe in ready else Failure(f"no answer in {TIME_LIMIT_S} s")
            except (EOFError, OSError):
                worker.process.join()
                results[key] = Failure(f"its process ended with status {worker.process.exitcode}")
            if isinstance(results[key], Failure):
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
    (result,) = run_all({"": payload}, workers=1).values()
    while _IDLE:
        _IDLE.pop().stop()
    return result
