"""What the caller tells a command's processes, and how they answer."""

from __future__ import annotations

import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

VARIABLE = "AUTOFIT_TRIAL"
PLAN_FILE = "plan.json"
# The phase of the step that is recorded. Recording changes its memory and its speed, so neither counts.
TRACED = "traced step"


@dataclass
class Plan:
    # Where this trial's events and files go.
    folder: str
    # cpu, cuda or virtual.
    device: str
    gpus: int
    nodes: int
    # The ranks that run.
    ranks: list[int]
    # On a real card: the limit, what is expected outside the allocator, and what others held before.
    limit_bytes: int | None
    context_bytes: int
    used_bytes: list[int]
    # Folder to the folder that takes its writes, or to "" where they may happen. The longest match counts.
    redirects: dict[str, str]
    # How the paths begin that may be added to a download cache.
    downloads: list[str]
    # Whether the kernel refuses the writes that pass the redirects.
    is_confined: bool
    # For inject/intercept.py: its Changes, as JSON.
    changes: str
    # Strategies whose `probe` is asked about the model: name to file and class.
    probes: dict[str, str]

    @classmethod
    def read(cls) -> Plan:
        return cls(**json.loads(Path(os.environ[VARIABLE], PLAN_FILE).read_text("utf-8")))

    @property
    def rank(self) -> int:
        distributed: Any = sys.modules.get("torch.distributed")
        if distributed is not None and distributed.is_available() and distributed.is_initialized():
            return int(distributed.get_rank())
        return int(os.environ.get("RANK") or max(int(os.environ.get("LOCAL_RANK") or 0), 0))

    def emit(self, kind: str, **fields: Any) -> None:
        """One protocol.Event."""
        with Path(self.folder, f"events-{self.rank}").open("a", encoding="utf-8") as events:
            events.write(json.dumps({"kind": kind, **fields}, default=str) + "\n")

    def tell(self, **facts: Any) -> None:
        """Fields of the caller's `Seen`."""
        self.emit("facts", facts=facts)

    def note(self, text: str) -> None:
        self.emit("note", text=text)

    def end(self, **facts: Any) -> NoReturn:
        """Wait to be killed. If this process exited, whatever started it would go on to its next line."""
        self.tell(**facts)
        self.emit("done")
        while True:
            time.sleep(1)

    def stop(self, **facts: Any) -> NoReturn:
        """End the trial on every rank, with no figures."""
        self.tell(**facts)
        self.emit("error", classes=["Stopped"], text=str(facts.get("unjudged", "")))
        self.end()
