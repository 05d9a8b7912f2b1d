"""Follow one running trial: read its events, hold it to the RAM budget and the time limit."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from autofit.hardware.budget import Budget
from autofit.hardware.machine import cgroup_oom_kills, free_ram_bytes
from autofit.process import tree
from autofit.process.fork_server import ForkServer
from autofit.sizes import format_size
from autofit.trial import failures, log
from autofit.trial.failures import Ending
from autofit.trial.protocol import LOG_FILE, Event

POLL_S = 0.02
# Listing a process's children reads all of /proc, which is slow beside reading their memory.
POLLS_PER_LISTING = 10
# When one rank fails the others soon do too, and the first to report may not be the cause.
GRACE_S = 0.5


@dataclass
class Record:
    """All that was seen of a trial."""

    events: dict[int, list[Event]] = field(default_factory=lambda: defaultdict(list))
    # The watchdog's own peaks, by phase.
    ram_bytes: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    phase: str = "load"
    ending: Ending = field(default_factory=lambda: Ending("fits"))
    pruned: bool = False

    def of_kind(self, kind: str) -> list[Event]:
        return [event for events in self.events.values() for event in events if event.kind == kind]

    @property
    def step_seconds(self) -> list[float]:
        return [event.seconds for event in self.events[0] if event.kind == "step"]


class Watch:
    poll_s = POLL_S

    def __init__(
        self, server: ForkServer, folder: Path, budget: Budget, time_limit_s: float, ranks: Sequence[int]
    ) -> None:
        """`ranks` are those that run."""
        self.ranks = ranks
        self.server, self.folder, self.budget, self.time_limit_s = server, folder, budget, time_limit_s
        self.record = Record()
        self._offsets: dict[Path, int] = defaultdict(int)
        self._oom_kills = cgroup_oom_kills()
        self._free_bytes = free_ram_bytes()

    def follow(self, pids: Sequence[int], should_prune: Callable[[list[float]], bool]) -> Record:
        """Returns when the trial has ended, and nothing of it is left."""
        record, start, seen = self.record, time.monotonic(), set[psutil.Process]()
        # A trial never gets more than is free, whatever the budget says.
        limit = min(
            self.budget.ram_limit_bytes or self._free_bytes,
            self._free_bytes + tree.status_bytes(self.server.pid, "RssAnon"),
        )
        polls, steps, status = 0, 0, None
        seen.update(process for pid in pids for process in tree.family(pid)[:1])
        try:
            while True:
                if polls % POLLS_PER_LISTING == 0:
                    status = self.server.call("autofit.process.children:exit_status", *pids)
                    listed = self.members(pids) if status is None else []
                    # Until a new child has started its own program it shows its parent's memory again.
                    family = [process for process in listed if process in seen or process.pid in pids]
                    seen |= set(listed)
                polls += 1
                # On a CPU the mapped weights are the model itself, read at every step.
                used = tree.resident_bytes(family, count_mapped=not self.budget.on_gpu)
                self._read_events()
                log.shorten(self.folder / LOG_FILE)
                record.ram_bytes[record.phase] = max(record.ram_bytes[record.phase], used)
                if record.of_kind("error"):
                    return self._end(self._first_cause())
                if len(record.of_kind("done")) == len(self.ranks) or (status == 0 and record.of_kind("done")):
                    return record
                if status is not None:
                    return self._end(self._from_exit(status))
                if used > limit:
                    reason = f"the watchdog stopped it at {format_size(limit)} of RAM, in {record.phase}"
                    return self._end(Ending("host_oom", reason))
                if len(record.of_kind("reading")) > len(record.of_kind("read")):
                    start = time.monotonic()  # Large data takes as long as it takes.
                if stuck := self.why_stuck(family, time.monotonic() - start):
                    return self._end(Ending("timeout", stuck))
                if len(record.step_seconds) > steps:
                    steps = len(record.step_seconds)
                    if should_prune(record.step_seconds):
                        record.pruned = True
                        return record
                time.sleep(self.poll_s)
        finally:
            tree.kill([*seen, *(self.members(pids) if status is None else [])])
            log.shorten(self.folder / LOG_FILE)

    def members(self, pids: Sequence[int]) -> list[psutil.Process]:
        return [process for pid in pids for process in tree.family(pid)]

    def why_stuck(self, family: list[psutil.Process], elapsed_s: float) -> str | None:
        if elapsed_s <= self.time_limit_s:
            return None
        return f"still in {self.record.phase} after {self.time_limit_s:g} s: it hangs, or needs a longer --trial-timeout"

    def _end(self, ending: Ending) -> Record:
        self.record.ending = ending
        return self.record

    def _from_exit(self, status: int) -> Ending:
        text = (self.folder / LOG_FILE).read_text(errors="replace")
        return failures.from_exit(status, text, cgroup_oom_kills() > self._oom_kills)

    def _first_cause(self) -> Ending:
        if len(self.ranks) > 1:
            time.sleep(GRACE_S)
            self._read_events()
        errors = self.record.of_kind("error")
        endings = [failures.from_error(error, str(self.server.folder.parent)) for error in errors]
        causes = [ending for ending in endings if ending.outcome != "crashed"]
        if not causes and len(errors) < len(self.ranks):
            # Its peer may have been killed, which only the launcher's log tells.
            time.sleep(2 * GRACE_S)
            peer = self._from_exit(1)
            causes = [peer] if peer.outcome != "crashed" else []
        return (causes or endings)[0]

    def _read_events(self) -> None:
        for rank in self.ranks:
            path = self.folder / f"events-{rank}"
            if not path.exists():
                continue
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                whole, newline, _ = file.read().rpartition(b"\n")
            self._offsets[path] += len(whole) + len(newline)
            for line in whole.splitlines():
                event = Event.model_validate_json(line)
                self.record.events[rank].append(event)
                if rank == self.ranks[0] and event.kind == "phase":
                    self.record.phase = event.phase
