"""The longest length at which a recipe fits, or any recipe does, by dry runs."""

import math
from collections.abc import Callable

from autofit.errors import BadInput
from autofit.plugin import Recipe
from autofit.result import Candidate, Usage, load_ratio
from autofit.search import ranking
from autofit.search.loop import Search, with_remedies
from autofit.search.program import Progress, ResolvedJob

SHORTEST = 16
# For a model whose config names no limit.
_MOST = 2**20
# A length is found to within this factor, and one for advice to within the second.
_PRECISION, ROUGHLY = 1.04, 1.1


def bisected(fits: Callable[[int], object], low: int, high: int, precision: float = _PRECISION) -> int:
    """The longest length that `fits`, given that `low` does and `high` does not."""
    while high > low * precision and (middle := _rounded(math.sqrt(low * high), low)) < high:
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _rounded(length: float, above: int) -> int:
    """To a multiple of 16, and a long one to a multiple of 128."""
    step = SHORTEST if length < 4096 else 128
    return max(int(length) // step, above // step + 1) * step


def is_beyond_any_length(resolved: ResolvedJob, miss: Candidate) -> bool:
    """No length changes what loading takes, or the weights and the optimizer's state."""
    budget = resolved.budget
    is_too_large = (miss.state_bytes or 0) > (budget.vram_limit_bytes or math.inf)
    return is_too_large or load_ratio(miss.phases.get("load", Usage()), budget) > 1


def longest_for(resolved: ResolvedJob, miss: Candidate, precision: float = _PRECISION) -> int | None:
    """For a recipe that does not fit at the job's length. None where it fits at no length."""

    def fits(length: int) -> bool:
        return resolved.at_length(length).estimator.predict([miss.recipe])[0].fits

    high = resolved.workload.seq_len
    if not resolved.description.facts.has_length or high <= SHORTEST or is_beyond_any_length(resolved, miss):
        return None
    return bisected(fits, SHORTEST, high, precision) if fits(SHORTEST) else None


def at_longest(resolved: ResolvedJob, progress: Progress, *, searches: bool) -> ResolvedJob:
    """The job at the longest length for its plain recipe, or for any. Where none fits, it stays as it is."""
    facts, data = resolved.description.facts, resolved.description.data
    if not facts.has_length:
        raise BadInput(f"--seq-len max: the inputs of {resolved.workload.task} have no length; leave it out")
    if facts.dry_run_error:
        raise BadInput(
            f"--seq-len max needs dry runs, which fail here ({facts.dry_run_error}); give a number"
        )
    if not (resolved.budget.vram_bytes or resolved.budget.ram_bytes):
        raise BadInput("--seq-len max needs a budget; add --gpu, --vram or --ram")
    limits = {
        facts.trained_positions or _MOST: "the model's config allows no more",
        max(data.longest, 2) if data else _MOST: "no sample of the data is longer",
    }
    most = min(limits)
    if searches:
        length = _for_any_recipe(resolved, most, progress)
    else:
        progress.status("Looking for the longest length")
        full = resolved.at_length(most)
        (plain,) = full.estimator.predict([full.space.plain()])
        length = most if plain.fits else longest_for(full, plain)
    if length is None:
        return resolved.with_note("It fits at no length. The figures are for the default one.")
    why = limits[most] if length == most < _MOST else "dry runs find no longer one that fits"
    return resolved.at_length(length).with_note(f"The longest length is {length} tokens: {why}.")


def _for_any_recipe(resolved: ResolvedJob, most: int, progress: Progress) -> int | None:
    """A search that finds nothing has tried every saving, so its nearest miss is the recipe to shorten."""

    def nearest(length: int) -> Candidate:
        progress.status(f"Searching at {length} tokens")
        search = Search(resolved.at_length(length), None, Progress())
        search.loop()
        return ranking.rank(search.history.candidates or search.estimator.estimates([]), resolved.budget)[0]

    def fits(recipe: Recipe, length: int) -> bool:
        progress.status(f"Dry-running {length} tokens")
        return any(one.fits for one in with_remedies(resolved.at_length(length), [recipe]))

    if (miss := nearest(most)).fits:
        return most
    low, high = SHORTEST, most
    if not fits(miss.recipe, low) and not nearest(low).fits:
        return None
    while True:
        low = bisected(lambda length: fits(miss.recipe, length), low, high)  # noqa: B023
        if (longer := _rounded(low * _PRECISION, low)) >= high or not nearest(longer).fits:
            return low
        low = longer
        while (middle := _rounded(math.sqrt(low * high), low)) < high and (found := nearest(middle)).fits:
            low = middle
        if middle >= high:
            return low
        high, miss = middle, found
