"""The Optuna study behind a measured search: its storage, its sampler and its pruner."""

import sqlite3
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from autofit.cache import cache_folder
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
# Another search holds the database for milliseconds, unless its disk stalls or it is suspended.
_LOCK_WAIT_S = 60.0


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


def _is_unavailable(error: BaseException | None) -> bool:
    """Whether SQLite, under Optuna's and SQLAlchemy's errors, blames a lock or the disk and not the file."""
    while error is not None and not isinstance(error, sqlite3.Error):
        error = error.__cause__ or error.__context__
    name = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
    return name.startswith(("BUSY", "LOCKED", "READONLY", "CANTOPEN", "FULL", "IOERR", "PERM"))


class Study:
    def __init__(self, key: str | None, space: Space, budget: Budget) -> None:
        """With no key it is kept in memory only."""
        self.budget = budget
        self._sampler = ShortlistSampler(
            {key: CategoricalDistribution(list(offered)) for key, offered in space.offered.items()}
        )
        with _quiet():
            self._study = (
                self._open(None) if key is None else self._open_stored(cache_folder("studies") / f"{key}.db")
            )

    def _open(self, storage: optuna.storages.BaseStorage | None) -> optuna.Study:
        return optuna.create_study(
            study_name="autofit",
            storage=storage,
            direction="maximize",
            sampler=self._sampler,
            load_if_exists=True,
        )

    def _open_stored(self, path: Path) -> optuna.Study:
        def connect() -> sqlite3.Connection:
            return sqlite3.connect(path, timeout=_LOCK_WAIT_S, check_same_thread=False)

        def opened() -> optuna.Study:
            with closing(connect()) as database:
                if database.execute("pragma quick_check").fetchone() != ("ok",):
                    raise sqlite3.DatabaseError
            # The path stays out of the URL, where `?` and `%` would mean something else.
            return self._open(
                optuna.storages.RDBStorage("sqlite:///study", engine_kwargs={"creator": connect})
            )

        with FileLock(path.with_suffix(".lock")):
            try:
                return opened()
            except Exception as error:
                if _is_unavailable(error):  # It is healthy, so this search keeps its own trials in memory.
                    return self._open(None)
            # Damaged, or half made by a search that was killed.
            path.unlink(missing_ok=True)
            return opened()

    def finished(self) -> list[Candidate]:
        """The runs of earlier searches that still hold under today's budget."""
        candidates = []
        for trial in self._study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL]):
            if "candidate" not in trial.user_attrs:
                continue
            candidate = Candidate.model_validate(trial.user_attrs["candidate"])
            then = trial.user_attrs["limits"]
            now = [self.budget.vram_limit_bytes, self.budget.ram_limit_bytes]
            no_more_room = all(
                new is None or old is None or new <= old * _SAME_LIMIT
                for new, old in zip(now, then, strict=True)
            )
            # A crash, or a library that was missing, may have been mended since.
            holds = {
                "fits": judge(candidate, self.budget)[0] == "fits",
                "crashed": False,
                "unsupported": False,
            }
            if holds.get(candidate.outcome, no_more_room):
                candidates.append(candidate)
        return candidates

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

        candidate = None
        try:
            candidate = trial_of(trial.params, is_hopeless)
            trial.set_user_attr("limits", [self.budget.vram_limit_bytes, self.budget.ram_limit_bytes])
            trial.set_user_attr("candidate", candidate.model_dump(mode="json"))
            return candidate
        finally:
            with _quiet():
                if candidate is None or not candidate.fits:
                    self._study.tell(trial, state=TrialState.FAIL)
                elif candidate.pruned:
                    self._study.tell(trial, state=TrialState.PRUNED)
                else:
                    self._study.tell(trial, candidate.samples_per_s or 0)
