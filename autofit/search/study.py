"""The Optuna study that holds a search's runs, and the cache that keeps them for the next search."""

import base64
import os
import pickle
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from autofit.cache import key_of, recall_all, remember
from autofit.hardware.budget import Budget
from autofit.hardware.machine import Machine
from autofit.hardware.resolve import Target
from autofit.job import Job
from autofit.result import Candidate, budget_shares, judge
from autofit.search.recipes import ACCUM, BATCH
from autofit.setup import Value
from autofit.trial.run import Run

# What is free on a machine differs by about this much from one search to the next.
_SAME_LIMIT = 1.02
# job.py's bound on a count.
_BATCHES = IntDistribution(1, 2**24, log=True)


@contextmanager
def _quiet() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


class Study:
    """A recipe is a trial's parameters, its speed is the value, and each budget is a constraint."""

    def __init__(self, choices: Mapping[str, Sequence[Value]], budget: Budget) -> None:
        self._budget = budget
        self._distributions: dict[str, BaseDistribution] = {
            key: _BATCHES if key == BATCH else CategoricalDistribution(values)
            for key, values in choices.items()
            if key != ACCUM
        }
        with _quiet():  # The search names every trial's recipe, so the sampler is never asked.
            self.optuna = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler())

    @property
    def runs(self) -> list[Run]:
        return [trial.user_attrs["run"] for trial in self.optuna.get_trials(deepcopy=False)]

    def record(self, candidate: Candidate, **attributes: object) -> None:
        params = {key: value for key, value in candidate.recipe.items() if key in self._distributions}
        with _quiet():
            self.optuna.enqueue_trial(params, attributes)
            trial = self.optuna.ask({key: self._distributions[key] for key in params})
            if not (candidate.fits or candidate.ran_out):
                self.optuna.tell(trial, state=TrialState.FAIL)
                return
            excess = {name: share - 1 for name, share in budget_shares(candidate, self._budget).items()}
            if candidate.ran_out and max(excess.values(), default=0) <= 0:  # It was stopped before its peak.
                excess["VRAM" if candidate.outcome == "gpu_oom" else "RAM"] = 1
            for name, share in excess.items():
                trial.set_constraint(name, share)
            self.optuna.tell(trial, candidate.speed)


def study_of(runs: Sequence[Candidate], budget: Budget) -> optuna.Study:
    """For Optuna's plots and its dashboard, so it holds only plain values."""
    choices: dict[str, list[Value]] = {}
    for key, value in dict.fromkeys(choice for run in runs for choice in run.recipe.items()):
        choices.setdefault(key, []).append(value)
    study = Study(choices, budget)
    for run in runs:
        study.record(run, **run.model_dump(mode="json", exclude={"recipe", "predicted"}))
    return study.optuna


def study_key(job: Job, target: Target, machine: Machine, *program: object) -> str:
    """The same for searches whose runs are each other's. `program` is whatever tells the program from others."""
    hardware = machine.cpu_name, machine.cores, machine.ram_total_bytes, [gpu.uuid for gpu in target.gpus]
    return key_of(
        job.replace(model="", max_trials=None, timeout_s=None, epochs=None, samples=None), hardware, *program
    )


def store(key: str | None, run: Run, budget: Budget) -> None:
    """Each run is an entry of its own, so searches need no lock."""
    if key is not None:
        entry = base64.b64encode(pickle.dumps((run, budget.vram_limit_bytes))).decode()
        remember(f"{time.time_ns()}-{os.getpid()}", entry, f"studies/{key}")


def stored_runs(key: str | None, budget: Budget) -> list[Run]:
    """Those of earlier searches that would end in the same way today."""
    entries = [pickle.loads(base64.b64decode(entry)) for entry in recall_all(f"studies/{key}")] if key else []
    return [run for run, limit in entries if _holds(run.candidate, limit, budget) and run.is_current()]


def _holds(candidate: Candidate, vram_limit_bytes: int | None, budget: Budget) -> bool:
    if candidate.fits:
        return judge(candidate, budget)[0] == "fits"
    if candidate.outcome == "host_oom":  # Below the budget, it was the machine that had no more.
        limit = budget.ram_limit_bytes
        return limit is not None and (candidate.ram_bytes or 0) * _SAME_LIMIT > limit
    if candidate.outcome == "gpu_oom":
        now, then = budget.vram_limit_bytes, vram_limit_bytes
        return now is None or then is None or now <= then * _SAME_LIMIT
    # The cause of a crash, a timeout or a missing library may have gone since.
    return candidate.outcome == "diverged"
