"""What a trial is asked to do, and what it reports while it runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from autofit.frozen import Frozen
from autofit.hardware.budget import Budget
from autofit.setup import Setup, Workload

REQUEST_FILE = "request"
LOG_FILE = "log.txt"

# `time` is a trial. The other three, in this order, are the whole-run check of an export.
Mode = Literal["time", "train", "resume", "reload"]


@dataclass(frozen=True)
class Request:
    mode: Mode
    workload: Workload
    setup: Setup
    budget: Budget
    # `module:Class`.
    device: str
    # Where checkpoints go.
    output: str
    # The export to read the Setup from, in place of `setup`.
    export: Path | None = None
    # The user's data, for the whole-run check.
    data: Any = None


class Event(Frozen):
    """One line of a rank's `events-RANK` file."""

    kind: Literal[
        "phase", "peak", "step", "compiled", "reading", "read", "error", "done", "facts", "note", "pile"
    ]
    phase: str = ""
    # peak: since the one before.
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    context_bytes: int | None = None
    resident_bytes: int = 0
    retries: int = 0
    # On a virtual card, the large host tensors, which take no RAM there.
    untouched_bytes: int = 0
    # step: the time of a whole optimizer step, at the Setup's accumulation. compiled: all the time that took.
    seconds: float = 0
    # error: the names of its class and bases, its message and its traceback.
    classes: tuple[str, ...] = ()
    text: str = ""
    traceback: str = ""
    # Only from a user's command: what it is like, a note in `text`, and the predictions that its evaluation keeps.
    facts: dict[str, Any] = {}
