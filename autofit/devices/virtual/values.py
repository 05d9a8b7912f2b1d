"""Give tensors the values that code branches on, and keep large host tensors from being touched.

A listed operator on the card first runs its CUDA implementation, for its allocations. If all its tensors hold
values, the CPU kernel then computes the result on the same memory. Ids, positions and masks hold values, and
so do small float tensors, and those of up to 1 MB that come from the host or from others with values.
Every other tensor reads as zeros, on the card and on the host.
"""

from __future__ import annotations

import ctypes
import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import torch

# By name, since DeepSpeed replaces these in torch with ones that change the type, while it builds a model.
from torch import Tensor, arange, empty, full
from torch import tensor as make_tensor

from autofit.hooks.upstream import lookup
from autofit.nested import Args, Keywords, Operator, map_arguments

Kernel = Callable[..., object]

# The C library moves no more than this.
COPIED_BYTES = 2**20
MOST_FLOATS = 2**12
MOST_INDEX_BYTES = 2**28
# A token that is likely to be an ordinary one, for whatever picks from scores that are not there.
USUAL_CHOICE = 100

_COMPUTED = """
    fill_ copy_ arange eq ne lt le gt ge all any sum mean prod cumsum cummax max min amax amin aminmax argmax argmin
    add add_ sub sub_ mul mul_ div div_ neg abs reciprocal sqrt remainder fmod floor_divide clamp clamp_ clamp_min
    clamp_max maximum minimum isnan where bitwise_and bitwise_and_ bitwise_or bitwise_or_ bitwise_xor bitwise_not
    logical_and logical_or logical_not masked_fill_ masked_scatter_ cat index index_select index_add_ index_copy_
    index_fill_ gather scatter scatter_ scatter_add scatter_add_ _index_put_impl_ flip roll sort topk histc
    searchsorted bucketize tril tril_ triu triu_ isin multinomial randperm random_
"""
_SHAPED_BY_VALUES = (
    "nonzero _unique _unique2 unique_dim unique_consecutive bincount masked_select repeat_interleave"
)
# Their results steer the loss scaler, gradient clipping and logging, so they must be finite.
_ZEROED = "linalg_vector_norm _foreach_norm nll_loss_forward"
# What initialisation and offloaded optimizers run on the host, besides the above.
_HOST_ONLY = """
    zero_ normal_ uniform_ erfinv_ sqrt_ lerp_ addcmul_ addcdiv_ _fused_adam_ _fused_adamw_ _foreach_add_
    _foreach_mul_ _foreach_zero_ _foreach_copy_ isposinf isneginf
"""
# They take a batch out of a large table, and read no more than they give.
_READING = "copy_ cat index index_select gather"
_PICKING = ("argmax", "argmin", "multinomial", "max", "min")

# The operators whose results got their sizes from values that were not there.
GUESSED_SIZES: set[str] = set()

_KEYS = torch._C.DispatchKey
_CPU, _META = torch._C.DispatchKeySet(_KEYS.CPU), torch.device("meta")
_storage_at = lookup("torch._C:_construct_storage_from_data_pointer")
_map_tensors = partial(map_arguments, Tensor)
_library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call, unused-ignore]


