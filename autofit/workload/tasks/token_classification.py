"""Give each word a tag."""

from collections.abc import Sequence
from typing import Any

from autofit.setup import Workload
from autofit.workload.tasks import classes, tokens
from autofit.workload.tasks.base import Batch, Row, Task


class TokenClassification(Task):
    name = "token-classification"
    auto_class = "AutoModelForTokenClassification"
    auto_mapping = "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES"
    class_ending = "ForTokenClassification"
    peft_task = "TOKEN_CLS"
    new_head = True

    def sample(self, config: Any, workload: Workload, index: int) -> dict[str, Any]:
        ids = tokens.uneven_ids(config, workload, index)
        return {"input_ids": ids, "labels": ids % config.num_labels}

    def collate(self, rows: Sequence[Row], config: Any, workload: Workload) -> Batch:
        labels = tokens.token_labels(rows, workload.seq_len)
        classes.check_class_count(int(labels.numpy().max()) + 1, config)
        return {**tokens.encoder_inputs(rows, config, workload.seq_len), "labels": labels}
