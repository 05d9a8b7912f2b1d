"""The Optuna study behind a measured search: its storage, its sampler and its pruner."""

import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from autofit.cache import recall_all, remember
from autofit.hardware.budget import Budget
from autofit.plugin import Recipe
from autofit.result import Candidate, judge
from autofit.search.space import Space

# A trial that reaches less than this share of the best speed is cut short.
CLEARLY_SLOWER = 0.7
# Of the recipes that could still win, the sampler chooses among this many of the likeliest.
SHORTLIST = 2
_TRIALS_BEFORE_SAMPLING = 3
# What is free differs a little from one run to the next.
_SAME_LIMIT = 1.02


class ShortlistSampler(optuna.samplers.BaseSampler):
    """Takes the predicted best at first. Later TPE chooses among the leaders, by what the trials showed."""

    def __init__(self, distributions: dict[str, BaseDistribution]) -> None:
        self.distributions = distributions
        self.shortlist: Sequence[Recipe] = ()
        self._tpe = optuna.samplers.TPESampler(seed=0, n_startup_trials=_TRIALS_BEFORE_SAMPLING)

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        leaders = self.shortlist[:SHORTLIST]
        if len(study.get_trials(states=[TrialState.COMPLETE])) < _TRIALS_BEFORE_SAMPLING:
            return dict(leaders[0])
        disputed = [key for key in search_space if len({recipe[key] for recipe in leaders}) > 1]
        liked = {key: self.sample_independent(study, trial, key, search_space[key]) for key in disputed}
        return dict(
            max(leaders, key=lambda recipe: sum(recipe[key] == value for key, value in liked.items()))
        )

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._tpe.sample_independent(study, trial, param_name, param_distribution)


@contextmanager
def _quiet() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(level)


class Study:
    """It lives in memory. Each finished trial is also one entry of the cache, so searches need no lock."""

    def __init__(self, key: str | None, space: Space, budget: Budget) -> None:
        """With no key nothing is stored."""
        self.budget, self._folder = budget, key and f"studies/{key}"
        self._sampler = ShortlistSampler(
            {key: CategoricalDistribution(list(offered)) for key, offered in space.offered.items()}
        )
        with _quiet():
            self._study = optuna.create_study(direction="maximize", sampler=self._sampler)
            for stored in recall_all(self._folder) if self._folder else ():
                candidate = Candidate.model_validate(stored["candidate"])
                if self._holds(candidate, stored["vram_limit_bytes"]):
                    self._study.enqueue_trial(stored["params"])
                    self._tell(self._study.ask(self._sampler.distributions), candidate)

    def _holds(self, candidate: Candidate, vram_limit_bytes: int | None) -> bool:
        """Whether a run under that limit would end in the same way today."""
        if candidate.fits:
            return judge(candidate, self.budget)[0] == "fits"
        if candidate.outcome == "host_oom":  # Below the budget, it was the machine that had no more.
            limit = self.budget.ram_limit_bytes
            return limit is not None and (candidate.ram_bytes or 0) * _SAME_LIMIT > limit
        if candidate.outcome == "gpu_oom":
            now, then = self.budget.vram_limit_bytes, vram_limit_bytes
            return now is None or then is None or now <= then * _SAME_LIMIT
        # The cause of a crash, a timeout or a missing library may have gone since.
        return candidate.outcome == "diverged"

    def finished(self) -> list[Candidate]:
        """Its runs, which begin with those of earlier searches that still hold under today's budget."""
        trials = self._study.get_trials(deepcopy=False)
        return [trial.user_attrs["candidate"] for trial in trials if "candidate" in trial.user_attrs]

    def run(
        self,
        shortlist: Sequence[Recipe],
        best_speed: float,
        trial_of: Callable[[Recipe, Callable[[float], bool]], Candidate],
    ) -> Candidate:
        """Run one of the recipes. `trial_of` gets it, and a function that tells whether a speed is hopeless."""
        self._sampler.shortlist = shortlist
        self._study.pruner = optuna.pruners.ThresholdPruner(lower=CLEARLY_SLOWER * best_speed)
        with _quiet():
            trial = self._study.ask(self._sampler.distributions)
        speeds: list[float] = []

        def is_hopeless(speed: float) -> bool:
            speeds.append(speed)
            trial.report(statistics.median(speeds), len(speeds))
            return trial.should_prune()

        candidate = trial_of(trial.params, is_hopeless)
        if self._folder:
            stored = {"params": trial.params, "vram_limit_bytes": self.budget.vram_limit_bytes}
            name = f"{time.time_ns()}-{os.getpid()}"
            remember(name, {**stored, "candidate": candidate.model_dump(mode="json")}, self._folder)
        with _quiet():
            self._tell(trial, candidate)
        return candidate

    def _tell(self, trial: optuna.Trial, candidate: Candidate) -> None:
        trial.set_user_attr("candidate", candidate)
        if not candidate.fits:
            self._study.tell(trial, state=TrialState.FAIL)
        elif candidate.pruned:
            self._study.tell(trial, state=TrialState.PRUNED)
        else:
            self._study.tell(trial, candidate.samples_per_s or 0)
