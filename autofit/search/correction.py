"""What exact dry runs and trials have shown, as corrections to the estimates of untried recipes."""

import math
import statistics
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autofit.plugin import Recipe
from autofit.result import Candidate
from autofit.search.space import ACCUM, BATCH, METHOD, distance, identity
from autofit.trace.timing import Floats

# While no trial has fitted, each OOM makes the next try this much smaller than the last.
BACK_OFF = 0.85
# How much faster than its corrected prediction a recipe may be: always, for each option that no trial
# has had, and for each doubling between its batch size and the nearest that was timed.
DOUBT, DOUBT_PER_OPTION, DOUBT_PER_DOUBLING = 0.04, 0.1, 0.05
# The ridge penalty that keeps one noisy trial from being put down to one option.
_CAUTION = 0.1
_SIDES = ("gpu_oom", "host_oom")


@dataclass(frozen=True)
class Observation:
    candidate: Candidate
    # The estimate's VRAM and RAM, for the phases that the candidate's figures cover, and its speed.
    memory_bytes: tuple[float, float]
    samples_per_s: float


class Correction:
    def __init__(self) -> None:
        self.seen: list[Observation] = []
        self._slopes: dict[object, float] = {}
        # By side: the ratio that holds for recipes never seen.
        self._ratios = [1.0, 1.0]

    def add(self, observation: Observation) -> None:
        self.seen.append(observation)
        measured = [seen for seen in self.seen if seen.candidate.ran and seen.candidate.fits]
        for side in (0, 1):
            ratios = [ratio for seen in measured if (ratio := _ratio(seen, side))]
            self._ratios[side] = statistics.median(ratios) if ratios else 1.0
        timed = self._timed()
        if timed:
            names = sorted({name for seen in timed for name in _features(seen.candidate.recipe)}, key=str)
            features = np.array(
                [[_features(seen.candidate.recipe).get(name, 0) for name in names] for seen in timed]
            )
            errors = np.log([(seen.candidate.samples_per_s or 1) / seen.samples_per_s for seen in timed])
            centred = features - features.mean(axis=0)
            slopes = np.linalg.solve(centred.T @ centred + _CAUTION * np.eye(len(names)), centred.T @ errors)
            self._slopes = {
                **dict(zip(names, slopes, strict=True)),
                "": errors.mean() - features.mean(axis=0) @ slopes,
            }

    def _timed(self) -> list[Observation]:
        trials = [
            seen
            for seen in self.seen
            if seen.candidate.evidence == "measured" and not seen.candidate.whole_run
        ]
        return [seen for seen in trials if seen.candidate.samples_per_s]

    def speed_factors(self, recipe: Recipe, sizes: Floats) -> Floats:
        constant = self._slopes.get("", 0) + sum(self._slopes.get(choice, 0) for choice in recipe.items())
        # A slope says nothing beyond the sizes that it came from.
        timed = [int(seen.candidate.recipe[BATCH]) for seen in self._timed()] or [1]
        factors: Floats = np.exp(
            constant + self._slopes.get(BATCH, 0) * np.log2(np.clip(sizes, min(timed), max(timed)))
        )
        return factors

    def doubt(self, recipe: Recipe) -> float:
        timed = [seen.candidate.recipe for seen in self._timed()]
        if not timed:
            return math.inf
        unseen = sum(
            all(other[key] != value for other in timed)
            for key, value in recipe.items()
            if key not in (BATCH, ACCUM)
        )
        doublings = min(abs(math.log2(int(recipe[BATCH]) / int(other[BATCH]))) for other in timed)
        return DOUBT + DOUBT_PER_OPTION * unseen + DOUBT_PER_DOUBLING * doublings

    def memory_factors(self, recipe: Recipe | None) -> Floats:
        """For VRAM and RAM. What was seen of this very recipe goes before what was seen of others."""
        factors = list(self._ratios)
        for seen in self.seen:
            if (
                recipe
                and distance(recipe, seen.candidate.recipe) == 0
                and (seen.candidate.fits or not seen.candidate.ran)
            ):
                factors = [_ratio(seen, side) or factors[side] for side in (0, 1)]
        return np.array(factors)

    def ruled_out(self, recipe: Recipe, sizes: Floats, memory_bytes: Floats) -> NDArray[np.bool_]:
        """For each batch size, whether a failure says that it is no use trying. Memory is the estimate's."""
        out = np.zeros(len(sizes), dtype=bool)
        failures = [seen for seen in self.seen if not seen.candidate.fits]
        any_fit = any(seen.candidate.fits and seen.candidate.ran for seen in self.seen)
        for count, seen in enumerate(failures):
            failed = seen.candidate
            if identity(failed.recipe) == identity(recipe):
                is_about_size = failed.outcome in (*_SIDES, "timeout")
                out |= sizes >= int(failed.recipe[BATCH]) if is_about_size else True
            if failed.ran and failed.outcome in _SIDES and failed.recipe[METHOD] == recipe[METHOD]:
                side = _SIDES.index(failed.outcome) if seen.memory_bytes[0] else 1
                smaller = memory_bytes[side] < seen.memory_bytes[side] * (1 if any_fit else BACK_OFF**count)
                # The smallest batch stays a last hope for as long as it needs less at all.
                smaller[0] = memory_bytes[side][0] < seen.memory_bytes[side]
                out |= ~smaller
        return out | self._shares_a_fault(recipe)

    def _shares_a_fault(self, recipe: Recipe) -> bool:
        """Whether it has all that two failures of one kind have in common, and nothing that fitted has."""
        working = {
            choice
            for seen in self.seen
            if seen.candidate.fits and seen.candidate.ran
            for choice in seen.candidate.recipe.items()
        }
        faults: dict[object, list[set[object]]] = {}
        for failed in (seen.candidate for seen in self.seen):
            if failed.outcome in ("diverged", "crashed", "unsupported"):
                choices = {choice for choice in failed.recipe.items() if choice[0] not in (BATCH, ACCUM)}
                faults.setdefault(failed.reason if failed.outcome != "diverged" else None, []).append(
                    set(choices - working)
                )
        common = [set.intersection(*choices) for choices in faults.values() if len(choices) > 1]
        return any(suspects and suspects <= set(recipe.items()) for suspects in common)


def _ratio(seen: Observation, side: int) -> float | None:
    real = (seen.candidate.vram_bytes, seen.candidate.ram_bytes)[side]
    return real / seen.memory_bytes[side] if real and seen.memory_bytes[side] else None


def _features(recipe: Recipe) -> dict[object, float]:
    choices: dict[object, float] = {
        choice: 1.0 for choice in recipe.items() if choice[0] not in (BATCH, ACCUM)
    }
    return choices | {BATCH: math.log2(int(recipe[BATCH]))}
