"""Find the fastest fine-tuning recipe that fits your GPU and your RAM.

The names below, `autofit.plugin` and `autofit.training` are the public interface. Every other module is internal.
"""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

from autofit.errors import AutofitError, BadInput, NothingFits

if TYPE_CHECKING:
    from autofit.api.functions import compare, estimate, find, load, sweep, verify
    from autofit.api.results import Result

__all__ = [
    "AutofitError",
    "BadInput",
    "NothingFits",
    "Result",
    "compare",
    "estimate",
    "find",
    "load",
    "sweep",
    "verify",
]


def __getattr__(name: str) -> Any:
    """The functions load on first use, which keeps `import autofit` and `--help` quick."""
    if name in __all__:
        state = random.getstate()  # Importing rich draws a number, which would change the user's training.
        functions = import_module("autofit.api.functions")
        random.setstate(state)
        return getattr(functions, name)
    raise AttributeError(f"module 'autofit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
