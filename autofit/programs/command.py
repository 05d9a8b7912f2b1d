"""The user's own training: a command, or a function that returns a Trainer. Only a run can tell what it is like."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from autofit.description import Description
from autofit.errors import BadInput, Unsupported
from autofit.hardware.machine import Machine
from autofit.hardware.resolve import Target, resolve
from autofit.inject.arguments import variables_before
from autofit.job import Job, short_name
from autofit.plugin import Context
from autofit.process.snapshot import InMemory
from autofit.programs.command_space import CommandSpace
from autofit.programs.loop_space import LoopSpace
from autofit.registry import registry
from autofit.result import Candidate
from autofit.search.program import Estimator, Program, Progress, Remarks, ResolvedJob
from autofit.search.recipes import ACCUM, BATCH
from autofit.search.recordings import Recording, Recordings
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
    workload: Workload
    runner: Runner
    searches: bool
    # The hardware for as many ranks as it starts, its run as it is, and the key under which its runs are stored.
    hardware: Target
    first: Run
    key: str | None
    recordings: list[Recording] = field(default_factory=list)
    decides = ("seq_len", "target_len", "max_pixels", "gpus", "nodes")

    @classmethod
    def start(
        cls,
        job: Job,
        machine: Machine,
        workload: Workload,
        runner: Runner,
        progress: Progress,
        searches: bool,
    ) -> Self:
        """Run the command as it is, unless an earlier search has."""
        target, key = _target(job, machine), None
        if searches and workload.command:  # Nothing tells when a function has changed.
            variables = {name: value for name, value in os.environ.items() if name not in _SHELLS_OWN}
            key = study_key(job, target, machine, workload, variables)
        earlier = next((run for run in stored_runs(key, target.budget) if run.candidate.unchanged), None)
        trial = Trial(Candidate(recipe={}), workload, Setup(), target, whole=job.whole)
        first = earlier or _as_it_is(trial, runner, progress)
        if (launches := first.observations.launches) and target.budget.world_size == 1:
            job, runner.uncounted = job.replace(gpus=launches[0], nodes=launches[1]), runner.uncounted + 1
            return cls.start(job, machine, workload, runner, progress, searches)
        if first.error:
            raise first.error
        if earlier is None:
            store(key, first := _with_recipe(first, target), target.budget)
        if searches:
            progress.finished(first.candidate, reused=earlier is not None)
        return cls(machine, stored(workload), runner, searches, target, first, key)

    def target(self, job: Job, *, wants_trials: bool) -> tuple[Target, Runner]:
        return self.hardware, self.runner

    def settle(self, job: Job, target: Target | None = None) -> ResolvedJob:
        seen, candidate, budget = self.first.observations, self.first.candidate, self.hardware.budget
        if self.searches and candidate.outcome == "unsupported":
            raise Unsupported(f"no verdict: {candidate.reason}")
        if not (seen.trainer or seen.steps) and (self.searches or job.pins or job.effective_batch):
            if candidate.ran_out and candidate.peak_phase == "training":
                raise Unsupported(
                    f"the command's first step does not fit ({candidate.reason}), and a search starts from a whole "
                    "step; give the command a smaller batch, and autofit the one that you want as --effective-batch"
                )
            raise Unsupported(
                f"the command did not come to train ({candidate.reason}), so there is nothing to change"
            )
        if seen.trainer and job.option:
            raise BadInput(
                "this command trains with a Trainer, whose arguments autofit sets; leave out --option"
            )
        total = job.effective_batch or _context(job, self.hardware, seen).budget.ranks.effective_batch(
            *seen.setup.batch
        )
        # What changes the training stays as it is, unless a flag frees it.
        keys = {one.key for one in registry().strategies.values() if one.changes_training and self.searches}
        held = {key: candidate.recipe[key] for key in sorted(keys - job.pins.keys())}
        job = job.replace(gpus=budget.gpus, nodes=budget.nodes, effective_batch=total).pinned(**held)
        return self.resolve(job, self.hardware, frozenset(held))

    def resolve(
        self, job: Job, target: Target | None = None, held: frozenset[str] = frozenset()
    ) -> ResolvedJob:
        if job.seq_len or job.gpus != self.hardware.budget.gpus:
            raise BadInput("the command decides its length and its number of ranks")
        target = target or resolve(job, self.machine, runs_trials=False)
        context, builder = _context(job, target, self.first.observations), self.workload.builder
        if builder and isinstance(builder.build, InMemory):
            context = replace(context, model=context.model.replace(is_loaded=True))
        description = Description(
            workload=self.workload.replace(seq_len=context.seq_len), facts=context.model
        )
        space = _space(context, self.first, held, self.workload.command)
        return ResolvedJob(self, job, target, description, space, self.first)

    def estimator(self, resolved: ResolvedJob) -> Estimator:
        estimator = Recordings(resolved, self.recordings)
        estimator.most_trials -= self.runner.uncounted
        return estimator

    def earlier_runs(self, resolved: ResolvedJob) -> tuple[str | None, list[Run]]:
        runs = stored_runs(self.key, resolved.budget)
        return self.key, [self.first, *(run for run in runs if run.candidate != self.first.candidate)]

    def varied(self, job: Job, values: Mapping[str, Any]) -> tuple[Program, Job]:
        for name in values:
            raise BadInput(f"--vary {name}: your own code decides that; vary a pin or effective-batch")
        return self, job

    def remarks(self, resolved: ResolvedJob, run: Run | None) -> Remarks:
        run, space, own = run or self.first, resolved.space, self.first.observations.setup
        seen, notes = run.observations, list(run.notes)
        if seen.lacks_hub_kernels:
            notes.append(
                "Its kernels could not be fetched from the Hub, so it ran without them, as with USE_HUB_KERNELS=0."
            )
        if seen.vllm_bytes is not None:
            notes.append(
                f"vLLM did not run. Its share of the card counts as {format_size(seen.vllm_bytes)}, and the speed leaves generation out."
            )
        # A loop's estimate changes nothing, and so has no use for its options.
        if (seen.trainer or self.searches) and (note := space.batch_note()):
            notes.append(note)
        is_split = (
            run.candidate.recipe[BATCH] != own.batch_size and run.candidate.recipe[ACCUM] != own.grad_accum
        )
        if is_split and not (seen.trainer or self.first.observations.was_followed):
            notes.append(
                "Its forward pass could not be followed, so it was not checked that no sample affects another."
            )
        if seen.world_size < resolved.budget.world_size:
            notes.append(
                f"The command trains in one process. To use {resolved.budget.world_size} devices, start it with torchrun."
            )
        weights_bytes = self.first.candidate.breakdown.get("weights") if self.first.candidate.ran_out else 0
        if seen.trainer and weights_bytes and own.mixed_dtype and own.model.get("dtype") == "float32":
            notes.append(f"It loads its weights in fp32, where they take {format_size(weights_bytes)}.")
        needs_run = run.candidate.recipe[BATCH] != own.batch_size and seen.needs_run
        return Remarks(notes, own.replace(deepspeed=None), [], [needs_run] if needs_run else [])


def _target(job: Job, machine: Machine) -> Target:
    """A card that is not here is a virtual one."""
    if job.predict and not job.names_a_card:
        raise BadInput(
            "a command is judged by running it; leave out --predict, or name a virtual card with --gpu"
        )
    target = resolve(job, machine, runs_trials=True)
    if not target.takes_trials or (job.predict and target.budget.on_gpu):
        return resolve(job.replace(device="virtual"), machine, runs_trials=True)
    return target


def _as_it_is(trial: Trial, runner: Runner, progress: Progress) -> Run:
    progress.status(
        f"Running {'the command' if trial.workload.command else 'your Trainer'} on {trial.target.device_words}"
    )
    run = runner.trial(trial)
    if run.candidate.outcome != "gpu_oom" or run.trace or trial.target.virtual or sys.platform != "linux":
        return run
    # The card has stopped it. A virtual one goes on, and tells how much it needs and for what.
    progress.status("Running it to its peak on a virtual GPU")
    runner.uncounted += 1
    again = runner.trial(replace(trial, target=replace(trial.target, virtual=True), known=run.observations))
    verdict = run.candidate if again.candidate.fits else again.candidate
    candidate = again.candidate.replace(outcome=verdict.outcome, reason=verdict.reason)
    return replace(again, candidate=candidate) if again.trace else run


def _context(job: Job, target: Target, seen: Observations) -> Context:
    budget = target.budget.replace(here=True)
    if seen.world_size != budget.world_size:
        budget = budget.replace(gpus=seen.world_size, nodes=1)
    sums_tokens = seen.loss == "sum" and not seen.has_own_loss
    facts = seen.model.replace(refusals=seen.refusals, sums_tokens=sums_tokens)
    return Context(job, budget, facts, seen.longest or seen.tokens)


def _space(context: Context, first: Run, held: frozenset[str], command: Sequence[str]) -> CommandSpace:
    if first.observations.trainer:
        return CommandSpace(context, first, held)
    return LoopSpace(context, first, held, command)


def _with_recipe(run: Run, target: Target) -> Run:
    """The recipe that the command's own settings stand for is known only once it has run."""
    seen = run.observations
    if seen.lacks_hub_kernels:
        run = replace(run, setup=Setup(env={"USE_HUB_KERNELS": "0"}))
    space = _space(_context(Job(model=""), target, seen), run, frozenset(), ())
    blank = space.blank({**space.own, BATCH: 1})
    recipe = {**blank.recipe, BATCH: seen.setup.batch_size, ACCUM: seen.setup.grad_accum}
    label = blank.label if seen.trainer else "its own settings"
    known = {"recipe": recipe, "label": label, "lossy_cost": blank.lossy_cost, "unchanged": True}
    return replace(run, candidate=run.candidate.replace(**known))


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
    program, *arguments = without_secrets(command)[variables_before(command) :]
    title = shlex.join([Path(program).name, *arguments])
    return title if len(title) <= _LONGEST_TITLE else title[: _LONGEST_TITLE - 1] + "…"


def function_workload(builder: Builder) -> Workload:
    name = getattr(builder.build, "__name__", "function")
    return Workload(model=name, task=COMMAND_TASK, seq_len=0, builder=builder)


def export_name(command: Sequence[str]) -> str:
    """That of its config or its script."""
    command = without_secrets(command)
    files = [word for word in command if word.endswith((".py", ".yaml", ".yml", ".sh", ".ipynb"))]
    return short_name(Path(files[-1]).stem if files else Path(command[variables_before(command)]).name)
