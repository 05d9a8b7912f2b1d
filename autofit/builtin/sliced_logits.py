"""Metrics from a model that holds only a slice of its logits at a time, as the chunked loss makes it."""

from collections.abc import Callable
from typing import Any

import torch

from autofit.errors import BadInput
from autofit.inject.loss_only import base_of


def needs_logits(reader: str) -> BadInput:
    return BadInput(f"{reader} needs logits, which this recipe never holds; search with loss='standard'")


def attach_readers(trainer: Any) -> None:
    """`preprocess_logits_for_metrics` gets the output layer's slices in turn. Other readers of logits are refused."""
    for reader in ("compute_loss_func", "label_smoother"):
        if getattr(trainer, reader) is not None:
            raise needs_logits(reader)
    head, reduce = base_of(trainer.model).get_output_embeddings(), trainer.preprocess_logits_for_metrics
    if reduce is None or trainer.args.use_liger_kernel or not _is_by_position(reduce, head.out_features):
        reduce = None
    if reduce is None and trainer.compute_metrics is not None:
        raise needs_logits(
            "compute_metrics, unless preprocess_logits_for_metrics reduces each position alone,"
        )
    step = trainer.prediction_step

    def sliced(model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        labels, parts = inputs.get("labels"), list[torch.Tensor]()
        if prediction_loss_only or (reduce is None and labels is None):
            return step(model, inputs, prediction_loss_only, *args, **kwargs)
        if reduce is None:
            raise needs_logits("predict() on samples with labels")

        def take(_: Any, __: Any, logits: torch.Tensor) -> None:
            start = sum(part.shape[1] for part in parts)
            own = None if labels is None else labels[:, start : start + logits.shape[1]].to(logits.device)
            parts.extend([reduce(logits.float(), own)] if logits.numel() else [])

        with head.register_forward_hook(take):
            loss, _, labels = step(model, inputs, prediction_loss_only, *args, **kwargs)
        return loss, torch.cat(parts, dim=1), labels

    trainer.prediction_step = sliced
    if reduce is not None:
        trainer.preprocess_logits_for_metrics = lambda reduced, labels: reduced


def _is_by_position(reduce: Callable[[Any, Any], Any], width: int) -> bool:
    """Whether it gives the same for the parts of a row as for the whole, as an argmax does and a shift does not."""
    generator = torch.Generator().manual_seed(0)
    logits, labels = torch.randn(1, 6, width, generator=generator), torch.arange(6)[None]
    try:
        parts = [reduce(*part) for part in zip(logits.split(3, 1), labels.split(3, 1), strict=True)]
        return torch.allclose(torch.cat(parts, dim=1), reduce(logits, labels))
    except (RuntimeError, TypeError, IndexError):  # It gives no tensor with a place for each position.
        return False
