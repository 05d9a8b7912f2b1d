"""Tell a failure that the budget caused from one that another process caused, which is no verdict on a recipe."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from autofit.errors import AutofitError
from autofit.hardware.budget import Budget
from autofit.hardware.machine import free_ram_bytes
from autofit.hardware.nvml import name_process, read_use
from autofit.hardware.resolve import Target
from autofit.process import tree
from autofit.sizes import format_size
from autofit.trial.watch import Record

# Often enough to meet a process that starts CUDA, and seldom enough to leave a trial's timing alone.
POLL_S = 0.5
# What is free moves by about this share of a budget with no process to blame.
TOLERANCE = 0.02
# A driver may give back a dead process's memory a moment later.
_SETTLE_S = 1.0
# Polls miss a peak by a little, so a trial that came this near to the end of the RAM has reached it.
_NEAR = 0.8
# A trial that shares its core with one busy process waits half of the time.
_STARVED = 1 / 3
_MOST_NAMED = 3


class Busy(AutofitError):
    """Another process took what a trial needed."""


@dataclass(frozen=True)
class Sample:
    """The machine at one moment of a trial."""

    time_s: float
    # What the trial could have on the fullest card, its own memory included. None where that cannot be told.
    vram_bytes: int | None
    # The other processes on its cards, and the VRAM of each.
    on_cards: dict[int, int]
    # What the trial could have, and what autofit's other helper processes hold.
    ram_bytes: int
    helper_bytes: int
    # For each of the trial's processes, the time that it has waited for a core.
    waited_s: dict[int, float]


class Contention:
    """Watches what other processes take while the trials of one helper process run."""

    def __init__(self, server_pid: int) -> None:
        self._server_pid = server_pid
        self._free_bytes, self._resident = free_ram_bytes(), self._others_resident()

    def undisturbed(self, target: Target, run: Callable[[], Record], repeats: int = 1) -> Record:
        """The result of `run`. It is repeated if another process made it fail and has gone, and else Busy is raised."""
        uuids = [] if target.virtual else [gpu.uuid for gpu in target.gpus if not gpu.unified_memory]
        cpu_s = tree.cpu_seconds(self._others())
        with self._sampling(uuids) as samples:
            record, budget = run(), target.budget
        if not _has_failed(record, budget):
            # What another process took may have passed for the trial's context. A second trial starts from there.
            is_inflated = uuids and _counted_as_its_own(
                record, [samples[0], self._settled(uuids, samples[0])], budget
            )
            return self.undisturbed(target, run, repeats - 1) if is_inflated and repeats else record
        samples.append(self._settled(uuids, samples[0]))
        if target.virtual or budget.ram_bytes is None:  # Then a trial is held to what is free.
            budget = budget.replace(ram_bytes=self._free_bytes)
        if budget.vram_bytes is None and target.gpus:
            budget = budget.replace(vram_bytes=min(gpu.free_bytes for gpu in target.gpus))
        cause = (
            _short_of_vram(record, samples, budget)
            or self._short_of_ram(record, samples, budget)
            or self._slowed(record, samples, cpu_s)
        )
        if cause is None:
            return record
        if repeats and not _short_of_vram(record, samples[-1:], budget):
            return self.undisturbed(target, run, repeats - 1)
        raise Busy(
            f"{cause}, so the trial has no verdict; end that process or wait for it, and run autofit again"
        )

    @contextmanager
    def _sampling(self, uuids: Sequence[str]) -> Iterator[list[Sample]]:
        samples, ended = [self._sample(uuids, runs=False)], threading.Event()

        def poll() -> None:
            while not ended.wait(POLL_S):
                samples.append(self._sample(uuids, runs=True))

        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield samples
        finally:
            ended.set()
            thread.join()

    def _settled(self, uuids: Sequence[str], first: Sample) -> Sample:
        end = time.monotonic() + _SETTLE_S
        while True:
            sample = self._sample(uuids, runs=False)
            if (sample.vram_bytes or 0) >= (first.vram_bytes or 0) or sample.time_s > end:
                return sample
            time.sleep(_SETTLE_S / 10)

    def _sample(self, uuids: Sequence[str], *, runs: bool) -> Sample:
        trial = tree.family(self._server_pid)
        pids, cards = {process.pid for process in trial}, read_use(uuids)
        rooms = []
        for card in cards:
            own_bytes = sum(size for pid, size in card.bytes_by_pid.items() if pid in pids)
            # In a container, or on Windows, NVML does not tell a running trial's memory from the rest.
            if own_bytes or not runs:
                rooms.append(card.free_bytes + own_bytes)
        listed = [entry for card in cards for entry in card.bytes_by_pid.items()]
        return Sample(
            time_s=time.monotonic(),
            vram_bytes=min(rooms, default=None),
            on_cards={pid: size for pid, size in listed if pid not in pids and rooms},
            ram_bytes=free_ram_bytes() + tree.resident_bytes(trial, count_mapped=False),
            helper_bytes=tree.resident_bytes(list(set(_helpers()) - set(trial)), count_mapped=False),
            waited_s={pid: _waited_seconds(pid) for pid in pids},
        )

    def _short_of_ram(self, record: Record, samples: Sequence[Sample], budget: Budget) -> str | None:
        limit, peak = budget.ram_limit_bytes or 0, max(record.ram_bytes.values(), default=0)
        least = min(samples, key=lambda sample: sample.ram_bytes)
        if not _NEAR * least.ram_bytes <= peak <= limit:
            return None
        if least.ram_bytes + least.helper_bytes >= limit * (1 - TOLERANCE):
            return None
        grown = tree.growth(self._resident, self._others_resident())
        names = _names({pid: int(size) for pid, size in grown.items() if size > limit * TOLERANCE})
        return f"{names} left only {format_size(least.ram_bytes)} of the {format_size(limit)} of RAM that a trial may take"

    def _slowed(self, record: Record, samples: Sequence[Sample], cpu_s: dict[int, float]) -> str | None:
        """A trial that hangs waits for no core, so only the end of its time counts."""
        if record.ending.outcome != "timeout":
            return None
        late = samples[len(samples) // 2 : -1] or samples
        # What was on the card from the start, such as a desktop, is part of the machine.
        if new := {pid: size for pid, size in late[-1].on_cards.items() if pid not in self._resident}:
            return f"{_names(new)} shared the card with a trial that ran out of time"
        waited_s = max(tree.growth(late[0].waited_s, late[-1].waited_s).values(), default=0)
        if waited_s <= _STARVED * (late[-1].time_s - late[0].time_s):
            return None
        used_s = tree.growth(cpu_s, tree.cpu_seconds(self._others()))
        # With nobody to blame, the trial's own ranks and threads kept each other waiting.
        if sum(used_s.values()) < waited_s:
            return None
        busiest = max(used_s, key=lambda pid: used_s[pid])
        return f"{name_process(busiest, 0)} kept the CPU from a trial that ran out of time"

    def _others(self) -> set[psutil.Process]:
        """The processes that are not autofit's."""
        return set(psutil.process_iter()) - {psutil.Process(), *tree.family(self._server_pid), *_helpers()}

    def _others_resident(self) -> dict[int, float]:
        return {one.pid: tree.resident_bytes([one], count_mapped=True) for one in self._others()}


