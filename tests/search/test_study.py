import errno
from unittest import mock

import optuna
import pytest

from autofit.hardware.budget import Budget
from autofit.result import Candidate
from autofit.search.study import store, stored_runs, study_of
from autofit.setup import Setup
from autofit.trial.run import Run


@pytest.fixture(autouse=True)
def empty(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOFIT_CACHE", str(tmp_path))


def budget(ram_bytes=1000):
    return Budget(ram_bytes=ram_bytes, headroom=0)


def candidate(size, **fields):
    recipe = {"method": "full", "batch_size": size, "grad_accum": 32 // size}
    return Candidate(recipe=recipe, evidence="measured", ran_on="cpu", samples_per_s=size, **fields)


def record(size, **fields):
    store("key", Run(candidate(size, **fields), Setup()), budget())


def sizes(ram_bytes=1000, key="key"):
    return [run.candidate.recipe["batch_size"] for run in stored_runs(key, budget(ram_bytes))]


def test_finished_trials_are_reused_while_they_hold():
    record(1, ram_bytes=900)
    record(2, outcome="host_oom", ram_bytes=1001)
    record(4, outcome="crashed")
    record(8, outcome="timeout")
    record(16, outcome="host_oom", ram_bytes=500)  # Killed below its budget.
    assert sizes() == [1, 2]
    assert sizes(ram_bytes=2000) == [1]
    assert sizes(ram_bytes=800) == [2]
    assert sizes(key="another job") == []


def test_a_damaged_trial_is_left_out(tmp_path):
    for size in (1, 2):
        record(size, ram_bytes=1)
    first = min((tmp_path / "studies" / "key").iterdir())
    first.write_text(first.read_text()[:-9] + 'AAAAAAAA"')
    assert sizes() == [2]


def test_a_full_disk_costs_only_the_entry(monkeypatch):
    record(1, ram_bytes=1)
    monkeypatch.setattr("autofit.cache.write_whole", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    record(2, ram_bytes=1)
    assert sizes() == [1]


def test_the_best_trial_keeps_the_budget_and_the_study_can_be_stored(tmp_path):
    runs = [
        candidate(8, outcome="host_oom", ram_bytes=500),  # Stopped before its peak.
        candidate(4, outcome="host_oom", ram_bytes=1200),
        candidate(16, outcome="crashed"),
        candidate(2, ram_bytes=900),
        candidate(1, ram_bytes=800),
    ]
    study = study_of(runs, budget())
    assert study.best_params == {"method": "full", "batch_size": 2}
    assert [trial.state.name for trial in study.trials].count("FAIL") == 1
    stored = optuna.create_study(storage=f"sqlite:///{tmp_path}/study.db", direction="maximize")
    stored.add_trials(study.trials)
    assert stored.best_trial.user_attrs["ram_bytes"] == 900
