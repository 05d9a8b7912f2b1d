"""Write a target text from a source text."""

from collections.abc import Sequence
from typing import Any

from autofit.data import columns
from autofit.data.columns import ColumnFinder, Roles
from autofit.library_types import ModelConfig
from autofit.setup import Workload
from autofit.tasks import tokens
from autofit.tasks.base import Columns, Task
from autofit.tasks.encoding import Encoder, Raw, joined
from autofit.tasks.tokens import Batch, Row


class Seq2Seq(Task):
    name = "seq2seq"
    auto_class = "AutoModelForSeq2SeqLM"
    auto_mapping = "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"
    peft_task = "SEQ_2_SEQ_LM"
    has_target = True

    def supports(self, config: ModelConfig) -> bool:
        # transformers lists some decoder-only audio models under this Auto class too.
        return bool(config.is_encoder_decoder) and super().supports(config)

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        return {
            "input_ids": tokens.uneven_ids(config, workload, index),
            "labels": tokens.random_ids(config, tokens.target_len(workload), index, 1),
        }

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        batch = tokens.encoder_inputs(rows, config, workload.seq_len)
        return {**batch, "labels": tokens.target_labels(rows, tokens.target_len(workload))}

    def roles(self, finder: ColumnFinder) -> Roles:
        names = finder.chosen or finder.together([("source", "target"), *columns.PROMPT_AND_REPLY])
        if len(names) > 1:
            more = () if finder.chosen else finder.every(columns.DIALOGUE["context"])
            return Roles(tuple(dict.fromkeys([*names[:-1], *more])), names[-1])
        if not names and not finder.named(columns.SOURCE) and not finder.named(columns.TARGET):
            raise finder.error("has no columns named source and target", "pass --text-column SOURCE,TARGET")
        return finder.input_and_answer(columns.SOURCE, columns.TARGET)

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        return {
            "input_ids": encoder.inputs([joined(sample.inputs) for sample in samples])["input_ids"],
            "labels": encoder.targets([sample.answer for sample in samples]),
        }
