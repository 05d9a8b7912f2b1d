"""Predict the next token."""

from collections.abc import Sequence
from typing import Any

from autofit.setup import Workload
from autofit.workload.tasks import tokens
from autofit.workload.tasks.base import Batch, Row, Task


class CausalLm(Task):
    name = "causal-lm"
    auto_class = "AutoModelForCausalLM"
    auto_mapping = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"
    class_ending = "ForCausalLM"
    peft_task = "CAUSAL_LM"

    def sample(self, config: Any, workload: Workload, index: int) -> dict[str, Any]:
        return {"input_ids": tokens.random_ids(config, workload.seq_len, index)}

    def collate(self, rows: Sequence[Row], config: Any, workload: Workload) -> Batch:
        # No attention mask: no token attends to padding on its right, so the loss is the same,
        # and the attention kernel does not depend on whether a batch happens to be padded.
        ids = [tokens.unpadded(row, "input_ids") for row in rows]
        labels = [tokens.unpadded(row, "labels", "input_ids") for row in rows]
        return {
            "input_ids": tokens.padded(ids, workload.seq_len, tokens.pad_id(config)),
            "labels": tokens.padded(labels, workload.seq_len, tokens.IGNORED),
        }
