"""The geometry of the page's charts.

Positions are percentages of the plot, from its top left. A chart so stretches to any screen while its text
and its markers keep their size.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import cycle, groupby
from typing import NamedTuple

from autofit.phrases import KIND_NAMES
from autofit.report import words
from autofit.result import Candidate, Moment
from autofit.sizes import GIB, KIB, MIB

# In pixels. Labels are laid out for the narrowest plot of a layout: a wider one only gives them more room.
NARROW_WIDTH = 264
WIDE_WIDTH = 600
PLOT_HEIGHT = 280
LETTER_WIDTH = 7.4
LINE_HEIGHT = 14
MARKER_RADIUS = 7
LABEL_GAP = 13
OVERHANG = 20
MOST_TICKS = 5
# Memory gets a logarithmic axis once the largest size is this many times the smallest.
LOG_SPREAD = 8
# The share of the plot that holds the candidates which have no speed.
UNTIMED_PERCENT = 18
# Kinds that never reach this share of a step's peak are drawn together.
THINNEST_LAYER = 0.005
# What stays through a step goes at the bottom of the stack, where it keeps its shape.
BOTTOM_KINDS = ("weights", "optimizer", "gradients")
SHORT_PHASES = {"forward": "fwd", "backward": "bwd", "optimizer": "opt"}


class Tick(NamedTuple):
    at: float
    text: str


class Axis(NamedTuple):
    low: float
    high: float
    logarithmic: bool = False

    def percent(self, value: float) -> float:
        if self.logarithmic:
            return 100 * math.log(value / self.low) / math.log(self.high / self.low)
        return 100 * (value - self.low) / (self.high - self.low)

    def round_values(self, unit: int = 1) -> list[float]:
        if self.logarithmic:
            first, last = math.ceil(math.log2(self.low)), math.floor(math.log2(self.high))
            stride = math.ceil((last - first + 1) / MOST_TICKS)
            return [2.0**power for power in range(first, last + 1, stride)]
        least = self.high / unit / MOST_TICKS
        decade = 10.0 ** math.floor(math.log10(least))
        step = unit * next(decade * factor for factor in (1, 2, 2.5, 5, 10) if decade * factor >= least)
        return [index * step for index in range(int(self.high / step) + 1)]


def _unit(size_bytes: float) -> tuple[int, str]:
    return (GIB, "GB") if size_bytes >= GIB else (MIB, "MB") if size_bytes >= MIB else (KIB, "KB")


def _size_ticks(axis: Axis) -> list[Tick]:
    ticks = []
    for size in axis.round_values(_unit(axis.high)[0]):
        unit_bytes, name = _unit(size if axis.logarithmic else axis.high)
        ticks.append(Tick(axis.percent(size), f"{size / unit_bytes:g} {name}" if size else "0"))
    return ticks


class Label(NamedTuple):
    text: str
    # From the marker to the text's anchor, in pixels.
    dx: float
    dy: float
    anchor: str


class Dot(NamedTuple):
    candidate: Candidate
    number: int
    x: float
    y: float
    label: Label | None = None


class Scatter(NamedTuple):
    dots: list[Dot]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    logarithmic: bool
    # Where the speed is zero. Candidates without a speed lie below.
    floor: float
    limit: float | None
    budget: float | None

    @property
    def marker_kinds(self) -> list[tuple[bool, str]]:
        """Each pair of fit and evidence that is drawn."""
        return list(dict.fromkeys((dot.candidate.fits, dot.candidate.evidence) for dot in self.dots))


def scatter(
    sized: Sequence[tuple[int, Candidate, int]], budget_bytes: int | None, limit_bytes: int | None
) -> Scatter | None:
    """Speed against memory, from each candidate's number, itself and its size."""
    if not sized:
        return None
    sizes = [size for _, _, size in sized] + [size for size in (budget_bytes, limit_bytes) if size]
    if max(sizes) > LOG_SPREAD * min(sizes):
        memory = Axis(min(sizes) / 1.5, max(sizes) * 1.5, logarithmic=True)
    else:
        memory = Axis(0, max(sizes) * 1.12)
    speeds = [candidate.speed for _, candidate, _ in sized]
    speed = Axis(0, max(speeds) * 1.15 or 1)
    floor = 100 if all(speeds) else 100 - UNTIMED_PERCENT if any(speeds) else 0

    def height(samples_per_s: float) -> float:
        return floor * (1 - speed.percent(samples_per_s) / 100)

    dots = [
        Dot(candidate, number, memory.percent(size), height(value) if value else (floor + 100) / 2)
        for (number, candidate, size), value in zip(sized, speeds, strict=True)
    ]
    limit = memory.percent(limit_bytes) if limit_bytes else None
    return Scatter(
        dots=_labelled(dots, limit),
        x_ticks=_size_ticks(memory),
        y_ticks=[Tick(height(value), f"{value:g}") for value in speed.round_values() if floor],
        logarithmic=memory.logarithmic,
        floor=floor,
        limit=limit,
        budget=memory.percent(budget_bytes) if budget_bytes else None,
    )


