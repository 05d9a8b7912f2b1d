"""What a dry run records: when each block of memory is made and freed, and the work in between."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

# A number, or an array of them.
T = TypeVar("T", bound=Any)


class Place(IntEnum):
    HOST = 0
    DEVICE = 1
    PINNED = 2


class Work(NamedTuple):
    """One operation's cost, before any hardware is named."""

    # matmul, flash, attention, foreach, pointwise, host, copy, pinned-copy, a collective's name, or one of
    # those in convolutions.py.
    kernel: str
    # Bytes per element of the arithmetic.
    width: int
    flops: int
    # The size of each tensor read or written.
    moved_bytes: tuple[int, ...]
    # True where it is known not to grow with the batch.
    is_fixed: bool = False
    # For causal attention with no mask: the bytes that it would hold beyond its own with one. See padding.py.
    mask_bytes: int = 0

    def over_the_bus(self, is_pinned: bool) -> "Work":
        """As a copy between the host and the card."""
        return Work("pinned-copy" if is_pinned else "copy", self.width, 0, self.moved_bytes[-1:])


@dataclass
class Span:
    """A stretch of the run: load, forward, backward, optimizer, evaluation or save."""

    phase: str
    step: int
    micro_step: int
    # Index of its first event.
    start: int
    work: Counter[Work] = field(default_factory=Counter)


@dataclass
class Trace:
    # One entry per block.
    sizes: list[int] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    # The blocks that were not made on the default stream, each with its stream's number.
    streams: dict[int, int] = field(default_factory=dict)
    # Each Work.mask_bytes of a forward pass, by a block that lives as long as those bytes would.
    masks: dict[int, int] = field(default_factory=dict)
    # A block's number where it is made, and the number's complement (~n) where it is freed.
    events: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    # Indexes of the events before which the allocator's cache is emptied.
    cache_flushes: set[int] = field(default_factory=set)
    # Host memory outside torch's tensors, such as the libraries, by kind.
    fixed_ram: dict[str, int] = field(default_factory=dict)
    # The ranks whose card may be fuller than this rank's.
    other_ranks: tuple[int, ...] = ()
    # The spans of further steps, on shorter batches. They are only timed, so their events are left out.
    shorter: list[Span] = field(default_factory=list)

    def begin(self, phase: str, step: int = 0, micro_step: int = 0) -> Span:
        self.spans.append(Span(phase, step, micro_step, len(self.events)))
        return self.spans[-1]

    def allocate(self, size_bytes: int, place: Place, kind: str, stream: int = 0) -> int:
        self.events.append(block := self.add_block(size_bytes, place, kind, stream))
        return block

    def free(self, block: int) -> None:
        self.events.append(~block)

    def add_block(self, size_bytes: int, place: Place, kind: str, stream: int = 0) -> int:
        """Returns its number. The events say when it lives."""
        if stream:
            self.streams[len(self.sizes)] = stream
        self.sizes.append(size_bytes)
        self.places.append(place)
        self.kinds.append(kind)
        return len(self.sizes) - 1

    def live_bytes(self, place: Place) -> int:
        live = {event for event in self.events if event >= 0} - {~event for event in self.events}
        return sum(self.sizes[block] for block in live if self.places[block] == place)

    def extent(self, index: int) -> range:
        """The indexes of a span's events."""
        end = self.spans[index + 1].start if index + 1 < len(self.spans) else len(self.events)
        return range(self.spans[index].start, end)

    def set_aside(self, step: int) -> None:
        """Make this training step and all later ones `shorter`."""
        first = next(at for at, span in enumerate(self.spans) if (span.phase, span.step) == ("forward", step))
        del self.events[self.spans[first].start :]
        self.spans, self.shorter = self.spans[:first], self.spans[first:]

    def last_step(self) -> list[int]:
        """Indexes of the spans of the last training step, which stands for all later ones."""
        training = [index for index, span in enumerate(self.spans) if span.phase in TRAINING_PHASES]
        return [index for index in training if self.spans[index].step == self.spans[training[-1]].step]


# The kind of the weights that only the first rank of a machine holds in RAM.
FIRST_RANK = "first_rank_weights"
TRAINING_PHASES = ("forward", "backward", "optimizer")
# The kinds of memory that grow with the batch.
BATCH_KINDS = ("activations", "logits")
# Stretches with a peak of their own. 1 is a micro-step that starts with gradients already there.
WINDOWS = (
    ("load", 0),
    ("forward", 0),
    ("backward", 0),
    ("optimizer", 1),
    ("evaluation", 0),
    ("save", 0),
    ("forward", 1),
    ("backward", 1),
)


def steady_and_rest(micro_steps: Sequence[T]) -> tuple[T, T]:
    """From the times of a step's micro-steps: the one that each further micro-step would take, and the rest.

    A step of n then takes n − 1 of the first and one of the second. The first micro-step and the last, which has the
    optimizer's step, are unlike the others, so the first stands for those only where there are none.
    """
    if len(micro_steps) < 3:
        return micro_steps[0], micro_steps[-1]
    first, *between, last = micro_steps
    steady = sum(between[1:], between[0]) / len(between)
    return steady, first + last - steady
