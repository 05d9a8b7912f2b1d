"""Predict hidden tokens from both sides."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from autofit.data import columns
from autofit.data.columns import ColumnFinder, Roles
from autofit.errors import BadInput
from autofit.library_types import ModelConfig
from autofit.setup import Workload
from autofit.tasks import tokens
from autofit.tasks.base import Columns, Task
from autofit.tasks.encoding import Encoder, Raw, joined
from autofit.tasks.tokens import Batch, Row

_MASKED_SHARE = 0.15


class MaskedLm(Task):
    name = "masked-lm"
    auto_class = "AutoModelForMaskedLM"

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        # Every position has a label: the worst case for models that compute only labelled logits.
        ids = tokens.uneven_ids(config, workload, index)
        return {"input_ids": ids, "labels": ids}

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        batch = tokens.encoder_inputs(rows, config, workload.seq_len, workload.pad_to)
        return {**batch, "labels": tokens.token_labels(rows, workload.seq_len, workload.pad_to)}

    def is_encoded(self, names: Collection[str]) -> bool:
        # Ids without labels still have to be masked.
        return "input_ids" in names and "labels" in names

    def roles(self, finder: ColumnFinder) -> Roles:
        if "input_ids" in finder.table.examples:
            return Roles(("input_ids",))
        return Roles(finder.chosen or (finder.input(columns.TEXT),))

    def plain_text(self, sample: Raw) -> str | None:
        return None if _is_ids(sample.inputs[0]) else joined(sample.inputs)

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        if encoder.tokenizer.mask_token_id is None:
            raise BadInput("the tokenizer has no mask token; choose another --task")
        if all(_is_ids(sample.inputs[0]) for sample in samples):
            rows = [tokens.as_ids(sample.inputs[0]) for sample in samples]
            padding = encoder.tokenizer.pad_token_id
            return {"input_ids": [ids[ids != padding][: encoder.seq_len].tolist() for ids in rows]}
        return {"input_ids": encoder.inputs([joined(sample.inputs) for sample in samples])["input_ids"]}

    def finish(self, stored: Row, encoder: Encoder) -> Row:
        """BERT's masking, but never of no token at all, which would make a small batch's loss NaN."""
        ids, tokenizer = tokens.as_ids(stored["input_ids"]), encoder.tokenizer
        ordinary = np.flatnonzero(~np.isin(ids, tokenizer.all_special_ids))
        candidates = ordinary if len(ordinary) else np.arange(len(ids))
        # NumPy's global generator is the one that Trainer seeds, also in its data workers.
        chosen = np.random.permutation(candidates)[: max(round(_MASKED_SHARE * len(candidates)), 1)]
        inputs, labels = ids.copy(), np.full_like(ids, tokens.IGNORED)
        labels[chosen] = ids[chosen]
        draw = np.random.random(len(chosen))
        inputs[chosen[draw < 0.8]] = tokenizer.mask_token_id
        inputs[chosen[draw >= 0.9]] = np.random.randint(tokenizer.vocab_size, size=int((draw >= 0.9).sum()))
        return {"input_ids": inputs, "labels": labels}


def _is_ids(value: object) -> bool:
    return isinstance(value[0], int) if isinstance(value, list) else bool(getattr(value, "ndim", 0))
