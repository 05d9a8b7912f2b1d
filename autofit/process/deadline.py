"""The time limit of a whole search."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

Answer = TypeVar("Answer")


class OutOfTime(Exception):
    pass


class Deadline:
    def __init__(self, seconds: float | None = None) -> None:
        self._end = None if seconds is None else time.monotonic() + seconds

    def check(self) -> None:
        if self._end is not None and time.monotonic() > self._end:
            raise OutOfTime

    def wait_for(self, work: Callable[[], Answer]) -> Answer:
        """For work that cannot look at the time, as a download cannot. When the time is up, it is left behind."""
        if self._end is None:
            return work()
        answer: Future[Answer] = Future()

        def run() -> None:
            try:
                answer.set_result(work())
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        if not wait([answer], max(self._end - time.monotonic(), 0)).done:
            raise OutOfTime
        return answer.result()
