"""Decides which column plays which part: the input, its label, its target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from autofit.data.table import Table, plain_name, shown
from autofit.errors import BadInput

# Usual names. Within a group, a file that has two of them is ambiguous; an earlier group wins.
Names = Sequence[Sequence[str]]
_OTHER_TEXT = ("content", "sentence", "document", "body", "review", "tweet", "comment", "message")
TEXT: Names = (("text",), _OTHER_TEXT)
LABEL: Names = (("label",), ("labels",), ("class", "category", "target", "sentiment", "intent", "score"))
WORDS: Names = (("tokens",), ("words",), *TEXT)
TAGS: Names = (("labels", "label", "tags"), ("ner_tags",), ("pos_tags", "upos"))
SOURCE: Names = (("source", "src"), ("input", "input_text", "source_text", "article", "dialogue"), *TEXT)
TARGET: Names = (("target", "tgt"), ("output", "target_text", "summary", "highlights", "translation"))
IMAGE: Names = (("image", "img"), ("file_name", "image_path", "path", "file"))
AUDIO: Names = (("audio",), ("file_name", "audio_path", "audio_filepath", "path", "file"))
TRANSCRIPT: Names = (("text",), ("sentence", "transcription", "transcript"))

# Columns that only make sense together, the fullest first.
Sets = Sequence[Sequence[str]]
PROMPT_AND_REPLY: Sets = (
    ("instruction", "input", "output"),
    ("instruction", "context", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("input", "output"),
)
TEXT_PAIRS: Sets = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text", "text_pair"),
    ("text1", "text2"),
)
# The parts of a row that is a dialogue. Where a row has several names of one part, the first counts.
DIALOGUE = {
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "chat": ("messages", "conversations", "conversation", "chat"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "inputs", "user"),
    "context": ("input", "context"),
    "reply": ("output", "completion", "response", "solution", "answer", "outputs", "targets", "assistant"),
    "text": ("text",),
}

_BOOKKEEPING = ("id", "idx", "index", "uid", "unnamed:_0", "_index_level_0_")
# A longer "name" is the first sample of a file that has no header.
_MOST_WORDS_IN_A_NAME = 3


def known_names(text_column: str | None) -> set[str]:
    usual = chain(DIALOGUE.values(), LABEL, WORDS, TAGS, SOURCE, TARGET, IMAGE, AUDIO, TRANSCRIPT)
    chosen = [plain_name(name) for name in (text_column or "").split(",") if name.strip()]
    return set(chain(*usual, *PROMPT_AND_REPLY, *TEXT_PAIRS, chosen))


@dataclass(frozen=True)
class Roles:
    inputs: tuple[str, ...]
    # The label, the tags, the target text or the transcript.
    answer: str | None = None
    # For a dialogue, the inputs that may hold each of its parts.
    parts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


class ColumnFinder:
    def __init__(self, table: Table, text_column: str | None) -> None:
        self.table = table
        self.guesses: list[str] = []
        self.chosen = self._chosen(text_column) if text_column else ()

    def _chosen(self, text_column: str) -> tuple[str, ...]:
        if text_column in self.table.examples:
            return (text_column,)
        columns = []
        for name in text_column.split(","):
            column = name if name in self.table.examples else self.named([[plain_name(name)]])
            if column is None:
                raise self.error(f"has no column {name.strip()!r}", "correct --text-column")
            columns.append(column)
        return tuple(columns)

    def named(self, names: Names, besides: Sequence[str] = ()) -> str | None:
        found = {plain_name(column): column for column in reversed(self._others(besides))}
        for group in names:
            matches = [column for name, column in found.items() if name in group]
            if len(matches) > 1:
                both = " and ".join(reversed(matches))
                raise self.error(f"has both {both}", "choose with --text-column, or remove one")
            if matches:
                return matches[0]
        return None

    def every(self, names: Sequence[str]) -> tuple[str, ...]:
        columns = {plain_name(column): column for column in self.table.examples}
        return tuple(columns[name] for name in names if name in columns)

    def together(self, sets: Sets) -> tuple[str, ...]:
        return next((found for names in sets if len(found := self.every(names)) == len(names)), ())

    def dialogue(self, *left_out: str) -> dict[str, tuple[str, ...]]:
        """The columns of each part of a dialogue that the data has."""
        parts = {part: self.every(names) for part, names in DIALOGUE.items() if part not in left_out}
        return {part: found for part, found in parts.items() if found}

    def input(self, names: Names, besides: Sequence[str] = ()) -> str:
        """The column with one of these names, or else the only one that holds text."""
        column = self.named(names, besides) or self._only(besides, text=True)
        if column is None:
            step = "name the input with --text-column, or add a header if the file has none"
            raise self.error(f"has no column named {names[0][0]}", step)
        return column

    def answer(self, names: Names, inputs: Sequence[str]) -> str:
        """The column with one of these names, or else the only one that is left."""
        column = self.named(names, inputs) or self._only(inputs, text=False)
        if column is None:
            name = names[0][0]
            raise self.error(f"has no column named {name}", f"add one, or rename the right one to {name}")
        if not _is_text(column) and all(map(_is_text, inputs)):
            problem = f"has {column} for a column's name, so its first line may be a sample"
            raise self.error(problem, "add a header")
        return column

    def input_and_answer(self, input_names: Names, answer_names: Names) -> Roles:
        """For tasks with one input. A second name in --text-column is the answer."""
        if len(self.chosen) > 2:
            raise self.error("cannot be read from three columns", "give --text-column INPUT or INPUT,ANSWER")
        if len(self.chosen) == 2:
            return Roles(self.chosen[:1], self.chosen[1])
        answer = self.named(answer_names, self.chosen)
        inputs = self.chosen or (self.input(input_names, [answer] if answer else []),)
        return Roles(inputs, answer or self.answer(answer_names, inputs))

    def error(self, problem: str, step: str) -> BadInput:
        columns = ", ".join(map(shown, list(self.table.examples)[:20]))
        return BadInput(f"{self.table.name} {problem} (its columns: {columns}); {step}")

    def free(self, besides: Sequence[str]) -> list[str]:
        """The other columns that could play a part."""
        return [column for column in self._others(besides) if plain_name(column) not in _BOOKKEEPING]

    def _others(self, besides: Sequence[str]) -> list[str]:
        return [column for column in self.table.examples if column not in besides]

    def _only(self, besides: Sequence[str], text: bool) -> str | None:
        left = self.free(besides)
        if text:
            left = [column for column in left if _is_text(self.table.examples[column])]
        if len(left) != 1 or len(left[0].split()) > _MOST_WORDS_IN_A_NAME:
            return None
        part = "input" if text else "answer"
        self.guesses.append(f"The column {shown(left[0])} is taken as the {part}, since no other can be.")
        return left[0]


def _is_text(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], Mapping | str)
    return isinstance(value, str) and any(character.isalpha() for character in value)
