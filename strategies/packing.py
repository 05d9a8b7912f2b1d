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

from autofit.plugin import BadInput, Context, Option, Recipe, Setup, Strategy, Value, When

_IGNORED = -100
_ONLY_CAUSAL = "only the task causal-lm is packed"
# Packing is searched unasked where the batch is sized for this many times the mean sample. With less, few rows
# would hold a second one.
WORTH_SEARCHING = 2

# Token ids and their labels.
Sample = tuple[Sequence[int], Sequence[int]]


class Packing(Strategy):
    key = "packing"
    order = 72
    code = "the packing"

    def options(self, context: Context) -> list[Option]:
        reason = context.model.refusals.get(self.name)
        if context.model.task != "causal-lm":
            reason = _ONLY_CAUSAL
        elif not context.model.only_attends:
            reason = "this model carries state from one sample of a row into the next"
        elif not (reason or context.model.sums_tokens):
            reason = "its loss is not known to be a library's mean over all the tokens of a step"
        when = When.ALWAYS if _is_worth_searching(context) else When.ON_REQUEST
        # Without data, no estimate tells what it gains.
        on = Option(
            "on",
            when,
            "a step's samples share rows",
            cost=1,
            unavailable=reason,
            label="packed",
            finalists_only=context.data is None,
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

    def probe(self, model: Any, inputs: Mapping[str, Any]) -> str | None:
        """transformers keeps samples apart only in the models that look for their ends."""
        import torch
        from transformers import masking_utils

        if not hasattr(model, "generate") or model.config.is_encoder_decoder:
            return _ONLY_CAUSAL
        if reason := _why_not_packed(inputs) or _why_other_outputs(model):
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
            rows = [[(([*ids] * length)[:length], ([*labels] * length)[:length])] for ids, labels in samples]
        # Every rank has to make as many passes, since each one gathers or reduces.
        needed = trainer.accelerator.gather(torch.tensor([len(rows)], device=device)).tolist()
        if 0 in needed:
            warnings.warn("A step is not packed, since its padding is scored or on the left.", stacklevel=1)
            return batches, count
        size = max(getattr(trainer, "micro_batch_size", 0), *(len(batch["input_ids"]) for batch in batches))
        packed = [_batch(own, device) for own in _dealt(rows, max(needed), size, len(batches))]
        return [{}] * (len(batches) - len(packed)) + packed, count

    def shapes(
        self, value: Value, lengths: Sequence[Sequence[int]], size: int
    ) -> list[list[tuple[int, ...]]]:
        """The rows and the length of each rank's micro-batches, in a step whose samples have these lengths."""
        by_rank = [first_fit([(range(length), ()) for length in own], int(value)) for own in lengths]
        needed = max(map(len, by_rank))
        dealt = [_dealt(rows, needed, size, len(lengths[0]) // size) for rows in by_rank]
        return [[(len(rows), max(map(_length, rows))) for rows in own] for own in dealt]


def _is_worth_searching(context: Context) -> bool:
    """Only where any Trainer gets the same update from it: the model has to divide by the labels of the whole step."""
    data = context.data
    if data is None or context.has_settings or "micro_batch" in context.model.refusals:
        return False
    return context.seq_len * data.samples >= WORTH_SEARCHING * data.tokens


def _why_other_outputs(model: Any) -> str | None:
    """The BERT family has heads for causal-lm, and keeps samples apart, but still sees a packed one otherwise."""
    import torch

    modules, name = dict(model.named_modules()), model.config.model_type
    are_causal = [module.is_causal for module in modules.values() if hasattr(module, "is_causal")]
    if are_causal and not any(are_causal):
        return f"this {name} attends to later tokens too"
    tables = [
        one for path, one in modules.items() if "position" in path and isinstance(one, torch.nn.Embedding)
    ]
    if any(table.padding_idx is not None for table in tables):
        return f"{name} does not count a sample's positions from zero"
    return None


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
    samples: list[Sample] = []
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


def _dealt(rows: list[list[Sample]], needed: int, size: int, most: int) -> list[list[list[Sample]]]:
    """A rank's rows in up to `most` micro-batches. `needed` is the number of rows on the rank that has the most."""
    while len(rows) < min(needed, sum(map(len, rows))):
        rows.append([max(rows, key=len).pop()])
    steps = min(math.ceil(needed / size), most)
    return [rows[step::steps] for step in range(steps)]


def _length(row: list[Sample]) -> int:
    return sum(len(ids) for ids, _ in row)


def _batch(rows: list[list[Sample]], device: Any) -> dict[str, Any]:
    """transformers starts a new sample wherever the positions do not count on."""
    import numpy as np
    import torch

    lengths = list(map(_length, rows))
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
