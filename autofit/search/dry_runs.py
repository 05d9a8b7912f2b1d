"""The estimator for a model that can be dry-run: coarse dry runs, corrected by the runs so far."""

import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from autofit.description import SampleLengths
from autofit.hardware.budget import Budget
from autofit.plugin import Option, Recipe
from autofit.predict.coarse_figures import Coarse
from autofit.predict.predictor import Predictor
from autofit.process.pool import Failure
from autofit.registry import stand_in
from autofit.result import Candidate, Figures, Kind, Moment, Prediction, Usage, judge, load_ratio
from autofit.search.history import History
from autofit.search.planner import NEAR_MISS, Planner
from autofit.search.program import Estimator, ResolvedJob
from autofit.search.recipes import BATCH
from autofit.setup import Setup, Workload
from autofit.sizes import MIB
from autofit.trace.timing import Floats
from autofit.trial.run import Run

# Assumed, on the safe side: what compiling a layer adds to a process's resident size.
COMPILER_BYTES = 600 * MIB
_SPEEDS = ("samples_per_s", "data_samples_per_s")


class _Lesson(NamedTuple):
    run: Candidate
    # VRAM and RAM: the run's estimate, and what it took as a multiple of the estimate for the phases that it had.
    estimate: Floats
    ratios: Floats


