"""The choice of trials, against made-up trials that differ from the real estimates as the loop cannot know."""

import random
import tempfile
from pathlib import Path

import model_configs
import pytest
from jobs import resolved_job

from autofit.result import judge
from autofit.search.loop import Search
from autofit.search.program import Progress
from autofit.sizes import MIB
from autofit.trial.run import Run

pytestmark = pytest.mark.slow

PINS = {
    "checkpointing": "off",
    "optimizer": "adamw",
    "loss": "standard",
    "precision": "fp32",
    "method": "full,lora",
}


class Trials:
    """In place of a Runner. `fares` gives a recipe's RAM and speed as multiples of the dry run's, or its outcome."""

    def __init__(self, fares, folder):
        self.fares, self.folder = fares, folder

    def trial(self, trial):
        fared, figures = self.fares(trial.blank.recipe), trial.predicted
        candidate = trial.blank.replace(evidence="measured", ran_on="cpu")
        if isinstance(fared, str):
            return Run(candidate.replace(outcome=fared, reason=fared), trial.setup)
        candidate = candidate.replace(
            ram_bytes=int(figures.phases["training"].ram_bytes * fared[0]),
            samples_per_s=figures.samples_per_s * fared[1],
        )
        if judge(candidate, trial.target.budget)[0] != "fits":  # As the watchdog would stop it.
            candidate = candidate.replace(
                outcome="host_oom", reason="stopped", ram_bytes=trial.target.budget.ram_bytes
            )
        return Run(candidate, trial.setup)

    def whole_run(self, trial, export):
        run = self.trial(trial)
        return Run(run.candidate.replace(whole_run=True, verified=True), run.setup)

    def scratch(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def with_weights(self, workload, *_):
        return workload


@pytest.fixture
def search(tmp_path_factory, monkeypatch):
    def run(fares, ram="8GB", **pins):
        resolved = resolved_job(model, device="cpu", ram=ram, seq_len=128, effective_batch=8, **PINS | pins)
        runner = Trials(fares, model)
        everything = [
            runner.trial(resolved.trial({**recipe, "batch_size": size}, resolved.workload)).candidate
            for grid in resolved.space.grids().values()
            for recipe, _ in grid
            for size, _ in resolved.space.batches()
        ]
        fastest = max(one.samples_per_s for one in everything if one.fits)
        return Search(resolved, runner, Progress()).run(), fastest

    model = model_configs.write("wordy", tmp_path_factory.getbasetemp())
    monkeypatch.setattr("autofit.programs.model.ModelProgram.earlier_runs", lambda *_: (None, []))
    return run


@pytest.mark.parametrize("seed", range(20))
def test_the_winner_is_within_3_percent_of_the_fastest_in_six_trials(search, seed):
    """Each doubling of the micro-batch, and the method, is up to 15% from its estimate."""
    chance = random.Random(seed)
    slope, lora, memory = (chance.uniform(0.85, 1.15) for _ in range(3))

    def fares(recipe):
        return memory, slope ** recipe["batch_size"].bit_length() * (
            lora if recipe["method"] == "lora" else 1
        )

    result, fastest = search(fares, ram=f"{chance.choice((1400, 1700, 8000))}MiB")
    assert result.best.samples_per_s >= 0.97 * fastest
    assert [trial.whole_run for trial in result.trials].index(True) == len(result.trials) - 1 <= 6


def test_a_method_that_is_estimated_to_miss_narrowly_still_gets_a_trial(search):
    def fares(recipe):
        return (0.95, 1.25) if recipe["method"] == "lora" else (1, 1)

    roomy, _ = search(fares, method="full", batch_size=1)
    result, fastest = search(fares, ram=f"{roomy.best.ram_bytes * 1.02 / 0.95 / MIB:.0f}MiB", batch_size=1)
    assert result.trials[0].recipe["method"] == "full"
    assert result.best.recipe["method"] == "lora" and result.best.samples_per_s == fastest


def test_memory_that_is_far_above_its_estimate_is_found_by_bisecting(search):
    result, fastest = search(lambda recipe: (recipe["batch_size"] ** 2, recipe["batch_size"]), method="full")
    assert result.best.samples_per_s == fastest
    assert result.best.ram_bytes < 8000 * MIB and len(result.trials) <= 5


def test_an_option_that_fails_is_not_tried_again_at_other_sizes_or_with_other_options(search):
    def fares(recipe):
        return "diverged" if recipe["method"] == "lora" else (1, 1)

    result, _ = search(fares, checkpointing="off,full")
    assert result.best.recipe["method"] == "full"
    assert [trial.outcome for trial in result.trials].count("diverged") <= 2  # Of eight recipes.
