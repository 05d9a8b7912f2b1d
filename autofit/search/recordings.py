"""The estimator for a program with no dry run: each trial records a step, which is scaled to other recipes.

These figures choose what to run next and give advice. Whatever is said to fit has had a run of its own.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from autofit.plugin import Option, Recipe
from autofit.result import Candidate, Moment, Usage, judge
from autofit.search.history import History
from autofit.search.program import Estimator, ResolvedJob
from autofit.search.recipes import ACCUM, BATCH, identity, is_same
from autofit.setup import Setup, Value
from autofit.trace.base import BATCH_KINDS
from autofit.trace.epoch import Epoch
from autofit.trace.replay import timeline
from autofit.trace.scaling import Step
from autofit.trace.timing import Hardware
from autofit.trial.run import Run

# The allocator's cache beyond the live tensors, where no run with the same settings has shown it. Assumed.
CACHE_SHARE = 0.02


class Recording:
    """A run with its recorded step."""

    def __init__(self, run: Run, hardware: Hardware) -> None:
        assert run.trace is not None
        self.run, self.step, self._hardware = run, Step(run.trace), hardware
        self.setup = run.observations.setup
        self.peak_bytes = sum(self.step.peak({}, self.setup.grad_accum > 1)[0].values())
        self.resting_bytes = sum(self.step.resting({}).values())
        self.bus_bytes_per_s = hardware.transfer_bytes_per_s.get("pinned-copy", math.inf)
        self.seconds = cache(self._seconds)

    def _seconds(self, size: int, grad_accum: int) -> float:
        growth = np.array([size / self.setup.batch_size])
        return float(self.step.seconds(self._hardware, growth, np.array([grad_accum]))[0])

    def speedup(self, epoch: Epoch) -> float:
        return self.step.speedup(self._hardware, epoch.worst[0] / self.setup.batch_size, epoch)


class Recordings(Estimator):
    is_exact = False
    # Each trial starts the user's program anew, which can take minutes.
    most_trials = 6
    # Assumed: an option's shares are rules of thumb.
    near_miss = 1.15

    def __init__(self, resolved: ResolvedJob, recordings: list[Recording]) -> None:
        """The estimators of one program's jobs share their `recordings`."""
        super().__init__(resolved)
        self.recordings = recordings
        self._plain = [next(iter(offered.values())).option for offered in self.space.offered.values()]
        self.learn([resolved.known] if resolved.known else [])

    def learn(self, runs: Sequence[Run]) -> None:
        self.space.learn(runs)
        for run in runs:
            is_refuted = run.candidate.outcome == "unsupported" and not run.candidate.unchanged
            if (
                run.trace
                and not is_refuted
                and not any(run.trace is one.run.trace for one in self.recordings)
            ):
                self.recordings.append(Recording(run, Hardware.of(self.budget, run.observations.setup)))

    def estimates(self, runs: Sequence[Run]) -> list[Candidate]:
        self.learn(runs)
        history, batches = History(self.resolved, runs), self.space.batches()
        tried = {choice for trial in history.trials for choice in trial.recipe.items()}
        recipes = [
            recipe
            for grid in self.space.grids().values()
            for recipe, _ in grid
            if all(self._is_known(*choice) or choice in tried for choice in recipe.items())
        ]
        for key, value in dict.fromkeys(
            choice for trial in history.trials for choice in self._remedies(trial)
        ):
            recipes = self._with_remedy(recipes, key, value)
        if not self.recordings:
            return self._blind(recipes, history)
        return [self._estimate({**recipe, BATCH: size}) for recipe in recipes for size, _ in batches]

    def predict(self, recipes: Sequence[Recipe]) -> list[Candidate]:
        found = []
        for blank in map(self.space.blank, recipes):
            base = self._nearest(blank.recipe)
            changed = self._changed_options(base.run.candidate.recipe, blank.recipe) if base else []
            if base and all(self.can_predict(option) for pair in changed for option in pair):
                found.append(self._scaled(base, blank))
            else:
                found.append(blank.replace(outcome="unsupported", reason="only a run can tell"))
        return found

    def timeline(self, recipe: Recipe) -> list[Moment]:
        own = [one for one in self.recordings if is_same(one.run.candidate.recipe, recipe)]
        return timeline(own[-1].step.trace, self.budget.on_gpu) if own else []

    def can_predict(self, option: Option) -> bool:
        return bool(option.leaves) or option.slowdown != 1 or option in self._plain

    def _is_known(self, key: str, value: Value) -> bool:
        return value == self.space.first[key] or self.can_predict(self.space.offered[key][value].option)

    def _remedies(self, trial: Candidate) -> list[tuple[str, Value]]:
        return [
            choice
            for remedy in self.space.remedies(trial)
            for choice in remedy.items() - trial.recipe.items()
        ]

    def _with_remedy(self, recipes: Sequence[Recipe], key: str, value: Value) -> list[Recipe]:
        """What a strategy has suggested against running out stays, unless the estimates can tell whether it is needed."""
        space, first = self.space, self.space.first
        sizes = {space.whole_setup(one).eval_batch_size for one in (first, {**first, key: value})}
        can_tell = self.can_predict(space.offered[key][value].option) or len(sizes) > 1
        mended = [
            one if space.conflict({**first, **one, key: value}) else {**one, key: value} for one in recipes
        ]
        return list({identity(one): one for one in [*(recipes if can_tell else ()), *mended]}.values())

    def _blind(self, recipes: Sequence[Recipe], history: History) -> list[Candidate]:
        """With no step recorded: the plain recipe at first, and after a failure the one that saves most."""

        def order(recipe: Recipe) -> tuple[bool, float]:
            changed = [after for _, after in self._changed_options(self.space.first, recipe)]
            return any(option.needs for option in changed), -self.space.savings(
                recipe
            ) if history.trials else len(changed)

        size, grad_accum = self.space.batches()[0]
        smallest = [
            {**recipe, BATCH: size, ACCUM: grad_accum}
            for recipe in recipes
            if self.space.conflict(recipe) is None
        ]
        return [self.space.blank(one) for one in sorted(filter(history.is_open, smallest), key=order)[:1]]

    def _estimate(self, recipe: Recipe) -> Candidate:
        base = self._nearest(recipe)
        assert base is not None
        return self._scaled(base, self.space.blank(recipe))

    def _nearest(self, recipe: Recipe) -> Recording | None:
        """An option that leaves nothing of a kind of memory hides how much of it there would be."""
        usable = [
            one
            for one in self.recordings
            if all(
                all(old.leaves.values()) for old, _ in self._changed_options(one.run.candidate.recipe, recipe)
            )
        ]

        def remoteness(one: Recording) -> tuple[int, int, bool]:
            own = one.run.candidate
            changes = len(self._changed_options(own.recipe, recipe))
            return changes, self.space.steps(own.recipe, recipe), own.evidence != "measured"

        return min(usable or self.recordings, key=remoteness, default=None)

    def _changed_options(self, old: Recipe, new: Recipe) -> list[tuple[Option, Option]]:
        pairs = zip(self.space.options(old), self.space.options(new), strict=True)
        return [(before, after) for before, after in pairs if before != after]

    def _scaled(self, base: Recording, blank: Candidate) -> Candidate:
        """The recording's figures at the blank's batch, with what each changed option leaves of each kind of memory."""
        run, recipe, setup = base.run.candidate, blank.recipe, self.space.whole_setup(blank.recipe)
        factors = dict.fromkeys(BATCH_KINDS, setup.batch_size / base.setup.batch_size)
        factors |= dict.fromkeys(("weights", "gradients"), _width(setup) / _width(base.setup))
        slowdown, moved_bytes = 1.0, 0
        for old, new in self._changed_options(run.recipe, recipe):
            slowdown *= new.slowdown / old.slowdown
            for kind in {*old.leaves, *new.leaves}:
                factors[kind] = factors.get(kind, 1) * new.leaves.get(kind, 1) / (old.leaves.get(kind) or 1)
            if new.moves_to_ram:
                moved_bytes += base.peak_bytes - sum(
                    base.step.peak(new.leaves, setup.grad_accum > 1)[0].values()
                )
        breakdown, _ = base.step.peak(factors, setup.grad_accum > 1)
        phases = self._phases(base, setup, factors, sum(breakdown.values()) - base.peak_bytes)
        usage = Usage.highest(list(phases.values()))
        if self.budget.on_gpu:
            allocated_bytes = usage.allocated_bytes or 0
            cache_bytes = (run.reserved_bytes or 0) - (run.allocated_bytes or 0)
            if identity(run.recipe) != identity(recipe) or not run.fits:
                cache_bytes = min(cache_bytes, int(CACHE_SHARE * allocated_bytes))
            usage = usage.replace(
                vram_bytes=allocated_bytes + cache_bytes + (run.context_bytes or 0),
                ram_bytes=(run.ram_bytes or 0) + max(moved_bytes, 0) * self.budget.gpus,
            )
        outcome, reason = judge(usage, self.budget)
        speed = self._speed(base, setup, slowdown, moved_bytes)
        return blank.replace(
            **vars(usage),
            context_bytes=run.context_bytes,
            phases=phases,
            breakdown=breakdown,
            samples_per_s=speed,
            data_samples_per_s=speed and self._on_data(speed, base, setup),
            outcome=outcome,
            reason=reason,
        )

    def _phases(
        self, base: Recording, setup: Setup, factors: Mapping[str, float], training_bytes: int
    ) -> dict[str, Usage]:
        """`training_bytes` is by how much the peak of a step grows."""
        run = base.run.candidate
        state = base.step.resting({kind: one for kind, one in factors.items() if kind not in BATCH_KINDS})
        growth = dict.fromkeys(run.phases, sum(state.values()) - base.resting_bytes)
        growth |= {"training": training_bytes, "load": state["weights"] - base.step.resting({})["weights"]}
        if "evaluation" in run.phases and self.budget.on_gpu:
            piled_bytes = base.run.observations.piled_bytes
            batch_bytes = (run.phases["evaluation"].allocated_bytes or 0) - base.resting_bytes - piled_bytes
            growth["evaluation"] += int(
                max(batch_bytes, 0) * (setup.eval_batch_size / base.setup.eval_batch_size - 1)
            )
            if setup.training.get("eval_accumulation_steps") and not base.setup.training.get(
                "eval_accumulation_steps"
            ):
                growth["evaluation"] -= piled_bytes
        if self.budget.on_gpu:
            return {
                name: Usage(allocated_bytes=(usage.allocated_bytes or 0) + growth[name])
                for name, usage in run.phases.items()
            }
        return {
            name: Usage(ram_bytes=(usage.ram_bytes or 0) + growth[name] * self.budget.gpus)
            for name, usage in run.phases.items()
        }

    def _speed(self, base: Recording, setup: Setup, slowdown: float, moved_bytes: int) -> float | None:
        run, seen, old = base.run.candidate, base.run.observations, base.setup
        ranks = self.space.context.budget.ranks
        if not run.samples_per_s:
            return None
        step_s = ranks.effective_batch(*old.batch) / run.samples_per_s
        before_s, after_s = (base.seconds(*one.batch) for one in (old, setup))
        # Generation takes the same time at any micro-batch.
        generating_s = seen.generation_s * seen.generations_per_step
        if seen.generations_per_step and run.evidence != "measured":
            generating_s = max(step_s - before_s, 0)
        training_s = (step_s - generating_s) * after_s / before_s
        # What goes to RAM crosses the bus twice in a step, at the least.
        moving_s = 2 * moved_bytes / base.bus_bytes_per_s
        training_s = max(training_s * slowdown, training_s + moving_s if moved_bytes > 0 else 0)
        return ranks.effective_batch(*setup.batch) / (training_s + generating_s)

    def _on_data(self, speed: float, base: Recording, setup: Setup) -> float | None:
        """The data's lengths are taken to gain as much more or less than its step suggests as they did in the run."""
        run, lengths = base.run.candidate, self.resolved.description.lengths
        if not (lengths and run.samples_per_s):
            return None
        old, new = (base.speedup(Epoch(lengths, one, self.budget.ranks)) for one in (base.run.setup, setup))
        return (
            speed * new * (run.data_samples_per_s / run.samples_per_s / old if run.data_samples_per_s else 1)
        )


def _width(setup: Setup) -> int:
    """The bytes of a weight as it is loaded."""
    return 4 if setup.model.get("dtype", "float32") == "float32" else 2