def register() -> None:
    """BackendSelect is the last stop before every device's kernel, and these operators do not use it."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    groups = {_COMPUTED: _computed, _SHAPED_BY_VALUES: _shaped_by_values, _ZEROED: _zeroed, _HOST_ONLY: None}
    for names, on_card in groups.items():
        for name in names.split():
            packet = getattr(torch.ops.aten, name)
            for op in (getattr(packet, overload) for overload in packet.overloads()):
                is_native = torch._C._dispatch_has_kernel(op.name()) and (
                    op.name() == "aten::copy_" or any(has_kernel(op.name(), key) for key in ("CUDA", "CPU"))
                )
                if is_native and not has_kernel(op.name(), "BackendSelect"):
                    _library.impl(op, _kernel(op, on_card), "BackendSelect", with_keyset=True)
    _library.impl("_local_scalar_dense", _item, "BackendSelect", with_keyset=True)


def _kernel(op: Operator, on_card: Kernel | None) -> Kernel:
    wanted = [index for index, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"]

    picks = op.overloadpacket.__name__ in _READING.split()

    def kernel(keys: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> object:
        tensors = _tensors((*args, *kwargs.values()))
        for index in wanted:
            # Python is handed a wrapped number as a plain one, which the dispatcher does not take back.
            if index < len(args) and not isinstance(args[index], Tensor | None):
                dtype = torch.result_type(tensors[0], args[index]) if tensors else None
                args = (*args[:index], _scalar(args[index], dtype), *args[index + 1 :])
        keys = keys.remove(_KEYS.BackendSelect)
        run, device = partial(op.redispatch, keys), keys.highestPriorityTypeId()
        if device == _KEYS.CUDA:
            return on_card(op, run, args, kwargs, tensors) if on_card else run(*args, **kwargs)
        is_bulk = device == _KEYS.CPU and any(map(_is_bulk_on_host, tensors))
        if is_bulk and on_card is not _shaped_by_values and not (picks and _is_small(op, args, kwargs)):
            with suppress(NotImplementedError):  # No meta kernel tells its shapes.
                return _skipped(op, args, kwargs)
        return run(*args, **kwargs)

    return kernel


def _tensors(values: Iterable[object]) -> list[Tensor]:
    """It runs several times for each operator, and takes 1 µs where `nested.tensors_in` takes 8."""
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


@lru_cache(maxsize=1024, typed=True)
def _scalar(value: complex, dtype: torch.dtype | None) -> Tensor:
    with torch.inference_mode(False):
        exact = make_tensor(value, device="cpu", dtype=torch.float64 if isinstance(value, float) else None)
        return exact.to(dtype)


# Which tensors hold values.


def _is_index(tensor: Tensor) -> bool:
    """Bytes are quantised weights and optimizer state, and count with the floats."""
    return tensor.dtype in (torch.int64, torch.int32, torch.bool)


def _is_bulk_on_host(tensor: Tensor) -> bool:
    if _is_index(tensor):
        return tensor.nbytes > COPIED_BYTES and hasattr(tensor.untyped_storage(), "uniform")
    return tensor.untyped_storage().nbytes() > COPIED_BYTES


def _is_input(tensor: Tensor) -> bool:
    """Boxes and targets are floats too, and scripts check them."""
    return tensor.nbytes <= COPIED_BYTES and (tensor.is_cpu or hasattr(tensor.untyped_storage(), "is_input"))


def _pass_on_values(inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """To results that are too large to hold values otherwise. A weight is left out, since nothing reads its values."""
    for output in outputs:
        if output.is_floating_point() and output.numel() > MOST_FLOATS and output.nbytes <= COPIED_BYTES:
            is_read = not any(isinstance(one, torch.nn.Parameter) or one.requires_grad for one in inputs)
            if inputs and is_read and all(map(_holds_values, inputs)):
                output.untyped_storage().is_input = True  # type: ignore[attr-defined]
            else:
                vars(output.untyped_storage()).pop("is_input", None)


def _has_room(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        is_kept = tensor.numel() <= MOST_FLOATS or _is_input(tensor)
        return is_kept and tensor.itemsize > 1
    return tensor.nbytes <= (MOST_INDEX_BYTES if _is_index(tensor) else COPIED_BYTES)


def _holds_values(tensor: Tensor) -> bool:
    """A large mask that came from tensors with no values is marked with the one value that it has."""
    return _has_room(tensor) and (
        tensor.nbytes <= COPIED_BYTES or not hasattr(tensor.untyped_storage(), "uniform")
    )


def _on_cpu(tensor: Tensor) -> Tensor:
    """The same memory, as a tensor that CPU kernels take."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    alias = _storage_at(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return empty(0, dtype=tensor.dtype, device="cpu").set_(
        alias, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _tidied(tensor: Tensor) -> Tensor:
    """What a kernel should have written may be another tensor's old bytes, and must not look like an overflow."""
    values = _on_cpu(tensor)
    if tensor.is_cuda and tensor.is_floating_point() and 0 not in tensor.stride():
        values.nan_to_num_(0, 0, 0)
    return values


