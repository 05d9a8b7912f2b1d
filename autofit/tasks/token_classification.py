"""Give each word a tag."""

from collections.abc import Sequence
from typing import Any

from autofit.data import columns
from autofit.data.columns import ColumnFinder, Roles
from autofit.data.conversations import Note
from autofit.data.table import as_text
from autofit.errors import BadInput
from autofit.library_types import ModelConfig
from autofit.setup import Workload
from autofit.tasks import classes, tokens
from autofit.tasks.base import Columns, Task
from autofit.tasks.encoding import Encoder, Raw, as_list
from autofit.tasks.tokens import Batch, Row


class TokenClassification(Task):
    name = "token-classification"
    auto_class = "AutoModelForTokenClassification"
    auto_mapping = "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES"
    peft_task = "TOKEN_CLS"
    new_head = True
    labels_tokens = True
    # Byte-level tokenizers need this to take text that is already split into words.
    processor_options = {"add_prefix_space": True}

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        ids = tokens.uneven_ids(config, workload, index)
        return {"input_ids": ids, "labels": ids % config.num_labels}

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        labels = tokens.token_labels(rows, workload.seq_len)
        classes.check_class_count(int(labels.numpy().max()) + 1, config)
        return {**tokens.encoder_inputs(rows, config, workload.seq_len), "labels": labels}

    def roles(self, finder: ColumnFinder) -> Roles:
        return finder.input_and_answer(columns.WORDS, columns.TAGS)

    def read(self, row: Row, roles: Roles, encoder: Encoder, note: Note) -> Raw | None:
        sample = super().read(row, roles, encoder, note)
        if sample is None:
            return None
        words, tags = [as_text(word) for word in as_list(sample.inputs[0])], as_list(sample.answer)
        if len(words) != len(tags):
            raise BadInput(f"there are {len(words)} words but {len(tags)} tags; give one per word")
        return Raw((words,), tags)

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        if not encoder.tokenizer.is_fast:
            raise BadInput("this tokenizer cannot tell which word a token is from; give encoded data")
        sentences = [sample.inputs[0] for sample in samples]
        encoded = encoder.inputs(sentences, is_split_into_words=True)
        labels = [_first_pieces(encoded.word_ids(at), sample.answer) for at, sample in enumerate(samples)]
        return {"input_ids": encoded["input_ids"], "labels": labels}


def _first_pieces(words: Sequence[int | None], tags: Sequence[int]) -> list[int]:
    """Each word's tag on its first token. Its other tokens and the special ones are not scored."""
    return [
        tokens.IGNORED if word is None or word == previous else int(tags[word])
        for previous, word in zip([None, *words], words, strict=False)
    ]
