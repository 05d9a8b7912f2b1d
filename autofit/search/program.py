"""What a search works with: a Program, an Estimator, and a job that has been settled for them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from autofit.cache import library_versions
from autofit.description import Description
from autofit.hardware.budget import Budget
from autofit.hardware.machine import Machine
from autofit.hardware.resolve import Target
from autofit.job import DEFAULT_EFFECTIVE_BATCH, Job
from autofit.plugin import Option, Recipe
from autofit.result import Candidate, Figures, Moment
from autofit.search.space import Space
from autofit.setup import Setup, Workload
from autofit.trial.run import Observations, Run, Trial
from autofit.trial.runner import Runner

# Half a million tokens is the step that GPT-3's smaller models were pretrained with (Brown et al. 2020).
_LARGE_STEP = 2**19


class Remarks(NamedTuple):
    """What a result says of the user's own settings."""

    notes: list[str]
    own_setup: Setup | None
    unaccounted: list[str]
    by_hand: list[str]


class Program(ABC):
    """What is trained: a model by its name, an nn.Module, a function that builds a Trainer, or a command."""

    machine: Machine
    # The user's data, where autofit reads it itself.
    data: Any = None
    # The options of a job that its own code decides.
    decides: tuple[str, ...] = ()

    @abstractmethod
    def target(self, job: Job, *, wants_trials: bool) -> tuple[Target, Runner | None]:
        """The hardware that the job is for, and what runs trials on it, if any are to run."""

    @abstractmethod
    def settle(self, job: Job, target: Target | None = None) -> ResolvedJob:
        """The job as its flags give it. What the flags leave open stays as in the user's own settings."""

    @abstractmethod
    def resolve(self, job: Job, target: Target | None = None) -> ResolvedJob:
        """A settled job, or a variant of one, with its model looked at and its recipes listed."""

    @abstractmethod
    def estimator(self, resolved: ResolvedJob) -> Estimator: ...

    @abstractmethod
    def earlier_runs(self, resolved: ResolvedJob) -> tuple[str | None, list[Run]]:
        """The key under which the job's runs are stored, if they can be, and the runs that a search starts with."""

    @abstractmethod
    def varied(self, job: Job, values: Mapping[str, Any]) -> tuple[Program, Job]:
        """For a sweep over values that are no pins."""

    @abstractmethod
    def remarks(self, resolved: ResolvedJob, run: Run | None) -> Remarks:
        """About the run of the recipe that is shown, which is None where nothing fits."""

    def stages(self, resolved: ResolvedJob, has_trials: bool) -> list[ResolvedJob]:
        """The jobs to search, one after another, until a recipe fits."""
        return [resolved]

    def why_no_verdict(self, resolved: ResolvedJob, candidate: Candidate | None = None) -> str | None:
        """A setting that was not modelled, and that could change this candidate's outcome or any."""
        return None

    def has_figures(self, resolved: ResolvedJob) -> bool:
        """Whether only unfamiliar keys stand in the way of a verdict, so that figures without them tell something."""
        return False


class Estimator(ABC):
    """Says how recipes will fare, without running them."""

    # Whether a prediction is good enough for a verdict.
    is_exact: bool
    # The trials after which a search that has found no fit gives up.
    most_trials: int
    # An estimate up to this far over the budget may be wrong, so it is run where nothing of its kind fits.
    near_miss: float

    def __init__(self, resolved: ResolvedJob) -> None:
        self.resolved, self.space, self.budget = resolved, resolved.space, resolved.budget

    @abstractmethod
    def estimates(self, runs: Sequence[Run]) -> list[Candidate]:
        """Rough figures for the recipes that are worth looking at, corrected by these runs."""

    @abstractmethod
    def predict(self, recipes: Sequence[Recipe]) -> list[Candidate]:
        """Its best figures for each. One that it cannot tell is `unsupported`."""

    def roughly(self, recipes: Sequence[Recipe]) -> Sequence[Candidate | None]:
        """Figures that are good for comparing these with each other, and for no verdict. None where it has none."""
        return [one if one.breakdown else None for one in self.predict(recipes)]

    @abstractmethod
    def timeline(self, recipe: Recipe) -> list[Moment]: ...

    @abstractmethod
    def can_predict(self, option: Option) -> bool: ...

    def learn(self, runs: Sequence[Run]) -> None:  # noqa: B027
        """Take in what these runs have recorded."""

    def why_failed(self, recipe: Recipe) -> str | None:
        """The error of a prediction that broke down, unlike one that was refused."""
        return None

    def expected(self, recipe: Recipe) -> Figures | None:
        """The figures that a trial is compared with, and takes for what it cannot measure."""
        return None

    def prepare(self, cases: Sequence[tuple[ResolvedJob, Recipe]]) -> None:  # noqa: B027
        """These recipes, of this program's jobs, are about to be predicted, so they may be worked on side by side."""

    def close(self) -> None:  # noqa: B027
        """Give back the RAM that it holds. It takes that again when it is asked."""


