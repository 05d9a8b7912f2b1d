"""Real trials on the CPU, with predictions that are wrong on purpose."""

from pathlib import Path

import model_configs
import numpy as np
import pytest

import autofit
from autofit.devices.base import DEVICES
from autofit.predict.coarse_figures import Coarse
from autofit.predict.predictor import Predictor
from autofit.sizes import MIB
from autofit.trial.run import Run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked_whole_run")]

PLAIN = {
    "device": "cpu",
    "method": "full",
    "checkpointing": "off",
    "optimizer": "adamw",
    "loss": "standard",
    "precision": "fp32",
}


@pytest.fixture
def wordy(tmp_path):
    return model_configs.write("wordy", tmp_path)


def mislead(monkeypatch, memory):
    """Scale every estimate's memory, and make larger batches look much faster."""
    coarse = Predictor.coarse

    def wrong(*arguments):
        tables = [one.table for one in coarse(*arguments)]
        return [
            Coarse(np.vstack([table[:-1] * memory, 0.5 ** np.arange(table.shape[1])])) for table in tables
        ]

    monkeypatch.setattr(Predictor, "coarse", wrong)


def test_the_search_survives_the_ram_watchdog(monkeypatch, wordy):
    mislead(monkeypatch, memory=0.3)
    result = autofit.find(wordy, ram="1500MiB", seq_len=256, effective_batch=8, batch_size=[1, 8], **PLAIN)
    first = result.trials[0]
    assert (first.recipe["batch_size"], first.outcome) == (8, "host_oom")
    assert "watchdog" in first.reason
    assert (result.best.recipe["batch_size"], result.best.verified) == (1, True)
    assert result.best.ram_bytes <= 1500 * MIB * 0.95
    assert list(result.best.phases) == ["load", "training", "evaluation", "save", "resume"]


def test_the_search_survives_an_out_of_memory_error_inside_a_step(monkeypatch, wordy):
    monkeypatch.setitem(DEVICES, "cpu", "faulty_devices:Capped")
    mislead(monkeypatch, memory=1)
    result = autofit.find(wordy, ram="8GB", seq_len=64, effective_batch=8, **PLAIN)
    assert [(trial.recipe["batch_size"], trial.outcome) for trial in result.trials[:2]] == [
        (8, "gpu_oom"),
        (4, "gpu_oom"),
    ]
    assert result.trials[0].peak_phase == "training"
    assert result.best.recipe["batch_size"] <= 2
    assert result.best.verified


def test_predictions_that_are_too_high_are_corrected(monkeypatch, wordy):
    job = {"seq_len": 64, "effective_batch": 4, **PLAIN}
    ram = f"{autofit.estimate(wordy, batch_size=4, **job).ram_bytes * 1.15 / MIB:.0f}MiB"
    mislead(monkeypatch, memory=1.3)
    result = autofit.find(wordy, ram=ram, batch_size=[1, 4], **job)
    runs = [(trial.recipe["batch_size"], trial.whole_run, trial.outcome) for trial in result.trials]
    assert runs[:2] == [(1, False, "fits"), (4, False, "fits")]


def test_a_winner_that_fails_the_whole_run_gives_way(monkeypatch, tiny_gpt2):
    monkeypatch.setitem(DEVICES, "cpu", "faulty_devices:FullFineTuningCannotSave")
    monkeypatch.setattr("autofit.search.ranking.TIE", 0.999)
    result = autofit.find(tiny_gpt2, seq_len=24, effective_batch=1, **PLAIN | {"method": "full,lora"})
    checks = [(trial.recipe["method"], trial.outcome) for trial in result.trials if trial.whole_run]
    assert checks == [("full", "host_oom"), ("lora", "fits")]
    assert (result.best.recipe["method"], result.best.verified) == ("lora", True)


def test_the_same_bug_in_every_trial_ends_the_search_with_that_error(monkeypatch, tiny_gpt2, command):
    monkeypatch.setitem(DEVICES, "cpu", "faulty_devices:Buggy")
    ended = command(tiny_gpt2, "--device", "cpu", "--seq-len", 20)
    assert ended.status == 3
    assert "every trial failed with KeyError" in ended.err
    assert ended.err.count("Trial ") <= 3
    assert "faulty_devices.py" in Path(ended.err.split("The log is ")[1].strip()).read_text()


def test_the_time_limit_reports_the_best_so_far_as_unverified(monkeypatch, tiny_gpt2):
    from autofit.process.deadline import OutOfTime

    def out_of_time(*_):
        raise OutOfTime

    monkeypatch.setattr("autofit.trial.runner.Runner.whole_run", out_of_time)
    result = autofit.find(tiny_gpt2, seq_len=12, effective_batch=1, timeout="1h", **PLAIN)
    assert (result.stopped, result.best.evidence, result.best.verified) == ("timeout", "measured", False)
    assert "Out of time. Best so far" in repr(result)


def test_a_trial_that_is_killed_below_its_budget_is_repeated(monkeypatch, tiny_gpt2):
    outcomes = iter(["host_oom"])

    def run(_, trial, *export):
        outcome = next(outcomes, "fits")
        candidate = trial.blank.replace(
            evidence="measured", ran_on="cpu", outcome=outcome, ram_bytes=MIB, samples_per_s=1
        )
        return Run(candidate.replace(whole_run=bool(export)), trial.setup)

    for name in ("trial", "whole_run"):
        monkeypatch.setattr(f"autofit.trial.runner.Runner.{name}", run)
    result = autofit.find(tiny_gpt2, seq_len=10, effective_batch=1, **PLAIN)
    assert [trial.outcome for trial in result.trials] == ["fits", "fits"]
