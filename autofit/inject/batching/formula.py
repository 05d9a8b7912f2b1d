"""How a tensor was computed from a batch alone, so that it can be computed for another batch without the model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autofit.nested import map_nested, tensors_in


def length_of(batch: Any, default: int) -> int:
    """That of its first tensor which has one."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), default)


@dataclass(frozen=True, eq=False)
class Formula:
    """Takes the tensors of a batch, in the order of `tensors_in`."""

    evaluate: Callable[[Sequence[torch.Tensor]], Any]
    # The positions of those that it reads.
    sources: frozenset[int]

    @classmethod
    def of_input(cls, position: int, device: torch.device) -> Formula:
        return cls(lambda tensors: tensors[position].to(device), frozenset([position]))

    @classmethod
    def of_operator(cls, op: Any, args: Any, kwargs: Any, sources: frozenset[int]) -> Formula:
        """The arguments hold formulas in the place of what came from the batch."""

        def evaluate(tensors: Sequence[torch.Tensor]) -> Any:
            (first, *rest), keywords = map_nested(
                Formula, lambda formula: formula.evaluate(tensors), (args, kwargs)
            )
            try:
                return op(first.clone() if op._schema.is_mutable else first, *rest, **keywords)
            except RuntimeError:
                if "view" not in op.__name__:
                    raise
                return first.flatten()  # Its sizes were those of one batch, and no count depends on them.

        return cls(evaluate, sources)

    def then(self, function: Callable[[Any], Any]) -> Formula:
        return Formula(lambda tensors: function(self.evaluate(tensors)), self.sources)
