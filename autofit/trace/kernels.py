"""What happens inside a kernel, where dispatch cannot see: its scratch memory and its cost."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch.utils.flop_counter import flop_registry

from autofit.nested import Args, Keywords, Operator
from autofit.sizes import KIB, MIB, round_up
from autofit.trace.base import Work
from autofit.trace.convolutions import Convolution, batch_norm_work

Tensors = list[torch.Tensor]


class CardFeatures(Protocol):
    """What kernels ask of a card. This also runs in a user's command, which has only torch."""

    @property
    def capability(self) -> tuple[int, int]: ...

    @property
    def multiprocessor_count(self) -> int: ...

    @property
    def workspace_share(self) -> float: ...


class Scratch(NamedTuple):
    """The sizes of the blocks that a kernel takes before and after its outputs, and frees on returning."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


def blas_workspace_bytes(card: CardFeatures) -> int:
    """CublasHandlePool.cpp, parseChosenWorkspaceSize."""
    return 32 * MIB if card.capability[0] >= 9 else 2 * 4096 * KIB + 8 * 16 * KIB


def _copies_of_strided(*tensors: torch.Tensor) -> tuple[int, ...]:
    return tuple(tensor.nbytes for tensor in tensors if not tensor.is_contiguous())


def _softmax_backward(args: Args) -> Scratch:
    """SoftMax.cu, softmax_backward_cuda_out: the product of gradient and output is made first."""
    return Scratch(after=(args[0].nbytes, *_copies_of_strided(args[0])))


def _per_query_head(query: torch.Tensor, key: torch.Tensor) -> tuple[int, ...]:
    """With grouped queries, dK and dV are made for every query head and then summed."""
    return (key.nbytes * query.shape[1] // key.shape[1],) * 2 if key.shape[1] != query.shape[1] else ()


def _flash_backward(args: Args) -> Scratch:
    """flash_api.cpp, mha_bwd: one fp32 number per row, and an fp32 accumulator for dQ."""
    gradient, query, key = args[:3]
    batch, heads, length, width = query.shape
    rows = batch * heads * round_up(length, 128)
    return Scratch(
        _copies_of_strided(gradient.transpose(1, 2)),
        (4 * rows, 4 * rows * round_up(width, 32), *_per_query_head(query, key)),
    )


def _flash_forward(args: Args, card: CardFeatures) -> Scratch:
    """flash_api.cpp, set_params_splitkv: a card with idle multiprocessors splits the keys, and sums in fp32."""
    (batch, heads, length, width), slots = args[0].shape, 2 * card.multiprocessor_count
    blocks = batch * heads * math.ceil(length / 64)
    key_blocks = math.ceil(args[1].shape[2] / (256 if width <= 64 else 128 if width <= 128 else 64))
    if blocks >= 0.8 * slots or (len(args) > 3 and args[3] > 0):
        return Scratch()
    use = {
        splits: blocks * splits / round_up(blocks * splits, slots)
        for splits in range(1, min(128, slots, key_blocks) + 1)
        if splits == 1 or math.ceil(key_blocks / splits) != math.ceil(key_blocks / (splits - 1))
    }
    splits = next(splits for splits in use if use[splits] >= 0.85 * max(use.values()))
    if splits == 1:
        return Scratch()
    rows = splits * batch * heads * length
    return Scratch(after=(4 * rows, 4 * rows * round_up(width, 32)))


def _sum_of_rows(args: Args, card: CardFeatures) -> Scratch:
    """Reduce.cuh, setReduceConfig: blocks of 32 by 4 threads share long columns, as in a bias's gradient."""
    values = args[0]
    summed = sorted(dim % max(values.dim(), 1) for dim in (args[1] if len(args) > 1 else None) or ())
    columns = math.prod(size for dim, size in enumerate(values.shape) if dim not in summed)
    if not summed or summed[-1] == values.dim() - 1 or columns < 128 or columns % 4 or values.stride(-1) != 1:
        return Scratch()
    each_thread, grid = math.ceil(values.numel() / columns / 4), math.ceil(columns / 128)
    major, minor = card.capability
    threads = 1024 if (major, minor) == (7, 5) else 1536 if major >= 11 or (major == 8 and minor) else 2048
    target = card.multiprocessor_count * threads // 128
    if each_thread < 256 or grid > target:
        return Scratch()
    blocks = min(max(math.ceil(target / grid), math.ceil(each_thread / 256)), math.ceil(each_thread / 16))
    return Scratch(after=(4 * columns * blocks * 128,)) if blocks > 1 else Scratch()


