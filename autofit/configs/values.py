"""The values in a user's config files, checked as they are read and traced to their file."""

import difflib
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import translate
from functools import lru_cache
from typing import Any, TypeVar

from autofit.errors import BadInput

T = TypeVar("T")
# Gives a value in its type, or raises a ValueError that says what it must be.
Reader = Callable[[object], Any]


def number(value: object) -> float:
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if math.isfinite(float(value)) and float(value) >= 0:
                return float(value)
    raise ValueError("a number of 0 or more, such as 0.1 or 1e-4")


def whole(value: object) -> int:
    # "2.048" may be a thousands separator, so a fraction is refused rather than rounded.
    with suppress(ValueError):
        if number(value).is_integer():
            return value if isinstance(value, int) else int(number(value))
    raise ValueError("a whole number, such as 8 or 2e8")


def whole_or_number(value: object) -> float:
    return whole(value) if number(value).is_integer() else number(value)


def count(value: object) -> int:
    with suppress(ValueError):
        if whole(value) > 0:
            return whole(value)
    raise ValueError("a whole number above 0, such as 8")


def flag(value: object) -> bool:
    written = str(value).strip().lower()
    if written not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return written in ("true", "yes", "on", "1")


def word(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("a name")
    return value.strip().lower()


def identifier(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w+", value.strip(), re.ASCII):
        raise ValueError("a name of plain letters, digits and underscores")
    return value.strip()


def mapping(value: object) -> dict[str, Any]:
    if isinstance(value, str):
        # Trainer takes its dicts as JSON text too.
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, Mapping):
        raise ValueError("keys with values")
    return dict(value)


def as_given(value: object) -> Any:
    return value


def one_of(*names: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if str(value).strip().lower() not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return str(value).strip().lower()

    return read


def is_on(value: object) -> bool:
    """Whether a setting of any type asks for something."""
    if isinstance(value, Mapping) and "enabled" in value:
        return is_on(value["enabled"]) and value["enabled"] != "auto"
    return bool(value) and str(value).strip().lower() not in ("false", "no", "off", "none", "0")


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def checked(read: Callable[[object], T], value: object, key: str, source: str) -> T:
    try:
        return read(value)
    except ValueError as error:
        raise BadInput(f"{source}: {key} is {shown(value)}; it must be {error}") from None


def shown(value: object) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)[:80]


@lru_cache(maxsize=4096)
def key_name(written: str) -> str:
    """A key as the libraries spell it, from `--per-device-train-batch-size`, `Max Steps` or `maxSteps`."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", written.strip().lstrip("-"))
    return re.sub(r"[-\s]+", "_", words).lower()


def by_key_name(document: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The keys under their usual spelling, less those left empty."""
    values: dict[str, Any] = {}
    for written, given in document.items():
        value = given.value if isinstance(given, Enum) else given
        if value is None or (isinstance(value, str) and value.strip() in ("", "None", "null")):
            continue
        key = key_name(str(written))
        if key in values and values[key] != value:
            raise BadInput(f"{source}: {key} is given twice, with different values; keep one")
        values[key] = value
    return values


def patterns(text: str) -> re.Pattern[str]:
    """Matches the keys in this text, in which `*` stands for any letters."""
    return re.compile("|".join(map(translate, text.split())))


def unknown_key(key: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(key, sorted(known), n=1, cutoff=0.85)
    return f"not known to autofit, or not run from a file{f' (did you mean {near[0]}?)' if near else ''}"


@dataclass
class Settings:
    """The flat keys of several files. Readers take theirs, so what is left is what nobody has run."""

    given: dict[str, list[tuple[object, str]]] = field(default_factory=dict)
    # Key to why there can be no verdict with it.
    unsupported: dict[str, str] = field(default_factory=dict)
    # Keys that are not run and can only lower the activations or the logits, so that a fit holds with them.
    savings: list[str] = field(default_factory=list)
    # Key to what the figures assume about it, where only the user's script can tell.
    assumed: dict[str, str] = field(default_factory=dict)
    # Whether the user's script gathers predictions, as for compute_metrics.
    gathers_predictions: bool = False
    _asked: set[str] = field(default_factory=set)

    def add(self, values: Mapping[str, Any], source: str) -> None:
        for key, value in values.items():
            self.given.setdefault(key, []).append((value, source))

    def take(self, read: Callable[[object], T], *keys: str) -> T | None:
        """The value under the first of these keys that is given. Files that give it must agree."""
        self._asked.update(keys)
        taken = [(key, self.given.pop(key)) for key in keys if key in self.given]
        if not taken:
            return None
        key, ((first, first_source), *others) = taken[0]
        result = checked(read, first, key, first_source)
        for value, source in others:
            if checked(read, value, key, source) != result:
                raise BadInput(
                    f"{key} is {shown(first)} in {first_source} and {shown(value)} in {source}; keep one"
                )
        return result

    def take_each(self, readers: Mapping[str, Reader]) -> dict[str, Any]:
        values = {key: self.take(read, key) for key, read in readers.items()}
        return {key: value for key, value in values.items() if value is not None}

    def take_matching(self, keys: re.Pattern[str]) -> list[str]:
        """Takes these keys, and returns those of them that ask for something."""
        taken = {key: self.given.pop(key) for key in list(self.given) if keys.match(key)}
        return [key for key, given in taken.items() if any(is_on(value) for value, _ in given)]

    def refuse_the_rest(self) -> None:
        for key in self.take_matching(re.compile("")):
            self.unsupported[key] = unknown_key(key, self._asked)
