"""Runs $AUTOFIT_STARTUP's functions as any Python starts that has this folder on its path. See startup.py."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent


def _execute(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    others = [entry for entry in sys.path if Path(entry).resolve() != _HERE]
    own = sys.modules.get(__name__)
    # The environment's own sitecustomize, which this one hides, goes first.
    _execute(importlib.machinery.PathFinder.find_spec("sitecustomize", others))
    if own is not None:
        sys.modules[__name__] = own
    if not (functions := os.environ.get("AUTOFIT_STARTUP", "").split()):
        return
    # By location, since the folder around the package may hold another environment's libraries.
    _execute(importlib.util.spec_from_file_location("autofit", _HERE.parent.parent / "__init__.py"))
    importlib.import_module("autofit.process.startup").run(functions)


_start()
