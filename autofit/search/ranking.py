"""The order of candidates: the fastest first, and among equally fast ones the one that gives up least."""

from collections.abc import Sequence

from autofit.hardware.budget import Budget
from autofit.result import Candidate, budget_shares

# Speeds this close count as equal. Two trials of one recipe differ by as much.
TIE = 0.03
# A recipe that fills more of a budget than this has no room. A script of the user's own may take 8% more for its
# attention masks, and the allocator's cache may be 8% larger than predicted (docs/accuracy.md).
TIGHT = 0.85


def load(candidate: Candidate, budget: Budget) -> float:
    """The share of the fuller budget that it needs. Over two budgets is further from fitting than over one."""
    *others, most = sorted(budget_shares(candidate.needed, budget).values()) or [0]
    return most + sum(max(share - 1, 0) for share in others)


def _drawbacks(candidate: Candidate, budget: Budget) -> tuple[int, bool, bool, int]:
    """What decides a tie, the weightiest first."""
    return candidate.lossy_cost, not candidate.unchanged, load(candidate, budget) > TIGHT, candidate.cost


def _nearness(miss: Candidate, budget: Budget) -> tuple[float, int]:
    """An option that frees under 1% of the budget is not worth its cost."""
    return round(load(miss, budget), 2), miss.cost


def rank(candidates: Sequence[Candidate], budget: Budget) -> list[Candidate]:
    """Those that fit, best first, one that had a trial before any that had none. Then the others, nearest first."""
    ranked = []
    for ran in (True, False):
        left = [candidate for candidate in candidates if candidate.fits and candidate.ran == ran]
        while left:
            ranked.append(best(left, budget))
            left = [candidate for candidate in left if candidate is not ranked[-1]]
    misses = [candidate for candidate in candidates if not candidate.fits]
    return ranked + sorted(misses, key=lambda miss: (not miss.ran_out, *_nearness(miss, budget)))


def best(fits: Sequence[Candidate], budget: Budget) -> Candidate:
    # Compiling and packing change the time of a job apart from its speed.
    by_epoch = all(fit.epoch_s for fit in fits) and any(fit.compile_s or fit.packed for fit in fits)
    speeds = [1 / fit.epoch_s if by_epoch and fit.epoch_s else fit.samples_per_s or 0 for fit in fits]
    least = max(speeds) * (1 - TIE)
    tied = [fit for fit, speed in zip(fits, speeds, strict=True) if speed >= least]
    return min(tied, key=lambda tie: (_drawbacks(tie, budget), load(tie, budget), tie.ram_bytes or 0))


def may_win(hope: Candidate, fits: Sequence[Candidate], budget: Budget, doubt: float = 0) -> bool:
    """Whether it would be the best of them, were it faster than its estimate by `doubt`."""
    if not fits:
        return True
    speed, fastest = (hope.samples_per_s or 0) * (1 + doubt), max(fit.samples_per_s or 0 for fit in fits)
    if speed * (1 - TIE) > fastest:
        return True
    return speed >= fastest * (1 - TIE) and _drawbacks(hope, budget) < _drawbacks(best(fits, budget), budget)


def best_of_each_kind(
    hopes: Sequence[Candidate], known: Sequence[Candidate], budget: Budget, reach: float
) -> list[Candidate]:
    """The hopes that would be a row of the table: each beats all that is known of its method and gives up no more.

    Where nothing of a kind fits, it is the leanest, if that is within `reach` and clearly leaner than the known.
    """
    chosen: list[Candidate] = []
    for method, lossy_cost in sorted({hope.kind for hope in hopes}, key=lambda kind: (kind[1], str(kind[0]))):
        own = [hope for hope in hopes if hope.kind == (method, lossy_cost)]
        rivals = [one for one in [*known, *chosen] if one.kind[0] == method and one.lossy_cost <= lossy_cost]
        fits = [rival for rival in rivals if rival.fits]
        if winners := [hope for hope in own if hope.fits and may_win(hope, fits, budget)]:
            chosen.append(best(winners, budget))
        elif not fits:
            leanest = min(own, key=lambda hope: _nearness(hope, budget))
            bars = [load(miss, budget) * (1 - TIE) for miss in rivals if miss.ran_out]
            if load(leanest, budget) <= min([reach, *bars]):
                chosen.append(leanest)
    return chosen
