"""What a task needs to turn raw values into token ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from autofit.data.limits import size_in_utf8, spelled_value
from autofit.data.table import as_text, is_blank
from autofit.data.text_files import first_words
from autofit.errors import BadInput
from autofit.library_types import ModelConfig, Tokenizer
from autofit.setup import Images
from autofit.tasks.chat import Template

# What is encoded at once. A tokenizer takes about a hundred bytes for each character.
BATCH_CHARS = 2**16


class Raw(NamedTuple):
    """One sample's values, from the columns that the task chose."""

    inputs: tuple[Any, ...]
    # For a task with a new head, this is already a class number, a score or a list of tag numbers.
    answer: Any = None


@dataclass(frozen=True)
class Encoder:
    processor: Any
    config: ModelConfig
    # What relative paths of images and audio start from.
    folder: Path
    # False to score only what the assistant says.
    scores_all: bool = True
    images: Images | None = None
    # None leaves samples whole, to measure them.
    seq_len: int | None = None
    target_len: int | None = None

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, has_images=self.processor is not self.tokenizer)

    @property
    def tokenizer(self) -> Tokenizer:
        return getattr(self.processor, "tokenizer", self.processor)

    def inputs(self, *texts: Sequence[object], **options: object) -> Any:
        return self._tokenize(self.seq_len, *texts, **options)

    def targets(self, values: Sequence[object]) -> list[list[int]]:
        if any(map(is_blank, values)):
            raise BadInput("the target text is empty; fill it in, or remove the row")
        texts = [as_text(value) for value in values]
        return list(self._tokenize(self.target_len, text_target=texts)["input_ids"])

    def split(self, text: str, *, closed: bool) -> Iterator[list[int]]:
        """All of a text as consecutive samples, each between the tokenizer's special tokens."""
        before, after = self.special_tokens
        room, end = self.room(self.seq_len or len(text)), self.tokenizer.eos_token_id
        ids: list[int] = []
        for part in _parts(text):
            ids += self._tokenize(None, part, add_special_tokens=False)["input_ids"]
            # Two tokens stay behind, since a last sample of one would have nothing to predict.
            while len(ids) >= room + 2:
                yield [*before, *ids[:room], *after]
                del ids[:room]
        if closed and end is not None and [*ids, *after][-1:] != [end]:
            ids.append(end)
        while len(ids) > room:
            count = max(min(room, len(ids) - 2), 1)
            yield [*before, *ids[:count], *after]
            del ids[:count]
        yield [*before, *ids, *after]

    def room(self, length: int) -> int:
        """The tokens of text that a sample of this length holds."""
        return max(length - sum(map(len, self.special_tokens)), 1)

    @cached_property
    def special_tokens(self) -> tuple[list[int], list[int]]:
        """Those that the tokenizer puts before a text, and after it."""
        encoded = self._tokenize(None, "a", return_special_tokens_mask=True)
        ids, is_special = encoded["input_ids"], encoded["special_tokens_mask"]
        own = [at for at, special in enumerate(is_special) if not special] or [len(ids)]
        return ids[: own[0]], ids[own[-1] + 1 :]

    def _tokenize(self, limit: int | None, *texts: Sequence[object], **options: object) -> Any:
        tokenizer = self.tokenizer
        side, tokenizer.truncation_side = tokenizer.truncation_side, "right"
        options |= {"truncation": limit is not None, "max_length": limit, "return_attention_mask": False}
        try:
            return tokenizer(*texts, verbose=False, **options)
        finally:
            # It is saved with the trained model, and would go on cutting there.
            tokenizer.truncation_side = side
            if hasattr(tokenizer, "backend_tokenizer"):
                tokenizer.backend_tokenizer.no_truncation()


def _parts(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        part = text[start : start + BATCH_CHARS]
        if start + len(part) < len(text):
            part = first_words(part)
        yield part
        start += len(part)


def chars_for(length: int) -> int:
    """How much of a text to tokenize for this many tokens. A token has about four characters."""
    return 16 * length + 4096


def size_of(value: object) -> int:
    """The bytes of text in a value, which tell its length in tokens better than its characters do."""
    if isinstance(value, str):
        return size_in_utf8(value)
    if isinstance(value, dict):
        return sum(map(size_of, value.values())) + len(value)
    return sum(map(size_of, value)) + len(value) if isinstance(value, (list, tuple)) else 1


def clip(value: Any, chars: int) -> Any:
    """The start of a text, or of a list such as a conversation."""
    if isinstance(value, str):
        return value[:chars]
    if isinstance(value, dict):
        return {key: clip(item, chars) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    kept, size = [], 0
    for item in value:
        if size > 4 * chars:  # A character has up to four bytes.
            break
        kept.append(clip(item, chars))
        size += size_of(kept[-1]) + 1
    return kept


def joined(values: Sequence[object]) -> str:
    return "\n".join(filter(None, map(as_text, values)))


def as_list(value: Any) -> list[Any]:
    """A list, also from a CSV cell that holds one in JSON, in Python's spelling or split by spaces."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(value)
    text = as_text(value)
    return spelled if isinstance(spelled := spelled_value(text), list) else text.split()
