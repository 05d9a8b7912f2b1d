"""What the library versions of a published run did differently from the installed ones."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers.integrations import sdpa_attention
from transformers.loss import loss_utils
from transformers.modeling_layers import GradientCheckpointingLayer

from autofit.models import loading

Version = tuple[int, int]


@contextmanager
def repeated_keys() -> Iterator[None]:
    """Grouped keys and values are repeated for every query head before SDPA sees them."""
    with mock.patch.object(sdpa_attention, "use_gqa_in_sdpa", lambda *_: False):
        yield


@contextmanager
def transformers_4(version: Version) -> Iterator[None]:
    build = loading.from_config
    # From 4.49 the labels are shifted rather than the logits.
    losses = {"ForCausalLM": _shifted_logits_loss} if version < (4, 49) else {}
    with (
        mock.patch.object(loading, "from_config", lambda *arguments: _split_experts(build(*arguments))),
        mock.patch.dict(loss_utils.LOSS_MAPPING, losses),
        mock.patch.object(FullyShardedDataParallel, "__call__", _checkpointed_outside)
        if version < (4, 52)
        else nullcontext(),
    ):
        yield


def _checkpointed_outside(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """The model checkpointed each layer with its FSDP1 wrapper. A frozen layer then keeps its input to the step's end."""
    layer = wrapper.module
    if not (isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing):
        return nn.Module.__call__(wrapper, *args, **kwargs)

    def call(*inputs: Any) -> Any:
        with mock.patch.object(layer, "gradient_checkpointing", False):
            return nn.Module.__call__(wrapper, *inputs, **kwargs)

    return layer._gradient_checkpointing_func(call, *args)


def _shifted_logits_loss(logits: Any, labels: Any, vocab_size: int, **_: Any) -> Any:
    logits = logits.float()
    shifted = logits[..., :-1, :].contiguous()
    return nn.functional.cross_entropy(shifted.view(-1, vocab_size), labels[..., 1:].flatten())


def _split_experts(model: nn.Module) -> nn.Module:
    for parent in list(model.modules()):
        stacked = getattr(getattr(parent, "experts", None), "gate_up_proj", None)
        if isinstance(stacked, torch.Tensor):
            parent.experts = SeparateExperts(stacked, parent.experts.act_fn)
    return model


class SeparateExperts(nn.Module):
    """One Linear for each matrix of each expert, which bitsandbytes can quantise. Routing is even."""

    def __init__(self, stacked: torch.Tensor, activation: Any) -> None:
        super().__init__()
        count, inner, hidden = stacked.shape[0], stacked.shape[1] // 2, stacked.shape[2]
        shapes = ((hidden, inner), (hidden, inner), (inner, hidden))
        self.activation = activation
        self.experts = nn.ModuleList(
            nn.ModuleList(nn.Linear(*shape, bias=False, dtype=stacked.dtype) for shape in shapes)
            for _ in range(count)
        )

    def forward(self, states: Any, chosen: Any, weights: Any) -> Any:
        total, weights = torch.zeros_like(states), weights.to(states.dtype)
        for number, (gate, up, down) in enumerate(self.experts):
            tokens, ranks = torch.where(chosen == number)
            picked = states[tokens]
            output = down(self.activation(gate(picked)) * up(picked)) * weights[tokens, ranks, None]
            total.index_add_(0, tokens, output.to(states.dtype))
        return total
