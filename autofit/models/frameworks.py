"""What TRL, Axolotl and LLaMA-Factory do to a model and its batches beyond Trainer, by the keys of `Setup.framework`.

    upcasts          Norms and embeddings become fp32 after loading, "briefly" or "lastingly" (Axolotl).
    shards_as_loaded FSDP2 gets the weights in their own type, where accelerate would make them fp32 (Axolotl).
    trains           Only the weights whose names match one of these patterns train (Axolotl).
    trainable_dtype  The type of what trains (LLaMA-Factory, and TRL on quantised weights).
    tiled_loss       The loss is taken from one tile of the logits at a time (TRL).
    pad_to, packed   Batches are padded to a multiple or hold several samples a row, and so have a mask.
    keeps_frozen     A layer with no weight that trains is not checkpointed, though gradients cross it (LLaMA-Factory).
    loads_in_ram     Each rank loads the whole model into RAM first (TRL on several cards).

benchmarks/emitted.py compares all of this with the frameworks themselves.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch.nn import functional

from autofit.errors import Unsupported
from autofit.hooks.upstream import wrap
from autofit.inject.phases import Callback
from autofit.setup import Setup
from autofit.tasks.tokens import IGNORED

# TRL's tile, in tokens and in words of the vocabulary.
TILE_ROWS, TILE_COLUMNS = 4096, 32768
_SCALES = (
    "final_logit_softcapping",
    "logit_scale",
    "logits_scaling",
    "output_multiplier",
    "lm_head_multiplier",
)


def after_loading(model: Any, setup: Setup) -> None:
    if upcasts := setup.framework.get("upcasts"):
        embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
        modules = [module for name, module in model.named_modules() if "norm" in name or module in embeddings]
        weights = [weight for module in modules for weight in module.parameters()]
        for dtype in ("float32", setup.model["dtype"]) if upcasts == "briefly" else ("float32",):
            for weight in weights:
                weight.data = weight.data.to(getattr(torch, dtype))


def after_adapters(model: Any, setup: Setup, computes: bool) -> None:
    if patterns := setup.framework.get("trains"):
        for path, weight in model.named_parameters():
            weight.requires_grad_(any(re.match(pattern, path) for pattern in patterns))
    if name := setup.framework.get("trainable_dtype"):
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.to(getattr(torch, name))
    if setup.framework.get("tiled_loss"):
        model = model.get_base_model() if hasattr(model, "peft_config") else model
        if computes and any(getattr(model.config, key, None) not in (None, 1) for key in _SCALES):
            raise Unsupported(
                "this model scales its logits, and the recipe was fitted for TRL's loss; train it with TRL"
            )
        tiled = functools.partial(_forward, model, model.forward)
        model.forward = functools.update_wrapper(tiled, model.forward)


class _KeepsFrozen(Callback):
    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        for layer in model.modules():
            is_checkpointed = vars(layer).get("gradient_checkpointing")
            if is_checkpointed and not any(weight.requires_grad for weight in layer.parameters()):
                layer.gradient_checkpointing = False


def attach(trainer: Any, setup: Setup) -> None:
    def as_loaded(prepare: Any, accelerator: Any, model: Any) -> Any:
        with mock.patch.object(type(accelerator), "mixed_precision", "no"):
            return prepare(accelerator, model)

    def train(original: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            wrap("accelerate.accelerator:fsdp2_prepare_model", as_loaded, stack)
            return original(*args, **kwargs)

    if setup.framework.get("keeps_frozen"):
        trainer.add_callback(_KeepsFrozen())
    if setup.framework.get("shards_as_loaded"):
        trainer.train = functools.update_wrapper(functools.partial(train, trainer.train), trainer.train)


def worst_batch(batch: Mapping[str, Any], setup: Setup) -> Mapping[str, Any]:
    """The batch with the mask that the framework's collator gives a sample that is a token short."""
    multiple, is_packed = setup.framework.get("pad_to"), setup.framework.get("packed")
    if multiple is None or (is_packed and "flash" in setup.model.get("attn_implementation", "")):
        return batch
    size, length = batch["input_ids"].shape
    padding = (0, -length % multiple)
    mask = functional.pad(torch.ones_like(batch["input_ids"]), padding)
    if size > 1 or multiple > 1 or is_packed:
        mask[-1, -1] = 0
    ids = functional.pad(batch["input_ids"], padding)
    labels = functional.pad(batch["labels"], padding, value=IGNORED)
    if "pixel_values" not in batch:
        return {"input_ids": ids, "labels": labels, "attention_mask": mask}
    types = {name: functional.pad(batch[name], padding) for name in batch if "token_type" in name}
    return {**batch, **types, "input_ids": ids, "labels": labels, "attention_mask": mask}


