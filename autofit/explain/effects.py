"""What single changes to a recipe do. Each is the estimate of the same job with the change's flags added."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from autofit.errors import BadInput
from autofit.job import as_flag
from autofit.plugin import Recipe, When
from autofit.result import Candidate, Effect, Usage, load_ratio
from autofit.search.resolved import ResolvedJob
from autofit.search.space import ACCUM, BATCH, METHOD, Space, distance
from autofit.setup import Value

# A search's table already compares recipes, so its winner gets only as many changes as one round of dry runs.
_FOR_A_WINNER = 2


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


def of_estimate(
    resolved: ResolvedJob, base: Candidate, again: Callable[[Mapping[str, Value], int | None], ResolvedJob]
) -> list[Effect]:
    """`again` resolves the user's job with more pins and an effective batch, as their command line would."""
    cases = []
    for change in _changes(resolved, base):
        with suppress(BadInput):  # Their own flags rule it out.
            other = again({change.key: change.value}, change.effective_batch)
            cases.append((change, other, other.space.plain()))
    return _effects(resolved, base, cases)


def of_winner(resolved: ResolvedJob, base: Candidate) -> list[Effect]:
    return _effects(resolved, base, cases_of_winner(resolved, base))


def cases_of_winner(resolved: ResolvedJob, base: Candidate) -> list[tuple[Change, ResolvedJob, Recipe]]:
    firsts: dict[str, Change] = {}
    for change in _changes(resolved, base):
        is_saver = (
            change.key == BATCH or resolved.space.offered[change.key][change.value].option.when > When.ALWAYS
        )
        if is_saver and not change.is_heavy and change.key != METHOD:
            firsts.setdefault(change.key, change)
    chosen = list(firsts.values())[: 0 if resolved.is_deep else _FOR_A_WINNER]
    return [(change, resolved, {**base.recipe, change.key: change.value}) for change in chosen]


def _changes(resolved: ResolvedJob, base: Candidate) -> Iterator[Change]:
    space, recipe = resolved.space, {key: value for key, value in base.recipe.items() if key != ACCUM}
    if recipe[BATCH] != 1:
        total = int(recipe[BATCH]) * int(base.recipe[ACCUM]) * resolved.budget.world_size
        yield Change("micro-batch 1", BATCH, 1, total)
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
            )
            # What is short of memory may need a second choice with it, which the flag brings along.
            if (
                is_wanted
                and (choice.option.label or is_plain)
                and not (space.conflict(changed) and (base.fits or _brings_several(space, changed, key)))
            ):
                label = choice.option.label or f"without {now.label}"
                yield Change(label, key, value, is_heavy=bool(choice.option.needs or space.conflict(changed)))


def _brings_several(space: Space, changed: Recipe, key: str) -> bool:
    """Such a flag would hide the choices that do the saving."""
    valid = space.nearest(changed, {key: changed[key]})
    return valid is None or distance(valid, changed) > 1


def _effects(
    resolved: ResolvedJob, base: Candidate, cases: list[tuple[Change, ResolvedJob, Recipe]]
) -> list[Effect]:
    """Those that make it fit come first, and then those that bring it nearest. Where it fits, the largest saving."""
    budget = resolved.budget
    resolved.session.predictor.exact(
        [(job.workload, job.space.setup(recipe), job.budget) for _, job, recipe in cases]
    )
    found: list[tuple[Any, Effect]] = []
    seen = [base.recipe]
    for change, job, recipe in cases:
        (new,) = job.predict([recipe])
        if not new.breakdown or new.recipe in seen:
            continue
        seen.append(new.recipe)
        effect = Effect(
            label=change.label,
            flags=change.flags,
            memory_bytes=(new.allocated_bytes or 0) - (base.allocated_bytes or 0),
            ram_bytes=(new.ram_bytes or 0) - (base.ram_bytes or 0),
            speed_ratio=(new.samples_per_s or 1) / (base.samples_per_s or 1),
            after=Usage.highest([new]),
            fits=new.fits,
        )
        order = (not new.fits, new.cost if new.fits else load_ratio(new, budget), -effect.speed_ratio)
        found.append((effect.memory_bytes if base.fits else order, effect))
    return [effect for _, effect in sorted(found, key=lambda pair: pair[0])]
