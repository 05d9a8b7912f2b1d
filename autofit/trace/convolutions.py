"""What cuDNN does for a convolution: the layout of its results, its workspace and its kernels.

The dry run and the virtual GPU have no cuDNN, and both go by this.
"""

from __future__ import annotations

import math
import os
from typing import NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from autofit.nested import Args
from autofit.sizes import round_up
from autofit.trace.base import Work

# Tensor cores take a group's channels in tiles of this many, however few there are.
_CHANNEL_TILE = 16
# cuDNN has kernels for groups of these widths, and other narrow groups are many times slower.
_GROUP_WIDTHS = (4, 8, 16, 32)


def layout_of(values: Tensor, weight: Tensor) -> torch.memory_format:
    """ConvUtils.h, cudnn_conv_suggest_memory_format: channels come last if they do in the input or the weight."""
    layouts = {suggest_memory_format(values), suggest_memory_format(weight)}
    return next(iter(layouts - {torch.contiguous_format}), torch.contiguous_format)


class Convolution(NamedTuple):
    """A call of aten.convolution or of aten.convolution_backward."""

    values: Tensor
    weight: Tensor
    has_bias: bool
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    is_transposed: bool
    output_padding: list[int]
    groups: int
    # In the backward pass: the output's gradient, and which of the input's, the weight's and the bias's are wanted.
    gradient: Tensor | None = None
    wanted: tuple[bool, ...] = ()

    @classmethod
    def of(cls, args: Args) -> Convolution:
        if len(args) == 9:
            return cls(*args)._replace(has_bias=args[2] is not None)
        return cls._make((*args[1:10], args[0], tuple(args[10])))

    @property
    def layout(self) -> torch.memory_format:
        return layout_of(self.values, self.weight)

    @property
    def is_planar(self) -> bool:
        return self.layout == torch.contiguous_format

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.values.shape[1] > 1 and not self.is_transposed

    @property
    def output_shape(self) -> tuple[int, ...]:
        """torch's own kernel checks the arguments, and raises as it would on a card."""
        values, weight = (one.new_empty(one.shape, device="meta") for one in self[:2])
        return tuple(torch.ops.aten.convolution(values, weight, None, *self[3:9]).shape)

    def results(self) -> Tensor | tuple[Tensor | None, ...]:
        """Empty, on the input's device."""

        def empty(shape: tuple[int, ...]) -> Tensor:
            layout = self.layout if len(shape) > 1 else torch.contiguous_format
            return torch.empty(
                shape, dtype=self.values.dtype, device=self.values.device, memory_format=layout
            )

        if self.gradient is None:
            return empty(self.output_shape)
        shapes = self.values.shape, self.weight.shape, self.gradient.shape[1:2]
        return tuple(
            empty(shape) if is_wanted else None for shape, is_wanted in zip(shapes, self.wanted, strict=True)
        )

    def copies(self) -> tuple[int, ...]:
        """Each operand is first brought into the layout."""
        operands = [one for one in (self.values, self.weight, self.gradient) if one is not None]
        return tuple(one.nbytes for one in operands if not one.is_contiguous(memory_format=self.layout))

    def workspace_bytes(self, output: Tensor, capability: tuple[int, int]) -> int:
        """Tensor cores want channels last, so planar tensors are reordered in the workspace.

        This is about what the first plan of cuDNN 9.24's heuristics asks for. torch has its own depthwise kernels.
        """
        has_tensor_cores = capability >= ((7, 0) if self.values.element_size() == 2 else (8, 0))
        if self.is_depthwise or not (self.is_planar and has_tensor_cores):
            return 0
        return (
            self.values.nbytes
            + self.weight.nbytes
            + (output if self.gradient is None else self.gradient).nbytes
        )

    def work(self, output: Tensor) -> tuple[Work, ...]:
        """The same for the output, the input's gradient and the weight's."""
        output = output if self.gradient is None else self.gradient
        width, moved = output.element_size(), (self.values.nbytes, self.weight.nbytes, output.nbytes)
        places = (self.values if self.is_transposed else output).numel()
        flops = 2 * places * math.prod(self.weight.shape[1:])
        if self.is_depthwise:
            each = [Work("planar-depthwise" if self.is_planar else "depthwise", width, flops, moved)]
        elif self.groups > 1 and self.weight.shape[1] not in _GROUP_WIDTHS and self.weight.shape[1] % 64:
            each = [Work("planar-grouped" if self.is_planar else "grouped", width, 0, moved)]
        else:
            channels = self.weight.shape[1]
            product = Work("convolution", width, flops * round_up(channels, _CHANNEL_TILE) // channels, moved)
            each = [Work("reorder", width, 0, moved), product] if self.is_planar else [product]
        has_bias = self.has_bias if self.gradient is None else self.wanted[2]
        bias = [Work("pointwise", width, 0, (output.nbytes,) * (2 if self.gradient is None else 1))]
        return (*(bias if has_bias else ()), *each * (1 if self.gradient is None else sum(self.wanted[:2])))


def batch_norm_work(values: Tensor, passes: int) -> Work:
    """It reads its inputs once for the statistics, and again to apply them."""
    is_planar = values.dim() > 2 and values.is_contiguous()
    return Work("planar-norm" if is_planar else "norm", values.element_size(), 0, (values.nbytes,) * passes)


def workspace_share() -> float:
    """In a process on the virtual GPU, what was measured of the card that it stands for."""
    return float(os.environ.get("AUTOFIT_VIRTUAL_WORKSPACE_SHARE", 1))
