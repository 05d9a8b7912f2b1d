"""Carry what a command's shortened run has shown to the run's real length, and say how far the verdict holds."""

from autofit.hardware.budget import Budget
from autofit.inject.events import Held, Outlook
from autofit.result import Candidate, Usage
from autofit.trial.watch import Record


def with_growth(phases: dict[str, Usage], outlook: Outlook | None) -> dict[str, Usage]:
    """What the steps keep is there in every phase but the first."""
    if outlook is None:
        return phases
    grown = {}
    for name, usage in phases.items():
        more = 0 if name == "load" else outlook.unseen_bytes
        more += outlook.unseen_evaluation_bytes if name == "evaluation" else 0
        more_ram = more if usage.vram_bytes is None else 0 if name == "load" else outlook.unseen_ram_bytes
        grown[name] = Usage(
            vram_bytes=usage.vram_bytes and usage.vram_bytes + more,
            allocated_bytes=usage.allocated_bytes and usage.allocated_bytes + more,
            ram_bytes=usage.ram_bytes and usage.ram_bytes + more_ram,
        )
    return grown


def with_outlook(candidate: Candidate, record: Record, budget: Budget) -> Candidate:
    held, outlook = record.of(Held, record.fullest_rank), record.outlook
    candidate = candidate.replace(holders=list(held[-1].holders) if held else [])
    if outlook is None:
        return candidate
    full_at_step, each = None, outlook.growth_bytes_per_step
    training, room = (
        candidate.phases.get("training"),
        budget.vram_bytes if budget.on_gpu else budget.ram_bytes,
    )
    if each and room and training and (peak := training.vram_bytes or training.ram_bytes or 0) > room:
        full_at_step = max(outlook.grown_steps + (room - peak + outlook.unseen_bytes) // each + 1, 1)
    return candidate.replace(
        reach=_reach(outlook, candidate.ran_on == "virtual-gpu"),
        ran_to_end=outlook.ran_to_end,
        total_steps=outlook.total_steps,
        growth=outlook.growth,
        growth_bytes_per_step=each,
        full_at_step=full_at_step,
    )


def _reach(outlook: Outlook, is_virtual: bool) -> str:
    if outlook.ran_to_end and outlook.covers_all:
        words = "to the end of the script"
    else:
        words = f"as far as step {outlook.steps:,}"
        words += f" of {outlook.total_steps:,}" if (outlook.total_steps or 0) > outlook.steps else ""
    if is_virtual and outlook.on_values:
        words += f", though at {outlook.on_values[0]} it branches on values that a virtual GPU lacks"
    elif is_virtual and outlook.guesses_sizes:
        words += ", though some of its sizes depend on values that a virtual GPU lacks"
    return words


def notes_of(record: Record) -> list[str]:
    if (outlook := record.outlook) is None:
        return []
    notes = []
    if record.ending.outcome in ("crashed", "timeout"):
        notes.append(
            f"It failed after the trial had shortened its run ({record.ending.reason}), so the rest is not counted."
        )
    elif outlook.ran_to_end and outlook.steps < (outlook.total_steps or 0):
        notes.append(
            f"The trial ran {outlook.steps:,} of its {outlook.total_steps:,} steps; --whole runs them all."
        )
    if outlook.on_values:
        notes.append(
            f"The trial took the branch at {' and at '.join(outlook.on_values)}, whatever the results were."
        )
    return notes
