"""Run code of ours at the start of every Python process below a child, whichever environment it is from.

This module and all that it starts import only the standard library. They reach torch through `when_imported`.
"""

import importlib.util
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from autofit.errors import AutofitError
from autofit.hooks.upstream import wrap

_VARIABLE = "AUTOFIT_STARTUP"
# The file that each process holds open which has the hooks. See lookout.py.
MARK_VARIABLE = "AUTOFIT_HOOKED"


def environment(*functions: str, base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables that make each new Python process call these functions, each named `module:function`."""
    path = [str(Path(__file__).with_name("site")), *base.get("PYTHONPATH", "").split(os.pathsep)]
    return {
        _VARIABLE: " ".join(dict.fromkeys([*base.get(_VARIABLE, "").split(), *functions])),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, path))),
    }


def mark(file: str) -> None:
    """Hold the file open for good. A fork then does too, and another program does not."""
    os.open(file, os.O_RDONLY | os.O_CREAT, 0o600)


def run(functions: Sequence[str]) -> None:
    """Python would print a failure and go on, and the program would then run unwatched."""
    try:
        for function in functions:
            pkgutil.resolve_name(function)()
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(AutofitError.exit_status)


class _Finder:
    """Finds a module as Python would, and calls the waiting functions once it has been executed."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], object]]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self.waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            self.call(name)

        spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec

    def call(self, name: str) -> None:
        while self.waiting.get(name):
            self.waiting[name].pop(0)(sys.modules[name])
        self.waiting.pop(name, None)

    def call_after(self, spec: Any) -> None:
        """For a module that is being executed already. importlib clears its spec's `_initializing` afterwards."""
        kind = type(spec)

        def set_attribute(_: Any, name: str, value: object) -> None:
            object.__setattr__(spec, name, value)
            if name == "_initializing" and not value:
                spec.__class__ = kind
                if spec.name in sys.modules:  # Else its import has failed.
                    self.call(spec.name)

        spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": set_attribute})


_FINDER = _Finder()


def when_imported(name: str, function: Callable[[Any], object]) -> None:
    """Call the function with the module: now if it is imported, and else as soon as all of it has been executed."""
    module = sys.modules.get(name)
    if module is not None:
        # A hook on torch runs in the middle of whichever module was the first to import torch.
        spec = getattr(module, "__spec__", None)
        if not getattr(spec, "_initializing", False):
            function(module)
            return
        if name not in _FINDER.waiting:
            _FINDER.call_after(spec)
    _FINDER.waiting.setdefault(name, []).append(function)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def wrap_when_imported(path: str, wrapper: Callable[..., Any]) -> None:
    when_imported(path.partition(":")[0], lambda _: wrap(path, wrapper))
