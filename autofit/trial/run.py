"""What a trial is asked to run, and what it leaves."""

from dataclasses import dataclass, field
from typing import Any

from autofit.description import SampleLengths
from autofit.errors import AutofitError
from autofit.hardware.resolve import Target
from autofit.inject.events import Observations as Observations
from autofit.result import Candidate, Figures
from autofit.setup import COMMAND_TASK, Setup, Workload
from autofit.trace.base import Trace
from autofit.trace.epoch import Epoch
from autofit.trial.inputs import Inputs


@dataclass(frozen=True)
class Trial:
    # The recipe, its label and its cost, with no figures.
    blank: Candidate
    workload: Workload
    # For a command or a function, only the changes to its own settings.
    setup: Setup
    target: Target
    # A dry run's figures, where there is one.
    predicted: Figures | None = None
    # What an earlier run saw. Its `setup` has the settings that are replaced.
    known: Observations = field(default_factory=Observations)
    # Whether one step is recorded as a Trace. A command's always is.
    records: bool = False
    # Whether a command runs every step.
    whole: bool = False
    # The user's data, for the whole run of a model's name.
    data: Any = None
    lengths: SampleLengths | None = None

    @property
    def epoch(self) -> Epoch | None:
        return Epoch(self.lengths, self.setup, self.target.budget.ranks) if self.lengths else None

    @property
    def is_command(self) -> bool:
        """Whether the training loop is the user's, as it also is where a function builds the Trainer."""
        return self.workload.task == COMMAND_TASK

    @property
    def expected_setup(self) -> Setup:
        """All its settings, as far as they are known before it runs."""
        if not self.is_command:
            return self.setup
        own = self.known.setup.merge(training=self.setup.training)
        return own.replace(deepspeed=self.setup.deepspeed or own.deepspeed)


@dataclass(frozen=True)
class Run:
    """It can be pickled, and holds no secret."""

    candidate: Candidate
    setup: Setup
    observations: Observations = field(default_factory=Observations)
    trace: Trace | None = None
    notes: tuple[str, ...] = ()
    # Why a command did not come to train, where memory was not the cause.
    error: AutofitError | None = None
    # None for autofit's own Trainer.
    inputs: Inputs | None = None

    def is_current(self) -> bool:
        """Whether all that a command read is known, and unchanged."""
        return self.inputs is None or self.inputs.are_unchanged()
