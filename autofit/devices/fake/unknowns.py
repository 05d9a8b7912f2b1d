"""Answers for operators whose result depends on values that a dry run does not have."""

from typing import Any

import torch

from autofit.devices.fake.shapes import META
from autofit.devices.fake.tensors import HOST, is_known, place_of, values_of
from autofit.nested import Args, Keywords, Operator, map_arguments, map_nested
from autofit.sizes import MIB
from autofit.trace.base import Place

aten = torch.ops.aten

BY_VALUE = tuple(
    op.default
    for op in (aten._local_scalar_dense, aten.equal, aten.allclose, aten.is_pinned, aten._is_all_true)
)
# A small one of these is answered with a known "no", since model code asserts on it.
FINDS_FAULTS = (aten.isnan.default, aten.isinf.default)
CHOOSES_INDEXES = (aten.topk.default,)
ROUTING = (aten.sort.default, aten.histc.default)
_LAST_ROUTED: dict[Operator, tuple[object, torch.Tensor, Any]] = {}
# The most memory that stand-in values may take.
STAND_IN_LIMIT_BYTES = 64 * MIB
# Beyond this many, the positions of an unknown mask are counted and not listed.
_MOST_LISTED = 2**20


class NeedsValues(RuntimeError):
    pass


def needs_values(error: Exception) -> bool:
    """Whether a meta kernel failed for want of data, rather than on wrong shapes."""
    text = str(error).lower()
    return isinstance(error, NotImplementedError) or any(
        words in text for words in ("meta", "data-dependent", "data dependent", "without output_size")
    )


def on_host(kwargs: Keywords) -> Keywords:
    return kwargs | {
        name: value for name, value in (("device", HOST), ("pin_memory", False)) if name in kwargs
    }


def answer(op: Operator, args: Args, kwargs: Keywords) -> object:
    """The operator's result, with the worst case for memory where values are unknown."""
    if op is aten.is_pinned.default:
        return place_of(args[0]) == Place.PINNED
    if op is aten._local_scalar_dense.default and not is_known(args[0]):
        # A healthy run: norms and losses are finite, and no overflow flag is set.
        return 1.0 if args[0].is_floating_point() else False if args[0].dtype == torch.bool else 0
    if op in (aten.equal.default, aten.allclose.default) and not (is_known(args[0]) and is_known(args[1])):
        return False
    if op is aten._is_all_true.default and not is_known(args[0]):  # The form of torch's own assertions.
        return torch.tensor(True)
    if op is aten.index.Tensor and not is_known(args[0]):
        return _pick(*args)
    if op is aten.masked_select.default and not is_known(args[0]):
        repeats = torch.broadcast_shapes(args[0].shape, args[1].shape).numel() // max(args[1].numel(), 1)
        return torch.empty(_kept(args[1]) * repeats, dtype=args[0].dtype, device=META)
    if op is aten.nonzero.default and not is_known(args[0]) and args[0].numel() > _MOST_LISTED:
        return _positions(args[0])
    args, kwargs = map_nested(torch.Tensor, _stand_in, (args, on_host(kwargs)))
    return op(*args, **kwargs)


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """Its values if known. Else ones, so that a mask keeps everything, or zeros, which index anything."""
    if is_known(tensor):
        return values_of(tensor)
    if tensor.numel() * tensor.element_size() > STAND_IN_LIMIT_BYTES:
        raise NeedsValues(
            f"the model's shapes depend on the values of a tensor of shape {tuple(tensor.shape)}"
        )
    is_index = not tensor.is_floating_point() and tensor.dtype != torch.bool
    return torch.full(tensor.shape, 0 if is_index else 1, dtype=tensor.dtype)


def _kept(mask: torch.Tensor) -> int:
    return int(values_of(mask).count_nonzero()) if is_known(mask) else mask.numel()


def _positions(mask: torch.Tensor) -> torch.Tensor:
    return torch.empty(_kept(mask), mask.dim(), dtype=torch.int64, device=META)


def _pick(source: torch.Tensor, indexes: list[torch.Tensor | None]) -> torch.Tensor:
    """Indexing by masks needs their values, but only the source's shape."""
    numbers: list[torch.Tensor | None] = []
    for index in indexes:
        if index is not None and index.dtype == torch.bool:
            numbers += _positions(index).unbind(1)
        else:
            numbers.append(index)
    meta = map_nested(
        torch.Tensor, lambda one: torch.empty(one.shape, dtype=one.dtype, device=META), [source, numbers]
    )
    picked: torch.Tensor = aten.index.Tensor(*meta)
    return picked


def routed(op: Operator, args: Args, kwargs: Keywords) -> Any:
    """Every layer of experts sorts and counts the same indexes, which takes milliseconds, so the last answer is kept."""
    values, *rest = args
    known = _LAST_ROUTED.get(op)
    question = (values.dtype, rest, kwargs)
    if known is None or known[0] != question or not torch.equal(known[1], values):
        counts = op is aten.histc.default  # The CPU's takes no integers.
        answer = op(values.double(), *rest, **kwargs).to(values.dtype) if counts else op(*args, **kwargs)
        known = _LAST_ROUTED[op] = question, values.clone(), answer
    return map_arguments(torch.Tensor, torch.clone, known[2])


def even_indexes(args: Args, indexes: torch.Tensor) -> torch.Tensor:
    """Indexes for topk that go round all the choices, as a balanced router sends tokens to its experts."""
    dim = args[2] if len(args) > 2 else -1
    shape = indexes.movedim(dim, -1).shape
    in_turn = torch.arange(indexes.numel()) % max(args[0].shape[dim], 1)
    return in_turn.view(shape).movedim(-1, dim).contiguous()
