"""How the processes of a run are split over machines, and over the data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Ranks:
    per_node: int = 1
    nodes: int = 1

    @property
    def world_size(self) -> int:
        return self.per_node * self.nodes

    @property
    def data_parallel(self) -> int:
        """How many ranks get samples of their own. All do, since no recipe splits a tensor or a sequence."""
        return self.world_size

    def effective_batch(self, batch_size: int, grad_accum: int = 1) -> int:
        """The samples of one optimizer step."""
        return batch_size * grad_accum * self.data_parallel

    def grad_accum(self, effective_batch: int, batch_size: int) -> int:
        return max(effective_batch // self.effective_batch(batch_size), 1)
