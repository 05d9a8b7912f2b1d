"""Tell the user's own code from a library's, which is taken to treat every batch and every step alike."""

import linecache
from collections.abc import Iterator
from functools import cache
from types import FrameType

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


def only_asserts(frame: FrameType) -> bool:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("assert ")
