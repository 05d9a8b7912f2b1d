"""What the graph of a loss tells: which weights train, and by what the loss was scaled."""

from typing import Any

import torch

from autofit.nested import tensors_in

# The value of an operator's `reduction`.
_MEAN = 1


def weights_of(losses: Any) -> list[torch.Tensor]:
    """The tensors that a backward pass from these gives gradients."""
    waiting, seen, weights = [loss.grad_fn for loss in tensors_in(losses)], set(), []
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            weights += [node.variable] if hasattr(node, "variable") else []
            waiting += [following for following, _ in node.next_functions]
    return weights


def factor_of(loss: Any, is_scaled: bool) -> float | None:
    """The constant that a mean was multiplied by, apart from a GradScaler's. None where the loss is anything else."""
    node, factor = getattr(loss, "grad_fn", None), 1.0
    while node is not None:
        name, inputs = node.name(), [one for one, _ in node.next_functions if one is not None]
        if name.startswith("MeanBackward") or getattr(node, "_saved_reduction", None) == _MEAN:
            return factor
        if len(inputs) != 1 or not name.startswith(("MulBackward", "DivBackward", "ToCopyBackward")):
            return None
        other = getattr(node, "_saved_other", 1)
        if isinstance(other, torch.Tensor) and other.is_cpu and other.element_size() == 8:
            other = other.tolist()  # A number of Python's is saved in 64 bits.
        if isinstance(other, int | float) and other:
            factor *= other if name.startswith("Mul") else 1 / other
        elif is_scaled:
            is_scaled = False
        else:
            return None
        node = inputs[0]
    return None
