"""The values in a user's config files, checked as they are read and traced to their file."""

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeVar

from autofit.errors import BadInput

T = TypeVar("T")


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


@dataclass
class Settings:
    """The flat keys of several files. Readers take theirs, so what is left is what nobody knows."""

    given: dict[str, list[tuple[Any, str]]] = field(default_factory=dict)
    unaccounted: list[str] = field(default_factory=list)

    def add(self, values: Mapping[str, Any], source: str) -> None:
        for key, value in values.items():
            self.given.setdefault(key, []).append((value, source))

    def take(self, read: Callable[[object], T], *keys: str) -> T | None:
        """The value under the first of these keys that is given. Files that give it must agree."""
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

    def take_each(self, readers: Mapping[str, Callable[[object], Any]]) -> dict[str, Any]:
        return {key: self.take(read, key) for key, read in readers.items() if key in self.given}

    def discard(self, *keys: str) -> None:
        for key in keys:
            self.given.pop(key, None)