def _has_failed(record: Record, budget: Budget) -> bool:
    """In a way that a lack of memory or of time can cause. A full card also makes libraries crash."""
    limit = budget.vram_limit_bytes
    taken = [(peak.reserved_bytes or 0) + (peak.context_bytes or 0) for peak in record.peaks()]
    is_over = limit is not None and max(taken, default=0) > limit
    return is_over or record.ending.outcome in ("gpu_oom", "host_oom", "timeout", "crashed")


def _short_of_vram(record: Record, samples: Sequence[Sample], budget: Budget) -> str | None:
    known = [sample for sample in samples if sample.vram_bytes is not None]
    limit = budget.vram_limit_bytes
    if not known or limit is None or budget.card is None:
        return None
    least = min(known, key=lambda sample: sample.vram_bytes or 0)
    room, names = least.vram_bytes or 0, _names(least.on_cards)
    if room < limit * (1 - TOLERANCE):
        return (
            f"{names} left only {format_size(room)} of the {format_size(limit)} of VRAM that a trial may take"
        )
    return _counted_as_its_own(record, known, budget)


def _counted_as_its_own(record: Record, samples: Sequence[Sample], budget: Budget) -> str | None:
    """Without NVML's figure for it, a trial takes what others add to the card for its own context."""
    if (limit := budget.vram_limit_bytes) is None or budget.card is None:
        return None
    least = min(samples, key=lambda sample: sample.vram_bytes or 0)
    taken, names = (samples[0].vram_bytes or 0) - (least.vram_bytes or 0), _names(least.on_cards)
    context = max((peak.context_bytes or 0 for peak in record.peaks()), default=0)
    if limit * TOLERANCE < taken < 2 * (context - budget.card.context_bytes):
        return f"{names} took {format_size(taken)} of VRAM during a trial, which was counted as the trial's"
    return None


def _names(sizes: dict[int, int]) -> str:
    largest = sorted(sizes, key=lambda pid: -sizes[pid])[:_MOST_NAMED]
    return ", ".join(name_process(pid, sizes[pid]) for pid in largest) or "another process"


def _helpers() -> list[psutil.Process]:
    """autofit's helper processes and their children. A caller in Python may have other children too."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "autofit.process.server" in child.cmdline():
                found += tree.family(child.pid)
    return found


def _waited_seconds(pid: int) -> float:
    """Linux's count of the time in which a process was ready and had no core; 0 elsewhere."""
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    return 0
