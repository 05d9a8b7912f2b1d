"""Embed a text near its positive, and far from the other texts of the batch."""

import re
from collections.abc import Sequence
from typing import Any

from autofit.data import columns
from autofit.data.columns import ColumnFinder, Roles
from autofit.data.conversations import Note
from autofit.data.table import as_text, is_blank, optional, plain_name
from autofit.errors import BadInput
from autofit.library_types import ModelConfig
from autofit.setup import Workload
from autofit.tasks import tokens
from autofit.tasks.base import Columns, Task
from autofit.tasks.encoding import Encoder, Raw
from autofit.tasks.tokens import Batch, Ids, Row

PAIRS: columns.Sets = (
    ("anchor", "positive"),
    ("query", "positive"),
    ("query", "pos"),
    ("query", "passage"),
    ("query", "document"),
    ("query", "answer"),
    ("question", "answer"),
    ("question", "context"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
)
_NEGATIVE = re.compile(r"(hard_)?neg(atives?)?(_?\d+)?")


class Embedding(Task):
    """A raw sample's inputs are an anchor, its positive, and any negatives of its own."""

    name = "embedding"
    # The first gives T5's encoder alone.
    auto_class = "AutoModelForTextEncoding"
    other_auto_classes = ("AutoModel",)
    peft_task = "FEATURE_EXTRACTION"
    trainer = "autofit.builtin.contrastive:ContrastiveTrainer"
    # As in sentence-transformers' examples.
    learning_rates = {"full": 2e-5}

    def supports(self, config: ModelConfig) -> bool:
        return bool(tokens.text_setting(config, "vocab_size")) and super().supports(config)

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        count = 2 + workload.negatives
        first, *others = (tokens.uneven_ids(config, workload, index * count + at) for at in range(count))
        return {"input_ids": first, "other_ids": others}

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        """One block of samples × texts × tokens."""
        samples, fitted = [_texts(row) for row in rows], 2 + workload.negatives
        count = min(map(len, samples))
        if count > fitted:
            raise BadInput(
                f"the data has {count - 2} negatives for each sample, and memory was fitted for {fitted - 2}; "
                "search again with this --data, or name fewer columns with --text-column"
            )
        texts = [{"input_ids": ids} for sample in samples for ids in sample[:count]]
        batch = tokens.encoder_inputs(texts, config, workload.seq_len)
        return {name: values.unflatten(0, (len(rows), -1)) for name, values in batch.items()}

    def roles(self, finder: ColumnFinder) -> Roles:
        if len(finder.chosen) > 1:
            return Roles(finder.chosen)
        names = list(finder.table.examples)
        pair = finder.together(PAIRS)
        if not pair and len(names) == 2 and not finder.named(columns.LABEL):
            pair = tuple(names)
        if not pair:
            step = "name them with --text-column ANCHOR,POSITIVE, or choose another --task"
            raise finder.error("has no columns named anchor and positive", step)
        if label := finder.named(columns.LABEL[:2], pair) or next(iter(finder.every(["score"])), None):
            step = f"keep only the pairs that match, and pass --text-column {','.join(pair)}"
            raise finder.error(f"has the column {label}, but every pair is taken as a match", step)
        return Roles((*pair, *(name for name in names if _NEGATIVE.fullmatch(plain_name(name)))))

    def read(self, row: Row, roles: Roles, encoder: Encoder, note: Note) -> Raw | None:
        texts = []
        for column in roles.inputs:
            value = optional(row, column)
            if isinstance(value, list):
                if len(value) > 1:
                    note(f"Of the texts in {column}, all but the first are left out")
                value = value[0] if value else None
            if is_blank(value):
                if not all(map(is_blank, row.values())):
                    note(f"Rows with no {column} are left out")
                return None
            texts.append(as_text(value))
        return Raw(tuple(texts))

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        sides = zip(*(sample.inputs for sample in samples), strict=True)
        first, *others = (encoder.inputs(list(side))["input_ids"] for side in sides)
        if not all(ids for side in (first, *others) for ids in side):
            raise BadInput("a text has no tokens; correct it, or remove the row")
        return {"input_ids": first, "other_ids": [list(ids) for ids in zip(*others, strict=True)]}

    def input_length(self, row: Row) -> int:
        return max(map(len, _texts(row)))


def _texts(row: Row) -> list[Ids]:
    others = tokens.required(row, "other_ids")
    return [tokens.unpadded(row, "input_ids"), *map(tokens.as_ids, others)]
