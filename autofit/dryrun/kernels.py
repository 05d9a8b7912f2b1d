"""What happens inside a kernel, where dispatch cannot see: its scratch memory and its cost."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from autofit.dryrun.trace import Work

Tensors = list[torch.Tensor]


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _copies_of_strided(*tensors: torch.Tensor) -> list[int]:
    return [_bytes(tensor) for tensor in tensors if not tensor.is_contiguous()]


def _softmax_backward(args: Any) -> list[int]:
    """SoftMax.cu, softmax_backward_cuda_out: the product of gradient and output is made first."""
    return [_bytes(args[0]), *_copies_of_strided(args[0])]


def _flash_backward(args: Any) -> list[int]:
    """flash_api.cpp, mha_bwd: an fp32 accumulator for dQ, and dK and dV for every query head."""
    gradient, query, key = args[:3]
    batch, heads, length, width = query.shape
    rows = batch * heads * _round_up(length, 128)
    expanded = [_bytes(key) * heads // key.shape[1]] * 2 if key.shape[1] != heads else []
    return [
        *_copies_of_strided(gradient.transpose(1, 2)),
        4 * rows,
        4 * rows * _round_up(width, 32),
        *expanded,
    ]


def _efficient_backward(args: Any) -> list[int]:
    """attention_backward.cu: a workspace holds dQ in fp32, in tiles of 64."""
    gradient, query, key = args[:3]
    batch, heads, length, width = query.shape
    rows = batch * heads * _round_up(length, 64)
    expanded = [_bytes(key) * heads // key.shape[1]] * 2 if key.shape[1] != heads else []
    return [
        *_copies_of_strided(gradient.transpose(1, 2)),
        4 * rows,
        4 * rows * _round_up(width, 64),
        *expanded,
    ]


def _dequantised_weight(args: Any) -> list[int]:
    """bitsandbytes, _dequant_linear_fallback: the whole weight in the input's type."""
    return [math.prod(args[2]) * args[0].element_size()]


def _blas_copies(args: Any) -> list[int]:
    """Blas.cpp: a matrix with no unit stride, such as an expanded gradient, is copied first."""
    matrices = [arg for arg in args if isinstance(arg, torch.Tensor)][-2:]
    return [_bytes(matrix) for matrix in matrices if 1 not in matrix.stride()[-2:]]


def _contiguous_first(count: int) -> Callable[[Any], list[int]]:
    return lambda args: _copies_of_strided(*args[:count])


_ANY_DEVICE: dict[str, Callable[[Any], list[int]]] = {
    "mm": _blas_copies,
    "addmm": _blas_copies,
    "bmm": _blas_copies,
    "_softmax": _contiguous_first(1),
    "_log_softmax": _contiguous_first(1),
    "_log_softmax_backward_data": _contiguous_first(2),
    "native_layer_norm": _contiguous_first(1),
    "native_layer_norm_backward": _contiguous_first(2),
    "gemm_4bit": _dequantised_weight,
}
_CUDA = _ANY_DEVICE | {
    "_softmax_backward_data": _softmax_backward,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    # cuDNN converts to channels-last in a workspace about the size of the input and the output's gradient.
    "convolution_backward": lambda args: [_bytes(args[0]) + _bytes(args[1])],
}


def _name(op: Any) -> str:
    return str(op._schema.name.rpartition("::")[2])


def scratch_bytes(op: Any, args: Any, inputs: Tensors, outputs: Tensors, on_cuda: bool) -> tuple[int, ...]:
    """Blocks that the kernel takes after its outputs, and frees before it returns."""
    rule = (_CUDA if on_cuda else _ANY_DEVICE).get(_name(op))
    if rule is not None:
        return tuple(rule(args))
    if not on_cuda and outputs and (torch.Tag.pointwise in op.tags or _name(op) == "linalg_vector_norm"):
        # TensorIterator casts as it goes on CUDA; on the CPU it copies each input to the common type.
        dtype = max((tensor.dtype for tensor in (*inputs, outputs[0])), key=lambda dtype: dtype.itemsize)
        mixed = [tensor for tensor in inputs if tensor.dtype != dtype and tensor.is_floating_point()]
        return tuple(
            tensor.numel() * dtype.itemsize for tensor in mixed if tensor.dim() and dtype.is_floating_point
        )
    return ()


def work(op: Any, args: Any, kwargs: Any, result: Any, inputs: Tensors, outputs: Tensors) -> Work | None:
    name = _name(op)
    if "empty" in name or not outputs:
        return None
    read = [] if name.endswith("_like") or name.startswith("new_") else inputs
    if name in (
        "embedding",
        "index",
        "index_select",
        "gather",
        "nll_loss_forward",
        "nll_loss_backward",
        "copy_",
    ):
        read = inputs[1:] if name == "copy_" else outputs  # These touch only what they pick.
    moved = tuple(min(_bytes(tensor), tensor.untyped_storage().nbytes()) for tensor in (*read, *outputs))
    width = (inputs or outputs)[0].element_size()
    if name.startswith("_scaled_dot_product"):
        return Work(
            "flash" if "flash" in name else "attention", width, _attention_flops(op, args, kwargs), moved
        )
    if name == "gemm_4bit":
        moved += tuple(_dequantised_weight(args) * 2)
        return Work("matmul", width, 2 * args[0].numel() * args[2][0], moved)
    if name == "_grouped_mm":
        return Work("matmul", width, 2 * args[0].numel() * args[1].shape[-1], moved)
    if op.overloadpacket in flop_registry:
        flops = flop_registry[op.overloadpacket](*args, **kwargs, out_val=result)
        return Work("matmul", outputs[0].element_size(), int(flops), moved)
    many = name.startswith(("_foreach", "_fused_adam", "_amp_foreach"))
    return Work("foreach" if many else "pointwise", width, 0, moved)


def _attention_flops(op: Any, args: Any, kwargs: Any) -> int:
    """Two products forward and five backward; a causal mask skips half of each."""
    backward = _name(op).endswith("backward")
    query, key = args[backward : backward + 2]
    given = {
        **{argument.name: value for argument, value in zip(op._schema.arguments, args, strict=False)},
        **kwargs,
    }
    return int((5 if backward else 2) * query.numel() * key.shape[2] * (1 if given.get("is_causal") else 2))
