"""Follow one start of a trial: read its events, and hold it to the RAM budget and the time limit."""

import json
import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar, get_args

import psutil
from pydantic import TypeAdapter

from autofit.devices.meter import Peak
from autofit.errors import AutofitError
from autofit.hardware.machine import cgroup_oom_kills, free_ram_bytes
from autofit.hooks.lookout import Lookout
from autofit.inject.events import Entered, Event, Finished, Observations, Outlook, Raised, ReadsData
from autofit.inject.plan import TRACED, Plan
from autofit.process import tree
from autofit.process.fork_server import ForkServer
from autofit.process.status import status_bytes
from autofit.secrets import hide_secrets
from autofit.sizes import format_size
from autofit.trace.base import Trace, Work
from autofit.trial import failures, log
from autofit.trial.failures import Ending
from autofit.trial.inputs import Inputs
from autofit.trial.run import Trial
from autofit.trial.sandbox import refuse_to_escape

E = TypeVar("E", bound=Event)

# At this pace the watchdog lets a process tree overshoot its limit by 5 to 25 MB.
POLL_S = 0.02
# Listing a process's children reads all of /proc, which is slow beside reading their memory.
POLLS_PER_LISTING = 10
# The share of its time that the watchdog gives to finding out what forked workers share.
_SHARING_SHARE = 0.05
# When one rank fails the others soon do too, and the first to report may not be the cause.
GRACE_S = 0.5
# A trial hangs if for this long it prints and writes nothing, and uses less than this share of one core.
IDLE_S, IDLE_SHARE = 120.0, 0.01
# Each Python of a command that has the hooks holds this file open.
HOOKED_FILE = "hooked"


@dataclass
class Record:
    """All that was seen of one start."""

    # By rank, the one that speaks for all first.
    events: dict[int, list[Event]]
    # The watchdog's own peaks, by phase.
    ram_bytes: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    phase: str = "load"
    ending: Ending = field(default_factory=lambda: Ending("fits"))
    observations: Observations = field(default_factory=Observations)
    trace: Trace | None = None
    # The work of one generation, on a virtual card.
    generation: Counter[Work] = field(default_factory=Counter)
    # The last lines of its log, and where all of it is kept if it failed.
    log_end: str = ""
    log: str | None = None
    # For a command: whether any Python of it loaded the hooks, and what it read.
    had_hooks: bool = True
    inputs: Inputs | None = None

    def of(self, kind: type[E], rank: int | None = None) -> list[E]:
        lists = self.events.values() if rank is None else [self.events[rank]]
        return [event for events in lists for event in events if isinstance(event, kind)]

    def peaks(self, rank: int | None = None) -> list[Peak]:
        return [peak for peak in self.of(Peak, rank) if peak.phase != TRACED]

    @property
    def outlook(self) -> Outlook | None:
        return next(reversed(self.of(Outlook, self.fullest_rank)), None)

    @property
    def fullest_rank(self) -> int:
        sizes = {rank: [peak.allocated_bytes or 0 for peak in self.peaks(rank)] for rank in self.events}
        return max(sizes, key=lambda rank: max(sizes[rank], default=0), default=0)

    @property
    def last_line(self) -> str | None:
        return self.log_end.rpartition("\n")[2] or self.ending.reason


