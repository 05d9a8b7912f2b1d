"""Packing: a step's samples lie end to end in as few rows as they fill, and none attends to another.

The samples of each optimizer step stay the same, and so does the update. Only the micro-steps get fewer.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any
from unittest import mock

from autofit.plugin import BadInput, Candidate, Context, Option, Recipe, Setup, Strategy, Value, When

_IGNORED = -100
_ONLY_CAUSAL = "only the task causal-lm is packed"
# Packing is named where batches hold this many times the tokens that the samples have.
WORTH_NAMING = 1.5

# Token ids and their labels.
Sample = tuple[list[int], list[int]]


class Packing(Strategy):
    key = "packing"
    order = 72

    def options(self, context: Context) -> list[Option]:
        reason = context.model.refusals.get(self.name)
        if context.model.task != "causal-lm":
            reason = _ONLY_CAUSAL
        elif not context.model.only_attends:
            reason = "this model carries state from one sample of a row into the next"
        elif not (reason or context.model.sums_tokens):
            reason = "its loss is not known to be a library's mean over all the tokens of a step"
        by_hand = "get the Trainer from autofit.load(DIR).best.trainer(): no config holds the packing"
        on = Option(
            "on", When.ON_REQUEST, unavailable=reason, by_hand=by_hand, label="packed", finalists_only=True
        )
        return [Option("off"), on]

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        if value == "on" and recipe["method"] == "prompt":
            return "a row has only one prompt, at its start"
        return None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if value == "off":
            return setup
        return setup.merge(hooks={self.name: context.seq_len}).replace(packs=True)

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

    def probe(self, model: Any, inputs: Mapping[str, Any]) -> str | None:
        """transformers keeps samples apart only in the models that look for their ends."""
        import torch
        from transformers import masking_utils

        if not hasattr(model, "generate") or model.config.is_encoder_decoder:
            return _ONLY_CAUSAL
        if reason := _why_not_packed(inputs):
            return reason
        ids, find = inputs["input_ids"], masking_utils.find_packed_sequence_indices
        with (
            mock.patch.object(masking_utils, "find_packed_sequence_indices", wraps=find) as spy,
            torch.no_grad(),
        ):
            model(input_ids=ids, position_ids=torch.zeros_like(ids), use_cache=False)
        return None if spy.called else f"{model.config.model_type} would attend across the samples of a row"

    def attach(self, value: Value, trainer: Any) -> None:
        trainer.get_batch_samples = partial(self._fetch, trainer, int(value), trainer.get_batch_samples)
        trainer.training_step = partial(_step, trainer, trainer.training_step)

    def _fetch(self, trainer: Any, length: int, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Trainer counts on its number of micro-batches, so empty ones go first in place of those that are saved."""
        import torch

        batches, count = fetch(*args, **kwargs)
        if not batches:
            return batches, count
        if reason := _why_not_packed(batches[0]):
            raise BadInput(f"{reason}; search with --packing off")
        samples, device = _samples(batches), trainer.args.device
        rows = first_fit(samples, length)
        if self.is_trial:  # Other samples may fill every row.
            rows = [[((ids * length)[:length], (labels * length)[:length])] for ids, labels in samples]
        # Every rank has to make as many passes, since each one gathers or reduces.
        needed = trainer.accelerator.gather(torch.tensor([len(rows)], device=device)).tolist()
        if 0 in needed:
            warnings.warn("A step is not packed, since its padding is scored or on the left.", stacklevel=1)
            return batches, count
        while len(rows) < min(max(needed), len(samples)):
            rows.append([max(rows, key=len).pop()])
        size = max(getattr(trainer, "micro_batch_size", 0), *(len(batch["input_ids"]) for batch in batches))
        steps = min(math.ceil(max(needed) / size), len(batches))
        return [{}] * (len(batches) - steps) + [
            _batch(rows[step::steps], device) for step in range(steps)
        ], count


def _why_not_packed(batch: Mapping[str, Any]) -> str | None:
    if extra := sorted(batch.keys() - {"input_ids", "labels", "attention_mask", "use_cache"}):
        return f"a batch with {extra[0]} cannot be packed"
    return None


def _step(trainer: Any, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    if not inputs:
        return torch.zeros((), device=trainer.args.device)
    if "lengths" in inputs:
        inputs = dict(inputs)
        lengths = inputs.pop("lengths")
        if "flash" in str(
            trainer.model.config._attn_implementation
        ):  # It keeps samples apart only in one row.
            for name, rows in inputs.items():
                inputs[name] = torch.cat([row[:end] for row, end in zip(rows, lengths, strict=True)])[None]
        inputs["use_cache"] = False  # With a cache, transformers does not look for the samples' ends.
    return step(model, inputs, *args, **kwargs)


def _samples(batches: Sequence[Mapping[str, Any]]) -> list[Sample]:
    """Nothing after a sample's last label changes its loss, so that is cut off. No samples if padding is left then."""
    samples = []
    for batch in batches:
        masks = batch["attention_mask"].tolist() if "attention_mask" in batch else repeat(())
        for ids, labels, mask in zip(
            batch["input_ids"].tolist(), batch["labels"].tolist(), masks, strict=False
        ):
            end = next((end for end in range(len(ids), 0, -1) if labels[end - 1] != _IGNORED), 1)
            if any(kept != 1 for kept in mask[:end]):
                return []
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


def _batch(rows: list[list[Sample]], device: Any) -> dict[str, Any]:
    """transformers starts a new sample wherever the positions do not count on."""
    import numpy as np
    import torch

    lengths = [sum(len(ids) for ids, _ in row) for row in rows]
    shape = len(rows), max(lengths)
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
    return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()} | {"lengths": lengths}
