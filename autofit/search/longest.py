"""The longest length at which a recipe fits, or any recipe does, by dry runs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import count

from autofit.errors import BadInput
from autofit.plugin import Recipe
from autofit.result import Candidate, Usage, load_ratio
from autofit.search import ranking
from autofit.search.loop import Search
from autofit.search.program import Progress, ResolvedJob

SHORTEST = 16
# For a model whose config names no limit.
_MOST = 2**20
# A length is found to within this factor, and one for advice to within the second.
_PRECISION, ROUGHLY = 1.04, 1.1
# A coarse estimate has no allocator. This much room mostly saves a search that would find nothing.
_CACHE = 1.02


def bisected(load: Callable[[int], float], low: int, high: int, precision: float = _PRECISION) -> int:
    """The longest length whose `load` is at most 1, given that `low` has that and `high` has not.

    Memory is nearly linear in the length, so two tries of three interpolate.
    """
    load = cache(load)
    for turn in count(1):
        guess = math.sqrt(low * high)
        if turn % 3 and 1 < load(high) < math.inf:
            guess = low + (high - low) * (1 - load(low)) / (load(high) - load(low))
            guess = min(max(guess, low * precision), high / precision + SHORTEST)
        if high <= low * precision or (middle := _rounded(min(guess, high - 1), low)) >= high:
            break
        low, high = (middle, high) if load(middle) <= 1 else (low, middle)
    return low


def load_of(resolved: ResolvedJob, candidate: Candidate) -> float:
    return load_ratio(candidate, resolved.budget) if candidate.fits or candidate.ran_out else math.inf


def _rounded(length: float, above: int) -> int:
    """To a multiple of 16, and a long one to a multiple of 128."""
    step = SHORTEST if length < 4096 else 128
    return max(int(length) // step, above // step + 1) * step


def longest_by(
    load: Callable[[int], float], resolved: ResolvedJob, miss: Candidate, precision: float
) -> int | None:
    """For a recipe that does not fit at the job's length. None where it fits at no length."""
    high, budget = resolved.workload.seq_len, resolved.budget
    # No length changes what loading takes, or the weights and the optimizer's state.
    is_too_large = (miss.state_bytes or 0) > (budget.vram_limit_bytes or math.inf)
    if is_too_large or load_ratio(miss.phases.get("load", Usage()), budget) > 1:
        return None
    if not resolved.description.facts.has_length or high <= SHORTEST or load(SHORTEST) > 1:
        return None
    length = bisected(load, SHORTEST, high, precision)
    # The allocator's cache is not monotonic, so a longer one may fit where a shorter one has not.
    while precision < ROUGHLY and (longer := _rounded(length * ROUGHLY, length)) < high and load(longer) <= 1:
        length = bisected(load, longer, high, precision)
    return length


def longest_for(resolved: ResolvedJob, miss: Candidate, precision: float = _PRECISION) -> int | None:
    def load(length: int) -> float:
        return load_of(resolved, resolved.at_length(length).estimator.predict([miss.recipe])[0])

    return longest_by(load, resolved, miss, precision)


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
        # At the very edge, a search may pass over the one recipe that fits.
        while length and length > SHORTEST and not _nearest(resolved, progress, length).fits:
            length = _rounded(length / _PRECISION, 0)
    else:
        progress.status("Looking for the longest length")
        full = resolved.at_length(most)
        (plain,) = full.estimator.predict([full.space.plain()])
        length = most if plain.fits else longest_for(full, plain)
    if length is None:
        return resolved.with_note("It fits at no length. The figures are for the default one.")
    why = limits[most] if length == most < _MOST else "at 10% more, dry runs find nothing that fits"
    return resolved.at_length(length).with_note(f"The longest length is {length} tokens: {why}.")


def _nearest(resolved: ResolvedJob, progress: Progress, length: int) -> Candidate:
    """The winner at that length, or else the nearest miss."""
    progress.status(f"Searching at {length} tokens")
    search = Search(
        replace(resolved, job=resolved.job.replace(winner_only=True)).at_length(length), None, Progress()
    )
    search.loop()
    return ranking.rank(search.history.candidates or search.estimator.estimates([]), resolved.budget)[0]


def _for_any_recipe(resolved: ResolvedJob, most: int, progress: Progress) -> int | None:
    """A search that finds nothing has tried every saving, so its nearest miss is the recipe to shorten.

    That goes by coarse estimates, and a search has to confirm the length.
    """

    nearest = partial(_nearest, resolved, progress)

    def load(recipe: Recipe, length: int) -> float:
        progress.status(f"Estimating {length} tokens")
        (one,) = resolved.at_length(length).estimator.roughly([recipe])
        return load_of(resolved, one) * _CACHE if one else math.inf

    if (miss := nearest(most)).fits:
        return most
    low, high = SHORTEST, most
    if load(miss.recipe, low) > 1 and not nearest(low).fits:
        return None
    while True:
        if load(miss.recipe, low) <= 1:
            low = bisected(partial(load, miss.recipe), low, high)
        if (longer := _rounded(low * ROUGHLY, low)) >= high or not nearest(longer).fits:
            return low
        low = longer
        while (middle := _rounded(math.sqrt(low * high), low)) < high and (found := nearest(middle)).fits:
            low = middle
        if middle >= high:
            return low
        high, miss = middle, found
