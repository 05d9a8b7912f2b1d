"""The order of candidates: the fastest first, and among equally fast ones the one that gives up least."""

from collections.abc import Sequence

from autofit.hardware.budget import Budget
from autofit.result import Candidate, load_ratio

TIE = 0.03
# Noise widens a tie only so far: beyond it the timing is of no use either way.
WIDEST_TIE = 0.1


def rank(candidates: Sequence[Candidate], budget: Budget) -> list[Candidate]:
    """Those that fit, best first, one that had a trial before any that had none. Then the others, nearest first."""
    ranked = []
    fitting = [candidate for candidate in candidates if candidate.fits]
    # Compiling and packing change the time of a job apart from its speed.
    by_epoch = all(fit.epoch_s for fit in fitting) and any(fit.compile_s or fit.packed for fit in fitting)

    def speed(candidate: Candidate) -> float:
        return 1 / candidate.epoch_s if by_epoch and candidate.epoch_s else candidate.samples_per_s or 0

    for ran in (True, False):
        left = [candidate for candidate in fitting if candidate.ran == ran]
        while left:
            fastest = max(left, key=speed)
            tied = [
                candidate
                for candidate in left
                if speed(candidate) >= speed(fastest) * _tie(candidate, fastest)
            ]
            ranked.append(min(tied, key=lambda tie: (tie.cost, _fullness(tie, budget))))
            left = [candidate for candidate in left if candidate is not ranked[-1]]
    misses = [candidate for candidate in candidates if not candidate.fits]
    return ranked + sorted(
        misses, key=lambda miss: load_ratio(miss, budget) if miss.outcome.endswith("oom") else float("inf")
    )


def _tie(candidate: Candidate, fastest: Candidate) -> float:
    """The share of the highest speed that still counts as equal."""
    return 1 - min(max(TIE, candidate.timing_noise, fastest.timing_noise), WIDEST_TIE)


def _fullness(candidate: Candidate, budget: Budget) -> float:
    return load_ratio(candidate, budget) or candidate.vram_bytes or candidate.ram_bytes or 0
