"""Predict hidden tokens from both sides."""

from collections.abc import Sequence
from typing import Any

from autofit.setup import Workload
from autofit.workload.tasks import tokens
from autofit.workload.tasks.base import Batch, Row, Task


class MaskedLm(Task):
    name = "masked-lm"
    auto_class = "AutoModelForMaskedLM"
    auto_mapping = "MODEL_FOR_MASKED_LM_MAPPING_NAMES"
    class_ending = "ForMaskedLM"

    def sample(self, config: Any, workload: Workload, index: int) -> dict[str, Any]:
        # Every position has a label: the worst case for models that compute only labelled logits.
        ids = tokens.uneven_ids(config, workload, index)
        return {"input_ids": ids, "labels": ids}

    def collate(self, rows: Sequence[Row], config: Any, workload: Workload) -> Batch:
        batch = tokens.encoder_inputs(rows, config, workload.seq_len)
        return {**batch, "labels": tokens.token_labels(rows, workload.seq_len)}
