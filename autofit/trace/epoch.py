"""An epoch over the user's data: the shapes of its micro-batches, and how much faster than the worst they make a step.

A micro-batch's share is its tokens, padding included, over those of the worst one.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from autofit.description import SampleLengths
from autofit.ranks import Ranks
from autofit.registry import installed
from autofit.setup import Setup, Value
from autofit.trace.base import Trace, Work, steady_and_rest
from autofit.trace.timing import Costs, Floats, Hardware, span_costs

# A micro-batch's rows, and then its tokens in each column.
Shape = tuple[int, ...]
Integers = NDArray[np.int64]

# Times are tabulated at these shares, each 19% above the one before.
SHARES = np.geomspace(2**-12, 1, 49)
# So many micro-batches give their mean length to within about 1%, where lengths vary as much as in chat data.
_DRAWN = 1024
# Packing is plain Python, so it gets fewer. Its rows vary less.
_PACKED_SAMPLES = 4096
# Trainer's LengthGroupedSampler sorts the samples of this many steps at a time.
_GROUPED_STEPS = 50
# Shares that differ by less than this factor are too close to tell a slope, and one of them stands for both.
_APART = 1.2
# Above this share, the worst batch's time is near enough.
_NEARLY_FULL = 0.97


@runtime_checkable
class Packer(Protocol):
    """A strategy that sets `Setup.packs`."""

    def shapes(self, value: Value, lengths: Sequence[Sequence[int]], size: int) -> list[list[Shape]]:
        """Each rank's micro-batches in one step, given the lengths of each rank's samples."""


class MicroSteps(NamedTuple):
    """The seconds of a micro-step at each of SHARES. A step's last one exchanges gradients and updates the weights."""

    earlier: Floats
    last: Floats


def through(shares: Sequence[float], values: Sequence[float]) -> Floats:
    """A cost at each of SHARES, from up to three at which it is known. It has a fixed, a linear and a quadratic part."""
    curve = np.polyval(np.polyfit(shares, values, len(shares) - 1), SHARES)
    # Noise must not make a short batch slower than the worst, or take more than all of the cost with the tokens.
    least = min(values) * np.minimum(SHARES / min(shares), 1)
    bounded: Floats = curve.clip(least, max(values))
    return bounded


class Epoch:
    def __init__(self, lengths: SampleLengths, setup: Setup, ranks: Ranks) -> None:
        self._lengths, self._setup = lengths, setup
        self.worst = (setup.batch_size, *lengths.fitted)
        batch, self._samples_a_row = (setup.grad_accum, ranks.data_parallel, setup.batch_size), 1.0
        packers = [
            (one, setup.hooks[name])
            for name, one in installed(setup.hooks if setup.packs else ()).items()
            if isinstance(one, Packer)
        ]
        # By step, micro-step and rank. A micro-step that packing has saved has no rows.
        self._shapes: Integers
        if packers:
            self._shapes = _packed(lengths, batch, *packers[0])
        elif setup.framework.get("packed"):  # Its batch counts full rows, and not samples.
            self._shapes = np.reshape(self.worst, (1, 1, 1, -1)).repeat(setup.grad_accum, axis=1)
            self._samples_a_row = float(sum(lengths.fitted) / np.sum(lengths.rows, axis=1).mean())
        else:
            is_grouped = setup.training.get("train_sampling_strategy") == "group_by_length"
            self._shapes = _padded(
                lengths, batch, setup.framework.get("pad_to") or lengths.pad_to, is_grouped
            )
        self._shares = self._tokens(self._shapes) / self._tokens(np.array(self.worst))

    def _tokens(self, shapes: Integers) -> Integers:
        tokens: Integers = shapes[..., 0] * (
            shapes[..., 1:] @ self._lengths.texts + self._lengths.other_tokens
        )
        return tokens

    @property
    def key_shares(self) -> Floats:
        """The length of a row at each of SHARES. Packing leaves fewer rows before it leaves shorter ones."""
        return np.minimum(SHARES * self._setup.batch_size, 1) if self._setup.packs else SHARES

    def share(self, shape: Shape) -> float:
        return float(self._tokens(np.array(shape)) / self._tokens(np.array(self.worst)))

    def usual_shapes(self) -> list[Shape]:
        """Those worth timing beside the worst: the mean of the shorter micro-batches, and that of the longer."""
        shapes, shares = self._shapes[self._shares > 0], self._shares[self._shares > 0]
        is_long = shares > shares.mean()
        is_spread = is_long.any() and not is_long.all()
        is_spread = is_spread and shares[is_long].mean() > _APART * shares[~is_long].mean()
        means = map(_mean_shape, (shapes[~is_long], shapes[is_long]) if is_spread else (shapes,))
        return [shape for shape in dict.fromkeys(means) if self.share(shape) < _NEARLY_FULL]

    def speedup(self, seconds: MicroSteps) -> float:
        """The data's samples a second, as a multiple of those in worst batches."""
        earlier, last = (np.interp(self._shares, SHARES, part) for part in seconds)
        runs = self._shares > 0
        # Any of a step's micro-batches is as likely to come last.
        each = np.where(runs, earlier + (last - earlier) / runs.sum(axis=1, keepdims=True), 0)
        # A step waits for its slowest rank. Where gradients or weights are sharded, every micro-step does.
        if self._setup.zero.get("stage") in (2, 3) or self._setup.fsdp is not None:
            each = each.max(axis=2, keepdims=True)
        worst_s = seconds.earlier[-1] * (self._setup.grad_accum - 1) + seconds.last[-1]
        return float(self._samples_a_row * worst_s / each.sum(axis=1).max(axis=1).mean())