def _uniform(tensor: Tensor) -> Any:
    if _holds_values(tensor) and tensor.numel():
        return _tidied(tensor)[(0,) * tensor.dim()].item()
    return getattr(tensor.untyped_storage(), "uniform", 0)


def _fill(tensor: Tensor, value: complex) -> None:
    if _is_index(tensor) and tensor.nbytes > COPIED_BYTES:
        tensor.untyped_storage().uniform = value  # type: ignore[attr-defined]
    elif _has_room(tensor) and not value and tensor.is_contiguous():
        ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)
    elif _has_room(tensor):
        torch.ops.aten.fill_.Scalar.redispatch(_CPU, _on_cpu(tensor), value)


def blank(tensor: Tensor) -> None:
    """For the result of a kernel that did not run."""
    _fill(tensor, 0)


# What each kind of operator does.


def _computed(op: Operator, run: Kernel, args: Args, kwargs: Keywords, tensors: list[Tensor]) -> object:
    # torch compiles prod's kernel as it runs, which the virtual driver does not survive. sum has the same shapes.
    result = (torch.sum if op.overloadpacket is torch.ops.aten.prod else run)(*args, **kwargs)
    outputs = _tensors([result])
    name, inputs = op.overloadpacket.__name__, tensors[1:] if op._schema.is_mutable else tensors
    _pass_on_values(inputs, outputs)
    if not any(_has_room(output) or _is_index(output) for output in outputs):
        return result
    if name in ("topk", "sort") and args[0].is_floating_point():
        dim: int = args[2] if name == "topk" and len(args) > 2 else -1
        _spread(outputs, args[0], kwargs.get("dim", dim))
    elif name == "multinomial" or not (all(map(_holds_values, inputs)) and all(map(_has_room, outputs))):
        _answer_without_values(op, args, kwargs, outputs)
    else:
        _compute(op, args, kwargs, outputs)
    return result


def _compute(op: Operator, args: Args, kwargs: Keywords, outputs: list[Tensor]) -> None:
    args, kwargs = _map_tensors(
        _tidied, (args, {**kwargs, "generator": None} if "generator" in kwargs else kwargs)
    )
    if op.overloadpacket is torch.ops.aten.histc:  # The CPU's takes no integers.
        args = (args[0].double(), *args[1:])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            computed = op.redispatch(_CPU, *args, **kwargs)
    except (RuntimeError, IndexError):  # An index that came out of a kernel which did nothing.
        return
    for output, values in zip(outputs, _tensors([computed])):  # noqa: B905
        if output.data_ptr() != values.data_ptr():
            torch.ops.aten.copy_.default.redispatch(_CPU, _on_cpu(output), values)
        if output.nbytes > COPIED_BYTES:
            vars(output.untyped_storage()).pop("uniform", None)


def _answer_without_values(op: Operator, args: Args, kwargs: Keywords, outputs: list[Tensor]) -> None:
    """Floats are zero. A mask or a count is what the operator gives for one element of each input."""
    name = op.overloadpacket.__name__
    for position, output in enumerate(outputs):
        value: complex = 0
        if name in _PICKING and args[0].is_floating_point() and output.dtype == torch.int64:
            value = min(USUAL_CHOICE, args[0].shape[-1] - 1)
        elif _is_index(output) and not (name == "eq" and _are_unlike(*args[:2])):
            with suppress(RuntimeError, IndexError):
                small_args, small_kwargs = _map_tensors(_one_element, (args, kwargs))
                small_outputs = _tensors([op.redispatch(_CPU, *small_args, **small_kwargs)])
                value = small_outputs[position].flatten()[0].item()
        _fill(output, value)