def _efficient_forward(args: Args) -> Scratch:
    """kernel_forward.h, kNeedsOutputAccumulatorBuffer: a wide 16-bit output is summed in an fp32 copy."""
    query, _, value = args[:3]
    is_wide = query.element_size() == 2 and value.shape[-1] > 128
    return Scratch(after=(4 * math.prod(query.shape[:-1]) * value.shape[-1],)) if is_wide else Scratch()


def _efficient_backward(args: Args) -> Scratch:
    """kernel_backward.h, workspace_size: dQ in fp32, in tiles of 64 by 64 with a 16-byte header each."""
    gradient, query, key = args[:3]
    batch, heads, length, width = query.shape
    tiles = batch * heads * round_up(length, 64) * round_up(width, 64) // 64**2
    return Scratch(
        _copies_of_strided(gradient.transpose(1, 2)),
        (*_per_query_head(query, key), 4 * batch * heads * length, tiles * (4 * 64**2 + 16)),
    )


def _dequantised_weight(args: Args) -> Scratch:
    """bitsandbytes, _dequant_linear_fallback: the whole weight in the input's type."""
    return Scratch(before=(math.prod(args[2]) * args[0].element_size(),))


def _int8_product(args: Args) -> Scratch:
    """bitsandbytes, int8_mixed_scaled_mm: the product is made in int32, and then in fp16."""
    count = math.prod(args[1].shape[:-1]) * args[2].shape[0]
    return Scratch(before=(4 * count,) if args[0].dtype == torch.float16 else (4 * count, 2 * count))


def _blas_copies(args: Args) -> Scratch:
    """Blas.cpp: a matrix with no unit stride, such as an expanded gradient, is copied."""
    matrices = [arg for arg in args if isinstance(arg, torch.Tensor)][-2:]
    return Scratch(after=tuple(matrix.nbytes for matrix in matrices if 1 not in matrix.stride()[-2:]))


