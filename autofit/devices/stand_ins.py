"""Stand-ins for the parts of a Setup that cannot run where nothing is computed."""

from typing import Any

import torch

from autofit.setup import Setup

_NAME = "autofit_stand_in"


def without_nvme(setup: Setup) -> Setup:
    """Offload to RAM in place of a drive. The card holds the same."""
    for name in ("offload_optimizer", "offload_param"):
        if setup.zero.get(name, {}).get("device") == "nvme":
            setup = setup.merge(deepspeed={"zero_optimization": {name: {"device": "cpu", "nvme_path": None}}})
    return setup


def without_flash_attn(setup: Setup) -> Setup:
    """FlashAttention through torch's copy of the same kernel."""
    if "flash" not in str(setup.model.get("attn_implementation")):
        return setup
    return setup.merge(model={"attn_implementation": flash_attention()})


def flash_attention() -> str:
    """Register the stand-in, and return its name."""
    from transformers import AttentionInterface
    from transformers.masking_utils import AttentionMaskInterface, flash_attention_mask

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, flash_attention_mask)
    return _NAME


def _attention(
    module: Any, query: Any, key: Any, value: Any, mask: Any, dropout: float = 0.0, **_: Any
) -> Any:
    if query.dtype == torch.float32:
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if mask is not None:  # Padding is cut out of copies.
        query, key, value = (tensor.clone() for tensor in (query, key, value))
    causal = getattr(module, "is_causal", True)
    output = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout, causal)[0]
    return output.transpose(1, 2), None
