"""Keep a causal model within its figures when a script pads every sample to one length.

A stock collator does not pad a batch of one row, so that is fitted with no mask. This imports only torch.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

_IGNORED = -100


def drop_padding_mask(model: Any) -> None:
    """For the outermost model, with its adapters."""
    model.register_forward_pre_hook(_without_padding, with_kwargs=True)


def is_needless(mask: torch.Tensor, batch: Mapping[str, Any]) -> bool:
    """No token attends to padding on its right, so where that is not scored the loss is the same with no mask."""
    if mask.dim() != 2 or bool((mask[:, 1:] > mask[:, :-1]).any() or (mask > 1).any()):
        return False
    labels = batch.get("labels")
    return labels is None or (labels.shape == mask.shape and bool((labels[mask == 0] == _IGNORED).all()))


def _without_padding(model: Any, args: Any, batch: dict[str, Any]) -> None:
    mask = batch.get("attention_mask")
    is_scored = model.training or batch.get("labels") is not None  # Generating goes on after the padding.
    if (
        not (is_scored and isinstance(mask, torch.Tensor) and mask.dim() == 2 and len(mask) == 1)
        or mask.all()
    ):
        return
    # The loss that balances experts reads the mask too.
    if is_needless(mask, batch) and not getattr(model.config, "output_router_logits", False):
        batch["attention_mask"] = torch.ones_like(mask)  # Some models insist on one.
    else:
        warnings.warn(
            "This batch of one row needs a mask for its padding, which takes more memory than was fitted. "
            "Pad only to the longest sample of a batch, or else on the right and with labels of -100.",
            stacklevel=1,
        )
