"""Tell the user's own code from a library's, which is taken to treat every batch and every step alike."""

import ctypes
import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from types import FrameType
from typing import Any

# autofit, or the recipe.py that holds a copy of this.
OURS = __name__.partition(".")[0]
# These are libraries wherever they are installed. The last holds the models that come with their own code.
_LIBRARIES = (OURS, "torch", "transformers", "accelerate", "peft", "trl", "transformers_modules")


@cache
def is_own(module: str | None, file: str) -> bool:
    if (module or "").partition(".")[0] in _LIBRARIES:
        return False
    return not (
        file.startswith("<frozen") or "site-packages" in file or "dist-packages" in file or _is_standard(file)
    )


def _is_standard(file: str) -> bool:
    return file.startswith(linecache.__file__.removesuffix("linecache.py"))


def is_own_frame(frame: FrameType) -> bool:
    return is_own(frame.f_globals.get("__name__"), frame.f_code.co_filename)


def callers(frame: FrameType | None, outside: set[FrameType]) -> Iterator[FrameType]:
    """This frame and those that led to it, the innermost first."""
    while frame is not None and frame not in outside:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps the dictionary that it gives, and with that a step's tensors."""
    kept = frame.f_locals
    variables = dict(kept)
    if type(kept) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        # Under a trace function Python copies it back, until it has been told that this is done.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        if sys.version_info >= (3, 11) or sys.gettrace() is None:
            kept.clear()
    return variables


def only_asserts(frame: FrameType) -> bool:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("assert ")
