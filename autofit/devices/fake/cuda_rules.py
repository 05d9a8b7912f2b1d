"""Make CPU tensors take the paths that CUDA's would: dropout, attention, softmax, autocast, optimizers.

Kernels registered for AutogradCPU stand in for composite operators, which decompose before a dispatch mode
sees them. They are removed again on leaving.
"""

import ctypes
import gc
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch._C import DispatchKey, DispatchKeySet

from autofit.devices.fake.tensors import is_on_card
from autofit.hardware.cards import Card
from autofit.hooks.upstream import replace
from autofit.nested import Args, Keywords, Operator, map_arguments

aten = torch.ops.aten

# The public operators in the lists of ATen/autocast_mode.h.
LOWER_PRECISION = (
    "conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input "
    "convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm "
    "chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell "
    "scaled_dot_product_attention"
)
FP32 = (
    "acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar "
    "pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm "
    "frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss "
    "cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss "
    "huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss "
    "multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_trilinear3d upsample_bicubic2d"
)
FP32_RESULT = (
    "prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm "
    "linalg_matrix_norm.str_ord sum sum.dim_IntList"
)
WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
_BRANCH_ON_TYPE = (
    "deepspeed.runtime.zero.stage",
    "transformers.integrations.moe",
    "bitsandbytes.autograd",
    "bitsandbytes.nn",
    "bitsandbytes.optim",
    "liger_kernel.ops.fused_linear",
    "liger_kernel.ops.rms_norm",
    "liger_kernel.ops.layer_norm",
)


@contextmanager
def cuda_rules(card: Card, torch_version: tuple[int, ...], system: str = "linux") -> Iterator[None]:
    # torch is built for Windows without the flash kernel.
    has_flash = card.has_flash_attention and not system.lower().startswith("win")
    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        composites = {
            "dropout": _dropout,
            "softmax.int": partial(_softmax, aten._softmax),
            "log_softmax.int": partial(_softmax, aten._log_softmax),
            "rms_norm": _rms_norm,
            "scaled_dot_product_attention": partial(_attention, card, torch_version, has_flash),
        }
        for name, kernel in composites.items():
            library.impl(name, kernel, "AutogradCPU")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Warning only once for all operators")  # Of overriding.
            _register_autocast(library)
        for name in ("is_autocast_enabled", "get_autocast_dtype"):
            answer = partial(lambda ask, device="cuda": ask("cpu"), getattr(torch, name))
            stack.enter_context(mock.patch.object(torch, name, answer))
        for name in ("adam", "sgd", "adagrad", "rmsprop"):
            replace(f"torch.optim.{name}:_default_to_fused_or_foreach", _foreach_on_card, stack)
        replace("torch.cuda:get_device_capability", lambda *_: card.capability, stack)
        replace("torch:Tensor.record_stream", lambda *_: None, stack)
        # It pins only if it finds the accelerator that torch was built for.
        stack.enter_context(mock.patch("transformers.modeling_utils.save_on_cpu", _save_pinned, create=True))
        stack.enter_context(_card_of_type_cuda())
        yield


def _save_pinned(pin_memory: bool, **_: object) -> object:
    return torch.autograd.graph.save_on_cpu(pin_memory, device_type="cpu")


@contextmanager
def _card_of_type_cuda() -> Iterator[None]:
    """Code that chooses a path by `device.type` is told "cuda". Code that passes it on to autocast must not be.

    torch.device is a built-in type, so its attribute can be changed only in the type's own dictionary.
    """
    attributes = gc.get_referents(vars(torch.device))[0]
    original = attributes["type"]

    def kind(device: torch.device) -> Any:
        if device.index == 1 and sys._getframe(1).f_globals.get("__name__", "").startswith(_BRANCH_ON_TYPE):
            return "cuda"
        return original.__get__(device)

    def install(descriptor: object) -> None:
        attributes["type"] = descriptor
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.device))

    install(property(kind))
    try:
        yield
    finally:
        install(original)


def _foreach_on_card(parameters: list[torch.Tensor], *_: object, **__: object) -> tuple[bool, bool]:
    return False, all(map(is_on_card, parameters))


