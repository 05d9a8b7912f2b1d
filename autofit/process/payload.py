"""Values on their way to a child, among them functions that were defined in a notebook or a script."""

import io
import pickle
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle

from autofit.errors import BadInput, first_line


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value what comes from a module that a child could not import, such as a test's."""

    def __init__(self, file: io.BytesIO, registered: ExitStack) -> None:
        super().__init__(file)
        self.registered = registered

    def reducer_override(self, value: Any) -> Any:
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


def pack(value: Any) -> bytes:
    try:
        with ExitStack() as registered:
            _Pickler(payload := io.BytesIO(), registered).dump(value)
    except Exception as error:
        raise BadInput(
            f"your functions or data cannot be sent to a child process ({first_line(error)}); "
            "let them create what they use, instead of closing over it"
        ) from None
    return pickle.dumps(([str(Path(entry).absolute()) for entry in sys.path], payload.getvalue()))


def unpack(payload: bytes) -> Any:
    path, payload = pickle.loads(payload)
    sys.path += [entry for entry in path if entry not in sys.path]
    return pickle.loads(payload)
