"""Why a recipe takes the memory that it does, and what would change that. All of it comes from dry runs."""

import numpy as np

from autofit.dryrun.predictor import Request
from autofit.dryrun.trace import WINDOWS
from autofit.job import as_flag
from autofit.plugin import Recipe, When
from autofit.process.pool import Failure
from autofit.result import Candidate, Effect
from autofit.search.case import Case
from autofit.search.given import BOUND_TO_DEEPSPEED
from autofit.search.space import ACCUM, BATCH, METHOD
from autofit.sizes import format_size

# A change helps if it frees this share of the tensors.
HELPS = 0.15
MOST_NAMED = 3
_STATE = ("weights", "gradients", "optimizer")
KIND_NAMES = {
    "optimizer": "optimizer state",
    "weight_copies": "cast weights",
    "gathered_weights": "gathered weights",
    "zero_buffers": "ZeRO buffers",
    "pinning": "pinning overhead",
}


def neighbours(case: Case, recipe: Recipe) -> list[tuple[str, Recipe]]:
    """The recipes that are one usual option away, each with that option's name."""
    space, found = case.space, []
    recipe = {key: value for key, value in recipe.items() if key != ACCUM}
    on_deepspeed_file = space.given is not None and space.given.setup.deepspeed is not None
    for key, offered in space.offered.items():
        plain = next(iter(offered))
        for value, choice in offered.items():
            if value == recipe[key] or choice.strategy is None or key == BATCH:
                continue
            # Going back to the plain choice shows what an option is saving.
            usual = value == plain or choice.strategy.when(choice.option, recipe) <= When.MEMORY_BINDS
            # A method that is asked for by name is compared with its kin.
            kin = key == METHOD and offered[recipe[key]].option.when == When.ON_REQUEST
            changed = {**recipe, key: value}
            if not (usual or kin) or space.conflict(changed):
                continue
            if space.given and space.given.recipe.get(key, plain) != plain and key == METHOD:
                continue
            if on_deepspeed_file and key in BOUND_TO_DEEPSPEED:
                continue
            found.append((choice.option.label or f"without {offered[recipe[key]].option.label}", changed))
    return found


def effect_requests(case: Case, recipe: Recipe) -> list[Request]:
    """Sketches of the recipe and of its neighbours, at its batch size and at 1."""
    setup = case.space.setup(recipe)
    batches = [(setup.batch_size, setup.grad_accum), (1, setup.batch_size * setup.grad_accum)]
    predictor, facts = case.subject.predictor, case.description.facts
    setups = [setup, *(case.space.setup(changed) for _, changed in neighbours(case, recipe))]
    return [predictor.sketch_request(case.workload, setup, case.budget, facts, batches) for setup in setups]


def effects(case: Case, recipe: Recipe) -> list[Effect]:
    """Largest saving first."""
    own, *others = case.subject.predictor.run(effect_requests(case, recipe))
    if isinstance(own, Failure):
        return []

    def effect(label: str, flags: str, sketch: list[list[float]], column: int) -> Effect:
        new, old = np.array(sketch)[:, column], np.array(own)[:, 0]
        vram, ram = (
            int(new[side].max() - old[side].max()) for side in (slice(len(WINDOWS)), slice(len(WINDOWS), -1))
        )
        memory = vram if case.budget.card else ram // case.budget.gpus
        return Effect(
            label=label, flags=flags, memory_bytes=memory, ram_bytes=ram, speed_ratio=old[-1] / new[-1]
        )

    found = []
    if int(recipe[BATCH]) > 1:
        setup = case.space.setup(recipe)
        total = setup.batch_size * setup.grad_accum * case.budget.world_size
        found.append(effect("micro-batch 1", f"{as_flag(BATCH, 1)} --effective-batch {total}", own, 1))
    for (label, changed), sketch in zip(neighbours(case, recipe), others, strict=True):
        if not isinstance(sketch, Failure):
            flags = " ".join(as_flag(key, value) for key, value in changed.items() if value != recipe[key])
            found.append(effect(label, flags, sketch, 0))
    return sorted(found, key=lambda effect: effect.memory_bytes)


def signed(size_bytes: int) -> str:
    return ("−" if size_bytes < 0 else "+") + format_size(abs(size_bytes))


def pace(speed_ratio: float) -> str:
    if abs(speed_ratio - 1) < 0.03:
        return "no faster"
    return f"{speed_ratio - 1:.0%} faster" if speed_ratio > 1 else f"{1 - speed_ratio:.0%} slower"


def why(case: Case, candidate: Candidate, changes: list[Effect]) -> list[str]:
    """What dominates, then what would and would not help."""
    total = sum(candidate.breakdown.values())
    if not total:
        return []
    sentences = [_dominant(case, candidate, total)]
    if case.budget.card and (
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


def _dominant(case: Case, candidate: Candidate, total: int) -> str:
    breakdown, budget = candidate.breakdown, case.budget
    limit = budget.vram_limit_bytes if budget.card else budget.ram_limit_bytes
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