def _dropout(values: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """Dropout.cpp: CUDA's fused kernel keeps a mask of one byte per element."""
    return torch.native_dropout(values, p, train)[0] if train and p > 0 and values.numel() else values


def _softmax(
    kernel: Callable[..., torch.Tensor], values: torch.Tensor, dim: int, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """SoftMax.cpp: CUDA goes from fp16 to fp32 with no copy in between. From bf16 it makes one."""
    if values.dtype == torch.float16 and dtype == torch.float32:
        return kernel(values, dim, True)
    return kernel(values.to(dtype or values.dtype), dim, False)


def _rms_norm(
    values: torch.Tensor, shape: list[int], weight: torch.Tensor | None = None, eps: float | None = None
) -> Any:
    if weight is not None and weight.dtype != values.dtype:
        return aten.rms_norm.default.decompose(values, shape, weight, eps)
    return _FusedRmsNorm.apply(values, weight)  # type: ignore[no-untyped-call, unused-ignore]


def _attention(
    card: Card,
    torch_version: tuple[int, ...],
    has_flash: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """sdp_utils.cpp: flash where it can, else memory-efficient, else the quadratic math kernel."""
    width, half = query.shape[-1], query.element_size() == 2
    fusable = query.dim() == 4 and all(tensor.stride(-1) == 1 for tensor in (query, key, value))
    # Cards with little shared memory cannot train the widest heads.
    small_shared_memory = card.capability[0] == 12 or (8, 6) <= card.capability <= (8, 9)
    widest = 192 if small_shared_memory and (width <= 224 or dropout_p > 0) else 256
    square = not is_causal or query.shape[-2] == key.shape[-2]
    if fusable and half and has_flash and attn_mask is None and square and width == value.shape[-1] <= widest:
        if width % 8:
            query, key, value = (
                torch.nn.functional.pad(tensor, (0, -width % 8)) for tensor in (query, key, value)
            )
        output = aten._scaled_dot_product_flash_attention(
            query, key, value, dropout_p, is_causal, scale=scale
        )[0]
        return output[..., :width] if width % 8 else output
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        zero = torch.zeros((), dtype=query.dtype, device=query.device)
        attn_mask = torch.where(attn_mask, zero, float("-inf"))
    on_tensor_cores = card.has_tensor_cores if half else card.has_tf32
    alignment = (8 if half else 4) if on_tensor_cores else 1
    heads_suit = fusable and (query.shape[1] == key.shape[1] or torch_version >= (2, 14))
    dtype_suits = query.dtype != torch.bfloat16 or card.has_bf16
    if heads_suit and dtype_suits and width % alignment == 0 and value.shape[-1] % alignment == 0:
        if attn_mask is not None:
            length = attn_mask.shape[-1]
            if any(stride % 8 for stride in attn_mask.stride()[:-1]) or attn_mask.stride(-1) != 1:
                attn_mask = torch.nn.functional.pad(attn_mask, (0, 8 - length % 8))[..., :length]
            attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
        trains = any(tensor.requires_grad for tensor in (query, key, value))
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(query, key, value, attn_mask, trains, dropout_p, is_causal, scale=scale)[0]
    math = aten._scaled_dot_product_attention_math
    return math(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


class _FusedRmsNorm(torch.autograd.Function):
    """layer_norm_kernel.cu keeps the input and one fp32 number per row. The CPU has no such kernel."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor, weight: Any) -> torch.Tensor:
        context.save_for_backward(values, weight, values.new_empty(values.shape[:-1], dtype=torch.float32))
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, Any]:
        values, weight, _ = context.saved_tensors
        return values * gradient, torch.zeros_like(weight) if context.needs_input_grad[1] else None


def _register_autocast(library: torch.library.Library) -> None:
    groups = {LOWER_PRECISION: _lower, FP32: _fp32, FP32_RESULT: _fp32_result, WIDEST: _widest}
    policies = {name: policy for names, policy in groups.items() for name in names.split()}
    cpu, cuda = (
        {name.removeprefix("aten::") for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)}
        for key in ("AutocastCPU", "AutocastCUDA")
    )
    for name in cpu - cuda:
        library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
    for name, policy in policies.items():
        # The CPU's own rule for these is the same, and keeps the cache of cast weights.
        if name in cuda and not (policy is _lower and name in cpu):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            library.impl(name, partial(_outside_autocast, policy, op), "AutocastCPU")


def _outside_autocast(policy: Callable[..., object], op: Operator, *args: object, **kwargs: object) -> object:
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
        return policy(op, args, kwargs)


def _is_eligible(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64 and is_on_card(tensor)


def _call_as(dtype: torch.dtype, op: Operator, args: Args, kwargs: Keywords) -> object:
    args, kwargs = map_arguments(
        torch.Tensor, lambda tensor: tensor.to(dtype) if _is_eligible(tensor) else tensor, (args, kwargs)
    )
    return op(*args, **kwargs)


def _lower(op: Operator, args: Args, kwargs: Keywords) -> object:
    return _call_as(torch.get_autocast_dtype("cpu"), op, args, kwargs)


def _fp32(op: Operator, args: Args, kwargs: Keywords) -> object:
    return _call_as(torch.float32, op, args, kwargs)


def _fp32_result(op: Operator, args: Args, kwargs: Keywords) -> object:
    names_a_type = any(isinstance(arg, torch.dtype) for arg in (*args, kwargs.get("dtype")))
    if _is_eligible(args[0]) and not names_a_type:
        kwargs = {**kwargs, "dtype": torch.float32}
    return op(*args, **kwargs)


def _widest(op: Operator, args: Args, kwargs: Keywords) -> object:
    has_fp32 = any(isinstance(arg, torch.Tensor) and arg.dtype == torch.float32 for arg in args)
    return (_fp32 if has_fp32 else _lower)(op, args, kwargs)
