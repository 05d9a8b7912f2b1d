"""The constants that were measured of this machine's cards, kept for later predictions."""

import hashlib
import json
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from autofit.cache_folder import cache_folder, write_whole
from autofit.hardware.cards import Card, Measured
from autofit.hardware.machine import Machine


def _file(card: Card, machine: Machine) -> Path:
    """Another driver or torch has another context and other kernels. Machines may share a cache."""
    what = [
        card.name,
        card.memory_bytes,
        machine.cpu_name,
        machine.driver_version,
        metadata.version("torch"),
    ]
    return cache_folder("cards", room_bytes=0) / hashlib.sha256(json.dumps(what).encode()).hexdigest()[:32]


def keep(card: Card, machine: Machine, measured: Measured) -> None:
    write_whole(_file(card, machine), measured.model_dump_json().encode())


def as_measured(card: Card, machine: Machine) -> Card:
    with suppress(OSError, ValueError):
        measured = Measured.model_validate_json(_file(card, machine).read_bytes())
        return card.replace(measured=measured, context_bytes=measured.context_bytes or card.context_bytes)
    return card
