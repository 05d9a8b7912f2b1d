"""CUDA streams and events for libraries that run on fake tensors."""

from collections.abc import Callable
from typing import Any


class Stream:
    """A stream or an event. All its work is done at once."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.number == self.number

    def __hash__(self) -> int:
        return self.number

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *_, **__: self
