"""Packing: a step's samples lie end to end in as few rows as they fill, and none attends to another.

The samples of each optimizer step stay the same, and so does the update. Only the micro-steps get fewer.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from unittest import mock

from autofit.plugin import BadInput, Candidate, Context, Option, Recipe, Setup, Strategy, Value, When

_IGNORED = -100
# Packing is named where batches hold this many times the tokens that the samples have.
WORTH_NAMING = 1.5

# Token ids and their labels.
Sample = tuple[list[int], list[int]]


class Packing(Strategy):
    key = "packing"
    order = 72

    def options(self, context: Context) -> list[Option]:
        reason = None
        if context.model.task != "causal-lm":
            reason = "only the task causal-lm is packed"
        elif not context.model.only_attends:
            reason = "this model carries state from one sample of a row into the next"
        by_hand = "get the Trainer from autofit.load(DIR).best.trainer(): no config holds the packing"
        return [
            Option("off"),
            Option(
                "on",
                When.ON_REQUEST,
                unavailable=reason,
                by_hand=by_hand,
                label="packed",
                finalists_only=True,
            ),
        ]

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        if value == "on" and recipe["method"] == "prompt":
            return "a row has only one prompt, at its start"
        return None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if value == "off":
            return setup
        # With a cache, transformers does not look for the samples' ends.
        return setup.merge(hooks={self.name: context.seq_len}, training={"use_cache": False}).replace(
            packs=True
        )

    def suggest(self, candidate: Candidate, context: Context) -> str | None:
        data = context.data
        if data is None or not data.tokens or self.options(context)[1].unavailable:
            return None
        padded = data.padded_tokens(int(candidate.recipe["batch_size"]), context.seq_len)
        mean = data.tokens / data.samples
        if padded < WORTH_NAMING * mean:
            return None
        return (
            f"About {1 - mean / padded:.0%} of each batch is padding: add --packing off,on to try it without."
        )

    def prepare(self, value: Value, model: Any) -> None:
        """The model stays as it is."""

    def attach(self, value: Value, trainer: Any) -> None:
        _Packer(trainer, int(value))


class _Packer:
    def __init__(self, trainer: Any, length: int) -> None:
        self.trainer, self.length, self.checked = trainer, length, False
        trainer.get_batch_samples = partial(self.fetch, trainer.get_batch_samples)
        trainer.training_step = partial(self.step, trainer.training_step)

    def fetch(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Trainer counts on its number of micro-batches, so empty ones go first in place of those that are saved."""
        import torch

        batches, count = fetch(*args, **kwargs)
        if not batches:
            return batches, count
        trainer, device = self.trainer, self.trainer.args.device
        size = max(len(batch["input_ids"]) for batch in batches)
        rows = first_fit([sample for batch in batches for sample in _samples(batch)], self.length)
        # Every rank has to take as many micro-steps, since each one gathers or reduces.
        needed = trainer.accelerator.gather(torch.tensor([math.ceil(len(rows) / size)], device=device))
        steps = min(int(needed.max()), len(batches))
        while len(rows) < steps:
            rows.append([max(rows, key=len).pop()])
        is_flat = "flash" in str(trainer.model.config._attn_implementation)
        packed = [_batch(rows[step::steps], is_flat, device) for step in range(steps)]
        return [{}] * (len(batches) - steps) + packed, count

    def step(self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        import torch
        from transformers import masking_utils

        if not inputs:
            return torch.zeros((), device=self.trainer.args.device)
        if self.checked:
            return step(model, inputs, *args, **kwargs)
        find, looked = masking_utils.find_packed_sequence_indices, []

        def spy(positions: Any) -> Any:
            looked.append(True)
            return find(positions)

        with mock.patch.object(masking_utils, "find_packed_sequence_indices", spy):
            loss = step(model, inputs, *args, **kwargs)
        if not looked:
            kind = self.trainer.model.config.model_type
            raise BadInput(f"--packing on cannot be used: {kind} would attend across the samples of a row")
        self.checked = True
        return loss


def _samples(batch: Mapping[str, Any]) -> list[Sample]:
    """Nothing after a sample's last label changes its loss, so that is cut off with the padding."""
    if extra := sorted(batch.keys() - {"input_ids", "labels"}):
        raise BadInput(f"a batch with {extra[0]} cannot be packed; search with --packing off")
    samples = []
    for ids, labels in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True):
        end = next((end for end in range(len(ids), 0, -1) if labels[end - 1] != _IGNORED), 1)
        # The first label would be predicted from the end of the sample before.
        samples.append((ids[:end], [_IGNORED, *labels[1:end]]))
    return samples


def first_fit(samples: Sequence[Sample], length: int) -> list[list[Sample]]:
    """The longest first, each into the first row that has room."""
    rows: list[list[Sample]] = []
    room: list[int] = []
    for sample in sorted(samples, key=lambda sample: -len(sample[0])):
        at = next((at for at, free in enumerate(room) if free >= len(sample[0])), len(rows))
        if at == len(rows):
            rows.append([])
            room.append(length)
        rows[at].append(sample)
        room[at] -= len(sample[0])
    return rows


def _batch(rows: list[list[Sample]], is_flat: bool, device: Any) -> dict[str, Any]:
    """transformers starts a new sample wherever the positions do not count on. FlashAttention does so in one row."""
    import numpy as np
    import torch

    rows = [[sample for row in rows for sample in row]] if is_flat else rows
    shape = len(rows), max(sum(len(ids) for ids, _ in row) for row in rows)
    tokens, targets, positions = (np.full(shape, fill, dtype=np.int64) for fill in (0, _IGNORED, 0))
    for at, row in enumerate(rows):
        end = 0
        for ids, labels in row:
            start, end = end, end + len(ids)
            tokens[at, start:end], targets[at, start:end] = ids, labels
            positions[at, start:end] = range(len(ids))
    # The last token predicts nothing. As a sample of its own it gives every batch the mask that was fitted.
    positions[:, -1] = 0
    arrays = {"input_ids": tokens, "labels": targets, "position_ids": positions}
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
