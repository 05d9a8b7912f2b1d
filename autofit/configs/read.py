"""Readers of one value. Each gives it in its type, or raises a ValueError that says what it must be."""

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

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


def each(reader: Reader, keys: str) -> dict[str, Reader]:
    return dict.fromkeys(keys.split(), reader)
