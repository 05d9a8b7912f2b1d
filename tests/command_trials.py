"""Trials of a command on the CPU, with no search around them."""

from contextlib import closing, contextmanager

from autofit.hardware.budget import Budget
from autofit.hardware.resolve import Target
from autofit.process.deadline import Deadline
from autofit.programs.command import command_workload
from autofit.result import Candidate
from autofit.setup import Setup
from autofit.trial.launchers import CommandLauncher
from autofit.trial.run import Trial
from autofit.trial.runner import Runner


@contextmanager
def opened(*words, **changes):
    """A runner for the command, and its trial."""
    workload = command_workload(list(map(str, words)))
    with closing(Runner(CommandLauncher(workload, Deadline()), 300)) as runner:
        yield runner, Trial(Candidate(recipe={}), workload, Setup(**changes), Target(Budget()))


def record_of(*words, **changes):
    with opened(*words, **changes) as (runner, trial):
        return runner._first_start(trial, "time")
