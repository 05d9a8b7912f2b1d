"""Find memory that grows, from the live bytes at the same point of successive steps, epochs and evaluation batches."""

import statistics
from collections.abc import Sequence
from itertools import pairwise

# Each step has the same batch, so a leak keeps the same bytes in each. This many rises in a row are taken for one.
RISES = 3
# Less than this a step or a batch is carried on, and not followed or named.
WORTH_FOLLOWING_BYTES = 2**16
# RAM also moves with the heap, so its rises have to be alike within this factor.
_ALIKE = 1.25


def rise(sizes: Sequence[int], least_bytes: int, count: int = RISES) -> int:
    """What each of the last steps added, where all did."""
    rises = [after - before for before, after in pairwise(sizes[-count - 1 :])]
    if len(rises) < count or min(rises) < least_bytes:
        return 0
    return int(statistics.median(rises)) if least_bytes == 1 or max(rises) <= _ALIKE * min(rises) else 0


class Growth:
    """Of one kind of memory. `least_bytes` is 1 where its readings are exact."""

    def __init__(self, least_bytes: int) -> None:
        self._least_bytes = least_bytes
        # At the start of each step until an epoch was first cut short, and from then on at the start of each epoch.
        self._steps: list[int] = []
        self._epochs: list[int] = []
        self._evaluation: list[int] = []
        # What a step adds, and in how many steps it has.
        self.per_step = self.grown_steps = 0
        # Where that was seen to be let go again: the steps after which the whole run lets it go, or 0 if it just did.
        self.cycle: int | None = None
        # What the batches that evaluations have skipped would have kept, at the most.
        self.evaluation_bytes = self.per_evaluation_batch = 0
        self.grows_in_evaluation = False
        self._earlier = 0, 0
        self._falls = self._longest = 0

    def step(self, live_bytes: int, cycle: int = 0) -> None:
        """`cycle` is the period of a branch that was brought forward since the last."""
        if self.cycle:
            return
        if self._lets_go(live_bytes):
            self.cycle, self._falls, self._longest = (
                cycle,
                self._falls + 1,
                max(self._longest, len(self._steps)),
            )
            self._steps = [live_bytes]
            return
        self._steps.append(live_bytes)
        if len(self._steps) > RISES:
            self.per_step, self.grown_steps = rise(self._steps, self._least_bytes), len(self._steps) + 1
        if len(self._steps) > self._longest + RISES:  # It fell once, for another reason.
            self.cycle = None

    def epoch(self, live_bytes: int, steps: int) -> None:
        """After one of that many steps, which was cut short."""
        if not (self._epochs or self.cycle) and self._lets_go(live_bytes):
            self.cycle = steps
        self._epochs.append(live_bytes)

    def _lets_go(self, live_bytes: int) -> bool:
        return self.per_step > 0 and live_bytes < self._steps[-1] - self.per_step

    def evaluation_batch(self, live_bytes: int, number: int, length: int) -> None:
        """`number` counts from 1. The second batch starts with the outputs of the first, so it does not tell."""
        if number == 1:
            self._earlier = self.evaluation_bytes, self.per_evaluation_batch
        self._evaluation = [*self._evaluation[: number - 1], live_bytes]
        each = rise(self._evaluation[1:], self._least_bytes, 2)
        self.grows_in_evaluation = each >= WORTH_FOLLOWING_BYTES
        self.evaluation_bytes, self.per_evaluation_batch = max(
            self._earlier, (each * (length - number), each)
        )

    @property
    def is_unbounded(self) -> bool:
        return self.per_step > 0 and self.cycle is None

    @property
    def may_grow(self) -> bool:
        """Whether the few steps so far have all risen, or have fallen once, early."""
        if self.cycle is not None:
            return self.cycle == 0 and self._falls == 1 and self._longest <= 3 * RISES
        return len(self._steps) <= RISES and bool(
            rise(self._steps, self._least_bytes, len(self._steps) - 1 or 1)
        )

    @property
    def per_epoch(self) -> int:
        """Too few epochs run to tell a leak from the heap's own changes."""
        return rise(self._epochs, 1, 2) if self._least_bytes == 1 else 0

    @property
    def wants_epochs(self) -> bool:
        sizes = [*self._steps[-1:], *self._epochs]
        return len(sizes) < 2 or (len(self._epochs) < 3 and sizes[-1] > sizes[-2])
