"""The lines that hold a command's memory, and the one to change where it grows."""

import linecache
import os
from pathlib import Path

from autofit.facts import Holder
from autofit.result import Candidate
from autofit.secrets import hide_secrets

FEW = 3
_LEAST_SHARE, _LONGEST_SOURCE = 0.02, 36


def worth_showing(candidate: Candidate, most: int | None = None) -> list[Holder]:
    return [one for one in candidate.holders if one.bytes >= _LEAST_SHARE * (candidate.allocated_bytes or 0)][
        :most
    ]


def place(holder: Holder) -> str:
    if holder.file.startswith("<"):
        return f"line {holder.line} of a cell"
    file = Path(holder.file)
    return f"{os.path.relpath(file) if file.is_relative_to(Path.cwd()) else file.name}:{holder.line}"


def source(holder: Holder) -> str:
    """A stored result may be someone else's, so only a Python file is read."""
    text = linecache.getline(holder.file, holder.line).strip() if holder.file.endswith(".py") else ""
    text = hide_secrets(text, ())
    return text if len(text) <= _LONGEST_SOURCE else text[: _LONGEST_SOURCE - 1] + "…"


def growth_words(candidate: Candidate) -> str | None:
    if candidate.growth is None:
        return None
    text = f"Its memory grows {candidate.growth}"
    if candidate.full_at_step:
        text += f"; {'the card' if candidate.vram_bytes else 'the RAM'} is full at step {candidate.full_at_step:,}"
    grower = next((one for one in candidate.holders if one.grows), None)
    if grower is None or candidate.fits:
        return f"{text}." + (" The figures include that for the whole run." if candidate.fits else "")
    is_evaluation = "evaluation" in candidate.growth
    cure = "Run the evaluation under torch.no_grad(), and keep" if is_evaluation else "Keep"
    return f"{text}. What {place(grower)} makes is never freed. {cure} only numbers, with .item(), or move it to RAM."
