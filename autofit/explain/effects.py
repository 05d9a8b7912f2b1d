"""What single changes to a recipe do. Each is the estimate of the same job with the change's flags added."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from autofit.errors import BadInput
from autofit.job import Job, as_flag
from autofit.plugin import Option, Recipe, When
from autofit.result import Candidate, Effect, Usage, load_ratio
from autofit.search.program import ResolvedJob
from autofit.search.recipes import ACCUM, BATCH, METHOD, distance
from autofit.search.space import Space
from autofit.setup import Value

# A search's table already compares recipes, so its winner gets only as many changes as one round of estimates.
_FOR_A_WINNER = 2
# A command that runs out of memory is not shown a change that frees less than this share of it.
_LEAST_HELP = 0.01


@dataclass(frozen=True)
class Change:
    label: str
    key: str
    value: Value
    # Set where the flags have to say it, so that it stays what it was.
    effective_batch: int | None = None
    is_heavy: bool = False

    @property
    def flags(self) -> str:
        batch = f" --effective-batch {self.effective_batch}" if self.effective_batch else ""
        return as_flag(self.key, self.value) + batch


def of_estimate(resolved: ResolvedJob, base: Candidate, job: Job) -> list[Effect]:
    """`job` is as the user gave it. A change's flags may bring other choices along, as they would on their command line."""
    if not resolved.estimator.is_exact:
        return of_winner(resolved, base)
    cases = []
    for change in _changes(resolved, base):
        changed = job.pinned(**{change.key: change.value})
        with suppress(BadInput):  # Their own flags rule it out.
            other = resolved.program.settle(
                changed.replace(effective_batch=change.effective_batch or job.effective_batch)
            )
            cases.append((change, other, other.space.plain()))
    resolved.estimator.prepare([(other, recipe) for _, other, recipe in cases])
    predicted = [(change, other, other.estimator.predict([recipe])[0]) for change, other, recipe in cases]
    return _effects(resolved, base, [case for case in predicted if case[2].breakdown], is_exact=True)


def of_winner(resolved: ResolvedJob, winner: Candidate) -> list[Effect]:
    """As differences between rough figures, which cost far less than a dry run of every layer."""
    changes = _for_winner(resolved, winner)
    base, *others = resolved.estimator.roughly([winner.recipe, *(recipe for _, recipe in changes)])
    if base is None:
        return []
    cases = [(change, resolved, new) for (change, _), new in zip(changes, others, strict=True) if new]
    if not resolved.estimator.is_exact:
        return _effects(resolved, winner, cases, is_exact=False)
    return [_added_to(winner, one) for one in _effects(resolved, base, cases, is_exact=False)]


def _added_to(winner: Candidate, effect: Effect) -> Effect:
    vram_bytes = winner.vram_bytes and winner.vram_bytes + effect.memory_bytes
    return effect.replace(
        after=Usage(vram_bytes=vram_bytes, ram_bytes=(winner.ram_bytes or 0) + effect.ram_bytes)
    )


def _for_winner(resolved: ResolvedJob, base: Candidate) -> list[tuple[Change, Recipe]]:
    space, changes = resolved.space, list(_changes(resolved, base))
    if resolved.estimator.is_exact:
        savers: dict[str, Change] = {}
        for change in changes:
            is_saver = (
                change.key == BATCH or space.offered[change.key][change.value].option.when > When.ALWAYS
            )
            if is_saver and not change.is_heavy and change.key != METHOD:
                savers.setdefault(change.key, change)
        changes = list(savers.values())[:_FOR_A_WINNER]
    return [(one, recipe) for one in changes if (recipe := space.nearest(base.recipe, {one.key: one.value}))]


