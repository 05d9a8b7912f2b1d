"""What the caller tells a trial's processes, and how they answer."""

import json
import os
import pickle
import sys
import time
import traceback
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NoReturn

from autofit.inject.events import Event, Finished, Observations, Raised
from autofit.inject.intercept import Changes
from autofit.ranks import Ranks

VARIABLE = "AUTOFIT_TRIAL"
# The phase of the step that is recorded. Recording changes its memory and its speed, so neither counts.
TRACED = "traced step"
# `time` is a trial. The other three, in this order, are the whole-run check.
Mode = Literal["time", "train", "resume", "reload"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    mode: Mode
    # Where this start's events and files go.
    folder: Path
    # What the next start needs to resume: the checkpoints, and a virtual card's files, which those name.
    output: Path
    device: Literal["cpu", "cuda", "virtual"]
    split: Ranks
    # The ranks that run here.
    ranks: tuple[int, ...]
    # Whether one step is recorded as a Trace.
    records: bool
    # On a card: the limit, and what is expected outside the allocator. Both are None on a virtual card that grows.
    limit_bytes: int | None
    context_bytes: int | None
    # What others held before, by each card's UUID.
    used_bytes: dict[str, int]
    # For autofit's own Trainer: the export to read the Setup from.
    export: Path | None = None

    # The rest is for a user's command. Folder to the folder that takes its writes, or to "" where they may happen.
    redirects: dict[str, str] = field(default_factory=dict)
    # How the paths begin that may be added to a download cache.
    downloads: tuple[str, ...] = ()
    # Whether the kernel refuses the writes that pass the redirects.
    is_confined: bool = False
    changes: Changes = field(default_factory=Changes)
    # Whether every step runs.
    whole: bool = False
    # Strategies whose `probe` is asked about the model: name to source.
    probes: dict[str, str] = field(default_factory=dict)

    def write(self) -> dict[str, str]:
        """Returns the variable by which the processes find it."""
        (self.folder / "plan").write_bytes(pickle.dumps(self))
        return {VARIABLE: str(self.folder)}

    @staticmethod
    def read() -> "Plan":
        plan: Plan = pickle.loads(Path(os.environ[VARIABLE], "plan").read_bytes())
        return plan

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def checkpoint(self) -> Path | None:
        return max(self.output.glob("checkpoint-*"), default=None)

    @property
    def rank(self) -> int:
        if distributed := _distributed():
            return int(distributed.get_rank())
        return int(os.environ.get("RANK") or max(int(os.environ.get("LOCAL_RANK") or 0), 0))

    @property
    def processes(self) -> int:
        return int(distributed.get_world_size()) if (distributed := _distributed()) else 1

    def report(self, event: Event) -> None:
        """As JSON, since a value may be of a class that only the command's environment has."""
        with (self.folder / f"events-{self.rank}").open("a", encoding="utf-8") as events:
            events.write(json.dumps([type(event).__name__, asdict(event)], default=str) + "\n")

    def report_error(self, error: BaseException) -> None:
        classes = tuple(kind.__name__ for kind in type(error).__mro__)
        self.report(Raised(classes, str(error), "".join(traceback.format_exception(error))))

    def end(self, finished: Finished | None = None) -> NoReturn:
        """Wait to be killed. If this process exited, whatever started it would go on to its next line."""
        self.report(finished or Finished("fits", processes=self.processes))
        while True:
            time.sleep(1)

    def stop(self, why: Observations) -> NoReturn:
        """End the trial on every rank, at something that keeps the command from training."""
        self.report(why)
        self.end(Finished("crashed"))

    def refuse(self, reason: str) -> NoReturn:
        """End the trial on every rank, with no verdict."""
        self.report(Observations(unjudged=reason))
        self.end(Finished("unsupported", reason))


def _distributed() -> Any:
    """torch.distributed, once it has a process group."""
    module: Any = sys.modules.get("torch.distributed")
    return module if module is not None and module.is_available() and module.is_initialized() else None
