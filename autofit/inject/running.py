"""Runs as each Python of a command starts under `autofit run`."""

from __future__ import annotations

import os
from contextlib import suppress

from autofit.hooks import startup

# The file that a process holds open once it has imported Trainer.
VARIABLE = "AUTOFIT_TRAINER_MARK"


def install() -> None:
    startup.when_imported("transformers.trainer", _mark)


def _mark(_: object) -> None:
    with suppress(OSError):  # This is another machine.
        startup.mark(os.environ[VARIABLE])