class DryRuns(Estimator):
    is_exact = True
    # A trial that is forked and runs out of memory takes seconds.
    most_trials = 20
    near_miss = NEAR_MISS

    def __init__(self, resolved: ResolvedJob, predictor: Predictor) -> None:
        super().__init__(resolved)
        self.predictor = predictor
        # The runs that tell a speed, each with that as a multiple of its coarse estimate.
        self._paces: list[tuple[Candidate, float]] = []

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.resolved, self.predictor)

    def estimates(self, runs: Sequence[Run]) -> list[Candidate]:
        planner = self.planner
        if not planner.known():
            planner.refine()
        self._correct(History(self.resolved, runs))
        planner.refine()
        estimates = list(map(self._at_known_pace, planner.estimates()))
        for method, (recipe, failure) in planner.failures.items():
            if not planner.known(method):
                blank = self.space.blank({**recipe, BATCH: planner.batches[0][0]})
                estimates.append(blank.replace(outcome="unsupported", reason=failure.of_dry_run))
        return estimates

    def failure(self) -> Failure | None:
        """Where no recipe at all can be dry-run."""
        self.planner.refine()
        return None if self.planner.known() else next(iter(self.planner.failures.values()))[1]

    def predict(self, recipes: Sequence[Recipe]) -> list[Candidate]:
        """Exact dry runs, side by side."""
        candidates = []
        for recipe, prediction in zip(recipes, self._predictions(recipes), strict=True):
            blank = self.space.blank(recipe)
            if isinstance(prediction, Failure):
                candidates.append(blank.replace(outcome="unsupported", reason=prediction.of_dry_run))
                continue
            outcome, reason = judge(prediction.figures, self.budget)
            candidate = blank.replace(**vars(prediction.figures), outcome=outcome, reason=reason)
            candidates.append(self.resolved.with_rates(self._at_measured_pace(candidate)))
        return candidates

    def roughly(self, recipes: Sequence[Recipe]) -> Sequence[Candidate | None]:
        return self.planner.at_its_batch(recipes)

    def timeline(self, recipe: Recipe) -> list[Moment]:
        (prediction,) = self._predictions([recipe])
        return prediction.timeline if isinstance(prediction, Prediction) else []

    def can_predict(self, option: Option) -> bool:
        return not option.finalists_only

    def why_failed(self, recipe: Recipe) -> str | None:
        (one,) = self._predictions([recipe])
        return one.of_dry_run if isinstance(one, Failure) and not one.is_unsupported else None

    def expected(self, recipe: Recipe) -> Figures | None:
        description, setup = self.resolved.description, self.space.setup(recipe)
        return expected(self.predictor, description.workload, setup, self.budget, description.lengths)

    def prepare(self, cases: Sequence[tuple[ResolvedJob, Recipe]]) -> None:
        self._exact(cases)

    def close(self) -> None:
        self.predictor.close()

    def _predictions(self, recipes: Sequence[Recipe]) -> list[Prediction | Failure]:
        return self._exact([(self.resolved, recipe) for recipe in recipes])

    def _exact(self, cases: Sequence[tuple[ResolvedJob, Recipe]]) -> list[Prediction | Failure]:
        return self.predictor.exact(
            [(job.workload, job.space.setup(one), job.budget, job.description.lengths) for job, one in cases]
        )

    def _most_alike(self, recipe: Recipe) -> list[tuple[Candidate, float]]:
        steps = [self.space.steps(recipe, run.recipe) for run, _ in self._paces]
        return [paced for paced, step in zip(self._paces, steps, strict=True) if step == min(steps)]

    def _at_known_pace(self, estimate: Candidate) -> Candidate:
        """Its speed is taken to be as far from the coarse estimate as that of the runs that are most like it."""
        pace = statistics.geometric_mean([pace for _, pace in self._most_alike(estimate.recipe)] or [1])
        return estimate.replace(
            **{name: speed * pace for name in _SPEEDS if (speed := getattr(estimate, name))}
        )

    def _at_measured_pace(self, prediction: Candidate) -> Candidate:
        """The same for an exact dry run, by how far those trials were from theirs."""
        trials = [run for run, _ in self._most_alike(prediction.recipe) if run.predicted]
        speeds = {
            name: speed
            * statistics.geometric_mean(getattr(one, name) / getattr(one.predicted, name) for one in trials)
            for name in _SPEEDS
            if trials and (speed := getattr(prediction, name))
        }
        return prediction.replace(**speeds)

    def _correct(self, history: History) -> None:
        planner, sizes = self.planner, [size for size, _ in self.planner.batches]
        # A dry run that fits corrects nothing, and a failure that a remedy has mended says nothing of others.
        runs = [one for one in history.trials if one.fits]
        runs += [one for one in history.candidates if one.ran_out and not history.is_bettered(one)]
        # A coarse estimate only scales to the data's lengths, so until a trial is timed the exact runs correct it.
        timed = [one for one in runs if one.fits and one.speed and _is_timed(one)]
        exact = history.fits(ran=True) + history.fits(ran=False) if self.resolved.description.lengths else []
        paced, lessons = timed or exact, []
        self._paces = [
            (run, run.speed / planner.speeds(coarse)[sizes.index(int(run.recipe[BATCH]))])
            for run, coarse in zip(paced, planner.coarse([run.recipe for run in paced]), strict=True)
            if isinstance(coarse, Coarse) and run.speed
        ]
        for run, coarse in zip(runs, planner.coarse([run.recipe for run in runs]), strict=True):
            if isinstance(coarse, Coarse):
                column = sizes.index(int(run.recipe[BATCH]))
                seen = coarse.peaks(trains_only=_is_timed(run))
                lessons.append(
                    _Lesson(run, coarse.peaks()[:, column], _sides(run.needed) / seen[:, column].clip(1))
                )
        leanest: dict[Kind, Floats] = {}
        for recipe, coarse in planner.known():
            kind = self.space.kind(recipe)
            leanest[kind] = np.minimum(leanest.get(kind, np.inf), coarse.peaks()[:, 0])
        planner.correct({kind: self._factors(kind, lessons, least) for kind, least in leanest.items()})

    def _factors(self, kind: Kind, lessons: Sequence[_Lesson], least_bytes: Floats) -> Floats:
        """What the kind's estimates of VRAM and RAM have to be multiplied by. `least_bytes` is the smallest of them."""
        fits = [one for one in lessons if one.run.fits]
        own = [one for one in fits if one.run.kind == kind]
        factors: Floats = np.median([one.ratios for one in own or fits], axis=0) if fits else np.ones(2)
        fitted_bytes = np.max([np.zeros(2), *(one.estimate for one in own)], axis=0)
        for run, estimate, _ in lessons:
            side = 0 if run.outcome == "gpu_oom" and self.budget.on_gpu else 1
            if run.kind != kind or run.fits or (estimate[side] <= fitted_bytes[side] and not run.whole_run):
                continue
            if not run.was_stopped:
                used = run.needed if load_ratio(run.needed, self.budget) > 1 else run
                factors[side] = max(factors[side], _sides(used)[side] / estimate[side])
            elif (
                limit := self.planner.limits[side]
            ) < np.inf:  # It did not tell what it needed, so the search bisects.
                halfway = (max(fitted_bytes[side], least_bytes[side]) + estimate[side]) / 2
                factors[side] = max(factors[side], limit / halfway)
        return factors


def _is_timed(run: Candidate) -> bool:
    return run.evidence == "measured" and not run.whole_run


def _sides(usage: Usage) -> Floats:
    return np.array([usage.vram_bytes or 0, usage.ram_bytes or 0], dtype=float)


def expected(
    predictor: Predictor,
    workload: Workload,
    setup: Setup,
    budget: Budget,
    lengths: SampleLengths | None = None,
) -> Figures | None:
    """A dry run's figures. For compiled code, which it cannot see: the stand-in's speed, and its RAM with the compiler's."""
    seen = stand_in(setup)
    (prediction,) = predictor.exact([(workload, seen, budget, lengths)])
    if isinstance(prediction, Failure):
        return None
    figures, extra_bytes = prediction.figures, COMPILER_BYTES * budget.gpus
    if seen == setup:
        return figures
    return Figures(
        samples_per_s=figures.samples_per_s,
        data_samples_per_s=figures.data_samples_per_s,
        ram_bytes=(figures.ram_bytes or 0) + extra_bytes,
        phases={
            name: Usage(ram_bytes=(one.ram_bytes or 0) + extra_bytes) for name, one in figures.phases.items()
        },
    )
