"""Write a target text from a source text."""

from collections.abc import Sequence
from typing import Any

from autofit.setup import Workload
from autofit.workload.tasks import tokens
from autofit.workload.tasks.base import Batch, Row, Task


class Seq2Seq(Task):
    name = "seq2seq"
    auto_class = "AutoModelForSeq2SeqLM"
    auto_mapping = "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"
    class_ending = "ForSeq2SeqLM"
    peft_task = "SEQ_2_SEQ_LM"
    has_target = True

    def supports(self, config: Any) -> bool:
        # transformers lists some decoder-only audio models under this Auto class too.
        return bool(config.is_encoder_decoder) and super().supports(config)

    def sample(self, config: Any, workload: Workload, index: int) -> dict[str, Any]:
        return {
            "input_ids": tokens.uneven_ids(config, workload, index),
            "labels": tokens.random_ids(config, tokens.target_len(workload), index, 1),
        }

    def collate(self, rows: Sequence[Row], config: Any, workload: Workload) -> Batch:
        batch = tokens.encoder_inputs(rows, config, workload.seq_len)
        return {**batch, "labels": tokens.target_labels(rows, tokens.target_len(workload))}
