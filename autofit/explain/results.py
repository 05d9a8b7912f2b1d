"""Add to a search's result why its winner takes the memory that it does, or what would make something fit."""

from autofit.explain import effects
from autofit.explain.advice import advise
from autofit.explain.alternatives import alternatives
from autofit.explain.why import why
from autofit.process.deadline import OutOfTime
from autofit.result import Candidate, SearchResult, budget_shares
from autofit.search import ranking
from autofit.search.program import Progress, ResolvedJob
from autofit.search.recipes import is_same


def explained(resolved: ResolvedJob, result: SearchResult, progress: Progress) -> SearchResult:
    """A search that is stopped keeps its result, with no explanation."""
    try:
        if result.stopped:
            return result
        if result.best is not None:
            return _with_reasons(resolved, _with_alternatives(resolved, result), result.best)
        progress.status("Nothing fits: looking for what would")
        return _with_advice(resolved, _with_alternatives(resolved, result))
    except KeyboardInterrupt:
        return result.replace(stopped="interrupted")
    except OutOfTime:
        return result.replace(stopped="timeout")


def _with_alternatives(resolved: ResolvedJob, result: SearchResult) -> SearchResult:
    if resolved.known:
        own = resolved.known.candidate
    elif resolved.space.own and resolved.estimator.is_exact and result.best:
        first = resolved.space.first
        (own,) = resolved.estimator.predict([resolved.space.nearest(first, {}) or first])
    else:
        return result
    return result.replace(notes=[*result.notes, *alternatives(resolved, own, result.best)])


def _with_reasons(resolved: ResolvedJob, result: SearchResult, shown: Candidate) -> SearchResult:
    if not shown.breakdown:
        return result
    (base,) = resolved.estimator.predict([shown.recipe])
    changes = effects.of_winner(resolved, base)
    trains_few = resolved.space.whole_setup(shown.recipe).peft is not None
    return result.replace(
        why=why(
            resolved.budget,
            base if resolved.estimator.is_exact else shown,
            changes,
            resolved.space.diagnoses(shown),
            trains_few=trains_few,
        ),
        effects=changes,
        timeline=resolved.estimator.timeline(shown.recipe),
    )


def _nearest_on_each_side(resolved: ResolvedJob, rows: list[Candidate]) -> list[Candidate]:
    """A method's row may be short of RAM, where another of its recipes would do with a larger card alone."""
    budget = resolved.budget
    others = [
        one
        for one in resolved.estimator.estimates([])
        if one.ran_out and sum(share > 1 for share in budget_shares(one, budget).values()) == 1
    ]
    nearest = {miss.outcome: miss for miss in ranking.rank(others, budget)[::-1]}
    nearest |= {miss.outcome: miss for miss in rows[:1]}
    return [*nearest.values(), *(row for row in rows[1:] if row.breakdown)]


def _with_advice(resolved: ResolvedJob, result: SearchResult) -> SearchResult:
    # A rough estimate is no ground for advice, and a trial that was stopped does not tell how much it needed.
    short = [miss for miss in result.candidates if miss.ran_out]
    if resolved.estimator.is_exact and not result.trials:
        short = _nearest_on_each_side(resolved, short)
    predicted = resolved.estimator.predict([miss.recipe for miss in short])
    misses = [
        miss if miss.ran and not miss.was_stopped else new for miss, new in zip(short, predicted, strict=True)
    ]
    misses = sorted(
        (miss for miss in misses if miss.breakdown), key=lambda miss: ranking.load(miss, resolved.budget)
    )
    candidates = [
        next(
            (miss for miss in misses if not one.ran and miss.ran_out and is_same(miss.recipe, one.recipe)),
            one,
        )
        for one in result.candidates
    ]
    result = result.replace(candidates=candidates, advice=advise(resolved, result, misses))
    return _with_reasons(resolved, result, resolved.known.candidate) if resolved.known else result