def traced_seconds(trace: Trace, hardware: Hardware, shares: Sequence[float]) -> MicroSteps:
    """From a dry run whose shorter steps have these shares.

    A time has a kink where the host starts to set the pace, so it is each of its costs that is interpolated.
    """
    # By micro-step and phase, and then by step.
    works: dict[tuple[int, str], dict[int, Counter[Work]]] = defaultdict(lambda: defaultdict(Counter))
    spans = [*(trace.spans[index] for index in trace.last_step()), *trace.shorter]
    for span in spans:
        works[span.micro_step, span.phase][span.step].update(span.work)
    seconds: dict[int, Floats] = defaultdict(lambda: np.zeros_like(SHARES))
    for (micro_step, _), steps in works.items():
        known = np.hstack([span_costs(work, hardware, None, np.ones(1)) for work in steps.values()])
        seconds[micro_step] += Costs(*(through([1, *shares], cost) for cost in known)).seconds
    return MicroSteps(*steady_and_rest(list(seconds.values())))


def _mean_shape(shapes: Integers) -> Shape:
    """With as many tokens as they have on average. A sample needs two to learn from."""
    rows = math.ceil(shapes[:, 0].mean())
    return rows, *(max(round(tokens / rows), 2) for tokens in (shapes[:, :1] * shapes[:, 1:]).mean(axis=0))


def _shuffled(lengths: SampleLengths, count: int) -> Integers:
    """Each sample comes equally often, and in the same order for every recipe."""
    rows, chance = np.array(lengths.rows), np.random.default_rng(0)
    return np.concatenate([chance.permutation(rows) for _ in range(math.ceil(count / len(rows)))])[:count]


@lru_cache(maxsize=64)
def _padded(lengths: SampleLengths, batch: tuple[int, int, int], multiple: int, is_grouped: bool) -> Integers:
    """`batch` is a step's micro-steps, its ranks, and the rows of a micro-batch."""
    grad_accum, _, size = batch
    steps = math.ceil(max(_DRAWN, len(lengths.rows) / size) / grad_accum / _GROUPED_STEPS) * _GROUPED_STEPS
    samples = _shuffled(lengths, steps * math.prod(batch))
    if is_grouped:
        groups = samples.reshape(-1, _GROUPED_STEPS * grad_accum * size, len(lengths.fitted))
        samples = np.take_along_axis(groups, groups[..., :1].argsort(axis=1), axis=1)
    longest = samples.reshape(steps, *batch, -1).max(axis=3)
    padded: Integers = np.minimum(longest + -longest % multiple, lengths.fitted)
    return np.insert(padded, 0, size, axis=-1)


@lru_cache(maxsize=64)
def _packed(lengths: SampleLengths, batch: tuple[int, int, int], packer: Packer, value: Value) -> Integers:
    grad_accum, ranks, size = batch
    steps = math.ceil(_PACKED_SAMPLES / math.prod(batch))
    shapes = np.zeros((steps, grad_accum, ranks, 2), dtype=np.int64)
    for step, samples in enumerate(_shuffled(lengths, steps * math.prod(batch)).reshape(steps, ranks, -1)):
        for rank, own in enumerate(packer.shapes(value, samples.tolist(), size)):
            shapes[step, : len(own), rank] = own
    return shapes