def _are_unlike(first: Tensor, second: object) -> bool:
    """Two results of kernels are almost nowhere equal, though here both read as zeros."""
    if not (isinstance(second, Tensor) and second.dim() and second.is_floating_point()):
        return False
    return first.data_ptr() != second.data_ptr()


def _one_element(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return full((1,) * tensor.dim(), _uniform(tensor), dtype=dtype, device="cpu")


def _spread(outputs: list[Tensor], scores: Tensor, dim: int) -> None:
    """Indexes that go round all the choices, as a balanced router sends tokens to its experts."""
    _fill(outputs[0], 0)
    if outputs[1].nbytes > 16 * COPIED_BYTES or not scores.dim():
        return _fill(outputs[1], 0)
    indexes = _on_cpu(outputs[1]).movedim(dim, -1)
    indexes.copy_((arange(indexes.numel(), device="cpu") % max(scores.shape[dim], 1)).view(indexes.shape))
    return None


def _shaped_by_values(
    op: Operator, run: Kernel, args: Args, kwargs: Keywords, tensors: list[Tensor]
) -> object:
    def values(tensor: Tensor) -> Tensor:
        if _holds_values(tensor):
            return _tidied(tensor)
        GUESSED_SIZES.add(op.name())
        return _one_element(tensor).to(tensor.dtype).expand(tensor.shape)

    out = kwargs.pop("out", None)
    functional = op if out is None else op.overloadpacket.default
    result = functional(*_map_tensors(values, args), **_map_tensors(values, kwargs))
    if out is not None:
        return out.resize_(result.shape).copy_(result)
    return _map_tensors(lambda tensor: tensor.contiguous().to(tensors[0].device), result)


def _zeroed(op: Operator, run: Kernel, args: Args, kwargs: Keywords, tensors: list[Tensor]) -> object:
    result = run(*args, **kwargs)
    for output in _tensors([result]):
        _fill(output, 0)
    return result


def _is_small(op: Operator, args: Args, kwargs: Keywords) -> bool:
    """Whether its result is in memory that may be touched."""
    with suppress(NotImplementedError, RuntimeError):
        on_meta = partial(_map_tensors, _on_meta)
        result = (
            args[0]
            if op._schema.is_mutable and "out" not in kwargs
            else op(*on_meta(args), **on_meta(kwargs))
        )
        return not any(one.untyped_storage().nbytes() > COPIED_BYTES for one in _tensors([result]))
    return False


def _skipped(op: Operator, args: Args, kwargs: Keywords) -> object:
    """The result of an operator on large host tensors, which neither reads nor writes them."""
    if not op._schema.returns:
        return None
    if op._schema.is_mutable and len(op._schema.returns) == 1 and "out" not in kwargs:
        result = args[0]
    else:
        shapes = op(*_map_tensors(_on_meta, args), **_map_tensors(_on_meta, kwargs))
        result = _map_tensors(lambda meta: torch.empty_like(meta, device="cpu"), shapes)
        if "out" in kwargs:
            result = kwargs["out"].resize_(shapes.shape)
    outputs = [output for output in _tensors([result]) if _is_index(output) or not _is_bulk_on_host(output)]
    _answer_without_values(op, args, kwargs, outputs)
    for output in outputs:
        if not (_is_index(output) or _has_room(output)):
            output.zero_()
    return result


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _item(keys: torch._C.DispatchKeySet, tensor: Tensor) -> object:
    value = torch.ops.aten._local_scalar_dense.default.redispatch(keys.remove(_KEYS.BackendSelect), tensor)
    is_stale = tensor.is_cuda and isinstance(value, float) and not math.fabs(value) <= 2**32
    return 0.0 if is_stale else value
