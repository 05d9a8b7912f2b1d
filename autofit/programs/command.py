"""The user's own training: a command, or a function that returns a Trainer. Only a run can tell what it is like."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autofit.description import Description
from autofit.errors import BadInput, Unsupported
from autofit.hardware.machine import Machine
from autofit.hardware.resolve import Target, resolve
from autofit.job import Job, short_name
from autofit.plugin import Context, Recipe
from autofit.programs.command_space import CommandSpace
from autofit.registry import registry
from autofit.result import Candidate
from autofit.search.program import Estimator, Program, Progress, Remarks, ResolvedJob
from autofit.search.recordings import Recording, Recordings
from autofit.search.space import ACCUM, BATCH, recipe_of
from autofit.search.study import store, stored_runs, study_key
from autofit.secrets import without_secrets
from autofit.setup import COMMAND_TASK, Builder, Setup, Workload
from autofit.sizes import format_size
from autofit.trial.run import Observations, Run, Trial
from autofit.trial.runner import Runner

# A shell changes these from one command to the next.
_SHELLS_OWN = ("_", "OLDPWD", "SHLVL", "COLUMNS", "LINES")
_LONGEST_TITLE = 60


@dataclass
class CommandProgram(Program):
    machine: Machine
    # With the command's secrets, which no result may have.
    workload: Workload
    runner: Runner
    progress: Progress
    searches: bool
    # The job and the target as its first run has settled them, that run, and the key of its stored runs.
    _started: tuple[Job, Target, Run, str | None] | None = None
    _recordings: list[Recording] = field(default_factory=list)

    def target(self, job: Job, *, wants_trials: bool) -> tuple[Target, Runner]:
        """A card that is not here is a virtual one."""
        if job.predict and not job.names_a_card:
            raise BadInput(
                "a command is judged by running it; leave out --predict, or name a virtual card with --gpu"
            )
        target = resolve(job, self.machine, runs_trials=True)
        if not target.takes_trials or (job.predict and target.budget.on_gpu):
            target = resolve(job.replace(device="virtual"), self.machine, runs_trials=True)
        return target, self.runner

    def settle(self, job: Job, target: Target | None = None) -> ResolvedJob:
        if self._started is None:
            self._started = self._start(job)
        started, target, first, _ = self._started
        seen, own = first.observations, first.observations.setup
        if self.searches and first.candidate.outcome == "unsupported":
            raise Unsupported(f"no verdict: {first.candidate.reason}")
        if not seen.trainer and (self.searches or job.pins or job.effective_batch):
            raise Unsupported(
                "only a command that trains with a transformers Trainer can be changed, and this one has a loop of its own; "
                "`autofit estimate -- COMMAND` with no pins says whether it fits"
                if seen.steps
                else f"the command did not come to train ({first.candidate.reason}), so there is nothing to change"
            )
        context = self._context(job, target, seen)
        total = context.budget.ranks.effective_batch(own.batch_size, own.grad_accum)
        job = job.replace(
            gpus=started.gpus, nodes=started.nodes, effective_batch=job.effective_batch or total
        )
        # What changes the training stays as it is, unless a flag frees it.
        keys = {one.key for one in registry().strategies.values() if one.changes_training and self.searches}
        held = {key: value for key, value in recipe_of(own, context).items() if key in keys - job.pins.keys()}
        return self._resolved(job.pinned(**held), target, first, frozenset(held))

    def resolve(self, job: Job, target: Target | None = None) -> ResolvedJob:
        assert self._started is not None
        started, _, first, _ = self._started
        if (job.gpus, job.seq_len) != (started.gpus, started.seq_len):
            raise BadInput("the command decides its length and its number of ranks")
        return self._resolved(
            job, target or resolve(job, self.machine, runs_trials=False), first, frozenset()
        )

    def _resolved(self, job: Job, target: Target, first: Run, held: frozenset[str]) -> ResolvedJob:
        context = self._context(job, target, first.observations)
        description = Description(
            workload=stored(self.workload).replace(seq_len=context.seq_len), facts=context.model
        )
        return ResolvedJob(self, job, target, description, CommandSpace(context, first, held), known=first)

    def _context(self, job: Job, target: Target, seen: Observations) -> Context:
        budget = (
            target.budget
            if seen.world_size == target.budget.world_size
            else target.budget.replace(gpus=seen.world_size, nodes=1)
        )
        facts = seen.model.replace(
            refusals=seen.refusals, sums_tokens=seen.loss == "sum" and not seen.has_own_loss
        )
        return Context(job, budget.replace(here=True), facts, seen.longest or seen.tokens)

    def _start(self, job: Job) -> tuple[Job, Target, Run, str | None]:
        """Run the command as it is, unless an earlier search has."""
        target, _ = self.target(job, wants_trials=True)
        variables = {name: value for name, value in os.environ.items() if name not in _SHELLS_OWN}
        key = None
        if self.searches and self.workload.command:  # Nothing tells when a function has changed.
            key = study_key(job, target, self.machine, self.workload, variables)
        first = next((run for run in stored_runs(key, target.budget) if run.candidate.unchanged), None)
        reused = first is not None
        if first is None:
            first = self._as_it_is(target)
            if launches := first.observations.launches:
                if target.budget.world_size > 1:
                    flags = f"--gpus {launches[0]} --nodes {launches[1]}".removesuffix(" --nodes 1")
                    raise BadInput(
                        f"the command starts {launches[0] * launches[1]} ranks, "
                        f"and the budget has {target.budget.world_size}; use {flags}"
                    )
                return self._start(job.replace(gpus=launches[0], nodes=launches[1]))
            first = self._with_recipe(
                first, self._context(job.replace(pins={}, effective_batch=None), target, first.observations)
            )
            store(key, first, target.budget)
        if self.searches:
            self.progress.finished(first.candidate, reused)
        return job, target, first, key

    def _as_it_is(self, target: Target) -> Run:
        run = self._run(target, "the command", Observations())
        seen = run.observations
        if run.error and not seen.launches:
            raise run.error
        if (
            run.candidate.outcome != "gpu_oom"
            or run.trace
            or target.virtual
            or self.machine.system != "linux"
        ):
            return run
        # The card has stopped it. A virtual one goes on, and tells how much it needs and for what.
        again = self._run(replace(target, virtual=True), "it to its peak", seen)
        if again.trace is None:
            return run
        verdict = run.candidate if again.candidate.fits else again.candidate
        return replace(
            again, candidate=again.candidate.replace(outcome=verdict.outcome, reason=verdict.reason)
        )

    def _run(self, target: Target, what: str, known: Observations) -> Run:
        self.progress.status(f"Running {what} on {target.device_words}")
        return self.runner.trial(Trial(Candidate(recipe={}), self.workload, Setup(), target, known=known))

    def _with_recipe(self, run: Run, context: Context) -> Run:
        """The recipe that the command's own settings stand for is known only once it has run."""
        if run.observations.lacks_hub_kernels:
            run = replace(run, setup=Setup(env={"USE_HUB_KERNELS": "0"}))
        space, own = CommandSpace(context, run, frozenset()), run.observations.setup
        blank = space.blank({**space.own, BATCH: 1})
        recipe = {**blank.recipe, BATCH: own.batch_size, ACCUM: own.grad_accum}
        known = {"recipe": recipe, "label": blank.label, "lossy_cost": blank.lossy_cost, "unchanged": True}
        return replace(run, candidate=run.candidate.replace(**known))

    def estimator(self, resolved: ResolvedJob) -> Estimator:
        return Recordings(resolved, self._recordings)

    def earlier_runs(self, resolved: ResolvedJob) -> tuple[str | None, list[Run]]:
        assert self._started is not None
        _, _, first, key = self._started
        later = [run for run in stored_runs(key, resolved.budget) if run.candidate != first.candidate]
        return key, [first, *later]

    def varied(self, job: Job, values: Mapping[str, Any]) -> tuple[Program, Job]:
        if names := [
            *values,
            *(name for name in ("seq_len", "target_len", "max_pixels") if getattr(job, name)),
        ]:
            raise BadInput(
                f"--vary {names[0]}: your own code decides that; a command takes pins and effective-batch"
            )
        if self._started and (job.gpus, job.nodes) not in (
            (1, 1),
            (self._started[0].gpus, self._started[0].nodes),
        ):
            raise BadInput("--vary gpus, nodes: the command's launcher decides those")
        return self, job

    def remarks(self, resolved: ResolvedJob, recipe: Recipe | None, run: Run | None) -> Remarks:
        assert resolved.known is not None
        run, space, own = run or resolved.known, resolved.space, resolved.known.observations.setup
        seen, notes = run.observations, list(run.notes)
        if seen.lacks_hub_kernels:
            notes.append(
                "Its kernels could not be fetched from the Hub, so it ran without them, as with USE_HUB_KERNELS=0."
            )
        if seen.vllm_bytes is not None:
            notes.append(
                f"vLLM did not run. Its share of the card counts as {format_size(seen.vllm_bytes)}, and the speed leaves generation out."
            )
        if space.why_not_smaller:
            notes.append(
                f"Its micro-batch stays, since {space.why_not_smaller}. "
                "With --effective-batch any it may change, and the training with it."
            )
        if seen.world_size < resolved.budget.world_size:
            notes.append(
                f"The command trains in one process. To use {resolved.budget.world_size} devices, start it with torchrun."
            )
        weights_bytes = resolved.known.candidate.breakdown.get("weights")
        if (
            resolved.known.candidate.ran_out
            and weights_bytes
            and own.mixed_dtype
            and own.model.get("dtype") == "float32"
        ):
            notes.append(
                f"The command loads its weights in fp32, where they take {format_size(weights_bytes)}."
            )
        needs_run = recipe and recipe[BATCH] != own.batch_size and seen.needs_run
        return Remarks(notes, own.replace(deepspeed=None), [], [needs_run] if needs_run else [])


def command_workload(command: Sequence[str]) -> Workload:
    return Workload(
        model=_title(command), task=COMMAND_TASK, seq_len=0, command=tuple(command), folder=str(Path.cwd())
    )


def stored(workload: Workload) -> Workload:
    """As results and exports have it: with no secret in its command."""
    if not workload.command:
        return workload
    return workload.replace(model=_title(workload.command), command=without_secrets(workload.command))


def _title(command: Sequence[str]) -> str:
    program, *arguments = without_secrets(command)
    title = shlex.join([Path(program).name, *arguments])
    return title if len(title) <= _LONGEST_TITLE else title[: _LONGEST_TITLE - 1] + "…"


def function_workload(builder: Builder) -> Workload:
    name = getattr(builder.build, "__name__", "function")
    return Workload(model=name, task=COMMAND_TASK, seq_len=0, builder=builder)


def export_name(command: Sequence[str]) -> str:
    """That of its config or its script."""
    command = without_secrets(command)
    files = [word for word in command if word.endswith((".py", ".yaml", ".yml", ".sh"))]
    return short_name(Path(files[-1]).stem if files else Path(command[0]).name)
