"""Keep a command on the cards that it was given, whichever it asks for.

It runs in the user's environment, so it needs only the standard library and Python 3.9.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from autofit.process.startup import when_imported
from autofit.process.upstream import wrap

VISIBLE = "CUDA_VISIBLE_DEVICES"
# The cards, as VISIBLE names them.
CARDS = "AUTOFIT_CARDS"


def hold(name: str, corrected: Callable[[str | None], str]) -> None:
    """Correct a variable now, since a wrapper may have set it, and whenever this process sets it."""

    def set_item(original: Any, environ: Any, key: str, value: str) -> None:
        original(environ, key, corrected(value) if key == name else value)

    wrap("os:_Environ.__setitem__", set_item)
    os.environ[name] = corrected(os.environ.get(name))


def hold_cards() -> None:
    corrected = partial(cards_for, list(filter(None, os.environ[CARDS].split(","))))
    hold(VISIBLE, corrected)
    when_imported("torch", lambda _: os.environ.setdefault(VISIBLE, corrected(None)))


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