@dataclass(frozen=True)
class ResolvedJob:
    program: Program
    job: Job
    target: Target
    description: Description
    space: Space
    # What a first trial has shown of the user's own code.
    known: Run | None = None

    @cached_property
    def estimator(self) -> Estimator:
        return self.program.estimator(self)

    @property
    def budget(self) -> Budget:
        return self.target.budget

    @property
    def workload(self) -> Workload:
        return self.description.workload

    def with_note(self, note: str) -> ResolvedJob:
        return replace(self, target=replace(self.target, notes=(*self.target.notes, note)))

    def at_length(self, seq_len: int) -> ResolvedJob:
        return self.program.resolve(self.job.replace(seq_len=seq_len, longest=False), self.target)

    @property
    def samples_in_all(self) -> int | None:
        """What the whole job trains on, counting each sample once for every epoch. None where nothing tells."""
        data, known = self.description.data, self.known
        if samples := self.job.samples or (data and data.samples):
            return round(samples * (self.job.epochs or 1))
        if known and known.candidate.total_steps:
            return known.candidate.total_steps * self.budget.ranks.effective_batch(
                *known.observations.setup.batch
            )
        return None

    def trial(self, recipe: Recipe, workload: Workload) -> Trial:
        """`workload` is the job's, as `Runner.with_weights` gives it."""
        return Trial(
            blank=self.space.blank(recipe),
            workload=workload,
            setup=self.space.setup(recipe),
            target=self.target,
            predicted=self.estimator.expected(recipe),
            records=not self.estimator.is_exact,
            whole=self.job.whole,
            data=self.program.data,
            lengths=self.description.lengths,
            known=self.known.observations if self.known else Observations(),
        )

    def document(self, notes: Sequence[str] = ()) -> dict[str, Any]:
        """The fields that every result document has."""
        return {
            "budget": self.budget,
            "workload": self.workload,
            "parameters": self.description.facts.parameters,
            "data": self.description.data,
            "samples_in_all": self.samples_in_all,
            "versions": {} if self.known else library_versions(),
            "notes": list(
                dict.fromkeys(
                    [
                        *self.target.notes,
                        *self.description.notes,
                        *self.space.notes,
                        *self._step_notes(),
                        *notes,
                    ]
                )
            ),
        }

    def _step_notes(self) -> Iterator[str]:
        total = self.job.effective_batch
        is_full = self.description.facts.has_length and not (self.known or self.description.data)
        if (
            is_full
            and total == DEFAULT_EFFECTIVE_BATCH
            and (tokens := total * self.workload.seq_len) >= _LARGE_STEP
        ):
            yield f"A step of {total} samples has {tokens:,} tokens. For more steps of fewer, lower --effective-batch."

    def with_rates(self, candidate: Candidate) -> Candidate:
        """Its speed as the time of an epoch, and in tokens."""
        data, workload = self.description.data, self.workload
        speed = candidate.data_samples_per_s if self.description.lengths else candidate.samples_per_s
        if not speed or self.known:  # The user's own code brings its own data.
            return candidate
        if data is None:
            tokens = workload.seq_len + (workload.target_len or 0)
            has_length = self.description.facts.has_length
            return candidate.replace(epoch_s=None, tokens_per_s=tokens * speed if has_length else None)
        seconds = data.samples / speed
        return candidate.replace(
            epoch_s=seconds + (candidate.compile_s or 0),
            tokens_per_s=(data.tokens + data.target_tokens) / seconds or None,
        )


class Progress:
    """How a search tells its caller what it is doing. This one says nothing."""

    def status(self, text: str) -> None:
        """What is going on now."""

    def finished(self, trial: Candidate, reused: bool) -> None:
        """A real run has ended, or was taken from an earlier search."""
