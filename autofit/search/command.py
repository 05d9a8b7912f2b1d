"""Estimate a user's command with one run, and search it with a few: each run's trace says what to try next."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from autofit.errors import BadInput, Unsupported
from autofit.explain import why
from autofit.hardware.machine import Machine
from autofit.hardware.resolve import Target, resolve
from autofit.job import Job, as_flag
from autofit.plugin import Recipe, When
from autofit.process.deadline import OutOfTime
from autofit.result import Candidate, Effect, EstimateResult, SearchResult, load_ratio
from autofit.search.command_space import CommandSpace, Proposal, Trial, scaled
from autofit.search.progress import Progress
from autofit.search.ranking import TIE, rank
from autofit.search.space import ACCUM, BATCH, METHOD, identity
from autofit.setup import Setup, Workload
from autofit.sizes import GIB, format_size
from autofit.trace.replay import timeline
from autofit.trace.scaling import Step
from autofit.trial import run as runs
from autofit.trial.run import Observations, Run
from autofit.trial.runner import Runner

MOST_RUNS = 6
# Before a recipe has fitted, one that is predicted to miss by no more than this still gets a run.
NEAR_MISS = 1.15


def _named(candidate: Candidate, blank: Candidate) -> Candidate:
    return candidate.replace(recipe=blank.recipe, label=blank.label, gives_up=blank.gives_up, cost=blank.cost)


class CommandSearch:
    def __init__(
        self, job: Job, machine: Machine, workload: Workload, runner: Runner, progress: Progress
    ) -> None:
        self.workload = workload
        self.job, self.machine, self.runner, self.progress = job, machine, runner, progress
        self.trials: list[Trial] = []
        self.space: CommandSpace | None = None
        self.runs, self.checks = 0, False
        # What an export knows of the command, until a run has shown it.
        self._stored = Observations()
        self._resolve()

    def _resolve(self) -> None:
        """A card that is not here is a virtual one."""
        self.target = resolve(self.job, self.machine, runs_trials=True)
        if not self.target.takes_trials or (self.job.predict and self.target.budget.on_gpu):
            self.job = self.job.replace(device="virtual")
            self.target = resolve(self.job, self.machine, runs_trials=True)
        self.budget = self.target.budget

    def _run(self, target: Target, changes: Setup, what: str) -> Run:
        where = "a virtual GPU" if target.virtual else "the GPU" if self.budget.on_gpu else "the CPU"
        self.progress.status(f"Running {what} on {where}")
        self.runs += 1
        known = self.trials[0].run.observations if self.trials else self._stored
        run = self.runner.whole_run if self.checks else self.runner.trial
        return run(runs.Trial(Candidate(recipe={}), self.workload, changes, target, known=known))

    def start(self, changes: Setup | None = None) -> Trial:
        """Run the command as it is, or with an export's changes."""
        changes = changes or Setup()
        run = self._run(self.target, changes, "the command")
        if launches := run.observations.launches:
            flags = f"--gpus {launches[0]}" + f" --nodes {launches[1]}" * (launches[1] > 1)
            if self.budget.world_size > 1:
                raise BadInput(
                    f"the command starts {launches[0] * launches[1]} ranks, and the budget has {self.budget.world_size}; use {flags}"
                )
            self.job = self.job.replace(gpus=launches[0], nodes=launches[1])
            self._resolve()
            self.runs -= 1
            return self.start(changes)
        if error := run.error:
            raise error
        first = self._first(changes, run)
        if (
            run.candidate.outcome == "gpu_oom"
            and run.trace is None
            and not self.target.virtual
            and self.machine.system == "linux"
        ):
            # The card stopped it. A virtual one goes on, and tells how much it needs and for what.
            again = self._run(replace(self.target, virtual=True), changes, "it to its peak")
            if again.trace is not None:
                stopped, self.trials = first.candidate, []
                first = self._first(changes, again)
                if first.candidate.fits:  # The card decides.
                    first = self.trials[0] = replace(
                        first,
                        candidate=first.candidate.replace(outcome=stopped.outcome, reason=stopped.reason),
                    )
        return first

    def _first(self, changes: Setup, run: Run) -> Trial:
        own = run.observations.setup
        recipe: dict[str, Any] = {BATCH: own.batch_size, ACCUM: own.grad_accum}
        blank = Candidate(recipe=recipe, label="its own settings")
        if run.observations.trainer:
            self.space = CommandSpace(self.job, self.budget, run.observations)
            blank = self.space.blank({**self.space.own, **recipe})
        return self._judged(blank, changes, run)

    def _judged(self, blank: Candidate, changes: Setup, run: Run) -> Trial:
        step = Step(run.trace) if run.trace else None
        if run.observations.lacks_hub_kernels:
            changes = changes.merge(env={"USE_HUB_KERNELS": "0"})
        self.trials.append(Trial(changes, run, step, _named(run.candidate, blank)))
        return self.trials[-1]

    def _try(self, recipe: Recipe, evaluation: Mapping[str, Any]) -> Trial:
        assert self.space is not None
        blank, changes = self.space.blank(recipe), self.space.changes(recipe, evaluation)
        run = self._run(self.target, changes, f"{blank.label}, batch {recipe[BATCH]}×{recipe[ACCUM]}")
        self.space.learn(int(recipe[BATCH]), run.observations)
        return self._judged(blank, changes, run)

    def _searchable(self) -> CommandSpace:
        if self.space is None:
            why = self.trials[0].candidate.reason if not self.trials[0].run.observations.steps else None
            raise Unsupported(
                f"the command did not come to train ({why}), so there is nothing to change"
                if why
                else "only a command that trains with a transformers Trainer can be changed, and this one has a loop of its own; "
                "`autofit estimate -- COMMAND` with no pins says whether it fits"
            )
        return self.space

    def estimate(self, changes: Setup | None = None, own: Setup | None = None) -> EstimateResult:
        """With an export's changes, and the settings that they replace."""
        self._stored = Observations(setup=own or Setup())
        for key, words in self.job.pins.items():
            if len(words) > 1:
                raise BadInput(f"{as_flag(key, ','.join(words))} names several recipes; give one value")
        trial = self.start(changes)
        if self.job.pins or self.job.effective_batch:
            space = self._searchable()
            recipe = min(space.recipes(space.own), key=lambda recipe: space.blank(recipe).cost)
            size, grad_accum = min(space.batches, key=lambda batch: abs(batch[0] - int(space.own[BATCH])))
            if (recipe := {**recipe, BATCH: size, ACCUM: grad_accum}) != trial.candidate.recipe:
                trial = self._try(recipe, {})
                if error := trial.run.error:
                    raise error
        effects = self._effects(trial)
        return EstimateResult(
            **self._document(trial),
            **vars(trial.candidate),
            why=why.why(self.budget, trial.candidate, effects),
            effects=effects,
            timeline=timeline(trial.run.trace, self.budget.on_gpu) if trial.run.trace else [],
        )

    def find(self) -> SearchResult:
        first = self.start()
        stopped: Literal["interrupted", "timeout"] | None = None
        self.progress.finished(first.candidate, reused=False)
        if first.candidate.outcome == "unsupported":
            raise Unsupported(f"no verdict: {first.candidate.reason}")
        space = self._searchable()
        try:
            while self.runs < (self.job.max_trials or MOST_RUNS) and (proposal := self._next(space)):
                self.progress.finished(
                    self._try(proposal.candidate.recipe, proposal.evaluation).candidate, reused=False
                )
        except (KeyboardInterrupt, OutOfTime) as reason:
            stopped = "timeout" if isinstance(reason, OutOfTime) else "interrupted"
        while not stopped and (best := self._best(space)) and not best.candidate.whole_run:
            self.checks, index = True, self.trials.index(best)
            whole = self._run(self.target, best.run.setup, "the winner's whole run")
            self.trials[index] = replace(best, run=whole, candidate=_named(whole.candidate, best.candidate))
        best = self._best(space)
        shown = best or min(
            self.trials, key=lambda trial: load_ratio(trial.candidate, self.budget) if trial.step else 2**62
        )
        effects, candidates = self._effects(shown), [trial.candidate for trial in self.trials]
        allowed = [one for one in candidates if not one.fits or self._is_allowed(space, one)]
        needs_run = (
            best and best.candidate.recipe[BATCH] != space.own[BATCH] and best.run.observations.needs_run
        )
        return SearchResult(
            **self._document(shown),
            best=best.candidate if best else None,
            candidates=rank(allowed, self.budget),
            trials=candidates,
            advice=[] if best or stopped else self._advice(space),
            why=why.why(self.budget, shown.candidate, effects),
            effects=effects,
            stopped=stopped,
            setup=best.changes if best else None,
            by_hand=[needs_run] if needs_run else [],
            own_setup=space.seen.setup.replace(deepspeed=None),
            timeline=timeline(shown.run.trace, self.budget.on_gpu) if shown.run.trace else [],
        )

    def _is_allowed(self, space: CommandSpace, candidate: Candidate) -> bool:
        recipe = candidate.recipe
        is_pinned = all(recipe[key] in space.space.allowed[key] for key in self.job.pins)
        batch, own = (recipe[BATCH], recipe[ACCUM]), space.seen.setup
        is_own = batch == (own.batch_size, own.grad_accum) and not self.job.effective_batch
        return is_pinned and (is_own or batch in space.batches)

    def _best(self, space: CommandSpace) -> Trial | None:
        fitting = [
            trial
            for trial in self.trials
            if trial.candidate.fits and self._is_allowed(space, trial.candidate)
        ]
        ranked = rank([trial.candidate for trial in fitting], self.budget)
        return next((trial for trial in fitting if trial.candidate is ranked[0]), None)

    def _proposals(self, space: CommandSpace) -> list[Proposal]:
        """Every recipe at every batch that the runs so far have not settled."""
        start = dict(space.own)
        for trial in self.trials:  # What a strategy suggests against running out stays for all later runs.
            for remedy in (
                space.space.remedies(trial.candidate) if trial.run.observations.vllm_bytes is None else ()
            ):
                changed = {
                    key: value for key, value in remedy.items() if value != trial.candidate.recipe[key]
                }
                start |= changed if space.why_not({**start, **changed}) is None else {}
        broken = [
            {
                key: value
                for key, value in trial.candidate.recipe.items()
                if key not in (BATCH, ACCUM) and value != start[key]
            }
            for trial in self.trials
            if trial.candidate.outcome in ("crashed", "timeout", "unsupported")
            and not trial.run.observations.keeps_batch
        ]
        found = []
        for recipe in space.recipes(start):
            if any(changed and changed.items() <= recipe.items() for changed in broken):
                continue
            same = [trial for trial in self.trials if identity(trial.candidate.recipe) == identity(recipe)]
            stopped = [
                int(trial.candidate.recipe[BATCH])
                for trial in same
                if not trial.candidate.fits and trial.step is None
            ]
            batches = [batch for batch in space.batches if batch[0] < min(stopped, default=2**62)]
            if not any(
                trial.step for trial in self.trials
            ):  # Nothing is known, so the leanest is the best guess.
                found += [
                    Proposal(space.blank({**recipe, BATCH: size, ACCUM: steps}), {})
                    for size, steps in batches[:1]
                ]
            for proposal in space.predict(recipe, batches, self.trials):
                changes = space.changes(proposal.candidate.recipe, proposal.evaluation)
                if all(changes.training != trial.changes.training for trial in same):
                    found.append(proposal)
        return found

    def _next(self, space: CommandSpace) -> Proposal | None:
        proposals, best = self._proposals(space), self._best(space)
        if not any(trial.step for trial in self.trials):
            return (
                None
                if best
                else min(proposals, key=lambda one: space.leanness(one.candidate.recipe), default=None)
            )
        fitting = [proposal for proposal in proposals if proposal.candidate.fits]
        if best is not None:
            least = (best.candidate.samples_per_s or 0) * (1 + TIE)
            fitting = [proposal for proposal in fitting if (proposal.candidate.samples_per_s or 0) > least]
        elif not fitting or self.runs == (self.job.max_trials or MOST_RUNS) - 1 > 1:
            # The last chance goes to the safest of those that need nothing new, if any of them may fit.
            near = [one for one in proposals if load_ratio(one.candidate, self.budget) <= NEAR_MISS]
            return min(
                near,
                key=lambda one: (
                    not one.candidate.fits,
                    space.needs_more(one.candidate.recipe),
                    round(load_ratio(one.candidate, self.budget), 2),
                    one.candidate.cost,
                ),
                default=None,
            )
        ranked = rank([proposal.candidate for proposal in fitting], self.budget)
        return next((proposal for proposal in fitting if proposal.candidate is ranked[0]), None)

    def _effects(self, trial: Trial) -> list[Effect]:
        if trial.step is None:
            return []
        base, space, unlimited = (
            trial.candidate,
            self.space,
            self.budget.replace(vram_bytes=None, ram_bytes=None),
        )
        size, grad_accum = int(base.recipe[BATCH]), int(base.recipe[ACCUM])
        own = scaled(trial, base, {}, 1, unlimited).candidate
        changed = []
        if size > 1 and not (space and space.why_not_smaller):
            smallest = base.replace(recipe={**base.recipe, BATCH: 1, ACCUM: size * grad_accum})
            changed.append(
                (
                    "micro-batch 1",
                    as_flag(BATCH, 1) if space else f"batch 1×{size * grad_accum}",
                    scaled(trial, smallest, {}, 1, unlimited),
                )
            )
        for label, flags, recipe in space.neighbours(base.recipe, When.MEMORY_BINDS) if space else ():
            if shares := space and space.shares(base.recipe, recipe):
                changed.append((label, flags, scaled(trial, base.replace(recipe=recipe), *shares, unlimited)))
        effects = []
        for label, flags, proposal in changed:
            new = proposal.candidate
            ram_bytes = (new.ram_bytes or 0) - (own.ram_bytes or 0)
            memory_bytes = (
                (new.allocated_bytes or 0) - (own.allocated_bytes or 0)
                if self.budget.on_gpu
                else ram_bytes // self.budget.gpus
            )
            ratio = (new.samples_per_s or 1) / (own.samples_per_s or 1)
            effects.append(
                Effect(
                    label=label,
                    flags=flags,
                    memory_bytes=memory_bytes,
                    ram_bytes=ram_bytes,
                    speed_ratio=ratio,
                )
            )
        return sorted(effects, key=lambda effect: effect.memory_bytes)

    def _advice(self, space: CommandSpace) -> list[str]:
        known = [
            *(trial.candidate for trial in self.trials if trial.step),
            *(one.candidate for one in self._proposals(space) if one.candidate.ram_bytes),
        ]
        if not known:
            return [f"Every run was stopped: {self.trials[-1].candidate.reason}."]
        nearest = min(known, key=lambda one: load_ratio(one, self.budget))
        if nearest.fits:
            return [
                f"None of the {self.runs} runs fitted, but another recipe may.",
                f"--max-trials {2 * self.runs}",
            ]
        advice = [f"The nearest, {nearest.label}, {nearest.reason}."]
        for _, flags, recipe in space.neighbours(nearest.recipe, When.LAST_RESORT):
            batch = int(nearest.recipe[BATCH]), int(nearest.recipe[ACCUM])
            for proposal in space.predict(recipe, [batch], self.trials):
                if proposal.candidate.fits:
                    changes = " It changes the training." * (recipe[METHOD] != space.own[METHOD])
                    advice.append(f"{flags}: predicted to fit.{changes}")
        name, needed = (
            ("vram", nearest.vram_bytes) if nearest.outcome == "gpu_oom" else ("ram", nearest.ram_bytes)
        )
        whole_gb = -int(-(needed or 0) / (1 - self.budget.headroom) // GIB)
        return [*advice, f"--{name} {whole_gb}GB: it takes {format_size(needed or 0)}."]

    def _document(self, trial: Trial) -> dict[str, Any]:
        seen, notes = (
            trial.run.observations,
            [*self.target.notes, *trial.run.notes],
        )
        if seen.lacks_hub_kernels:
            notes.append(
                "Its kernels could not be fetched from the Hub, so it ran without them, as with USE_HUB_KERNELS=0."
            )
        if seen.vllm_bytes is not None:
            notes.append(
                f"vLLM did not run. Its share of the card counts as {format_size(seen.vllm_bytes)}, and the speed leaves generation out."
            )
        if self.space and self.space.why_not_smaller:
            notes.append(
                f"Its micro-batch stays, since {self.space.why_not_smaller}. "
                "With --effective-batch any it may change, and the training with it."
            )
        if seen.world_size < self.budget.world_size:
            notes.append(
                f"The command trains in one process. To use {self.budget.world_size} devices, start it with torchrun."
            )
        return {
            "budget": self.budget,
            "workload": self.workload.replace(seq_len=seen.longest or seen.tokens),
            "parameters": seen.model.parameters,
            "notes": list(dict.fromkeys(notes)),
        }
