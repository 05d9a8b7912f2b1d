"""A job with everything settled that a search or an estimate needs: hardware, model, data and recipes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autofit.description import Description
from autofit.hardware.budget import Budget
from autofit.hardware.machine import Machine
from autofit.hardware.resolve import Target, resolve
from autofit.job import Job
from autofit.plugin import Context, Recipe
from autofit.predict.predictor import Predictor, Question
from autofit.process.pool import Failure
from autofit.registry import stand_in
from autofit.result import Candidate, Prediction, judge
from autofit.search.space import ACCUM, BATCH, Space, UserSettings
from autofit.setup import Workload

# From about this depth, building a model and its adapters takes longer than all of a search's coarse estimates.
_DEEP_LAYERS = 40


@dataclass(frozen=True)
class Session:
    """What stays the same while flags vary."""

    predictor: Predictor
    machine: Machine
    # Before its task and lengths are settled.
    workload: Workload
    data: Any = None
    given: Callable[[Context], UserSettings] | None = None


@dataclass(frozen=True)
class ResolvedJob:
    session: Session
    job: Job
    target: Target
    description: Description
    space: Space

    @classmethod
    def of(cls, session: Session, job: Job, target: Target | None = None) -> "ResolvedJob":
        target = target or resolve(job, session.machine, runs_trials=False)
        description = session.predictor.describe(
            job, session.workload.replace(overrides=job.overrides), session.data
        )
        context = Context(
            job, target.budget, description.facts, description.workload.seq_len, description.data
        )
        return cls(
            session,
            job,
            target,
            description,
            Space(context, session.given(context) if session.given else None),
        )

    @property
    def budget(self) -> Budget:
        return self.target.budget

    @property
    def workload(self) -> Workload:
        return self.description.workload

    @property
    def is_deep(self) -> bool:
        """Whether an exact dry run takes so long that a search spends none on what is only shown beside its answer."""
        return (self.description.facts.layers or 0) > _DEEP_LAYERS

    def with_budget(self, budget: Budget) -> "ResolvedJob":
        return replace(self, target=replace(self.target, budget=budget))

    def document(self) -> dict[str, Any]:
        """The fields that every result document has."""
        return {
            "budget": self.budget,
            "workload": self.workload,
            "parameters": self.description.facts.parameters,
            "data": self.description.data,
            "notes": [*self.target.notes, *self.description.notes, *self.space.notes],
        }

    def coarse_request(self, recipe: Recipe, batches: Sequence[tuple[int, int]]) -> Question:
        setup, facts = self.space.setup(recipe), self.description.facts
        if self.target.takes_trials and not self.job.predict:
            setup = stand_in(setup)
        return self.session.predictor.coarse_request(self.workload, setup, self.budget, facts, batches)

    def exact_request(self, recipe: Recipe) -> Question:
        return self.session.predictor.exact_request(self.workload, self.space.setup(recipe), self.budget)

    def predictions(self, recipes: Sequence[Recipe]) -> list[Prediction | Failure]:
        return self.session.predictor.exact(
            [(self.workload, self.space.setup(recipe), self.budget) for recipe in recipes]
        )

    def predict(self, recipes: Sequence[Recipe]) -> list[Candidate]:
        """Exact dry runs, side by side."""
        return [self.judged(*pair) for pair in zip(recipes, self.predictions(recipes), strict=True)]

    def judged(self, recipe: Recipe, prediction: Prediction | Failure) -> Candidate:
        blank = self.space.blank(recipe)
        if isinstance(prediction, Failure):
            return blank.replace(outcome="unsupported", reason=prediction.of_dry_run)
        outcome, reason = judge(prediction.figures, self.budget)
        return self.with_rates(blank.replace(**vars(prediction.figures), outcome=outcome, reason=reason))

    def with_rates(self, candidate: Candidate) -> Candidate:
        """Its speed as the time of an epoch, and in tokens."""
        data, speed = self.description.data, candidate.samples_per_s
        if not speed:
            return candidate
        start_s = candidate.compile_s or 0
        tokens = (
            self.workload.seq_len + (self.workload.target_len or 0)
            if self.description.facts.has_length
            else None
        )
        if data and data.tokens and tokens:
            # The speed is that of full-length samples. A real batch is as long as its longest.
            padded = data.padded_tokens(int(candidate.recipe[BATCH]), self.workload.seq_len)
            if candidate.packed:  # On average the last row of a step is half empty.
                step = int(candidate.recipe[BATCH]) * int(candidate.recipe[ACCUM])
                padded = min(padded, data.tokens / data.samples + self.workload.seq_len / (2 * step))
            epoch_s = data.samples / speed * (padded + (self.workload.target_len or 0)) / tokens
            return candidate.replace(
                epoch_s=epoch_s + start_s, tokens_per_s=(data.tokens + data.target_tokens) / epoch_s
            )
        return candidate.replace(
            epoch_s=data and data.samples / speed + start_s, tokens_per_s=tokens and tokens * speed
        )
