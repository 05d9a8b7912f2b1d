"""Turns the labels in the data into the numbers that a head predicts."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from autofit.data.table import as_text, is_blank, listed, shown
from autofit.errors import BadInput

Label = str | int | float

# The label that the loss skips.
IGNORED = -100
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
        if label == IGNORED and not self.are_scores:
            return IGNORED
        if (
            self.numbers is None
            and not isinstance(label, str)
            and (self.are_scores or label in range(self.count))
        ):
            return float(label) if self.are_scores else label
        numbers = (
            {as_label(name): at for at, name in enumerate(self.names)}
            if self.numbers is None
            else self.numbers
        )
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
        if not set(stored_names) <= set(config.label2id or ()):
            return Classes(len(stored_names), tuple(stored_names))
        return _of_config(config).with_stored_names(stored_names)
    words = [label for label in places if isinstance(label, str)]
    # A search stores its mapping in the config, so that data with only some of the classes keeps their numbers.
    if places and not wants_scores and set(places) <= set((of_config := _of_config(config)).numbers or ()):
        return of_config
    if words:
        _refuse_unclear(words, places)
        return _in_order(sorted(places, key=str))
    if wants_scores or any(isinstance(label, float) for label in places):
        return Classes(1, are_scores=True)
    numbers = sorted(map(int, places)) or [0]
    if numbers[0] == 0 or (numbers[0] > 0 and numbers[-1] < config.num_labels):
        return Classes(max(numbers[-1] + 1, 2))
    return _in_order(numbers)


def _of_config(config: Any) -> Classes:
    numbers = {as_label(name): int(number) for name, number in (config.label2id or {}).items() if name}
    names = {number: str(name) for name, number in (config.label2id or {}).items()}
    return Classes(config.num_labels, tuple(names.get(at, "") for at in range(config.num_labels)), numbers)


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
