"""The order of candidates: the fastest first, and among equally fast ones the one that gives up least."""

from collections.abc import Sequence

from autofit.hardware.budget import Budget
from autofit.result import Candidate, Kind, budget_shares

# Speeds this close count as equal. Two trials of one recipe differ by as much.
TIE = 0.03
# A recipe that fills more of a budget than this has no room. The allocator's cache may be 8% larger than predicted
# (docs/accuracy.md), and as much again is left for what a script of the user's own adds.
TIGHT = 0.85
# A recipe that the config files cannot say has to be this many times as fast as one that they can. It is a choice:
# those files work in any script and under any launcher.
WORTH_CODE = 1.1

# A candidate after its speed.
_Timed = tuple[float, Candidate]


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
    # Compiling adds to the time of an epoch, apart from the speed.
    by_epoch = all(fit.epoch_s for fit in fits)
    timed = [(1 / fit.epoch_s if by_epoch and fit.epoch_s else fit.speed, fit) for fit in fits]
    return _fastest(_contenders(timed, budget), budget)


def _fastest(timed: Sequence[_Timed], budget: Budget) -> Candidate:
    least = max(speed for speed, _ in timed) * (1 - TIE)
    tied = [fit for speed, fit in timed if speed >= least]
    return min(tied, key=lambda tie: (_drawbacks(tie, budget), load(tie, budget), tie.ram_bytes or 0))


def _contenders(timed: Sequence[_Timed], budget: Budget) -> Sequence[_Timed]:
    """A recipe that needs code gives way to one that needs none, is nearly as fast, and gives up no more.

    That must not hand the win to a third recipe that gives up more.
    """
    if not any(fit.needs_code for _, fit in timed):
        return timed
    most = _fastest(timed, budget).lossy_cost
    timed = [(speed, fit) for speed, fit in timed if fit.lossy_cost <= most]
    bars = [(speed * WORTH_CODE, fit.lossy_cost) for speed, fit in timed if not fit.needs_code]
    return [
        (speed, fit)
        for speed, fit in timed
        if not (fit.needs_code and any(speed <= bar and lossy <= fit.lossy_cost for bar, lossy in bars))
    ]


def may_win(hope: Candidate, fits: Sequence[Candidate], budget: Budget, doubt: float = 0) -> bool:
    """Whether it would be the best of them, were it faster than its estimate by `doubt`."""
    if not fits:
        return True
    speed, leader = hope.speed * (1 + doubt), best(fits, budget)
    contenders = _contenders([*((fit.speed, fit) for fit in fits), (speed, hope)], budget)
    rivals = [rival_speed for rival_speed, one in contenders if one is not hope]
    if len(rivals) == len(contenders):
        return False
    fastest = max(rivals, default=0)
    if speed * (1 - TIE) > fastest:
        return True
    is_displaced = not any(one is leader for _, one in contenders)
    return speed >= fastest * (1 - TIE) and (
        is_displaced or _drawbacks(hope, budget) < _drawbacks(leader, budget)
    )


def best_of_each_kind(
    hopes: Sequence[Candidate], known: Sequence[Candidate], budget: Budget, reach: float
) -> list[Candidate]:
    """The hopes that would be a row of the table: each beats all that is known of its method and gives up no more.

    Where nothing of a kind fits, it is the leanest, if that is within `reach` and clearly leaner than the known.
    """
    chosen: list[Candidate] = []
    for kind in sorted({hope.kind for hope in hopes}, key=lambda kind: (*kind[1:], str(kind.method))):
        own = [hope for hope in hopes if hope.kind == kind]
        rivals = [one for one in [*known, *chosen] if _is_rival(one, kind)]
        fits = [rival for rival in rivals if rival.fits]
        if winners := [hope for hope in own if hope.fits and may_win(hope, fits, budget)]:
            chosen.append(best(winners, budget))
        elif not fits:
            leanest = min(own, key=lambda hope: _nearness(hope, budget))
            bars = [load(miss, budget) * (1 - TIE) for miss in rivals if miss.ran_out]
            if load(leanest, budget) <= min([reach, *bars]):
                chosen.append(leanest)
    return chosen


def _is_rival(other: Candidate, kind: Kind) -> bool:
    """People come for a DeepSpeed config too, so its offload keeps a row beside a faster one that does without it."""
    is_spared = kind.offloads_with_deepspeed and other.offloads_with == "torch" and other.fits
    return other.kind.method == kind.method and other.lossy_cost <= kind.lossy_cost and not is_spared