class _Box(NamedTuple):
    x: float
    y: float
    half_width: float
    half_height: float

    def touches(self, other: "_Box") -> bool:
        return (
            abs(self.x - other.x) < self.half_width + other.half_width
            and abs(self.y - other.y) < self.half_height + other.half_height
        )


def _labelled(dots: Sequence[Dot], limit: float | None) -> list[Dot]:
    """Each dot with its name where that has room beside it, or else its number. Earlier dots choose first."""
    wide, high = NARROW_WIDTH / 100, PLOT_HEIGHT / 100
    markers = [_Box(dot.x * wide, dot.y * high, MARKER_RADIUS, MARKER_RADIUS) for dot in dots]
    taken = list(markers)

    def place(dot: Dot, marker: _Box) -> Label | None:
        sides = [(-1, 0, "end"), (0, -1, "middle"), (0, 1, "middle"), (1, 0, "start")]
        if limit is not None and dot.x >= limit:  # A label points away from the limit's line where it can.
            sides[0], sides[-1] = sides[-1], sides[0]
        for text in (f"{dot.number} {dot.candidate.label.partition(',')[0]}", str(dot.number)):
            half_width, half_height = len(text) * LETTER_WIDTH / 2, LINE_HEIGHT / 2
            for across, down, anchor in sides:
                dx, dy = across * LABEL_GAP, down * (LABEL_GAP + half_height)
                box = _Box(marker.x + dx + across * half_width, marker.y + dy, half_width, half_height)
                inside = half_width <= box.x <= NARROW_WIDTH - half_width and 0 < box.y < PLOT_HEIGHT
                if inside and not any(map(box.touches, taken)):
                    taken.append(box)
                    return Label(text, dx, dy, anchor)
        return None

    return [dot._replace(label=place(dot, marker)) for dot, marker in zip(dots, markers, strict=True)]


class Stretch(NamedTuple):
    name: str
    start: float
    width: float

    def caption(self, layout: str) -> str:
        """The longest form of a phase's name that fits under it."""
        room = self.width * (WIDE_WIDTH if layout == "wide" else NARROW_WIDTH) / 100
        if math.isclose(self.start + self.width, 100):  # The last one may reach past the plot's edge.
            room += OVERHANG
        forms = (self.name, SHORT_PHASES.get(self.name, self.name))
        return next((form for form in forms if len(form) * LETTER_WIDTH <= room), "")


class Layer(NamedTuple):
    name: str
    # The corners of an SVG polygon.
    points: str
    peak_bytes: int


class Stack(NamedTuple):
    # From the bottom up.
    layers: list[Layer]
    phases: list[Stretch]
    y_ticks: list[Tick]
    peak_bytes: int
    peak_phase: str
    peak_x: float
    peak_y: float