def _forward(model: Any, forward: Any, *args: Any, labels: Any = None, **inputs: Any) -> Any:
    if labels is None:
        return forward(*args, **inputs)
    count = inputs.pop("num_items_in_batch", None)
    hidden = model.base_model(*args, **inputs).last_hidden_state
    head, targets = model.get_output_embeddings(), labels[:, 1:].flatten()
    rows = hidden[:, :-1].clone(memory_format=torch.contiguous_format).flatten(0, 1)
    # As the layer's own call, since ZeRO-3 and FSDP gather its weights only around that.
    head.forward = lambda rows: _TiledLoss.apply(rows, head.weight, head.bias, targets)
    try:
        return {"loss": head(rows).sum() / ((targets != IGNORED).sum() if count is None else count)}
    finally:
        del head.forward


def _tiles(
    hidden: Any, weight: Any, bias: Any, dtype: torch.dtype
) -> Iterator[tuple[slice, slice, Any, Any, Any]]:
    """Each tile of the logits, in one buffer, with its rows, its columns and the two factors that made it."""
    buffer = hidden.new_empty(min(len(hidden), TILE_ROWS), TILE_COLUMNS, dtype=dtype)
    for top in range(0, len(hidden), TILE_ROWS):
        rows = slice(top, top + TILE_ROWS)
        inputs = hidden[rows].to(dtype)
        for left in range(0, len(weight), TILE_COLUMNS):
            columns = slice(left, left + TILE_COLUMNS)
            words = weight[columns].to(dtype)
            tile = torch.mm(inputs, words.T, out=buffer[: len(inputs), : len(words)])
            yield rows, columns, tile if bias is None else tile.add_(bias[columns]), inputs, words


def _places(targets: Any, columns: slice, width: int) -> tuple[Any, Any]:
    """Each target's column in a tile, and whether it lies there."""
    places = (targets - columns.start)[:, None]
    return places.clamp(0, width - 1), (places >= 0) & (places < width)


class _TiledLoss(torch.autograd.Function):
    """Each token's cross-entropy. The backward pass computes the tiles again."""

    @staticmethod
    def forward(context: Any, hidden: Any, weight: Any, bias: Any, targets: Any) -> Any:
        device = hidden.device.type
        is_mixed = torch.is_autocast_enabled(device)
        context.dtype = torch.get_autocast_dtype(device) if is_mixed else hidden.dtype
        normaliser = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float32)
        scores = torch.zeros_like(normaliser)
        with torch.autocast(device, enabled=False):
            for rows, columns, tile, _, _ in _tiles(hidden, weight, bias, context.dtype):
                places, is_here = _places(targets[rows], columns, tile.shape[1])
                scores[rows] += (tile.gather(1, places) * is_here)[:, 0]
                most = tile.amax(1, keepdim=True)
                total = tile.sub_(most).exp_().sum(1, dtype=torch.float32)
                normaliser[rows] = torch.logaddexp(normaliser[rows], total.log() + most[:, 0])
        context.save_for_backward(hidden, weight, bias, targets, normaliser)
        return (normaliser - scores) * (targets != IGNORED)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        *factors, targets, normaliser = context.saved_tensors
        hidden, weight, bias = factors
        gradient = gradient * (targets != IGNORED)
        sums = [
            torch.zeros_like(factor, dtype=torch.float32) if is_needed else None
            for factor, is_needed in zip(factors, context.needs_input_grad, strict=False)
        ]
        for rows, columns, tile, inputs, words in _tiles(hidden, weight, bias, context.dtype):
            places, is_here = _places(targets[rows], columns, tile.shape[1])
            tile.sub_(normaliser[rows, None]).exp_().scatter_add_(1, places, -is_here.to(tile.dtype))
            tile.mul_(gradient[rows, None])
            if sums[0] is not None:
                sums[0][rows] += tile @ words
            if sums[1] is not None:
                sums[1][columns] += tile.T @ inputs
            if sums[2] is not None:
                sums[2][columns] += tile.sum(0)
        pairs = zip(sums, factors, strict=True)
        return *(None if total is None else total.to(factor.dtype) for total, factor in pairs), None
