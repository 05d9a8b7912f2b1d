"""Give a text, or a pair of texts, a class or a score."""

from collections.abc import Sequence
from typing import Any

from autofit.setup import Workload
from autofit.workload.tasks import classes, tokens
from autofit.workload.tasks.base import Batch, Row, Task


class SequenceClassification(Task):
    name = "sequence-classification"
    auto_class = "AutoModelForSequenceClassification"
    auto_mapping = "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES"
    class_ending = "ForSequenceClassification"
    peft_task = "SEQ_CLS"
    new_head = True

    def sample(self, config: Any, workload: Workload, index: int) -> dict[str, Any]:
        ids = tokens.uneven_ids(config, workload, index)
        if config.is_encoder_decoder:
            ids[-1] = config.eos_token_id
        return {"input_ids": ids, "labels": classes.sample_label(config, index)}

    def collate(self, rows: Sequence[Row], config: Any, workload: Workload) -> Batch:
        batch = tokens.encoder_inputs(rows, config, workload.seq_len)
        if config.is_encoder_decoder:
            # BART and T5 classify from the closing token, which a cut must not remove.
            last = batch["attention_mask"].sum(dim=1, keepdim=True) - 1
            batch["input_ids"].scatter_(1, last, config.eos_token_id)
        return {**batch, "labels": classes.class_labels(rows, config)}
