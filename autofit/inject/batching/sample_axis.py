"""Follow the dimension that counts a batch's samples through one of torch's operators."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")
# They take a dimension, and only move or pick what is along it.
_MOVES = (
    "cat stack slice narrow select split split_with_sizes unsafe_split unbind squeeze unsqueeze permute "
    "index_select index_add index_copy index_fill gather scatter scatter_add repeat_interleave"
)
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze")
_BROADCASTS = ("expand", "where", "masked_fill", "copy", "repeat")


class SampleAxis(NamedTuple):
    dim: int
    # Where the samples share the dimension with others, the product of the sizes that come before them.
    outer: int = 1


def name_of(op: Any) -> str:
    """The same for its in-place form."""
    return str(op.__name__).partition(".")[0].rstrip("_")


def dims_of(arguments: Mapping[str, Any], tensor: torch.Tensor) -> list[int]:
    """Those that the operator is told to work along."""
    given = arguments.get("dim", arguments.get("dims"))
    dims = [given] if isinstance(given, int) else given or []
    return [dim % max(tensor.dim(), 1) for dim in dims]


def works_along(
    name: str, arguments: Mapping[str, Any], tensor: torch.Tensor, axis: SampleAxis | None
) -> bool:
    """Whether each result has a part of several samples, as in a sum, a softmax or a roll over them."""
    return axis is not None and name not in _MOVES.split() and axis.dim in dims_of(arguments, tensor)


def is_pointwise(op: Any) -> bool:
    return name_of(op) in _BROADCASTS or torch.Tag.pointwise in op.tags


def broadcast(
    inputs: Sequence[tuple[torch.Tensor, SampleAxis | None]], output: torch.Tensor
) -> list[SampleAxis]:
    """More than one dimension means that every sample has met every other."""
    axes = [axis._replace(dim=axis.dim + output.dim() - tensor.dim()) for tensor, axis in inputs if axis]
    return list({axis.dim: axis for axis in axes}.values())


def followed(
    name: str,
    arguments: Mapping[str, Any],
    tensor: torch.Tensor,
    axis: SampleAxis | None,
    output: Any,
    rows: int,
) -> SampleAxis | None:
    """The output's axis, given that of its first input from the batch. None where it cannot be told."""
    if name in _RESHAPES:
        return _reshaped(tensor.shape, axis, output.shape, rows)
    if axis is None or not output.dim():
        return None
    if name in ("t", "transpose", "permute"):
        order = dims_of(arguments, tensor) if name == "permute" else list(range(tensor.dim()))
        if name != "permute":
            first, second = arguments.get("dim0", 0), arguments.get("dim1", -1)
            order[first], order[second] = order[second], order[first]
        return axis._replace(dim=order.index(axis.dim))
    if name in ("unsqueeze", "stack"):
        is_after = arguments.get("dim", 0) % output.dim() > axis.dim
        return axis if is_after else axis._replace(dim=axis.dim + 1)
    dims = dims_of(arguments, tensor) or ([0] if name == "unbind" else [])
    if dims and output.dim() == tensor.dim() - len(dims):
        return None if axis.dim in dims else axis._replace(dim=axis.dim - sum(dim < axis.dim for dim in dims))
    if name in _MOVES.split() and output.dim() == tensor.dim():
        return axis
    is_alike = output.dim() > axis.dim and output.shape[axis.dim] == tensor.shape[axis.dim]
    return axis if is_alike and (dims or output.shape[: axis.dim] == tensor.shape[: axis.dim]) else None


def _reshaped(
    old: Sequence[int], axis: SampleAxis | None, new: Sequence[int], rows: int
) -> SampleAxis | None:
    if axis is None:  # As after a mixture of experts, which puts the tokens back in their rows.
        return SampleAxis(0) if len(new) > 1 and new[0] == rows else None
    outer = prod(old[: axis.dim]) * axis.outer
    for dim, size in enumerate(new):
        before = prod(new[:dim])
        if rows == 1:  # A single sample can be found only in a dimension of its own.
            if (before, size) == (outer, 1):
                return SampleAxis(dim)
        elif before * size > outer:
            return SampleAxis(dim, outer // before) if outer % before == 0 else None
    return None
