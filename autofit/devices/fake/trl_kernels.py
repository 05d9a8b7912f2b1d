"""TRL scores tokens a tile of logits at a time. On a card, Triton kernels do that in place."""

import sys
from contextlib import ExitStack

import torch

from autofit.hooks.upstream import replace

_MODULE = "trl.kernels.chunked_logprob"


def patch(stack: ExitStack) -> None:
    if _MODULE not in sys.modules:
        return
    replace("trl.trainer.utils:_use_triton", lambda _: True, stack)
    for name in ("_forward_tile", "_backward_tile"):
        replace(f"{_MODULE}:{name}", lambda tile, *_, **__: tile.neg_(), stack)
    replace(f"{_MODULE}:_addmm_fp32", _add_product, stack)


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """cuBLAS sums 16-bit products in fp32 with no copy of either side."""
    total.view(left.dtype)[:, : right.shape[1]].addmm_(left, right)
