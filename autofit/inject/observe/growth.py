"""Find memory that grows, from the live bytes at the same point of successive steps, epochs and evaluation batches."""

import statistics
from collections.abc import Sequence
from itertools import pairwise

# Each step has the same batch, so a leak keeps the same bytes in each. This many rises in a row are taken for one.
RISES = 3
# RAM also moves with the heap, so its rises have to be alike within this factor.
_ALIKE = 1.25


def rise(sizes: Sequence[int], least_bytes: int, count: int = RISES) -> int:
    """What each of the last steps added, where all did."""
    rises = [after - before for before, after in pairwise(sizes[-count - 1 :])]
    if len(rises) < count or min(rises) < least_bytes:
        return 0
    return int(statistics.median(rises)) if least_bytes == 1 or max(rises) <= _ALIKE * min(rises) else 0


class Growth:
    """Of one kind of memory."""

    def __init__(self, least_bytes: int) -> None:
        self._least_bytes = least_bytes
        # At the start of each step until an epoch was first cut short, and from then on at the start of each epoch.
        self._steps: list[int] = []
        self._epochs: list[int] = []
        self._evaluation: list[int] = []
        # What the batches that evaluations have skipped would have kept, at the most.
        self.evaluation_bytes = self.per_evaluation_batch = 0

    def step(self, live_bytes: int) -> None:
        self._steps.append(live_bytes)

    def epoch(self, live_bytes: int) -> None:
        self._epochs.append(live_bytes)

    def evaluation_batch(self, live_bytes: int, number: int, length: int) -> None:
        """`number` counts from 1. The second batch starts with the outputs of the first, so it does not tell."""
        self._evaluation = [*self._evaluation[: number - 1], live_bytes]
        each = rise(self._evaluation[1:], self._least_bytes, 2)
        if each and each * (length - number) >= self.evaluation_bytes:
            self.evaluation_bytes, self.per_evaluation_batch = each * (length - number), each

    @property
    def per_step(self) -> int:
        return rise(self._steps, self._least_bytes)

    @property
    def may_grow(self) -> bool:
        """Whether further steps would tell more."""
        return len(self._steps) <= RISES and bool(
            rise(self._steps, self._least_bytes, len(self._steps) - 1 or 1)
        )

    @property
    def is_kept(self) -> bool:
        """Whether what the steps added is still there in the next epoch. It is taken to be until that has come."""
        return not self._epochs or self._epochs[0] >= self._steps[-1]

    @property
    def per_epoch(self) -> int:
        return rise(self._epochs, self._least_bytes, 2)

    @property
    def may_grow_by_epoch(self) -> bool:
        return len(self._epochs) < 2 or (
            len(self._epochs) == 2 and bool(rise(self._epochs, self._least_bytes, 1))
        )
