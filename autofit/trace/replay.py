"""Play a trace through the allocators, and read off the peaks."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autofit.hardware.budget import Budget
from autofit.result import Figures, Moment, Prediction, Usage
from autofit.setup import Setup
from autofit.trace.allocator import (
    SMALL_REQUEST,
    Block,
    CachingAllocator,
    ExpandableAllocator,
    OutOfMemory,
    by_age,
)
from autofit.trace.base import FIRST_RANK, TRAINING_PHASES, Place, Trace
from autofit.trace.timing import RETRY_S, Hardware, step_seconds

ALWAYS_SHOWN = ("weights", "gradients", "optimizer", "activations", "logits")
TIMELINE_POINTS = 160


@dataclass
class LiveBytes:
    """Live bytes by kind, and what they were at their peak."""

    kinds: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    total: int = 0
    peak: int = 0
    at_peak: dict[str, int] = field(default_factory=dict)
    peak_phase: str = "load"
    phase_peaks: dict[str, int] = field(default_factory=lambda: defaultdict(int))

    def add(self, kind: str, size: int, phase: str) -> None:
        self.kinds[kind] += size
        self.total += size
        if self.total > self.phase_peaks[phase]:
            self.phase_peaks[phase] = self.total
            if self.total > self.peak:
                self.peak, self.at_peak, self.peak_phase = self.total, dict(self.kinds), phase


class _Played(NamedTuple):
    phase: str
    # The blocks that were made or freed on the card, and the bytes of each such change.
    numbers: list[int]
    changes: list[int]
    on_host: list[int]


class Replay:
    """Only one of several replays counts, so each drives its allocator, and the live bytes are added up on request."""

    def __init__(self, trace: Trace, allocator: CachingAllocator, ranks: int = 1) -> None:
        self.trace, self.allocator, self.ranks = trace, allocator, ranks
        self.reserved_peaks: dict[str, int] = defaultdict(int)
        self._blocks: dict[int, Block] = {}
        self._played: list[_Played] = []

    def rename(self, number: int, new_number: int) -> None:
        self._blocks[new_number] = self._blocks.pop(number)

    def play(self, index: int, skipped: Container[int] = (), start: int = 0) -> None:
        trace, allocator, blocks = self.trace, self.allocator, self._blocks
        self._played.append(played := _Played(trace.spans[index].phase, [], [], []))
        phase, numbers, changes, on_host = played
        # This loop takes a million turns for a deep model, so what it needs is looked up once.
        places, sizes, streams, flushes = trace.places, trace.sizes, trace.streams, trace.cache_flushes
        device, reserved, first = Place.DEVICE, allocator.reserved_bytes, max(start, trace.spans[index].start)
        for position, event in enumerate(trace.events[first : trace.extent(index).stop], first):
            if position in flushes:
                allocator.empty_cache()
            if event in skipped:
                continue
            if places[number := event if event >= 0 else ~event] != device:
                on_host.append(event)
                continue
            numbers.append(number)
            if event >= 0:
                block = blocks[number] = allocator.allocate(sizes[number], streams.get(number, 0))
                changes.append(block.size)
                if allocator.reserved_bytes > reserved:
                    reserved = allocator.reserved_bytes
            else:
                block = blocks.pop(number)
                changes.append(-block.size)
                allocator.free(block)
        self.reserved_peaks[phase] = max(self.reserved_peaks[phase], reserved)

    @cached_property
    def device(self) -> LiveBytes:
        live = LiveBytes()
        names, kinds = _coded_kinds(self.trace)
        for phase, numbers, changes, _ in self._played:
            live.add("weights", 0, phase)
            own_kinds, sizes = kinds[numbers], np.array([0, *changes])
            top = int(sizes.cumsum().argmax())
            # Up to the span's peak and from there on. What is freed goes first, so that no false peak is passed.
            for part in (slice(top), slice(top, None)):
                sums = np.bincount(own_kinds[part], sizes[1:][part], len(names)).astype(np.int64)
                for at in sums.argsort():
                    live.add(names[at], int(sums[at]), phase)
        return live

    @cached_property
    def host(self) -> LiveBytes:
        live, spare_pinned = LiveBytes(), Counter[int]()
        for kind, size in self.trace.fixed_ram.items():
            live.add(kind, size, "load")
        for phase, _, _, events in self._played:
            live.add("weights", 0, phase)
            for event in events:
                self._on_host(event, phase, live, spare_pinned)
        return live

    def _on_host(self, event: int, phase: str, live: LiveBytes, spare_pinned: Counter[int]) -> None:
        number, is_made = max(event, ~event), event >= 0
        size, kind = self.trace.sizes[number], self.trace.kinds[number]
        copies = host_copies(kind, self.ranks)
        change = size * copies if is_made else -size * copies
        if self.trace.places[number] != Place.PINNED:
            live.add(kind, change, phase)
            return
        # CachingHostAllocator.h: blocks are rounded up to a power of two, and never given back.
        rounded = 1 << (size - 1).bit_length()
        if not is_made:
            spare_pinned[rounded] += 1
        elif spare_pinned[rounded]:
            spare_pinned[rounded] -= 1
        else:
            live.add("pinning", rounded * copies, phase)
        live.kinds["pinning"] -= change
        live.kinds[kind] += change
        if live.total == live.peak:
            live.at_peak = dict(live.kinds)


def _coded_kinds(trace: Trace) -> tuple[list[str], NDArray[np.int64]]:
    """The kinds that there are, and each block's as an index into them."""
    codes: dict[str, int] = {}
    kinds = np.array([codes.setdefault(kind, len(codes)) for kind in trace.kinds], dtype=np.int64)
    return list(codes), kinds


