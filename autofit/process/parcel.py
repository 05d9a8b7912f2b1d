"""Values on their way to a child, among them functions that were defined in a notebook or a script."""

import pickle
import sys
from pathlib import Path
from typing import Any

import cloudpickle

from autofit.errors import BadInput, first_line


def pack(value: Any) -> bytes:
    try:
        return pickle.dumps(([str(Path(entry).absolute()) for entry in sys.path], cloudpickle.dumps(value)))
    except Exception as error:
        raise BadInput(
            f"your functions or data cannot be sent to a child process ({first_line(error)}); "
            "let them create what they use, instead of closing over it"
        ) from None


def unpack(parcel: bytes) -> Any:
    path, payload = pickle.loads(parcel)
    sys.path += [entry for entry in path if entry not in sys.path]
    return pickle.loads(payload)
