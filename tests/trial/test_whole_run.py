"""The whole-run check of a command: which starts it takes, and what it says of one that cannot resume."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from command_trials import opened

from autofit.devices.meter import Peak
from autofit.hardware.budget import Budget
from autofit.hardware.resolve import Target
from autofit.programs.command import command_workload
from autofit.result import Candidate
from autofit.setup import Setup
from autofit.sizes import GIB
from autofit.trial.failures import Ending
from autofit.trial.launchers import Launcher
from autofit.trial.run import Observations, Trial
from autofit.trial.runner import Runner
from autofit.trial.watch import Record

TRIAL = Trial(Candidate(recipe={}), command_workload(["python"]), Setup(), Target(Budget(ram_bytes=4 * GIB)))
ZERO = replace(TRIAL, setup=Setup(deepspeed={"zero_optimization": {"stage": 2}}))


class MadeUp(Launcher):
    def __init__(self, folder, resumes=True, resuming="fits", resume_bytes=GIB):
        self.server, self.modes = SimpleNamespace(pid=2**22, folder=folder), []
        self.resumes, self.resuming, self.resume_bytes = resumes, resuming, resume_bytes

    def follow(self, trial, plan, time_limit_s):
        self.modes.append(plan.mode)
        outcome, size = (self.resuming, self.resume_bytes) if plan.mode == "resume" else ("fits", GIB)
        setup = Setup(training={"gradient_accumulation_steps": 8})
        seen = Observations(trainer="Trainer", setup=setup, resumes=self.resumes)
        peak = Peak(phase="training", resident_bytes=size)
        return Record({0: [peak]}, ending=Ending(outcome, "KeyError"), observations=seen)


@pytest.mark.parametrize(
    ("before", "resumes", "modes"),
    [
        (TRIAL, True, ["time", "resume"]),
        (ZERO, True, ["time", "train", "resume"]),
        (TRIAL, False, ["time", "train"]),
    ],
)
def test_it_resumes_from_the_trial_just_before_it(before, resumes, modes, tmp_path):
    runner = Runner(launcher := MadeUp(tmp_path, resumes), 1)
    runner.trial(before)
    run = runner.whole_run(TRIAL)
    assert (launcher.modes, run.candidate.verified) == (modes, True)
    assert ("resume" in run.candidate.phases) == resumes == ("was not checked" not in str(run.notes))


def test_resuming_is_held_to_the_budget(tmp_path):
    candidate = Runner(MadeUp(tmp_path, resume_bytes=5 * GIB), 1).whole_run(TRIAL).candidate
    assert (candidate.outcome, candidate.verified, candidate.peak_phase) == ("host_oom", False, "resume")


def test_a_failure_to_resume_counts_only_against_a_recipe_that_changes_the_checkpoint(tmp_path):
    runner = Runner(MadeUp(tmp_path, resuming="crashed"), 1)
    own, changed = runner.whole_run(TRIAL), runner.whole_run(ZERO)
    assert (own.candidate.outcome, own.candidate.verified) == ("fits", False) and "KeyError" in own.notes[0]
    assert (changed.candidate.outcome, changed.candidate.reason) == ("crashed", "resuming failed: KeyError")


LOOP = """
import sys, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), float(open("rate").read()))
for batch in torch.utils.data.DataLoader([torch.ones(4)] * 100, 2):
    model(batch).sum().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_a_loop_of_the_users_own_is_timed_often_and_has_to_stay_finite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with opened(sys.executable, "-c", LOOP) as (runner, trial):
        (tmp_path / "rate").write_text("0")
        tried, checked = runner.trial(trial), runner.whole_run(trial)
        assert tried.observations.steps > 5 and tried.candidate.breakdown and tried.is_current()
        assert checked.candidate.verified and "loop of its own, so resuming was not" in checked.notes[-1]
        (tmp_path / "rate").write_text("1e38")
        candidate = runner.trial(trial).candidate
    assert (candidate.outcome, candidate.reason) == ("diverged", "the weights are no longer finite")
