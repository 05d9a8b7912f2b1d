"""Values on their way to a child, among them functions that were defined in a notebook or a script."""

import io
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import IO, Any

import cloudpickle

from autofit.errors import BadInput, first_line

# What `__reduce__` would give for a value, or NotImplemented.
Reducer = Callable[[Any], Any]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value what comes from a module that a child could not import, such as a test's."""

    def __init__(self, file: IO[bytes], registered: ExitStack, reduce: Reducer | None) -> None:
        super().__init__(file)
        self.registered, self.reduce = registered, reduce

    def reducer_override(self, value: Any) -> Any:
        if self.reduce is not None and (reduced := self.reduce(value)) is not NotImplemented:
            return reduced
        name = str(value.__module__) if isinstance(value, type | FunctionType) else ""
        is_stray = name in sys.modules and name != "__main__" and not _is_importable(name.partition(".")[0])
        if is_stray and name not in cloudpickle.list_registry_pickle_by_value():
            module = sys.modules[name]
            cloudpickle.register_pickle_by_value(module)
            self.registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return super().reducer_override(value)


@cache
def _is_importable(package: str) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


def dump(value: Any, file: IO[bytes], reduce: Reducer | None = None) -> None:
    try:
        pickle.dump([str(Path(entry).absolute()) for entry in sys.path], file)
        with ExitStack() as registered:
            _Pickler(file, registered, reduce).dump(value)
    except Exception as error:
        raise BadInput(
            f"your objects cannot be sent to a child process ({first_line(error)}); "
            "pass a function that creates them, and closes over nothing of that kind"
        ) from None


def load(file: IO[bytes]) -> Any:
    sys.path += [entry for entry in pickle.load(file) if entry not in sys.path]
    return pickle.load(file)


def pack(value: Any) -> bytes:
    dump(value, payload := io.BytesIO())
    return payload.getvalue()


def unpack(payload: bytes) -> Any:
    return load(io.BytesIO(payload))
