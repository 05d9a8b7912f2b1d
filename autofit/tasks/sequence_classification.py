"""Give a text, or a pair of texts, a class or a score."""

from collections.abc import Sequence
from typing import Any

from autofit.data import columns
from autofit.data.columns import ColumnFinder, Roles
from autofit.data.conversations import Note
from autofit.data.table import as_text, is_blank
from autofit.library_types import ModelConfig
from autofit.setup import Workload
from autofit.tasks import classes, tokens
from autofit.tasks.base import Columns, Task
from autofit.tasks.encoding import Encoder, Raw
from autofit.tasks.tokens import Batch, Row


class SequenceClassification(Task):
    name = "sequence-classification"
    auto_class = "AutoModelForSequenceClassification"
    auto_mapping = "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES"
    peft_task = "SEQ_CLS"
    new_head = True

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        ids = tokens.uneven_ids(config, workload, index)
        if config.is_encoder_decoder:
            ids[-1] = config.eos_token_id
        return {"input_ids": ids, "labels": classes.sample_label(config, index)}

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        batch = tokens.encoder_inputs(rows, config, workload.seq_len)
        if config.is_encoder_decoder:
            # BART and T5 classify from the closing token, which a cut must not remove.
            last = batch["attention_mask"].sum(dim=1, keepdim=True) - 1
            batch["input_ids"].scatter_(1, last, config.eos_token_id)
        return {**batch, "labels": classes.class_labels(rows, config)}

    def roles(self, finder: ColumnFinder) -> Roles:
        inputs = finder.chosen or finder.together(columns.TEXT_PAIRS)
        if len(inputs) > 2:
            raise finder.error("cannot be classified by three texts", "give --text-column one or two names")
        if len(inputs) == 2:
            answer = finder.named(columns.LABEL, inputs)
            if answer is None and finder.chosen:
                return Roles(inputs[:1], inputs[1])
            return Roles(inputs, answer or finder.answer(columns.LABEL, inputs))
        return finder.input_and_answer(columns.TEXT, columns.LABEL)

    def read(self, row: Row, roles: Roles, encoder: Encoder, note: Note) -> Raw | None:
        sample = super().read(row, roles, encoder, note)
        if sample is not None and any(map(is_blank, sample.inputs)):
            note("Pairs with one empty text are kept")
        return sample

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        sides = zip(*(sample.inputs for sample in samples), strict=True)
        encoded = encoder.inputs(*([as_text(value) for value in side] for side in sides))
        is_pair = len(samples[0].inputs) == 2
        names = ["input_ids", "token_type_ids"] if is_pair and "token_type_ids" in encoded else ["input_ids"]
        return {**{name: encoded[name] for name in names}, "labels": [sample.answer for sample in samples]}
