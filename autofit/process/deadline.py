"""The time limit of a whole search."""

import time


class OutOfTime(Exception):
    pass


class Deadline:
    def __init__(self, seconds: float | None = None) -> None:
        self._end = None if seconds is None else time.monotonic() + seconds

    def check(self) -> None:
        if self._end is not None and time.monotonic() > self._end:
            raise OutOfTime
