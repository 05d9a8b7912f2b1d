"""Why a recipe takes the memory that it does, and what would change that, in sentences."""

from collections.abc import Sequence

from autofit.hardware.budget import Budget
from autofit.phrases import KIND_NAMES, pace, signed
from autofit.result import Candidate, Effect, load_ratio
from autofit.sizes import GIB, format_size

# A change helps if it frees this share of the tensors, and comes nearer if it frees this share of what is short.
HELPS, NEARER = 0.15, 0.05
MOST_NAMED = 3
_STATE = ("weights", "gradients", "optimizer")


def why(
    budget: Budget,
    candidate: Candidate,
    changes: list[Effect],
    causes: Sequence[str] = (),
    *,
    trains_few: bool = False,
) -> list[str]:
    """What would make it fit, if it does not. Then what takes the memory, any `causes` of waste, and what would take less."""
    total = sum(candidate.breakdown.values())
    if not total:
        return []
    sentences = [_dominant(budget, candidate, total, trains_few and not causes)]
    is_short_of_ram = budget.on_gpu and candidate.outcome == "host_oom"
    if is_short_of_ram:
        sentences = [_about_ram(candidate)]
    elif budget.on_gpu and candidate.ram_breakdown.get("optimizer", 0) > total / 4:
        sentences.append(_about_ram(candidate))
    sentences += causes
    if candidate.ran_out and any(effect.after for effect in changes):
        return [_remedy(budget, candidate, changes), *sentences]
    helping = [
        _named(effect, effect.label, False) for effect in changes if effect.memory_bytes <= -HELPS * total
    ]
    return [*sentences, f"Would help: {', '.join(helping[:MOST_NAMED])}."] if helping else sentences


def _named(effect: Effect, name: str, of_ram: bool) -> str:
    """With the figure that an estimate prints for it, where there is one."""
    if (after := effect.after) is None:
        size = signed(effect.memory_bytes)
    elif of_ram or after.vram_bytes is None:
        size = f"{format_size(after.ram_bytes or 0)} RAM"
    else:
        size = f"{format_size(after.vram_bytes)} VRAM"
    if after and after.vram_bytes and not of_ram and effect.ram_bytes > GIB:
        size += f", {format_size(after.ram_bytes or 0)} RAM"
    brought = f", which brings {' and '.join(effect.brings)}" if effect.brings else ""
    return f"{name}{brought} ({size}, {pace(effect.speed_ratio)})"


def _remedy(budget: Budget, candidate: Candidate, changes: list[Effect]) -> str:
    of_ram = candidate.outcome == "host_oom"
    if fitting := [_named(effect, effect.flags, of_ram) for effect in changes if effect.fits]:
        return f"It fits with {', or with '.join(fitting[:MOST_NAMED])}."
    most = (1 - NEARER) * load_ratio(candidate, budget)
    nearer = [effect for effect in changes if effect.after and load_ratio(effect.after, budget) <= most]
    nearest = ", ".join(_named(effect, effect.flags, of_ram) for effect in nearer[:MOST_NAMED])
    return f"No single change makes it fit.{f' Nearest: {nearest}.' if nearer else ''}"


def _dominant(budget: Budget, candidate: Candidate, total: int, trains_few: bool) -> str:
    breakdown = candidate.breakdown
    limit = budget.vram_limit_bytes if budget.on_gpu else budget.ram_limit_bytes
    state = sum(breakdown.get(kind, 0) for kind in _STATE)
    # At the peak some gradients may not exist yet. In the optimizer's step they all do.
    whole_state = max(state, candidate.state_bytes or 0)
    if limit is not None and whole_state > limit:
        return f"Weights, gradients and optimizer state alone take {format_size(whole_state)}, so no batch size can help."
    phases = {"evaluation": "evaluation", "load": "loading", "save": "saving"}
    where = (
        f"The peak is in {phases[candidate.peak_phase]}, not in training. "
        if candidate.peak_phase in phases
        else ""
    )
    kind = max(breakdown, key=breakdown.__getitem__)
    if kind == "other":
        sizes = f"{format_size(breakdown[kind])} of {format_size(total)}"
        return f"{where}The largest part is in tensors that are neither weights nor activations: {sizes}."
    if kind in ("evaluation", "loading", "saving"):
        return f"{where}It adds {format_size(breakdown[kind])} to what the model holds."
    if kind in _STATE and state > breakdown[kind] * 1.1:
        verb = "dominate" if 2 * state > total else "are the largest part"
        return f"{where}Weights, gradients and optimizer state {verb}: {format_size(state)} of {format_size(total)}."
    sentence = f"{where}The largest part is the {KIND_NAMES.get(kind, kind)}: {format_size(breakdown[kind])} of {format_size(total)}."
    if kind == "activations" and trains_few and not where:
        sentence += " Few weights train, but their gradients cross every layer, so the activations are kept all the same."
    return sentence


def _about_ram(candidate: Candidate) -> str:
    parts = sorted(candidate.ram_breakdown.items(), key=lambda item: -item[1])[:MOST_NAMED]
    sentence = f"RAM goes to {', '.join(f'{KIND_NAMES.get(kind, kind)} ({format_size(size)})' for kind, size in parts)}."
    if buckets := candidate.breakdown.get("buckets"):
        in_ram = candidate.ram_breakdown.get("buckets")
        sentence += f" The buckets take {format_size(buckets)} of VRAM and {format_size(in_ram) if in_ram else 'no'} RAM."
    return sentence
