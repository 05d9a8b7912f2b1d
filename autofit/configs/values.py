"""The keys in a user's config files, each traced to its file and checked as it is taken."""

import difflib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import translate
from functools import lru_cache
from typing import Any, TypeVar

from autofit.configs.read import Reader
from autofit.errors import BadInput

T = TypeVar("T")
UNKNOWN = "not known to autofit, or not run from a file"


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
    return f"{UNKNOWN}{f' (did you mean {near[0]}?)' if near else ''}"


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
                both = f"{shown(first)} in {first_source} and {shown(value)} in {source}"
                raise BadInput(f"{key} is {both}; keep one")
        return result

    def take_each(self, readers: Mapping[str, Reader], names: Mapping[str, str] = {}) -> dict[str, Any]:
        """With `names`, only those keys, each from under a framework's name for it."""
        values = {key: self.take(readers[key], names.get(key, key)) for key in names or readers}
        return {key: value for key, value in values.items() if value is not None}

    def take_matching(self, keys: re.Pattern[str]) -> list[str]:
        """Takes these keys, and returns those of them that ask for something."""
        taken = {key: self.given.pop(key) for key in list(self.given) if keys.match(key)}
        return [key for key, given in taken.items() if any(is_on(value) for value, _ in given)]

    def refuse_the_rest(self) -> None:
        for key in self.take_matching(re.compile("")):
            self.unsupported[key] = unknown_key(key, self._asked)
