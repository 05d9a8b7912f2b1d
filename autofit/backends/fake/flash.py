"""Dry-run FlashAttention without its package, through torch's copy of the same kernel."""

from typing import Any

import torch

from autofit.setup import Setup

_NAME = "autofit_stand_in"


def with_stand_in(setup: Setup) -> Setup:
    if "flash" not in str(setup.model.get("attn_implementation")):
        return setup
    from transformers import AttentionInterface
    from transformers.masking_utils import AttentionMaskInterface, flash_attention_mask

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, flash_attention_mask)
    return setup.merge(model={"attn_implementation": _NAME})


def _attention(
    module: Any, query: Any, key: Any, value: Any, mask: Any, dropout: float = 0.0, **_: Any
) -> Any:
    if query.dtype == torch.float32:
        query, key, value = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (query, key, value))
    if mask is not None:  # Padding is cut out of copies.
        query, key, value = (tensor.clone() for tensor in (query, key, value))
    causal = getattr(module, "is_causal", True)
    output = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout, causal)[0]
    return output.transpose(1, 2), None