def _changes(resolved: ResolvedJob, base: Candidate) -> Iterator[Change]:
    space, recipe = resolved.space, {key: value for key, value in base.recipe.items() if key != ACCUM}
    if recipe[BATCH] != 1 and not space.why_not_smaller:
        total = resolved.budget.ranks.effective_batch(int(recipe[BATCH]), int(base.recipe[ACCUM]))
        yield Change("micro-batch 1", BATCH, 1, None if resolved.known else total)
    remedies = {choice for remedy in space.remedies(base, pinned_too=True) for choice in remedy.items()}
    for key, offered in space.offered.items():
        now = offered[recipe[key]].option if key != BATCH else None
        for value, choice in offered.items() if now else ():
            changed = {**recipe, key: value}
            if now is None or value == recipe[key] or choice.strategy is None:
                continue
            # The plain choice shows what an option is saving, and a rare method is compared with its kin.
            is_plain = value == next(iter(offered)) and bool(now.label)
            is_kin = key == METHOD and now.when == When.ON_REQUEST
            is_wanted = (
                is_plain
                or is_kin
                or (key, value) in remedies
                or choice.strategy.when(choice.option, changed) <= When.MEMORY_BINDS
                or (base.outcome == "gpu_oom" and _is_next_step(choice.option, now))
            )
            # What is short of memory may need a second choice with it, which the flag brings along.
            if (
                is_wanted
                and (choice.option.label or is_plain)
                and not (space.conflict(changed) and (base.fits or _brings_several(space, changed, key)))
            ):
                label = choice.option.label or f"without {now.label}"
                yield Change(label, key, value, is_heavy=bool(choice.option.needs or space.conflict(changed)))


def _is_next_step(option: Option, now: Option) -> bool:
    """A last resort that needs no library, where that key saves what it can already, or has no other saving."""
    return (
        option.when == When.LAST_RESORT
        and not option.needs
        and bool(option.leaves)
        and (bool(now.label) or not option.moves_to_ram)
    )


def _brings_several(space: Space, changed: Recipe, key: str) -> bool:
    """Such a flag would hide the choices that do the saving."""
    valid = space.nearest(changed, {key: changed[key]})
    saves_nothing = not space.offered[key][changed[key]].option.leaves
    return valid is None or distance(valid, changed) > (0 if saves_nothing else 1)


def _brought(space: Space, change: Change, base: Candidate, new: Candidate) -> list[str]:
    """The other choices that come with it."""
    keys = [
        key for key in space.offered if key not in (change.key, BATCH) and new.recipe[key] != base.recipe[key]
    ]
    return [label for key in keys if (label := space.offered[key][new.recipe[key]].option.label)]


def _is_a_flag(resolved: ResolvedJob, change: Change, new: Candidate) -> bool:
    has_own_loop = resolved.space.context.model.has_own_loop
    return not has_own_loop or change.key != BATCH or (1, new.recipe[ACCUM]) in resolved.space.batches()


def _device_bytes(candidate: Candidate) -> int:
    """A coarse estimate has only its totals."""
    return sum(candidate.breakdown.values()) or candidate.vram_bytes or candidate.ram_bytes or 0


def _effects(
    resolved: ResolvedJob,
    base: Candidate,
    cases: list[tuple[Change, ResolvedJob, Candidate]],
    *,
    is_exact: bool,
) -> list[Effect]:
    """Those that make it fit come first, and then those that bring it nearest. Where it fits, the largest saving."""
    found: list[tuple[Any, Effect]] = []
    seen, own = [base.recipe], resolved.known.candidate if resolved.known else base
    is_short = not is_exact and own.outcome == "gpu_oom" and own.recipe == base.recipe
    for change, job, new in cases:
        if new.recipe in seen:
            continue
        seen.append(new.recipe)
        memory_bytes = _device_bytes(new) - _device_bytes(base)
        if is_short and -memory_bytes < _LEAST_HELP * (own.vram_bytes or 0):
            continue
        effect = Effect(
            label=change.label,
            brings=_brought(job.space, change, base, new),
            # Where a command has no option for its batch, the user would have to edit that.
            flags=change.flags
            if _is_a_flag(job, change, new)
            else f"batch {new.recipe[BATCH]}×{new.recipe[ACCUM]}",
            memory_bytes=memory_bytes,
            ram_bytes=(new.ram_bytes or 0) - (base.ram_bytes or 0),
            speed_ratio=(new.speed or 1) / (base.speed or 1),
            after=Usage.highest([new]) if is_exact else None,
            fits=new.fits if is_exact else None,
        )
        order = (
            not new.fits,
            new.cost if new.fits else load_ratio(new, resolved.budget),
            -effect.speed_ratio,
        )
        found.append((effect.memory_bytes if base.fits or not is_exact else order, effect))
    return [effect for _, effect in sorted(found, key=lambda pair: pair[0])]
