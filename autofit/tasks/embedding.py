"""Embed a text near its positive, and far from the other texts of the batch."""

import re
from collections.abc import Sequence
from itertools import islice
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
    # DDP would overwrite buffers, such as the positions, that an earlier column's backward pass still needs.
    default_arguments = {"ddp_broadcast_buffers": False}
    # As in sentence-transformers' examples.
    learning_rates = {"full": 2e-5}

    def supports(self, config: ModelConfig) -> bool:
        return bool(tokens.text_setting(config, "vocab_size")) and super().supports(config)

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        first, *others = (
            tokens.uneven_ids(config, workload.replace(seq_len=length), index * count + at)
            for count, length in _columns(workload)
            for at in range(count)
        )
        return {"input_ids": first, "other_ids": others}

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        """A block of samples × texts × tokens for each column. A single token stands in for a missing negative."""
        import torch

        samples, batch, start = [_texts(row) for row in rows], Batch(), 0
        counts, fitted = list(map(len, samples)), len(fitted_lengths(workload, max(map(len, samples))))
        if min(counts) < fitted:
            batch["is_text"] = torch.arange(fitted) < torch.tensor(counts)[:, None]
            samples = [sample + [sample[0][:1]] * (fitted - len(sample)) for sample in samples]
        for number, (count, length) in enumerate(_columns(workload)):
            texts = [{"input_ids": ids} for sample in samples for ids in sample[start : start + count]]
            for name, values in tokens.encoder_inputs(texts, config, length, workload.pad_to).items():
                batch[f"{name}_{number}" if number else name] = values.unflatten(0, (len(rows), count))
            start += count
        return batch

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
        texts: list[str] = []
        for at, column in enumerate(roles.inputs):
            value = optional(row, column)
            found = [
                as_text(one) for one in (value if isinstance(value, list) else [value]) if not is_blank(one)
            ]
            if at >= 2:
                texts += found
                continue
            if not found:
                if not all(map(is_blank, row.values())):
                    note(f"Rows with no {column} are left out")
                return None
            if len(found) > 1:
                note(f"Of the texts in {column}, all but the first are left out")
            texts.append(found[0])
        return Raw(tuple(texts))

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        texts = encoder.inputs([text for sample in samples for text in sample.inputs])["input_ids"]
        if not all(texts):
            raise BadInput("a text has no tokens; correct it, or remove the row")
        left = iter(texts)
        rows = [list(islice(left, len(sample.inputs))) for sample in samples]
        return {"input_ids": [row[0] for row in rows], "other_ids": [row[1:] for row in rows]}

    def input_length(self, row: Row) -> int:
        return max(self.text_lengths(row))

    def text_lengths(self, row: Row) -> list[int]:
        return list(map(len, _texts(row)))


def fitted_lengths(workload: Workload, texts: int) -> list[int]:
    """The most tokens for each text of a sample. Data with more `texts` than that is refused."""
    if texts > 2 + workload.negatives:
        raise BadInput(
            f"a sample has {texts - 2} negatives, and memory was fitted for {workload.negatives}; "
            "search again with this --data, or name fewer columns with --text-column"
        )
    return [length for count, length in _columns(workload) for _ in range(count)]


def _columns(workload: Workload) -> tuple[tuple[int, int], ...]:
    return workload.columns or ((2 + workload.negatives, workload.seq_len),)


def _texts(row: Row) -> list[Ids]:
    others = tokens.required(row, "other_ids")
    return [tokens.unpadded(row, "input_ids"), *map(tokens.as_ids, others)]
