"""What an operator returns for given input shapes. Asked of torch's meta kernels once, then remembered."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autofit.hardware.cards import Card
from autofit.nested import Args, Keywords, Operator, map_nested, tensors_in
from autofit.trace import kernels
from autofit.trace.base import Work
from autofit.trace.convolutions import Convolution

aten = torch.ops.aten
META = torch.device("meta")


class Output(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    size_bytes: int
    # Where the operator returns one of its input tensors: which.
    alias: int | None


@dataclass(frozen=True)
class ShapePlan:
    # The operator's result, with an Output for each tensor.
    result: Any
    # The input tensors that it writes to.
    written: tuple[int, ...]
    # Whether its result is worth computing for real, when its inputs are known.
    computable: bool
    work: tuple[Work, ...]
    scratch: kernels.Scratch


def signature(values: Iterable[object], tensors: list[Tensor]) -> tuple[object, ...]:
    """A hashable summary of arguments. Their tensors are appended to `tensors`, in order."""
    key: list[object] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride(), value.dtype, value.device))
        elif isinstance(value, (list, tuple)):
            key.append(signature(value, tensors))
        else:
            key.append((type(value), value))
    return tuple(key)


def make_plan(op: Operator, args: Args, kwargs: Keywords, card: Card | None) -> ShapePlan:
    inputs: list[Tensor] = []
    if op in (aten.masked_fill.Scalar, aten.masked_fill_.Scalar):
        # The real kernel raises where the value overflows the tensor's type, and the meta kernel does not.
        op(torch.empty(1, dtype=args[0].dtype), torch.ones(1, dtype=torch.bool), args[2])

    def to_meta(tensor: Tensor) -> Tensor:
        inputs.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META))
        return inputs[-1]

    args, kwargs = map_nested(Tensor, to_meta, (args, kwargs))
    names = [argument.name for argument in op._schema.arguments]
    kwargs.pop("pin_memory", None)
    if "generator" in kwargs:
        kwargs["generator"] = None
    if "device" in names[len(args) :]:
        kwargs["device"] = META
    positions = {id(tensor): index for index, tensor in enumerate(inputs)}
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    written: list[Tensor] = []
    for argument in op._schema.arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            written += tensors_in(given.get(argument.name))
    if not op._schema.returns:
        result: object = None
    elif op._schema.name.endswith("_") and len(written) == 1 and len(op._schema.returns) == 1:
        result = written[0]
    elif (
        op._schema.overload_name == "dtype_out" and "mm" in op._schema.name
    ):  # torch 2.11 has no meta kernel.
        result = kwargs["out"]
    else:
        result = (_OWN_SHAPES.get(op) or _OWN_SHAPES.get(op._schema.name, op))(*args, **kwargs)
    outputs = list(tensors_in(result))
    random = torch.Tag.nondeterministic_seeded in op.tags or "empty" in op._schema.name

    def describe(tensor: Tensor) -> Output:
        size_bytes = tensor.untyped_storage().nbytes()
        return Output(
            tuple(tensor.shape), tensor.stride(), tensor.dtype, size_bytes, positions.get(id(tensor))
        )

    return ShapePlan(
        result=map_nested(Tensor, describe, result),
        written=tuple(positions[id(tensor)] for tensor in written),
        # A collective would need the other ranks' values.
        computable="c10d" not in op.namespace
        and all(_is_small(tensor, random) for tensor in (*outputs, *written)),
        work=tuple(
            work._replace(mask_bytes=_mask_bytes(given))
            for work in kernels.work(op, args, kwargs, result, inputs, outputs or written)
        ),
        scratch=kernels.scratch(op, args, inputs, outputs, card),
    )


def _mask_bytes(given: dict[str, Any]) -> int:
    """For an attention kernel that is causal by itself: a bias, and the repeats of grouped keys and values."""
    if not given.get("is_causal"):
        return 0
    query, key = given["query"], given["key"]
    rows, heads, length, _ = query.shape
    repeats = 2 * key.numel() * (heads // key.shape[1] - 1)
    return int((rows * length * key.shape[2] + repeats) * query.element_size())


def _is_small(tensor: Tensor, random: bool) -> bool:
    """Ids, positions and padding masks stay real, since model code branches on them."""
    if tensor.is_floating_point() or tensor.is_complex():
        return not random and tensor.numel() <= 2**12
    if tensor.dtype == torch.uint8 and tensor.numel() > 2**12:  # Quantised weights and optimizer state.
        return False
    return tensor.numel() <= (2**23 if tensor.dim() <= 2 else 2**18)


def _grouped_mm(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: object = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The meta kernel takes bf16 only, and the real ones take any type."""
    both_flat_or_both_stacked = left.dim() == right.dim()
    groups = [left.shape[0] if offs is None else offs.shape[0]] if both_flat_or_both_stacked else []
    return left.new_empty([*groups, left.shape[-2], right.shape[-1]], dtype=out_dtype or left.dtype)


def _efficient_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object
) -> object:
    """Before torch 2.14, the meta kernel gives grouped keys and values a gradient for every query head."""
    op = aten._scaled_dot_product_efficient_attention_backward.default
    of_query, _, _, of_mask = op(gradient, query, key, value, *args, **kwargs)
    of_key, of_value = (t.new_empty(t.transpose(1, 2).shape).transpose(1, 2) for t in (key, value))
    return of_query, of_key, of_value, of_mask


def _int8_rows(values: Tensor, threshold: float = 0.0) -> object:
    """Which columns hold outliers depends on the values. They are few, so none are counted."""
    outliers = values.new_empty(0, dtype=torch.int64) if threshold else None
    scales = values.new_empty(values.numel() // values.shape[-1], dtype=torch.float32)
    return values.new_empty(values.shape, dtype=torch.int8), scales, outliers


def _int8_product(values: Tensor, rows: Tensor, weight: Tensor, *_: object, **__: object) -> object:
    return values.new_empty((*rows.shape[:-1], weight.shape[0])), values.new_empty(0)


# By name where the library may not be imported yet.
_OWN_SHAPES: dict[object, Callable[..., object]] = {
    "bitsandbytes::int8_vectorwise_quant": _int8_rows,
    "bitsandbytes::int8_mixed_scaled_mm": _int8_product,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    # The meta kernel forgets that channels come last.
    aten.convolution.default: lambda *args: Convolution.of(args).results(),
    aten.convolution_backward.default: lambda *args: Convolution.of(args).results(),
    aten._grouped_mm.default: _grouped_mm,
    aten.histc.default: lambda values, bins=100, *_, **__: values.new_empty(bins),
}
