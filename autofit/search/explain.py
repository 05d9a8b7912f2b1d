"""Why a recipe takes the memory that it does, and what would change that. All of it comes from dry runs."""

import numpy as np

from autofit.hardware.budget import Budget
from autofit.job import as_flag
from autofit.phrases import KIND_NAMES, pace, signed
from autofit.plugin import Recipe, When
from autofit.predict.predictor import Request
from autofit.predict.timing import Floats
from autofit.process.pool import Failure
from autofit.result import Candidate, Effect
from autofit.search.planner import peaks
from autofit.search.resolved import ResolvedJob
from autofit.search.space import ACCUM, BATCH, METHOD
from autofit.sizes import format_size

# A change helps if it frees this share of the tensors.
HELPS = 0.15
MOST_NAMED = 3
_STATE = ("weights", "gradients", "optimizer")


def neighbours(resolved: ResolvedJob, recipe: Recipe, *, methods: bool) -> list[tuple[str, Recipe]]:
    """The recipes that are one usual option away, each with that option's name."""
    space, found = resolved.space, list[tuple[str, Recipe]]()
    recipe = {key: value for key, value in recipe.items() if key != ACCUM}
    for key in [key for key in space.offered if key != BATCH and (methods or key != METHOD)]:
        offered = space.offered[key]
        now = offered[recipe[key]].option
        for value, choice in offered.items():
            changed = {**recipe, key: value}
            if value == recipe[key] or choice.strategy is None or space.conflict(changed):
                continue
            # The plain choice shows what an option is saving, and a rare method is compared with its kin.
            is_plain, is_kin = value == next(iter(offered)), key == METHOD and now.when == When.ON_REQUEST
            if is_plain or is_kin or choice.strategy.when(choice.option, changed) <= When.MEMORY_BINDS:
                found.append((choice.option.label or f"without {now.label}", changed))
    return found


def _batches(resolved: ResolvedJob, recipe: Recipe) -> list[tuple[int, int]]:
    """The search's own list where it has the recipe's batch and a batch of 1, so that its estimates serve."""
    setup, searched = resolved.space.setup(recipe), resolved.space.batches()
    wanted = [(1, setup.batch_size * setup.grad_accum), (setup.batch_size, setup.grad_accum)]
    return searched if set(wanted) <= set(searched) else wanted


def effect_requests(resolved: ResolvedJob, recipe: Recipe, *, methods: bool = True) -> list[Request]:
    """Coarse estimates of the recipe and of its neighbours."""
    recipes = [recipe, *(changed for _, changed in neighbours(resolved, recipe, methods=methods))]
    batches = _batches(resolved, recipe)
    return [resolved.coarse_request(recipe, batches) for recipe in recipes]


def effects(resolved: ResolvedJob, recipe: Recipe, *, methods: bool = True) -> list[Effect]:
    """Largest saving first."""
    own, *others = resolved.session.predictor.run(effect_requests(resolved, recipe, methods=methods))
    if isinstance(own, Failure):
        return []
    batches = _batches(resolved, recipe)
    column = [size for size, _ in batches].index(int(recipe[BATCH]))
    old = np.array(own)[:, column]

    def effect(label: str, flags: str, new: Floats) -> Effect:
        vram, ram = map(int, peaks(new) - peaks(old))
        memory = vram if resolved.budget.on_gpu else ram // resolved.budget.gpus
        return Effect(
            label=label, flags=flags, memory_bytes=memory, ram_bytes=ram, speed_ratio=old[-1] / new[-1]
        )

    found = []
    if column > 0:
        flags = f"{as_flag(BATCH, 1)} --effective-batch {batches[0][1] * resolved.budget.world_size}"
        found.append(effect("micro-batch 1", flags, np.array(own)[:, 0]))
    for (label, changed), estimate in zip(neighbours(resolved, recipe, methods=methods), others, strict=True):
        if not isinstance(estimate, Failure):
            flags = " ".join(as_flag(key, value) for key, value in changed.items() if value != recipe[key])
            found.append(effect(label, flags, np.array(estimate)[:, column]))
    return sorted(found, key=lambda effect: effect.memory_bytes)


def why(budget: Budget, candidate: Candidate, changes: list[Effect]) -> list[str]:
    """What dominates, then what would and would not help."""
    total = sum(candidate.breakdown.values())
    if not total:
        return []
    sentences = [_dominant(budget, candidate, total)]
    if budget.on_gpu and (
        candidate.outcome == "host_oom" or candidate.ram_breakdown.get("optimizer", 0) > total / 4
    ):
        sentences.append(_about_ram(candidate, changes))
    helping = [effect for effect in changes if effect.memory_bytes <= -HELPS * total]
    futile = [
        effect for effect in changes if effect not in helping and not effect.label.startswith("without")
    ]
    futile = [effect for effect in futile if effect.memory_bytes < HELPS * total]
    parts = []
    if helping:
        named = [
            f"{effect.label} ({signed(effect.memory_bytes)}, {pace(effect.speed_ratio)})"
            for effect in helping
        ]
        parts.append(f"Would help: {', '.join(named[:MOST_NAMED])}.")
    if futile:
        named = [f"{effect.label} ({signed(effect.memory_bytes)})" for effect in futile]
        parts.append(f"Would not: {', '.join(named[-MOST_NAMED:])}.")
    return sentences + [" ".join(parts)] * bool(parts)


def _dominant(budget: Budget, candidate: Candidate, total: int) -> str:
    breakdown = candidate.breakdown
    limit = budget.vram_limit_bytes if budget.on_gpu else budget.ram_limit_bytes
    state = sum(breakdown[kind] for kind in _STATE)
    # At the peak some gradients may not exist yet. In the optimizer's step they all do.
    whole_state = max(state, candidate.state_bytes or 0)
    if limit is not None and whole_state > limit:
        return f"Weights, gradients and optimizer state alone take {format_size(whole_state)}, so no batch size can help."
    kind = max(breakdown, key=breakdown.__getitem__)
    if kind in _STATE and state > breakdown[kind] * 1.1:
        return (
            f"Weights, gradients and optimizer state dominate: {format_size(state)} of {format_size(total)}."
        )
    sentence = f"The largest part is the {KIND_NAMES.get(kind, kind)}: {format_size(breakdown[kind])} of {format_size(total)}."
    if kind == "activations" and breakdown["optimizer"] < breakdown["weights"] / 4:
        sentence += " Few weights train, but their gradients cross every layer, so the activations are kept all the same."
    return sentence


def _about_ram(candidate: Candidate, changes: list[Effect]) -> str:
    parts = sorted(candidate.ram_breakdown.items(), key=lambda item: -item[1])[:MOST_NAMED]
    sentence = (
        "RAM goes to "
        + ", ".join(f"{KIND_NAMES.get(kind, kind)} ({format_size(size)})" for kind, size in parts)
        + "."
    )
    if buckets := candidate.breakdown.get("buckets"):
        in_ram = candidate.ram_breakdown.get("buckets")
        sentence += f" The buckets take {format_size(buckets)} of VRAM and {format_size(in_ram) if in_ram else 'no'} RAM."
    best = min(changes, key=lambda effect: effect.ram_bytes, default=None)
    if best is not None and best.ram_bytes < -0.05 * (candidate.ram_bytes or 0):
        sentence += f" {best.flags} frees {format_size(-best.ram_bytes)} of it."
    return sentence
