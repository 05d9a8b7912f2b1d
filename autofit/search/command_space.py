"""The recipes that a user's command can be given, and what its runs so far say of each."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from autofit.errors import BadInput
from autofit.hardware.budget import Budget
from autofit.job import Job, as_flag
from autofit.plugin import Context, Option, Recipe, When
from autofit.registry import registry
from autofit.result import Candidate, Usage, judge
from autofit.search.space import ACCUM, BATCH, Choice, Space, UserSettings, distance, identity
from autofit.setup import Setup, differences
from autofit.trace.base import BATCH_KINDS
from autofit.trace.scaling import Step
from autofit.trace.timing import Hardware
from autofit.trial.run import Observations, Run

EVALUATION_BATCH = "per_device_eval_batch_size"
# The allocator's cache beyond the live tensors, where no run with the same settings has shown it. Assumed.
CACHE_SHARE = 0.02


@dataclass(frozen=True)
class Trial:
    """A run of the command with these changes, and how it fared."""

    changes: Setup
    run: Run
    step: Step | None
    candidate: Candidate


@dataclass(frozen=True)
class Proposal:
    candidate: Candidate
    # Further TrainingArguments, which let its evaluation fit.
    evaluation: Mapping[str, Any]


class CommandSpace:
    def __init__(self, job: Job, budget: Budget, seen: Observations) -> None:
        self.job, self.budget, self.seen = job, budget, seen
        own, facts = (
            seen.setup,
            seen.model.replace(
                refusals=seen.refusals, sums_tokens=seen.loss == "sum" and not seen.has_own_loss
            ),
        )
        self.total = own.batch_size * own.grad_accum * seen.world_size
        job = job.replace(effective_batch=job.effective_batch or self.total)
        context = Context(
            job, budget.replace(gpus=seen.world_size, nodes=1, here=True), facts, seen.longest or seen.tokens
        )
        self.space = space = Space(context, UserSettings(own))
        self.own = dict(space.own)
        labels = {
            (strategy.key, option.value): option.label
            for strategy in registry().strategies.values()
            for option in strategy.options(context)
        }
        for key, value in self.own.items():
            space.offered[key].setdefault(
                value, Choice(Option(value, label=labels.get((key, value), str(value))))
            )
        self._own_setup = space.setup(self.own)
        # Why the micro-batch cannot be smaller than the command's batch, and why it cannot be larger.
        self.why_not_smaller = self.why_not_larger = seen.keeps_batch
        if seen.has_own_loss:
            self.why_not_larger = "its loss is its own"
        elif seen.loss == "mean of labels":
            self.why_not_larger = "its loss is a mean over each batch's own labels"
        self._refused: dict[int, str] = {}
        self._all_batches = space.batches()

    def learn(self, size: int, seen: Observations) -> None:
        """From a run at another micro-batch."""
        if seen.loss and self.seen.loss and (seen.loss == "sum") != (self.seen.loss == "sum"):
            self._refused[size] = "its loss is divided by a number that may or may not be the batch size"
        elif seen.keeps_batch and size == 1 and self.seen.loss:  # One sample is the hardest to follow.
            self._refused[size] = seen.keeps_batch
        elif seen.keeps_batch:
            self.why_not_larger = seen.keeps_batch
            if size <= self.seen.setup.batch_size or seen.compares_samples:
                self.why_not_smaller = seen.keeps_batch

    def why_not_batch(self, size: int, grad_accum: int) -> str | None:
        own = self.seen.setup
        # Another effective batch is given to the Trainer as one batch.
        given = own.batch_size if size * grad_accum == own.batch_size * own.grad_accum else size * grad_accum
        if size != given and size in self._refused:
            return self._refused[size]
        if size > given and size % given:
            return f"it is no multiple of the command's batch of {given}"
        if size < given and given % size and BATCH not in self.job.pins:
            return f"it does not divide the command's batch of {given}"
        return None if size == given else self.why_not_smaller if size < given else self.why_not_larger

    @property
    def batches(self) -> list[tuple[int, int]]:
        """Each micro-batch with its accumulation."""
        if found := [batch for batch in self._all_batches if self.why_not_batch(*batch) is None]:
            return found
        size, grad_accum = self._all_batches[0]
        raise BadInput(
            f"a micro-batch of {size} would change this command's training: {self.why_not_batch(size, grad_accum)}; "
            "leave out --batch-size, or free the batch with --effective-batch any"
        )

    def changes(self, recipe: Recipe, evaluation: Mapping[str, Any] = {}) -> Setup:
        """Only what differs from the command's own settings."""
        own, size = self.seen.setup, int(recipe[BATCH])
        new = self.space.setup({**recipe, BATCH: self.own[BATCH]})
        parts: dict[str, Any] = {}
        for (part, *keys), value in differences(vars(self._own_setup), vars(new)).items():
            if value is not None:
                parts[part] = {**parts.get(part, {}), keys[0]: getattr(new, part)[keys[0]]} if keys else value
        training = {
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": recipe[ACCUM],
            **evaluation,
        }
        if steps := own.training.get("steps_per_generation"):
            training["steps_per_generation"] = max(steps * own.batch_size // size, 1)
        return Setup(**parts).merge(
            training={key: value for key, value in training.items() if value != own.training.get(key)}
        )

    def why_not(self, recipe: Recipe) -> str | None:
        if reason := self.space.conflict({key: value for key, value in recipe.items() if key != ACCUM}):
            return reason
        own, seen = self.seen.setup, self.seen
        changes = self.changes({**recipe, BATCH: own.batch_size, ACCUM: own.grad_accum})
        changed = [option for key, option in self._options(recipe).items() if recipe[key] != self.own[key]]
        if missing := [name for option in changed for name in option.needs if name in seen.missing_modules]:
            return f"{missing[0]} is not installed in the command's environment"
        if changes.deepspeed and (own.deepspeed or own.training.get("fsdp")):
            return "the command has a sharding config of its own; edit that"
        if own.peft and (changes.peft or self.space.setup(recipe).peft is None):
            return "the command adds its own adapters; edit that"
        if own.model.get("quantization_config") and not self.space.setup(recipe).model.get(
            "quantization_config"
        ):
            return "the command quantises the model itself; edit that"
        if changes.deepspeed and "Adam" not in (seen.optimizer or "Adam"):
            return f"ZeRO flattens the weights, which would change what the command's {seen.optimizer} does"
        if changes.checkpointing is not None and seen.has_batch_norm:
            return "a batch norm that is computed again would update its statistics twice"
        if not changes.returns_logits and seen.reads_logits:
            return "the command computes a loss or a metric of its own from the logits"
        return None

    def _options(self, recipe: Recipe) -> dict[str, Option]:
        return {
            key: offered[recipe[key]].option for key, offered in self.space.offered.items() if key != BATCH
        }

    def known(self, key: str, most: When = When.LAST_RESORT) -> list[Any]:
        """The values whose effect on memory is known well enough to say whether they are worth a run."""
        options = [choice.option for choice in self.space.offered[key].values()]
        with_effect = [
            option.value
            for option in options
            if option.leaves and min(option.leaves.values()) < 1 and option.when <= most
        ]
        return [options[0].value, *with_effect] if with_effect else []

    def recipes(self, start: Recipe) -> list[Recipe]:
        """Those that keep the training the same, or that the pins allow, less their batch."""
        choices = {}
        for key, allowed in self.space.allowed.items():
            strategies = [choice.strategy for choice in self.space.offered[key].values() if choice.strategy]
            is_free = not any(strategy.changes_training for strategy in strategies)
            values = list(allowed) if key in self.job.pins else [start[key], *self.known(key) * is_free]
            choices[key] = [self.own[BATCH]] if key == BATCH else list(dict.fromkeys(values))
        every: list[Recipe] = [
            dict(zip(choices, values, strict=True)) for values in product(*choices.values())
        ]
        if not (found := [recipe for recipe in every if self.why_not(recipe) is None]):
            pins = " ".join(as_flag(key, ",".join(words)) for key, words in self.job.pins.items())
            raise BadInput(f"{pins} cannot be used with this command: {self.why_not(every[0])}")
        return found

    def neighbours(self, recipe: Recipe, most: When) -> Iterator[tuple[str, str, Recipe]]:
        """The recipes that are one option away, each with that option's name and flag."""
        for key, now in self._options(recipe).items():
            for value in self.known(key, most):
                changed = {**recipe, key: value}
                if value != recipe[key] and self.why_not(changed) is None:
                    yield (
                        self._options(changed)[key].label or f"without {now.label}",
                        as_flag(key, value),
                        changed,
                    )

    def needs_more(self, recipe: Recipe) -> bool:
        """Whether it takes a library that the command does not use."""
        return any(
            option.needs for key, option in self._options(recipe).items() if recipe[key] != self.own[key]
        )

    def leanness(self, recipe: Recipe) -> tuple[bool, float]:
        """An order for when no run has shown where the memory goes: the most savings first."""
        shares = [share for option in self._options(recipe).values() for share in option.leaves.values()]
        return self.needs_more(recipe), sum(share - 1 for share in shares)

    def blank(self, recipe: Recipe) -> Candidate:
        options = self._options(recipe)
        changed = [option for key, option in options.items() if recipe[key] != self.own[key]]
        return Candidate(
            recipe=dict(recipe),
            label=", ".join(option.label for option in options.values() if option.label),
            gives_up=[option.gives_up for option in changed if option.gives_up],
            # Of equally fast recipes, the one that changes least wins.
            cost=sum(1 + option.cost for option in changed) + (recipe[BATCH] != self.own[BATCH]),
        )

    def predict(self, recipe: Recipe, batches: list[tuple[int, int]], trials: list[Trial]) -> list[Proposal]:
        """The recipe at each batch, from the run that is most like it."""
        bases = [
            (trial, shares)
            for trial in trials
            if trial.step and (shares := self.shares(trial.candidate.recipe, recipe))
        ]
        proposals = []
        for size, grad_accum in batches if bases else ():
            trial, (factors, slowdown) = min(
                bases, key=lambda base: _remoteness(base[0].candidate, recipe, size)
            )
            blank = self.blank({**recipe, BATCH: size, ACCUM: grad_accum})
            proposals.append(scaled(trial, blank, factors, slowdown, self.budget))
        return proposals

    def shares(self, old: Recipe, new: Recipe) -> tuple[dict[str, float], float] | None:
        """By how much each kind of memory, and the time, grow from one recipe to the other."""
        factors: dict[str, float] = {}
        slowdown = 1.0
        for before, after in zip(self._options(old).values(), self._options(new).values(), strict=True):
            if before.value != after.value:
                if not all(before.leaves.values()):
                    return None
                slowdown *= after.slowdown / before.slowdown
                for kind in {*before.leaves, *after.leaves}:
                    factors[kind] = (
                        factors.get(kind, 1) * after.leaves.get(kind, 1) / before.leaves.get(kind, 1)
                    )
        return factors, slowdown


def _remoteness(base: Candidate, recipe: Recipe, size: int) -> tuple[int, float, bool]:
    return (
        distance(recipe, base.recipe),
        abs(math.log(size / int(base.recipe[BATCH]))),
        base.evidence != "measured",
    )


def scaled(
    trial: Trial, blank: Candidate, factors: Mapping[str, float], slowdown: float, budget: Budget
) -> Proposal:
    """A trial's figures at the blank's batch, with each kind of memory scaled by its factor."""
    step, base, seen = trial.step, trial.candidate, trial.run.observations
    assert step is not None
    old, size, grad_accum = seen.setup, int(blank.recipe[BATCH]), int(blank.recipe[ACCUM])
    growth = size / old.batch_size
    factors = {**factors, **{kind: factors.get(kind, 1) * growth for kind in BATCH_KINDS}}
    breakdown, _ = step.peak(factors, grad_accum > 1)
    resting_bytes = sum(step.resting({}).values())
    state_change = (
        sum(
            step.resting(
                {kind: factor for kind, factor in factors.items() if kind not in BATCH_KINDS}
            ).values()
        )
        - resting_bytes
    )
    changes = dict.fromkeys(base.phases, state_change) | {
        "load": int(breakdown["weights"] * (1 - 1 / factors.get("weights", 1))),
        "training": sum(breakdown.values()) - sum(step.peak({}, old.grad_accum > 1)[0].values()),
    }

    def usage() -> Usage:
        if not budget.on_gpu:
            return Usage(
                ram_bytes=max(
                    (one.ram_bytes or 0) + changes[name] * budget.gpus for name, one in base.phases.items()
                )
            )
        allocated = max((one.allocated_bytes or 0) + changes[name] for name, one in base.phases.items())
        cache = (base.reserved_bytes or 0) - (base.allocated_bytes or 0)
        if identity(base.recipe) != identity(blank.recipe) or not base.fits:
            cache = min(cache, int(CACHE_SHARE * allocated))
        return Usage(
            allocated_bytes=allocated,
            vram_bytes=allocated + cache + (base.context_bytes or 0),
            ram_bytes=base.ram_bytes,
        )

    evaluation = {key: value for key, value in trial.changes.training.items() if "eval_" in key}
    if "evaluation" in base.phases and budget.on_gpu:
        room = (
            (budget.vram_limit_bytes or 2**62) / (1 + CACHE_SHARE)
            - (base.context_bytes or 0)
            - resting_bytes
            - state_change
        )
        taken = (base.phases["evaluation"].allocated_bytes or 0) - resting_bytes
        needed, smaller = _fitted_evaluation(trial.run, taken, room)
        changes["evaluation"] += needed - taken
        evaluation |= smaller
    hardware = Hardware.of(budget, old)
    before, after = step.seconds(hardware, np.array([1, growth]), np.array([old.grad_accum, grad_accum]))
    samples = size * grad_accum * seen.world_size
    speed = None
    if base.samples_per_s:
        # Generation takes the same time at any micro-batch.
        whole_s = old.batch_size * old.grad_accum * seen.world_size / base.samples_per_s
        generating_s = (
            0
            if not seen.generations_per_step
            else max(whole_s - before, 0)
            if base.ran_on == "virtual-gpu"
            else seen.generation_s * seen.generations_per_step
        )
        speed = samples / ((whole_s - generating_s) * slowdown * after / before + generating_s)
    outcome, reason = judge(figures := usage(), budget)
    candidate = blank.replace(
        **vars(figures), samples_per_s=speed, breakdown=breakdown, outcome=outcome, reason=reason
    )
    return Proposal(candidate, evaluation)


def _fitted_evaluation(run: Run, taken_bytes: int, room_bytes: float) -> tuple[int, dict[str, int]]:
    """What evaluation takes with the fewest changes that let it fit, and those changes."""
    changes: dict[str, int] = {}
    piled_bytes = run.observations.piled_bytes
    if taken_bytes > room_bytes and piled_bytes > taken_bytes / 4:
        changes["eval_accumulation_steps"], taken_bytes = 1, max(taken_bytes - piled_bytes, taken_bytes // 8)
    size = run.observations.setup.training.get(EVALUATION_BATCH, 1)
    sizes = [size]
    if not run.observations.compares_samples:  # Or the evaluation's loss would depend on its batch.
        sizes += [
            one
            for one in range(size - 1, 0, -1)
            if size % one == 0
            and one * run.observations.world_size % run.observations.evaluation_multiple == 0
        ]
    fitting = next((one for one in sizes if taken_bytes * one / size <= room_bytes), sizes[-1])
    return taken_bytes * fitting // size, changes | ({EVALUATION_BATCH: fitting} if fitting != size else {})
