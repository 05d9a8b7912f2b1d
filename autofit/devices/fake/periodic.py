"""Lengthen a trace by more of the same layers.

Three consecutive periods of layers were watched in each pass through the model. If they made and freed the same
blocks, the middle one is repeated. A block that a neighbour frees, such as a layer's output, is freed by the
copy's own neighbour.
"""

from collections import Counter
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from autofit.trace.base import Trace, Work

WATCHED = 3
_MIDDLE = 1


class Boundary(NamedTuple):
    """The moment at which a pass crosses the start of a watched period, or the end of the last."""

    number: int
    position: int
    span: int
    work: Counter[Work]


class NotPeriodic(Exception):
    pass


class _Origin(NamedTuple):
    period: int
    # The blocks that were made at the same point of the same pass, by period.
    peers: tuple[int, ...]


def repeat(trace: Trace, boundaries: list[Boundary], copies: int) -> Trace:
    passes = [boundaries[start : start + WATCHED + 1] for start in range(0, len(boundaries), WATCHED + 1)]
    extents = [_extents(crossed) for crossed in passes]
    origins = _origins(trace, extents)
    longer = replace(trace, events=[], spans=[], cache_flushes=set())
    # For each block of the middle period, those of all periods from the first watched one to the last.
    chains = {
        block: [origin.peers[0], block, *(_copy_of(longer, block) for _ in range(copies)), origin.peers[-1]]
        for block, origin in origins.items()
        if origin.period == _MIDDLE
    }
    period_at = {
        position: period for ranges in extents for period, extent in enumerate(ranges) for position in extent
    }
    middles = {
        ranges[_MIDDLE].start: (ranges[_MIDDLE], crossed[0].number == 0)
        for ranges, crossed in zip(extents, passes, strict=True)
        if ranges[_MIDDLE]
    }
    moved = []
    for position, event in enumerate(trace.events):
        moved.append(len(longer.events))
        period, origin = period_at.get(position), origins.get(max(event, ~event))
        if period is not None and origin is not None and abs(origin.period - period) > 1:
            raise NotPeriodic
        if position in middles:
            extent, is_forward = middles[position]
            for copy in range(1, copies + 2)[:: 1 if is_forward else -1]:
                longer.events += _shifted(trace.events[extent.start : extent.stop], copy, origins, chains)
        elif period == _MIDDLE:
            continue
        elif event >= 0 or ~event not in chains:
            longer.events.append(event)
        else:  # A neighbour frees the copy beside it. Anywhere else, as with gradients, all are freed at once.
            own = chains[~event][1:-1]
            longer.events += [
                ~block for block in (own if period is None else own[:1] if period < _MIDDLE else own[-1:])
            ]
    moved.append(len(longer.events))
    longer.cache_flushes = {moved[position] for position in trace.cache_flushes}
    longer.spans = [replace(span, start=moved[span.start]) for span in trace.spans]
    for _, start, end, _ in passes:
        longer.spans[start.span].work.update(
            {work: count * copies for work, count in (end.work - start.work).items()}
        )
    return longer


def _extents(crossed: list[Boundary]) -> list[range]:
    """The events of each watched period in one forward or backward pass."""
    numbers, forward = [boundary.number for boundary in crossed], list(range(WATCHED + 1))
    if numbers not in (forward, forward[::-1]) or len({boundary.span for boundary in crossed}) > 1:
        raise NotPeriodic
    extents = [range(start.position, end.position) for start, end in pairwise(crossed)]
    return extents if numbers == forward else extents[::-1]


def _origins(trace: Trace, extents: list[list[range]]) -> dict[int, _Origin]:
    origins: dict[int, _Origin] = {}
    for ranges in extents:
        events = [trace.events[extent.start : extent.stop] for extent in ranges]
        made = [[event for event in some if event >= 0] for some in events]
        sizes_made = {tuple((trace.sizes[block], trace.places[block]) for block in blocks) for blocks in made}
        sizes_freed = {tuple(sorted(trace.sizes[~event] for event in some if event < 0)) for some in events}
        if len(sizes_made) > 1 or len(sizes_freed) > 1:
            raise NotPeriodic
        for peers in zip(*made, strict=True):
            origins |= {block: _Origin(period, peers) for period, block in enumerate(peers)}
    return origins


def _copy_of(trace: Trace, block: int) -> int:
    copy = trace.add_block(
        trace.sizes[block], trace.places[block], trace.kinds[block], trace.streams.get(block, 0)
    )
    if block in trace.masks:
        trace.masks[copy] = trace.masks[block]
    return copy


def _shifted(
    events: list[int], copy: int, origins: dict[int, _Origin], chains: dict[int, list[int]]
) -> list[int]:
    """The middle period's events as those of its copy of this number. The period itself is number 1."""
    shifted = []
    for event in events:
        if (origin := origins.get(max(event, ~event))) is not None:
            block = chains[origin.peers[_MIDDLE]][copy + origin.period - _MIDDLE]
            shifted.append(block if event >= 0 else ~block)
        elif copy == 1:  # It was made outside the layers.
            shifted.append(event)
    return shifted
