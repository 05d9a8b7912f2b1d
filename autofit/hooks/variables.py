"""Keep a command on the cards that it was given, and keep it from changing other variables that autofit sets."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from autofit.hooks.startup import environment as startup_environment
from autofit.hooks.startup import when_imported
from autofit.hooks.upstream import wrap

VISIBLE = "CUDA_VISIBLE_DEVICES"
_HELD = "AUTOFIT_VARIABLES"


def environment(held: Mapping[str, str], base: Mapping[str, str]) -> dict[str, str]:
    """Sets these variables, and has each Python below set them again."""
    return {**held, _HELD: json.dumps(held), **startup_environment(f"{__name__}:install", base=base)}


def install() -> None:
    held = json.loads(os.environ[_HELD])

    def corrected(name: str, asked: str | None) -> Any:
        if name == VISIBLE and name in held:
            return cards_for(list(filter(None, held[name].split(","))), asked)
        return held.get(name, asked)

    def restore(_: object = None) -> None:
        os.environ.update({name: corrected(name, os.environ.get(name)) for name in held})

    wrap("os:_Environ.__setitem__", lambda put, env, name, value: put(env, name, corrected(name, value)))
    restore()  # A wrapper may have set them.
    when_imported("torch", restore)  # The script may have deleted them.


def cards_for(cards: Sequence[str], asked: str | None) -> str:
    """A launcher may give each rank one of the cards, and a helper may hide them all."""
    if asked is not None and asked.strip() in ("", "-1"):
        return asked
    entries = [entry.strip() for entry in (asked or "").split(",") if entry.strip()]
    if entries and set(entries) <= set(cards):
        return ",".join(entries)
    if len(entries) == 1 and entries[0].isdecimal() and cards:
        return cards[int(entries[0]) % len(cards)]
    return ",".join(cards)
