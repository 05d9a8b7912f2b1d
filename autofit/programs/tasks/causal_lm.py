"""Predict the next token."""

from collections.abc import Sequence
from typing import Any

from autofit.data import columns
from autofit.data.columns import ColumnFinder, Roles
from autofit.data.table import is_blank
from autofit.programs.tasks import chat, tokens
from autofit.programs.tasks.base import Columns, Task
from autofit.programs.tasks.encoding import Encoder, Raw, joined
from autofit.programs.tasks.tokens import Batch, Row
from autofit.setup import Workload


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

    def roles(self, finder: ColumnFinder) -> Roles:
        if finder.chosen:
            return Roles(finder.chosen)
        if column := finder.named([*columns.CHAT, ["text"]]):
            return Roles((column,))
        return Roles(finder.together(columns.PROMPT_AND_REPLY) or (finder.input(columns.TEXT),))

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        tokenizer = encoder.tokenizer
        texts, templated = zip(*(_text(sample, tokenizer) for sample in samples), strict=True)
        if len(set(templated)) > 1:
            return {"input_ids": [self.encode([sample], encoder)["input_ids"][0] for sample in samples]}
        # A chat template writes its own special tokens. Other text is closed, so the model learns to stop.
        rows = encoder.inputs(list(texts), add_special_tokens=not templated[0])["input_ids"]
        if not templated[0] and (end := tokenizer.eos_token_id) is not None:
            rows = [ids if ids[-1:] == [end] else [*ids, end][: encoder.seq_len] for ids in rows]
        return {"input_ids": rows}


def _text(sample: Raw, tokenizer: Any) -> tuple[str, bool]:
    """The sample as one text, and whether a chat template wrote it."""
    turns = [chat.as_turns(value) for value in sample.inputs if not is_blank(value)]
    if not all(turns):
        return joined(sample.inputs), False
    conversation = [turn for part in turns for turn in part or ()]
    return chat.render(conversation, tokenizer), bool(tokenizer.chat_template)