def host_copies(kind: str, ranks: int) -> int:
    """Every rank of a machine has its own host tensors, but only the first saves."""
    return 1 if kind in ("saving", FIRST_RANK) else ranks


def predict(trace: Trace, setup: Setup, budget: Budget) -> Prediction:
    context = budget.context_bytes(setup)
    limit = budget.vram_limit_bytes
    if (setup.framework or setup.stock) and limit is not None and budget.card is not None:
        # A framework or a stock script sets no cap, so its cache grows until the card is full.
        limit = budget.card.memory_bytes
    try:
        replay, retries = _fullest_replay(
            trace, setup, budget, None if limit is None else limit - (context or 0)
        )
    except OutOfMemory:
        # What it takes on a card that is large enough.
        replay, retries = _fullest_replay(trace, setup, budget, None)
    seconds = step_seconds(trace, Hardware.of(budget, setup), setup.grad_accum)[0] + retries * RETRY_S
    meter = replay.host if context is None else replay.device
    # On a CPU the tensors are in RAM, beside the libraries and the other ranks' tensors.
    fixed, share = (trace.fixed_ram, budget.gpus) if context is None else ({}, 1)

    def usage(phases: list[str]) -> Usage:
        reserved = max(replay.reserved_peaks[phase] for phase in phases)
        allocated = max(meter.phase_peaks[phase] for phase in phases) - sum(fixed.values())
        return Usage(
            vram_bytes=None if context is None else context + reserved,
            allocated_bytes=allocated // share,
            ram_bytes=max(replay.host.phase_peaks[phase] for phase in phases),
        )

    names = list(replay.reserved_peaks)
    groups: dict[str, list[str]] = defaultdict(list)
    for name in names:
        groups["training" if name in TRAINING_PHASES else name].append(name)
    breakdown = {kind: size // share for kind, size in meter.at_peak.items() if size and kind not in fixed}
    whole, moments = usage(names), timeline(trace, on_card=context is not None)
    figures = Figures(
        vram_bytes=whole.vram_bytes,
        ram_bytes=whole.ram_bytes,
        allocated_bytes=sum(breakdown.values()),
        reserved_bytes=None if context is None else max(replay.reserved_peaks.values()),
        context_bytes=context,
        samples_per_s=budget.ranks.effective_batch(setup.batch_size, setup.grad_accum) / float(seconds),
        allocator_retries=retries,
        state_bytes=max(
            sum(moment.breakdown.get(kind, 0) for kind in ALWAYS_SHOWN[:3]) for moment in moments
        ),
        peak_phase=meter.peak_phase,
        phases={group: usage(phases) for group, phases in groups.items()},
        breakdown=dict.fromkeys(ALWAYS_SHOWN, 0) | breakdown,
        ram_breakdown={kind: size for kind, size in replay.host.at_peak.items() if size},
    )
    return Prediction(figures=figures, timeline=moments)


def _fullest_replay(trace: Trace, setup: Setup, budget: Budget, cap_bytes: int | None) -> tuple[Replay, int]:
    """Of equal free blocks, torch takes the lowest before 2.13, and from then on that of the oldest segment.

    The choice can cost a whole segment, and so can a small difference between the trace and the run. Each order
    alone is up to 9% too low for some runs, so the one that reserves more counts.
    """
    allocators = [ExpandableAllocator(cap_bytes) if setup.expands_segments else CachingAllocator(cap_bytes)]
    if budget.on_gpu and not setup.expands_segments:
        allocators.insert(0, CachingAllocator(cap_bytes, by_age()))
    replays = (_play_all(trace, budget, allocator) for allocator in allocators)
    return max(replays, key=lambda played: max(played[0].reserved_peaks.values()))


def _play_all(trace: Trace, budget: Budget, allocator: CachingAllocator) -> tuple[Replay, int]:
    """Play it all, and then the last step again: training goes on in the cache that evaluation left."""
    replay = Replay(trace, allocator, budget.gpus)
    step = trace.last_step()
    start = _start_of_fetch(trace, step[0])
    events = trace.events[start : trace.extent(step[-1]).stop]
    present = set(events)
    unpaired = [event for event in events if ~event not in present]
    successors = _successors(trace, unpaired)
    held_back = {~block for block in successors.values()}
    for index in range(len(trace.spans)):
        replay.play(index, held_back)
    earlier_retries = replay.allocator.retries
    for earlier, block in successors.items():
        replay.rename(block, earlier)
    skipped = set(unpaired) - {~earlier for earlier in successors} - set(successors.values())
    for index in range(max(step[0] - 1, 0), step[-1] + 1) if budget.on_gpu else ():
        replay.play(index, skipped, start)
    return replay, replay.allocator.retries - earlier_retries


def _start_of_fetch(trace: Trace, index: int) -> int:
    """A step's batches are fetched before its first span, after the last gradient or large temporary is freed."""
    start, freed = trace.spans[index].start, set()
    while index and trace.spans[index - 1].phase in TRAINING_PHASES and start > trace.spans[index - 1].start:
        event = trace.events[start - 1]
        block = max(event, ~event)
        is_temporary = ~event in freed and trace.places[block] == Place.DEVICE
        if trace.kinds[block] == "gradients" or (is_temporary and trace.sizes[block] > SMALL_REQUEST):
            break
        freed.add(event)
        start -= 1
    return start


def _successors(trace: Trace, unpaired: list[int]) -> dict[int, int]:
    """Some blocks, such as the batches, outlive a step on the card. Pair each with the next step's like it."""
    earlier: dict[int, list[int]] = defaultdict(list)
    on_card = [event for event in unpaired if trace.places[max(event, ~event)] == Place.DEVICE]
    for block in (~event for event in on_card if event < 0):
        earlier[trace.sizes[block]].append(block)
    return {
        earlier[trace.sizes[block]].pop(0): block
        for block in on_card
        if block >= 0 and earlier[trace.sizes[block]]
    }


def timeline(trace: Trace, on_card: bool) -> list[Moment]:
    """The last step at even intervals, each shown by its fullest moment."""
    step = trace.last_step()
    start, end = trace.extent(step[0]).start, trace.extent(step[-1]).stop
    stride = max((end - start) // TIMELINE_POINTS, 1)
    events = np.array(trace.events[:end], dtype=np.int64)
    numbers = np.maximum(events, ~events)
    (positions,) = np.nonzero((np.array(trace.places)[numbers] == Place.DEVICE) == on_card)
    changes = (np.where(events >= 0, 1, -1) * np.array(trace.sizes, dtype=np.int64)[numbers])[positions]
    totals, (names, kinds) = changes.cumsum(), _coded_kinds(trace)
    edges = np.unique(np.searchsorted(positions, [*range(start, end, stride), end]))
    tops = [first + int(totals[first:last].argmax()) for first, last in pairwise(edges)]
    live = {
        name: (changes * (kinds[numbers[positions]] == code)).cumsum()[tops]
        for code, name in enumerate(names)
    }
    starts = [span.start for span in trace.spans]
    return [
        Moment(
            phase=trace.spans[bisect_right(starts, positions[top]) - 1].phase,
            breakdown={kind: int(sizes[at]) for kind, sizes in live.items() if sizes[at]},
        )
        for at, top in enumerate(tops)
    ]
