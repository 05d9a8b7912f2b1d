"""The values that a shell offers for a flag. Where there are none, it offers files."""

import re
from typing import get_args

from autofit.hardware.budget import Budget
from autofit.hardware.cards import all_cards
from autofit.job import PIN_FLAGS, Job
from autofit.plugin import Context
from autofit.registry import registry

_LINKS = ("nvlink", "pcie", "pcie3", "pcie4", "pcie5")


def completions(flag: str, typed: str, *, is_list: bool) -> list[str]:
    """Whole words that start with what is typed. In a comma list, the last value is completed."""
    if flag == "gpu":
        head, comma, last = typed.rpartition(",")
        return [f"{head}{comma}{card}" for card in _cards(last)]
    head, comma, _ = typed.rpartition(",") if is_list else ("", "", "")
    words = (f"{head}{comma}{value}" for value in _values(flag) if value not in head.split(","))
    return [word for word in words if word.startswith(typed)]


def _values(flag: str) -> list[str]:
    if flag in PIN_FLAGS or flag == "pin":
        context = Context(Job(model=""), Budget())
        strategies = [one for one in registry().strategies.values() if flag in (one.key, "pin")]
        choices = [(one.key, option.value) for one in strategies for option in one.options(context)]
        return [f"{key}={value}" if flag == "pin" else str(value) for key, value in choices]
    if flag in ("device", "prefer", "loss_on"):
        return list(get_args(Job.model_fields[flag].annotation))
    if flag == "task":
        from autofit.tasks import TASKS

        return list(TASKS)
    if flag == "emit":
        from autofit.configs.files import FRAMEWORKS

        return list(FRAMEWORKS)
    return list(_LINKS) if flag == "link" else []


def _cards(typed: str) -> list[str]:
    """Each card as one word, in the first of its spellings that starts like this: RTX-3090, rtx3090, 3090."""
    found = []
    for card in all_cards():
        names = (card.name, re.sub(r"^(Quadro )?[GR]TX ", "", card.name))
        spellings = [name.replace(" ", gap) for name in names for gap in ("-", "")]
        matches = (word for word in spellings if word.lower().startswith(typed.lower()))
        if word := next(matches, None):
            rest = word[len(typed) :]
            found.append(typed + (rest.lower() if typed.islower() else rest))
    return found
