"""`--prefer quality`: find the choices that give up least and still fit, and search for speed among those alone."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from autofit.errors import BadInput
from autofit.plugin import When
from autofit.result import Candidate, SearchResult
from autofit.search import predicted
from autofit.search.planner import Planner
from autofit.search.resolved import ResolvedJob
from autofit.search.space import METHOD, Choice
from autofit.sizes import GIB, format_size

# An option that costs less, such as 16-bit arithmetic or the need for a library, leaves what is learned the same.
LOSSY = 10
# Assumed, where --ram is not given: a machine has twice its cards' memory, and at least this.
USUAL_RAM_BYTES = 32 * GIB


def search(resolved: ResolvedJob, run: Callable[[ResolvedJob], SearchResult]) -> SearchResult:
    if resolved.job.prefer == "speed":
        return run(resolved)
    budget, notes = resolved.budget, []
    if budget.ram_bytes is None and budget.card is not None:
        # With RAM unlimited, full fine-tuning in RAM would always win.
        budget = budget.replace(ram_bytes=max(2 * budget.gpus * budget.card.box_gb * GIB, USUAL_RAM_BYTES))
        notes.append(f"No --ram given: --prefer quality assumes {format_size(budget.ram_bytes or 0)}.")
    resolved.space.drop_broken(resolved.session.predictor.broken_modules)
    for narrowed in _least_loss_first(resolved):
        if may_fit(narrowed.with_budget(budget)):
            result = run(narrowed)
            if result.best is not None or result.stopped:
                return result.replace(notes=[*result.notes, *notes])
    return run(resolved)


def _loss(choice: Choice) -> int:
    return choice.option.cost // LOSSY


def _least_loss_first(resolved: ResolvedJob) -> Iterator[ResolvedJob]:
    """The job held to one method, and to each limit on what its other choices give up."""
    space = resolved.space
    losses = {
        key: {
            _loss(choice)
            for choice in allowed.values()
            if key in resolved.job.pins or choice.option.when < When.ON_REQUEST
        }
        or {_loss(choice) for choice in allowed.values()}
        for key, allowed in space.allowed.items()
    }
    for limits in sorted(itertools.product(*map(sorted, losses.values())), key=sum):
        narrowed = copy.copy(space)
        narrowed.allowed = {
            key: {
                value: choice
                for value, choice in allowed.items()
                if _loss(choice) == limit or (key != METHOD and _loss(choice) < limit)
            }
            for (key, allowed), limit in zip(space.allowed.items(), limits, strict=True)
        }
        yield replace(resolved, space=narrowed)


def may_fit(resolved: ResolvedJob) -> bool:
    """Where no dry run can tell, the trials have to."""
    with suppress(BadInput):  # The pins leave no recipe within these limits.
        planner, found = Planner(resolved), list[Candidate]()
        if resolved.description.facts.dry_run_error is None:
            predicted.search(planner, found)
        return not planner.estimates() or any(not miss.outcome.endswith("_oom") for miss in found)
    return False
