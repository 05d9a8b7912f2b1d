"""Turns the labels in the data into the numbers that a head predicts."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autofit.data.table import is_blank, shown
from autofit.errors import BadInput
from autofit.programs.tasks.tokens import IGNORED

Label = str | int | float

_MOST_CLASSES = 100_000
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_LOCAL_NUMBER = re.compile(r"[+-]?\d[\d.]*,[\d,.]*\d|[+-]?[\d.,]+ ?%")


@dataclass(frozen=True)
class Classes:
    # The outputs that a head needs: 1 for scores.
    count: int
    # The name of each class by its number. Empty where the data has only numbers.
    names: tuple[str, ...] = ()
    # None where the labels are used as they are.
    numbers: Mapping[Label, int] | None = None
    are_scores: bool = False

    def number(self, value: Any) -> int | float:
        label = as_label(value)
        if self.are_scores:
            return float(label)
        return int(label) if self.numbers is None or label == IGNORED else self.numbers[label]


def as_label(value: Any) -> Label:
    """One form for each label, so that 1, 1.0 and a CSV's "1" are the same class."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if is_blank(value):
        raise BadInput("the label is empty; fill it in, or remove the row")
    if isinstance(value, str):
        value = unicodedata.normalize("NFKC", value).strip()
        if value.casefold() in ("true", "false"):
            return int(value.casefold() == "true")
        if not _NUMBER.fullmatch(value):
            return str(value)
    elif not isinstance(value, int | float):
        raise BadInput(
            f"the label {shown(value)} is not one class or number; for several labels a sample, "
            "give encoded data whose labels are lists of 0.0 and 1.0"
        )
    number = float(value)
    if not math.isfinite(number):
        raise BadInput(f"the label {shown(value)} is not a finite number; correct it")
    return int(number) if number.is_integer() else number


def find_classes(
    values: Iterable[tuple[str, Any]], config: Any, stored_names: Sequence[str], wants_scores: bool
) -> Classes:
    """The classes among labels, each given after its place."""
    places = _distinct(values)
    if stored_names and not wants_scores and all(isinstance(label, int) for label in places):
        for label, place in places.items():
            if not 0 <= int(label) < len(stored_names):
                raise BadInput(f"{place}: the label {label} means no class; give data that is labelled")
        return Classes(len(stored_names), tuple(stored_names))
    known = {as_label(name): int(number) for name, number in (config.label2id or {}).items() if name}
    words = [label for label in places if isinstance(label, str)]
    if words and all(label in known for label in places):
        names = tuple(str(name) for _, name in sorted(config.id2label.items()))
        return Classes(config.num_labels, names, known)
    if words:
        _refuse_unclear(words, places)
        return _in_order(sorted(places, key=str))
    if wants_scores or any(isinstance(label, float) for label in places):
        return Classes(1, are_scores=True)
    numbers = sorted(map(int, places)) or [0]
    if numbers[0] == 0 or (numbers[0] > 0 and numbers[-1] < config.num_labels):
        return Classes(max(numbers[-1] + 1, 2))
    return _in_order(numbers)


def _in_order(labels: Sequence[Label]) -> Classes:
    # At least two, since transformers takes a head with one output for regression.
    numbers = {label: number for number, label in enumerate(labels)}
    return Classes(max(len(labels), 2), tuple(map(str, labels)), numbers)


def _distinct(values: Iterable[tuple[str, Any]]) -> dict[Label, str]:
    """Each label with the place where it first is. One fraction stands for all scores."""
    places: dict[Label, str] = {}
    has_fraction = False
    for place, value in values:
        try:
            label = as_label(value)
        except BadInput as error:
            raise BadInput(f"{place}: {error}") from None
        if label != IGNORED and not (has_fraction and not isinstance(label, str)):
            places.setdefault(label, place)
        has_fraction |= isinstance(label, float)
        if len(places) > _MOST_CLASSES:
            raise BadInput(f"{place}: there are over {_MOST_CLASSES} different labels; check the column")
    return places


def _refuse_unclear(words: Sequence[str], places: Mapping[Label, str]) -> None:
    """Stop at labels that would silently become classes of their own."""
    is_lone_word = len(words) == 1 and len(places) > 2
    has_scores = any(isinstance(label, float) for label in places)
    spellings: dict[str, str] = {}
    for word in words:
        if _LOCAL_NUMBER.fullmatch(word):
            raise BadInput(f"{places[word]}: the label {word!r} is unclear; write a number as in 1234.5")
        if is_lone_word or has_scores:
            raise BadInput(
                f"{places[word]}: the label {word!r} is a word among numbers; correct or remove it"
            )
        other = spellings.setdefault(word.casefold().removesuffix("."), word)
        if other != word and len(word) > 1:
            raise BadInput(f"{places[word]}: the label {word!r} is also written {other!r}; use one spelling")
