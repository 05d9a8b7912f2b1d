"""A model that autofit trains with a Trainer of its own: one that is named, or an nn.Module that a function builds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from autofit.devices.virtual import card
from autofit.errors import AutofitError, BadInput, Unsupported
from autofit.hardware.budget import Budget
from autofit.hardware.machine import Machine
from autofit.hardware.resolve import Target, resolve
from autofit.job import DEFAULT_EFFECTIVE_BATCH, Job
from autofit.plugin import Context, Strategy, When
from autofit.predict.predictor import Predictor
from autofit.process.deadline import Deadline
from autofit.programs import same_training, user_settings
from autofit.programs.user_settings import OwnSettings
from autofit.registry import registry
from autofit.result import Candidate
from autofit.search.dry_runs import DryRuns
from autofit.search.program import Estimator, Program, Remarks, ResolvedJob
from autofit.search.recipes import METHOD
from autofit.search.recordings import Recording, Recordings
from autofit.search.study import stored_runs, study_key
from autofit.setup import Workload
from autofit.sizes import GIB, format_size
from autofit.source import file_stamp
from autofit.trial.caller import Caller
from autofit.trial.launchers import ForkLauncher
from autofit.trial.run import Run
from autofit.trial.runner import Runner

# Assumed, where --ram is not given: a machine has twice its cards' memory, and at least this.
USUAL_RAM_BYTES = 32 * GIB

# cuDNN's attention keeps a graph in RAM for every shape, without bound. TRL pads to this for the same reason.
_CUDNN_LENGTH_STEP = 128


@dataclass
class ModelProgram(Program):
    machine: Machine
    predictor: Predictor
    # Before its task and lengths are settled.
    workload: Workload
    settings: OwnSettings
    deadline: Deadline
    caller: Caller
    data: Any = None
    # Without dry runs, the search goes by what its trials record.
    has_dry_runs: bool = True
    recordings: list[Recording] = field(default_factory=list)

    def target(self, job: Job, *, wants_trials: bool) -> tuple[Target, Runner | None]:
        target = resolve(job, self.machine, runs_trials=wants_trials and not job.predict)
        if _needs_a_card(job, target.budget, wants_trials):
            target = resolve(job.replace(device="virtual"), self.machine, runs_trials=False)
        if title := self.settings.framework.title:
            note = f"The figures are for {title}, with its defaults and its way of loading and scoring."
            target = replace(target, notes=(*target.notes, note))
        # A real trial runs autofit's Trainer, so it would not measure a framework's.
        if job.predict or not (target.virtual or (wants_trials and target.budget.here and not title)):
            return replace(target, virtual=False), None
        # It imports its libraries while the dry runs do.
        return target, self.caller.runner(ForkLauncher(target, self.deadline), job.trial_timeout_s)

    def settle(self, job: Job, target: Target | None = None) -> ResolvedJob:
        program = self
        if self.settings.files or self.settings.emit:
            settings, job = user_settings.settled(
                self.settings, job, replace(self, settings=OwnSettings(None, {}, searches=False)).resolve
            )
            program = replace(self, settings=settings)
        if self.settings.searches:
            job = job.replace(effective_batch=job.effective_batch or DEFAULT_EFFECTIVE_BATCH)
        elif not job.names_a_budget:  # Then one recipe is judged against none.
            target = target or resolve(job, self.machine, runs_trials=False)
            target = replace(target, budget=target.budget.replace(vram_bytes=None, ram_bytes=None))
        if self.settings.searches and job.prefer == "quality" and target is not None:
            target = _with_usual_ram(target)
        resolved = program.resolve(job, target)
        if resolved.description.facts.is_partly_frozen and METHOD not in job.pins:
            # Adapters would train the frozen layers, and freeze the others.
            return program.resolve(job.pinned(**{METHOD: resolved.space.first[METHOD]}), target)
        return resolved

    def resolve(self, job: Job, target: Target | None = None) -> ResolvedJob:
        target = target or resolve(job, self.machine, runs_trials=False)
        description = self.predictor.describe(job, self.workload.replace(overrides=job.overrides), self.data)
        if target.budget.card and target.budget.card.has_cudnn_attention and self.settings.files is None:
            description = description.padded_to(_CUDNN_LENGTH_STEP)
        context = Context(
            job, target.budget, description.facts, description.workload.seq_len, description.data
        )
        space = self.settings.space(context)
        space.drop_broken(self.predictor.broken_modules, When.LAST_RESORT if self.settings.searches else None)
        return ResolvedJob(self, job, target, description, space)

    def estimator(self, resolved: ResolvedJob) -> Estimator:
        return (
            DryRuns(resolved, self.predictor) if self.has_dry_runs else Recordings(resolved, self.recordings)
        )

    def stages(self, resolved: ResolvedJob, has_trials: bool) -> list[ResolvedJob]:
        estimator, reason = resolved.estimator, resolved.description.facts.dry_run_error
        assert isinstance(estimator, DryRuns)
        if reason is None and (failure := estimator.failure()):
            if not has_trials and (failure.is_unsupported or resolved.space.own):
                own = user_settings.as_they_stand(resolved, failure.reason)
                raise Unsupported(
                    (self.settings.files and self.why_no_verdict(resolved, own)) or failure.reason
                )
            reason = failure.reason
        if reason is not None:
            if not has_trials:
                raise AutofitError(
                    f"{resolved.job.model} cannot be dry-run ({reason}); search on the real device, by trials"
                )
            resolved = replace(resolved, program=replace(self, has_dry_runs=False))
            resolved = resolved.with_note(
                f"The model cannot be dry-run ({reason}), so the search went by trials alone."
            )
        job = same_training.at_own_batch(resolved, self.settings.config(resolved.space.context))
        return [resolved] if job is None else [resolved.program.resolve(job, resolved.target), resolved]

    def earlier_runs(self, resolved: ResolvedJob) -> tuple[str | None, list[Run]]:
        source, data, space = self.predictor.source, resolved.description.data, resolved.space
        if source is None:  # Nothing tells when a model that is built in Python has changed.
            return None, []
        is_file = data and data.path and Path(data.path).is_file()
        stamp = data and data.path and is_file and data.path + file_stamp(Path(data.path))
        options = {key: list(offered) for key, offered in space.offered.items()}
        key = study_key(
            resolved.job,
            resolved.target,
            self.machine,
            resolved.workload,
            source.config,
            source.stamp,
            options,
            space.given,
            stamp,
        )
        # Only a file has a stamp that tells whether the data that was checked has changed.
        runs = stored_runs(key, resolved.budget)
        return key, [run for run in runs if not (run.candidate.whole_run and data and not is_file)]

    def varied(self, job: Job, values: Mapping[str, Any]) -> tuple[Program, Job]:
        """They are keys of the model's config, or arguments of its builder."""
        builder = self.workload.builder
        if builder is None:
            return self, job.replace(overrides={**job.overrides, **values})
        for name in values if self.workload.in_memory else ():
            raise BadInput(
                f"--vary {name}: a loaded model is taken as it is; vary a pin or a length, or give its name"
            )
        if not values:
            return self, job
        builder = replace(builder, build=partial(builder.build, **values), identity=repr(values))
        return replace(self, workload=self.workload.replace(builder=builder)), job

    def remarks(self, resolved: ResolvedJob, run: Run | None) -> Remarks:
        recipe = run.candidate.recipe if run else None
        options, context = resolved.space.options(recipe) if recipe else [], resolved.space.context
        notes = list(run.notes if run else ())
        if self.workload.in_memory and run and run.setup.peft:
            notes.append(
                "Its Trainer saves the adapter alone. If you have changed the model's own weights, "
                "save trainer.model.merge_and_unload() too."
            )
        return Remarks(
            notes=[*notes, *user_settings.explained(self.settings, resolved, recipe)],
            own_setup=user_settings.own_setup(self.settings, context),
            unaccounted=user_settings.unaccounted(self.settings, context),
            by_hand=[option.by_hand for option in options if option.by_hand],
        )

    def why_no_verdict(self, resolved: ResolvedJob, candidate: Candidate | None = None) -> str | None:
        return user_settings.why_no_verdict(self.settings, resolved, candidate)

    def has_figures(self, resolved: ResolvedJob) -> bool:
        return user_settings.has_figures(self.settings, resolved)


def _with_usual_ram(target: Target) -> Target:
    """With no limit on RAM, full fine-tuning with offload would always give up least."""
    budget = target.budget
    if budget.ram_bytes is not None or budget.card is None:
        return target
    ram_bytes = max(2 * budget.gpus * budget.card.box_gb * GIB, USUAL_RAM_BYTES)
    note = f"No --ram given: --prefer quality assumes {format_size(ram_bytes)}."
    return replace(target, budget=budget.replace(ram_bytes=ram_bytes), notes=(*target.notes, note))


def _needs_a_card(job: Job, budget: Budget, wants_trials: bool) -> bool:
    """Whether the pins ask for what no dry run can see, such as compiled code, and only a virtual GPU is at hand."""
    asks = any(
        set(job.pins.get(strategy.key, ())) - {str(strategy.options(Context(job, Budget()))[0].value)}
        for strategy in registry().strategies.values()
        if type(strategy).stand_in is not Strategy.stand_in
    )
    has_no_card = budget.on_gpu and not (budget.here and wants_trials)
    return asks and has_no_card and job.device == "auto" and not job.predict and not card.why_unavailable()