_ANY_DEVICE: dict[str, Callable[[Args], Scratch]] = {
    "mm": _blas_copies,
    "addmm": _blas_copies,
    "bmm": _blas_copies,
    # These work on contiguous copies. A structured kernel such as softmax is handed its output first.
    "_softmax": lambda args: Scratch(after=_copies_of_strided(args[0])),
    "_log_softmax": lambda args: Scratch(after=_copies_of_strided(args[0])),
    "_log_softmax_backward_data": lambda args: Scratch(after=_copies_of_strided(*args[:2])),
    "native_layer_norm": lambda args: Scratch(before=_copies_of_strided(args[0])),
    "native_layer_norm_backward": lambda args: Scratch(before=_copies_of_strided(*args[:2])),
    "gemm_4bit": _dequantised_weight,
    "int8_mixed_scaled_mm": _int8_product,
    # With a threshold, outliers are found by a mask of the absolute values.
    "int8_vectorwise_quant": lambda args: Scratch(
        after=(args[0].nbytes, args[0].numel()) if any(args[1:]) else ()
    ),
}
_CUDA = _ANY_DEVICE | {
    "_softmax_backward_data": _softmax_backward,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient_forward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
_BY_CARD = {"_scaled_dot_product_flash_attention": _flash_forward, "sum": _sum_of_rows, "mean": _sum_of_rows}
_CONVOLUTIONS = ("convolution", "convolution_backward")
# These read only what they pick.
_PICKING = ("embedding", "index", "index_select", "gather", "nll_loss_forward", "nll_loss_backward")


def _name(op: Operator) -> str:
    return str(op._schema.name.rpartition("::")[2])


def scratch(
    op: Operator, args: Args, inputs: Tensors, outputs: Tensors, card: CardFeatures | None
) -> Scratch:
    if card and outputs and _name(op) in _CONVOLUTIONS:
        call = Convolution.of(args)
        return Scratch(
            call.copies(), (int(call.workspace_bytes(outputs[0], card.capability) * card.workspace_share),)
        )
    if card and _name(op) in _BY_CARD:
        return _BY_CARD[_name(op)](args, card)
    rule = (_CUDA if card else _ANY_DEVICE).get(_name(op))
    if rule is not None:
        return rule(args)
    if not card and outputs and (torch.Tag.pointwise in op.tags or _name(op) == "linalg_vector_norm"):
        # TensorIterator casts as it goes on CUDA; on the CPU it copies each input to the common type.
        promoting = [*(tensor for tensor in inputs if tensor.dim()), outputs[0]]
        dtype = max((tensor.dtype for tensor in promoting), key=lambda dtype: dtype.itemsize)
        mixed = [tensor for tensor in inputs if tensor.dtype != dtype and tensor.is_floating_point()]
        copied = [tensor for tensor in mixed if tensor.dim() and dtype.is_floating_point]
        return Scratch(after=tuple(tensor.numel() * dtype.itemsize for tensor in copied))
    return Scratch()


def work(
    op: Operator, args: Args, kwargs: Keywords, result: object, inputs: Tensors, outputs: Tensors
) -> tuple[Work, ...]:
    """The kernels that the operator launches, its main one last."""
    name = _name(op)
    if "empty" in name or not outputs:
        return ()
    read = [] if name.endswith("_like") or name.startswith("new_") else inputs
    read = inputs[1:] if name == "copy_" else outputs if name in _PICKING else read
    moved = tuple(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in (*read, *outputs))
    width = (inputs or outputs)[0].element_size()
    if name.startswith("_scaled_dot_product"):
        kernel = "flash" if "flash" in name else "attention"
        return (Work(kernel, width, _attention_flops(op, args, kwargs), moved),)
    if name in _CONVOLUTIONS:
        return Convolution.of(args).work(outputs[0])
    if "batch_norm" in name and inputs[0].dim() > 1:
        return (batch_norm_work(inputs[0], 5 if name.endswith("backward") else 3),)
    if name == "gemm_4bit":
        weight = _dequantised_weight(args).before
        product = Work("matmul", width, 2 * args[0].numel() * args[2][0], (moved[0], *weight, moved[-1]))
        return Work("pointwise", width, 0, (moved[1], *weight)), product
    if name == "int8_mixed_scaled_mm":
        product = Work(
            "matmul", 2, 2 * args[1].numel() * args[2].shape[0], (*moved[1:3], 4 * outputs[0].numel())
        )
        return Work("pointwise", 4, 0, (4 * outputs[0].numel(), outputs[0].nbytes)), product
    if name == "_grouped_mm":
        return (Work("matmul", width, 2 * args[0].numel() * args[1].shape[-1], moved),)
    if op.overloadpacket in flop_registry:
        # torch 2.11's formulas take a product's `out_dtype` for its shape.
        operands = [one for one in args if not isinstance(one, torch.dtype)]
        flops = flop_registry[op.overloadpacket](*operands, **kwargs, out_val=result)
        return (Work("matmul", outputs[0].element_size(), int(flops), moved),)
    many = name.startswith(("_foreach", "_fused_adam", "_amp_foreach"))
    main = Work("foreach" if many else "pointwise", width, 0, moved)
    return (main, main) if name == "_softmax_backward_data" else (main,)


def _attention_flops(op: Operator, args: Args, kwargs: Keywords) -> int:
    """Two products forward and five backward; a causal mask skips half of each."""
    backward = _name(op).endswith("backward")
    query, key = args[1:3] if backward else args[:2]
    given = {argument.name: value for argument, value in zip(op._schema.arguments, args)} | kwargs  # noqa: B905
    return int((5 if backward else 2) * query.numel() * key.shape[2] * (1 if given.get("is_causal") else 2))