def stack(timeline: Sequence[Moment]) -> Stack | None:
    """Memory over one step, a layer for each kind. Every moment gets the same width."""
    totals = [sum(moment.breakdown.values()) for moment in timeline]
    if not any(totals):
        return None
    peak_bytes, width = max(totals), 100 / len(timeline)
    axis = Axis(0, peak_bytes * 1.15)
    xs = [0, *((index + 0.5) * width for index in range(len(timeline))), 100]

    def edge(sizes: Sequence[int]) -> list[str]:
        padded = [sizes[0], *sizes, sizes[-1]]
        return [f"{x:.2f},{100 - axis.percent(size):.2f}" for x, size in zip(xs, padded, strict=True)]

    layers, below = [], [0] * len(timeline)
    for name, sizes in _series(timeline, peak_bytes).items():
        above = [base + size for base, size in zip(below, sizes, strict=True)]
        layers.append(Layer(name, " ".join([*edge(above), *reversed(edge(below))]), max(sizes)))
        below = above
    runs = [(phase, len(list(run))) for phase, run in groupby(moment.phase for moment in timeline)]
    peak = totals.index(peak_bytes)
    return Stack(
        layers=layers,
        phases=_spans(runs, len(timeline)),
        y_ticks=[Tick(100 - tick.at, tick.text) for tick in _size_ticks(axis)],
        peak_bytes=peak_bytes,
        peak_phase=timeline[peak].phase,
        peak_x=xs[peak + 1],
        peak_y=100 - axis.percent(peak_bytes),
    )


def _series(timeline: Sequence[Moment], peak_bytes: int) -> dict[str, list[int]]:
    """Each layer's sizes over time, from the bottom up."""
    kinds = dict.fromkeys([*BOTTOM_KINDS, *(kind for moment in timeline for kind in moment.breakdown)])
    series: dict[str, list[int]] = {}
    thin = []
    for kind in kinds:
        sizes = [moment.breakdown.get(kind, 0) for moment in timeline]
        if max(sizes) >= THINNEST_LAYER * peak_bytes:
            series[KIND_NAMES.get(kind, kind)] = sizes
        elif any(sizes):
            thin.append(sizes)
    return series | ({"other": [sum(sizes) for sizes in zip(*thin, strict=True)]} if thin else {})


def _spans(parts: Sequence[tuple[str, int]], whole: float) -> list[Stretch]:
    """Each part starts where the last one ended."""
    spans, start = [], 0
    for name, size in parts:
        spans.append(Stretch(name, 100 * start / whole, 100 * size / whole))
        start += size
    return spans


def steps(bar: words.Bar) -> tuple[list[Stretch], list[float | None]]:
    """A bar's parts as stairs that lead up to its total, and where its limit and its budget are."""
    whole = max(bar.total_bytes, bar.budget_bytes or 0, 1)
    marks = [None if size is None else 100 * size / whole for size in (bar.limit_bytes, bar.budget_bytes)]
    return _spans(bar.parts, whole), marks


def swings(changes_bytes: Sequence[int]) -> tuple[float, list[Stretch]]:
    """Where zero is, and a bar from there for each change: to the left for one that frees memory."""
    low, high = min([0, *changes_bytes]), max([0, *changes_bytes])
    axis = Axis(low, high if high > low else 1)
    zero = axis.percent(0)
    ends = [axis.percent(change) for change in changes_bytes]
    bars = [Stretch("frees" if end < zero else "takes", min(end, zero), abs(end - zero)) for end in ends]
    return zero, bars


# The kinds that most jobs have keep their colour from one report to the next. These name the page's CSS variables.
_COLOURS = {
    "weights": "blue",
    "gradients": "red",
    "optimizer state": "violet",
    "activations": "amber",
    "logits": "teal",
    "libraries": "slate",
    "CUDA context": "slate",
    "allocator cache": "silver",
    "other": "stone",
}
_SPARE_COLOURS = ("pink", "sky", "olive", "brown", "green", "plum")


def colours(names: Iterable[str]) -> dict[str, str]:
    """A colour for each kind, the same in all of a page's charts."""
    rare = [name for name in dict.fromkeys(names) if name not in _COLOURS]
    return _COLOURS | dict(zip(rare, cycle(_SPARE_COLOURS), strict=False))