class Watch:
    def __init__(
        self, server: ForkServer, trial: Trial, plan: Plan, time_limit_s: float, command: Sequence[str] = ()
    ) -> None:
        """`command` has the secrets that are to be hidden."""
        self.server, self.trial, self.plan, self.time_limit_s = server, trial, plan, time_limit_s
        self.record, self._command = Record({rank: [] for rank in plan.ranks}), command
        if not trial.is_command:
            data_parallel = trial.target.budget.ranks.data_parallel
            self.record.observations = Observations(setup=trial.setup, world_size=data_parallel)
        self._lookout = Lookout(plan.folder / HOOKED_FILE)
        self._offsets = dict.fromkeys(plan.ranks, 0)
        self._oom_kills = cgroup_oom_kills()
        self._active = (0.0, 0.0, -1)
        # What each of a command's processes shares with the others, and until when that is taken to hold.
        self._shared: dict[int, int] = {}
        self._shared_until = 0.0
        # A trial never gets more than is free. A virtual card's RAM is only counted, and reloading is no training.
        self._free_bytes = self._limit_bytes = free_ram_bytes()
        budget_bytes = trial.target.budget.ram_limit_bytes
        if budget_bytes and plan.device != "virtual" and plan.mode != "reload":
            self._limit_bytes = min(budget_bytes, self._limit_bytes + status_bytes(server.pid, "RssAnon"))

    def follow(self, pids: Sequence[int]) -> Record:
        """Returns when the trial has ended, and nothing of it is left."""
        try:
            self.record.ending = self._ending(pids)
        finally:
            tree.kill_below(self.server.pid)  # It has adopted what the trial disowned.
        self._collect()
        return self.record

    def _ending(self, pids: Sequence[int]) -> Ending:
        record, start, listed = self.record, time.monotonic(), list[psutil.Process]()
        while True:
            status = self.server.call("autofit.process.children:exit_status", *pids)
            # A sealed trial's wrapper is stopped, and cannot tell that its Python has died.
            if status is None and not all(map(tree.is_running, {one.pid for one in record.of(Outlook)})):
                status = 1
            # Until a new child has started its own program it shows its parent's memory again.
            before, listed = set(listed), tree.below(self.server.pid)
            family = [process for process in listed if process in before or process.pid in pids]
            for _ in range(POLLS_PER_LISTING):
                used_bytes = self._used_bytes(family)
                self._read_events()
                log.shorten(self.plan.log)
                record.ram_bytes[record.phase] = max(record.ram_bytes[record.phase], used_bytes)
                finished = record.of(Finished)
                if any(one.outcome != "fits" for one in finished):
                    return self._first_cause(None)
                if len(finished) >= min([len(self.plan.ranks), *(one.processes for one in finished)]):
                    return Ending("fits")
                if status is not None:
                    return Ending("fits") if status == 0 and finished else self._first_cause(status)
                if used_bytes > self._limit_bytes:
                    limit = format_size(self._limit_bytes)
                    return Ending(
                        "host_oom",
                        f"the watchdog stopped it at {limit} of RAM, in {record.phase}, so it needs at least that",
                    )
                time.sleep(POLL_S)
            if self._pool_bytes() > self._limit_bytes:
                limit = format_size(self._limit_bytes)
                return Ending(
                    "host_oom", f"the watchdog stopped it at {limit} of unified memory, in {record.phase}"
                )
            if sum(-1 if one.has_ended else 1 for one in record.of(ReadsData)):
                start = time.monotonic()
            if stuck := self._why_stuck(family, time.monotonic() - start):
                return Ending("timeout", stuck)

    def _used_bytes(self, family: list[psutil.Process]) -> int:
        # On a CPU the mapped weights are the model itself, read at every step.
        maps, pids = self.plan.device == "cpu", {process.pid for process in family}
        is_stale = pids != self._shared.keys() or time.monotonic() > self._shared_until
        if self.trial.is_command and is_stale:
            start = time.monotonic()
            self._shared = dict.fromkeys(pids, 0) | tree.counted_again(family, count_mapped=maps)
            self._shared_until = start + (time.monotonic() - start) / _SHARING_SHARE
        each = {one.pid: tree.resident_bytes([one], count_mapped=maps) for one in family}
        return sum(max(size - self._shared.get(pid, 0), 0) for pid, size in each.items())

    def _pool_bytes(self) -> int:
        """With unified memory the card's tensors are in RAM too, though in no process's resident size."""
        is_one_pool = self.plan.device == "cuda" and self.trial.target.budget.unified_memory
        return self._free_bytes - free_ram_bytes() if is_one_pool else 0

    def _why_stuck(self, family: list[psutil.Process], elapsed_s: float) -> str | None:
        if self.trial.is_command and (reason := self._lookout.why_unhooked(family)):
            raise AutofitError(f"the command was stopped, since it would train unwatched: {reason}")
        for process in family if self.trial.is_command else ():
            with suppress(psutil.Error):
                refuse_to_escape(process.name())
        if elapsed_s > self.time_limit_s and not (self.plan.whole and self.record.of(Outlook)):
            return f"still in {self.record.phase} after {self.time_limit_s:g} s: it hangs, or needs a longer --trial-timeout"
        busy_s, written_bytes = sum(tree.cpu_seconds(family).values()), 0
        with suppress(OSError):
            written_bytes += self.plan.log.stat().st_size
        for process in family:  # A slow download shows only in what it writes, which macOS does not tell.
            with suppress(psutil.Error, AttributeError):
                written_bytes += process.io_counters().write_bytes
        since, was_busy_s, had_bytes = self._active
        may_wait_for_a_machine = self.plan.split.nodes > 1 and self.plan.device != "virtual"
        if written_bytes != had_bytes or abs(busy_s - was_busy_s) > IDLE_S * IDLE_SHARE:
            self._active = time.monotonic(), busy_s, written_bytes
        elif time.monotonic() - since > IDLE_S and not may_wait_for_a_machine:
            return f"it hangs: for {IDLE_S:g} s it has printed and computed nothing"
        return None

    def _first_cause(self, status: int | None) -> Ending:
        """`status` is None where a rank has ended the trial. A crash may follow from any other ending."""
        has_peers = len(self.plan.ranks) > 1
        if has_peers and status is None:
            time.sleep(GRACE_S)
            self._read_events()
        finished, scratch = self.record.of(Finished), str(self.server.folder.parent)
        endings = [
            failures.from_error(error, scratch, log.text_of(self.plan.log))
            for error in self.record.of(Raised)
        ]
        endings += [Ending(one.outcome, one.reason) for one in finished if one.outcome != "fits"]
        if status is not None:
            endings.insert(0, self._from_exit(status))
        elif has_peers and all(one.outcome == "crashed" for one in endings):
            time.sleep(2 * GRACE_S)  # A peer may have been killed, which only the launcher's log tells.
            endings.append(self._from_exit(1))
        return min(endings, key=lambda ending: ending.outcome == "crashed")

    def _from_exit(self, status: int) -> Ending:
        return failures.from_exit(status, log.text_of(self.plan.log), cgroup_oom_kills() > self._oom_kills)

    def _read_events(self) -> None:
        for rank, events in self.record.events.items():
            with suppress(FileNotFoundError), (self.plan.folder / f"events-{rank}").open("rb") as file:
                file.seek(self._offsets[rank])
                whole, newline, _ = file.read().rpartition(b"\n")
                self._offsets[rank] += len(whole) + len(newline)
                for kind, fields in map(json.loads, whole.splitlines()):
                    events.append(event := _adapter(kind).validate_python(fields))
                    if rank == self.plan.ranks[0] and isinstance(event, Entered):
                        self.record.phase = event.phase

    def _collect(self) -> None:
        record, folder, unset = self.record, self.plan.folder, vars(Observations())
        seen = record.observations
        for event in (one for rank in reversed(record.events) for one in record.of(Observations, rank)):
            told = {name: value for name, value in vars(event).items() if value != unset[name]}
            seen = seen.replace(**told)
        if seen.attention:
            seen = seen.replace(setup=seen.setup.merge(model={"attn_implementation": seen.attention}))
        record.observations = seen.replace(asks=seen.asks and hide_secrets(seen.asks, self._command))
        for name in ("trace", "generation"):
            with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):
                setattr(record, name, pickle.loads((folder / f"{name}-{record.fullest_rank}").read_bytes()))
        outcome, reason = record.ending.outcome, record.ending.reason
        if record.phase == TRACED and record.trace is None and outcome != "unsupported":
            outcome, reason = "fits", None  # Only the recording is lost.
        record.ending = Ending(outcome, reason and hide_secrets(reason, self._command))
        text = hide_secrets(log.text_of(self.plan.log), self._command)
        record.log = log.keep(text) if outcome in ("crashed", "timeout") and text else None
        record.log_end, record.had_hooks = log.end_of(text), (folder / HOOKED_FILE).exists()


@cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(next(one for one in get_args(Event) if one.__name__ == kind))
