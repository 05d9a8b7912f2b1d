"""What a task needs to turn raw values into token ids."""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from autofit.data.table import is_blank, shown
from autofit.errors import BadInput


class Raw(NamedTuple):
    """One sample's values, from the columns that the task chose."""

    inputs: tuple[Any, ...]
    # For a task with a new head, this is already a class number, a score or a list of tag numbers.
    answer: Any


@dataclass(frozen=True)
class Encoder:
    processor: Any
    config: Any
    # What relative paths of images and audio start from.
    folder: Path
    # None leaves samples whole, to measure them.
    seq_len: int | None
    target_len: int | None

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    def inputs(self, *texts: Sequence[Any], **options: Any) -> Any:
        return self._tokenize(self.seq_len, *texts, **options)

    def targets(self, values: Sequence[Any]) -> list[list[int]]:
        if any(map(is_blank, values)):
            raise BadInput("the target text is empty; fill it in, or remove the row")
        texts = [as_text(value) for value in values]
        return list(self._tokenize(self.target_len, text_target=texts)["input_ids"])

    def _tokenize(self, limit: int | None, *texts: Sequence[Any], **options: Any) -> Any:
        return self.tokenizer(
            *texts,
            truncation=limit is not None,
            max_length=limit,
            return_attention_mask=False,
            verbose=False,
            **options,
        )


def as_text(value: Any) -> str:
    if isinstance(value, Mapping | list | bytes):
        raise BadInput(f"{shown(value)} is not text; correct it, or choose another --text-column")
    # JSON can hold half of a surrogate pair, which tokenizers refuse.
    return "" if is_blank(value) else str(value).encode(errors="replace").decode()


def joined(values: Sequence[Any]) -> str:
    return "\n".join(filter(None, map(as_text, values)))


def as_list(value: Any) -> list[Any]:
    """A list, also from a CSV cell that holds one in JSON, in Python's spelling or split by spaces."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(value)
    text = as_text(value).strip()
    if text.startswith("["):
        for parse in (json.loads, ast.literal_eval):
            try:
                return list(parse(text))
            except (ValueError, SyntaxError, TypeError):
                continue
    return text.split()
