"""Turns the labels in the data into the numbers that a head predicts."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import pairwise
from typing import Any

from autofit.data.table import as_text, is_blank, listed, located, shown
from autofit.errors import BadInput
from autofit.library_types import ModelConfig

Label = str | int | float

# The label that the loss skips.
IGNORED = -100
MOST_CLASSES = 100_000
_SEVERAL = "for several labels a sample, give encoded data whose labels are lists of 0.0 and 1.0"
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_LOCAL_NUMBER = re.compile(r"[+-]?\d[\d.]*,[\d,.]*\d|[+-]?[\d.,]+ ?%")

# What pandas reads as a missing value, and the errors that a spreadsheet writes in place of one.
_MISSING = re.compile(r"(?i:#?n/?a|n\.a\.|<na>|[+-]?nan|null|#[a-z/0]+[!?])|None|\\N")
# A list as JSON, Python or NumPy prints it.
_LIST = re.compile(r"""[\[({]([\d.]*|.*['",\s].*)[\])}]""", re.DOTALL)
_SEPARATOR = re.compile(r"\s*[,;|]\s*")
# Class numbers leave gaps where data lacks some classes. A gap of this many times the rest is something else.
_MOST_GAP = 10


@dataclass(frozen=True)
class Classes:
    # The outputs that a head needs: 1 for scores.
    count: int
    # The name of each class by its number. Empty where the data has only numbers.
    names: tuple[str, ...] = ()
    # None where the labels are used as they are.
    numbers: Mapping[Label, int] | None = None
    are_scores: bool = False

    def number(self, value: object) -> int | float:
        label = as_label(value)
        if label == IGNORED and not self.are_scores:
            return IGNORED
        numbers = self.numbers
        if numbers is None:
            if not isinstance(label, str) and (self.are_scores or label in range(self.count)):
                return float(label) if self.are_scores else label
            numbers = {as_label(name): at for at, name in enumerate(self.names)}
        if label not in numbers:
            known = "scores" if self.are_scores else listed(self.names) or f"0 to {self.count - 1}"
            raise BadInput(
                f"the label {shown(label)} is not among those of the training data ({known}); correct or remove it"
            )
        return numbers[label]

    def with_stored_names(self, names: Sequence[str]) -> "Classes":
        """For data that numbers the same classes in its own way."""
        if not names or not set(names) <= set(self.names):
            return self
        return replace(self, numbers={number: self.names.index(name) for number, name in enumerate(names)})


def as_label(value: Any) -> Label:
    """One form for each label, so that 1, 1.0 and a CSV's "1" are the same class."""
    value = value.tolist() if hasattr(value, "tolist") else value
    value = as_text(value) if isinstance(value, bytes | Decimal) else value
    if is_blank(value):
        raise BadInput("the label is empty; fill it in, or remove the row")
    if isinstance(value, str):
        value = unicodedata.normalize("NFKC", value).strip()
        if value.casefold() in ("true", "false"):
            return int(value.casefold() == "true")
        if not _NUMBER.fullmatch(value) and not _LIST.fullmatch(value):
            return str(value)
    if not isinstance(value, int | float) and not (isinstance(value, str) and _NUMBER.fullmatch(value)):
        raise BadInput(f"the label {shown(value)} is not one class or number; {_SEVERAL}")
    number = float(value)
    if not math.isfinite(number):
        raise BadInput(f"the label {shown(value)} is not a finite number; correct it")
    return int(number) if number.is_integer() else number


def find_classes(
    answers: Iterable[tuple[str, Any]],
    config: ModelConfig,
    stored_names: Sequence[str],
    wants_scores: bool,
    given: int | None,
    are_tags: bool,
) -> Classes:
    """The classes among the samples' labels, or lists of tags, each given after its place.

    Where the number of classes that the user has `given` is that of the labels, doubtful ones are meant as classes too.
    """
    places = _distinct(((place, tag) for place, tags in answers for tag in tags) if are_tags else answers)
    if stored_names and not wants_scores and all(isinstance(label, int) for label in places):
        for label, place in places.items():
            if not 0 <= int(label) < len(stored_names):
                raise BadInput(f"{place}: the label {label} means no class; give data that is labelled")
        if not set(stored_names) <= set(config.label2id or ()):
            return Classes(len(stored_names), tuple(stored_names))
        return _of_config(config).with_stored_names(stored_names)
    words = [label for label in places if isinstance(label, str)]
    # A search stores its mapping in the config, so that data with only some of the classes keeps their numbers.
    if places and not wants_scores and set(places) <= set((of_config := _of_config(config)).numbers or ()):
        return of_config
    if words:
        _refuse_unclear(words, places, wants_scores)
    elif wants_scores or any(isinstance(label, float) for label in places):
        return Classes(1, are_scores=True)
    numbers = [] if words else sorted(map(int, places)) or [0]
    if numbers and numbers[0] >= 0 and numbers[-1] < config.num_labels:
        return Classes(max(numbers[-1] + 1, 2))
    doubt = next(_doubtful_words(words, are_tags) if words else _doubtful_numbers(numbers), None)
    if doubt and given != len(places):
        label, problem = doubt
        raise BadInput(
            f"{places[label]}: the label {shown(label)} {problem}. "
            f"If each of the {len(places)} labels is a class, search with --set num_labels={len(places)}"
        )
    if words:
        return _in_order(sorted(places, key=str))
    if numbers[0] == 0 and not doubt and numbers[-1] < min(_MOST_GAP * len(numbers), MOST_CLASSES):
        return Classes(numbers[-1] + 1)
    return _in_order(numbers)


def _doubtful_numbers(numbers: Sequence[int]) -> Iterator[tuple[Label, str]]:
    """Each that is more likely a mistake than a class, with why. The numbers are in order."""
    if len(numbers) > 1 and numbers[0] < 0 <= numbers[1] and list(numbers) != [-1, 1]:
        yield numbers[0], "often marks a row with no label; label or remove such rows"
    for below, number in pairwise(numbers[1:]):
        if number - below > _MOST_GAP * (below - numbers[0] + 1):
            yield number, f"is far from the others, {numbers[0]} to {below}; correct or remove it"


def _doubtful_words(words: Sequence[str], are_tags: bool) -> Iterator[tuple[Label, str]]:
    known, combinations = set(words), set[frozenset[str]]()
    # Punctuation is a tag of its own, and may be the classes, as with + and -.
    has_names = not are_tags and sum(any(map(str.isalnum, word)) for word in words) > 1
    for word in words:
        if _MISSING.fullmatch(word) or (has_names and not word.strip("?.-–—")):
            yield word, "stands for a missing value; label or remove such rows"
        parts = frozenset(_SEPARATOR.split(word))
        if len(parts) > 1 and not are_tags and (parts & known or parts in combinations):
            yield word, f"joins several labels; {_SEVERAL}"
        combinations.add(parts)


def _of_config(config: ModelConfig) -> Classes:
    numbers = {as_label(name): int(number) for name, number in (config.label2id or {}).items() if name}
    names = {number: str(name) for name, number in (config.label2id or {}).items()}
    return Classes(config.num_labels, tuple(names.get(at, "") for at in range(config.num_labels)), numbers)


def _in_order(labels: Sequence[Label]) -> Classes:
    # At least two, since transformers takes a head with one output for regression.
    numbers = {label: number for number, label in enumerate(labels)}
    return Classes(max(len(labels), 2), tuple(map(str, labels)), numbers)


def _distinct(values: Iterable[tuple[str, object]]) -> dict[Label, str]:
    """Each label with the place where it first is. One fraction stands for all scores."""
    places: dict[Label, str] = {}
    has_fraction = False
    for place, value in values:
        with located(place):
            label = as_label(value)
        if label != IGNORED and not (has_fraction and not isinstance(label, str)):
            places.setdefault(label, place)
        has_fraction |= isinstance(label, float)
        if len(places) > MOST_CLASSES:
            raise BadInput(f"{place}: there are over {MOST_CLASSES} different labels; check the column")
    return places


def _refuse_unclear(words: Sequence[str], places: Mapping[Label, str], wants_scores: bool) -> None:
    """Stop at labels that would silently become classes of their own."""
    is_lone_word = len(words) == 1 and len(places) > 2
    has_numbers = len(places) > len(words)
    has_scores = (wants_scores and has_numbers) or any(isinstance(label, float) for label in places)
    spellings: dict[str, str] = {}
    for word in words:
        start = f"{places[word]}: the label {word!r}"
        if _LOCAL_NUMBER.fullmatch(word):
            raise BadInput(f"{start} is unclear; write a number as in 1234.5")
        if is_lone_word or has_scores:
            raise BadInput(f"{start} is a word among numbers; correct or remove it")
        other = spellings.setdefault(word.casefold().removesuffix("."), word)
        if other != word and len(word) > 1:
            raise BadInput(f"{start} is also written {other!r}; use one spelling")
