"""Ways to fit that no search takes by itself, since they change the training. The user may prefer them."""

from bisect import bisect_left

from autofit.job import as_flag
from autofit.result import Candidate
from autofit.search import ranking
from autofit.search.longest import ROUGHLY, longest_for
from autofit.search.program import ResolvedJob
from autofit.search.recipes import BATCH, METHOD


def alternatives(resolved: ResolvedJob, own: Candidate, winner: Candidate | None = None) -> list[str]:
    """`own` is the user's own recipe."""
    if not own.ran_out:
        return []
    if resolved.estimator.is_exact:
        found = [_shorter(resolved, own)]
    else:
        found = [_smaller(resolved, own), _faster(resolved, own, winner) if winner else None]
    return list(filter(None, found))


def _has_room(resolved: ResolvedJob, scaled: Candidate) -> bool:
    """Its figures are scaled from a run, so it has to fit even if they are too low."""
    return scaled.fits and ranking.load(scaled, resolved.budget) * resolved.estimator.near_miss <= 1


def _shorter(resolved: ResolvedJob, own: Candidate) -> str | None:
    length = longest_for(resolved, own, ROUGHLY)
    return f"With --seq-len {length}, {own.name} fits as it is (predicted)." if length else None


def _smaller(resolved: ResolvedJob, own: Candidate) -> str | None:
    def is_too_large(size: int) -> bool:
        return not _has_room(resolved, resolved.estimator.predict([{**own.recipe, BATCH: size}])[0])

    reason = resolved.space.why_not_smaller
    size = bisect_left(range(1, int(own.recipe[BATCH])), True, key=is_too_large) if reason else 0
    if not size:
        return None
    size = size // 8 * 8 or size
    return f"A batch of {size} fits (predicted), but it trains differently, since {reason}."


def _faster(resolved: ResolvedJob, own: Candidate, winner: Candidate) -> str | None:
    """One choice that changes what is learned, and so was held at the user's own."""
    space = resolved.space
    changes = [
        (key, value, recipe)
        for key, offered in space.offered.items()
        for value in offered
        if key not in (BATCH, METHOD) and (recipe := space.nearest(own.recipe, {key: value}))
        if space.lossy_cost(recipe) > winner.lossy_cost
    ]
    for key, value, recipe in changes:
        (new,) = resolved.estimator.predict([recipe])
        if _has_room(resolved, new) and new.speed > winner.speed * ranking.WORTH_CODE:
            return (
                f"With {as_flag(key, value)}, it fits at {new.speed / winner.speed:.1f} times the winner's speed "
                "(predicted). That changes what is learned, so it was not searched."
            )
    return None
