"""Runs $AUTOFIT_STARTUP's functions as any Python starts that has this folder on its path, or preload.c. See startup.py."""

import importlib.machinery
import importlib.util
import os
import sys
from contextlib import suppress
from pathlib import Path

_HERE = Path(__file__).resolve().parent


def _execute(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _run_the_hidden_one() -> None:
    """The environment's own sitecustomize, which this one hides."""
    others = [entry for entry in sys.path if Path(entry).resolve() != _HERE]
    own = sys.modules[__name__]
    try:
        _execute(importlib.machinery.PathFinder.find_spec("sitecustomize", others))
    except Exception as error:  # Python would say so too, and go on.
        print(f"Error in sitecustomize: {type(error).__name__}: {error}", file=sys.stderr)
    sys.modules[__name__] = own


def _start() -> None:
    if __name__ == "sitecustomize":
        _run_the_hidden_one()
    if not (functions := os.environ.get("AUTOFIT_STARTUP", "").split()):
        return
    if sys.version_info < (3, 10):  # noqa: UP036
        problem = f"{sys.executable} is Python {sys.version.split()[0]}; a command needs 3.10 or later"
        print(f"autofit: {problem}", file=sys.stderr, flush=True)
        os._exit(2)
    # By location, since the folder around the package may hold another environment's libraries.
    _execute(importlib.util.spec_from_file_location("autofit", _HERE.parent.parent / "__init__.py"))
    startup = importlib.import_module("autofit.hooks.startup")
    with suppress(KeyError, OSError):  # Nobody looks, or this is another machine.
        startup.mark(os.environ[startup.MARK_VARIABLE])
    startup.run(functions)


_start()
