"""What the commands and the Python functions share: from a Call to a document, leaving nothing behind."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from autofit.api import configs
from autofit.api.call import Call
from autofit.errors import AutofitError, BadInput, NothingFits, Unsupported
from autofit.explain import effects
from autofit.explain.alternatives import alternatives
from autofit.explain.results import explained
from autofit.explain.why import why
from autofit.hardware.machine import probe
from autofit.hardware.resolve import Target, resolve
from autofit.job import Job, as_flag, assignments
from autofit.predict import helper
from autofit.predict.predictor import Predictor
from autofit.process.deadline import Deadline, OutOfTime
from autofit.programs.command import CommandProgram
from autofit.programs.model import ModelProgram
from autofit.programs.user_settings import OwnSettings, as_they_stand
from autofit.ranks import Ranks
from autofit.result import Candidate, EstimateResult, SearchResult, SweepTable
from autofit.search import sweep as sweeping
from autofit.search.longest import at_longest
from autofit.search.loop import Search
from autofit.search.program import Program, Progress, ResolvedJob
from autofit.search.recipes import is_same
from autofit.setup import OWN_TASK, Workload
from autofit.sizes import format_size
from autofit.source import locate, locate_tokenizer
from autofit.trial.caller import Caller
from autofit.trial.launchers import CommandLauncher
from autofit.trial.run import Run
from autofit.trial.runner import Runner


@contextmanager
def opened(call: Call, progress: Progress, *, searches: bool, frees_all: bool = False) -> Iterator[Program]:
    job, deadline = call.job, Deadline(call.job.timeout_s)
    resolve(job, probe(), runs_trials=False)  # Bad flags are refused before anything is fetched.
    if job.epochs and not (job.samples or call.apart.get("data") is not None):
        raise BadInput("--epochs needs the samples of an epoch; add --samples N")
    for key, words in job.pins.items():
        if len(words) > 1 and not searches:
            raise BadInput(
                f"{as_flag(key, ','.join(words))} names several recipes; give one value, or use sweep --vary"
            )
    with _in_time(job), ExitStack() as stack:
        program: Program
        builder = call.own_code.builder if call.own_code else call.builder
        caller = Caller(builder, stack, frees_all=frees_all)
        caller.pack(call.apart.get("data"))
        machine = caller.machine()
        if call.own_code is not None:
            runner = caller.runner(CommandLauncher(call.own_code, deadline), job.trial_timeout_s)
            program = CommandProgram.start(job, machine, call.own_code, runner, progress, searches)
        else:
            progress.status("Reading the model")
            predictor = stack.enter_context(closing(Predictor(None, deadline)))
            helper.expect(job.model)
            source = tokenizer = tokenizer_revision = None
            if job.tokenizer is not None:
                tokenizer, tokenizer_revision = deadline.wait_for(partial(locate_tokenizer, job.tokenizer))
            if call.builder is None:
                source = deadline.wait_for(partial(locate, job.model, adapter=job.adapter))
                predictor.source = source.with_tokenizer(tokenizer)
            loaded = builder and builder.config
            workload = Workload(
                model=source.name if source else job.model,
                task=OWN_TASK if builder and not loaded else "",
                seq_len=0,
                text_column=job.text_column,
                loss_on=job.loss_on,
                language=job.language,
                revision=source.revision if source else getattr(loaded, "_commit_hash", None),
                in_memory=bool(loaded),
                adapter=source.adapter if source else None,
                tokenizer=tokenizer,
                tokenizer_revision=tokenizer_revision,
                has_weights=source is None or source.has_weights,
                trust_remote_code=job.trust_remote_code,
                builder=call.builder,
            )
            settings = OwnSettings(
                call.files, source.config if source else loaded.to_dict() if loaded else {}, searches
            )
            program = ModelProgram(
                machine, predictor, workload, settings, deadline, caller, call.apart.get("data")
            )
        yield program


@contextmanager
def _in_time(job: Job) -> Iterator[None]:
    try:
        yield
    except OutOfTime:
        raise NothingFits(
            f"--timeout {job.timeout_s:g}s ran out before there was any result; allow more time"
        ) from None


def find(call: Call, progress: Progress) -> SearchResult:
    result, is_crowded = _found(call, progress, frees_all=False)
    # Where the caller's own tensors leave no room, freeing them is a better answer than more cards.
    if is_crowded and result.best is None and result.stopped is None:
        return _found(call, progress, frees_all=True)[0]
    return result


def _found(call: Call, progress: Progress, *, frees_all: bool) -> tuple[SearchResult, bool]:
    """One search for the program as it is given, and one for each framework to emit. The first is the result.

    With it comes whether the caller's own tensors have lowered the budget.
    """
    results: list[SearchResult] = []
    with opened(call, progress, searches=True, frees_all=frees_all) as given:
        programs = [given] if call.files or not call.emits else []
        if isinstance(given, ModelProgram):
            programs += [replace(given, settings=replace(given.settings, emit=emit)) for emit in call.emits]
        for program in programs:
            try:
                target, runner = program.target(call.job, wants_trials=True)
                resolved = to_search(program, call.job, target, progress)
                configs.check_expressible(resolved)
                job = call.job.replace(seq_len=resolved.job.seq_len) if call.job.longest else call.job
                results.append(configs.with_fitted(job, resolved, search(resolved, runner, progress)))
            except OutOfTime:
                if not results:
                    raise
                results[-1] = results[-1].replace(stopped="timeout")
            if results[-1].stopped:
                break
    fitted = [config for result in results for config in result.configs]
    result = results[0].replace(configs=fitted, stopped=results[-1].stopped)
    is_as_asked = target.budget.vram_bytes == call.job.vram_bytes
    return result, not is_as_asked and any(gpu.callers_bytes for gpu in target.gpus)


def to_search(program: Program, job: Job, target: Target, progress: Progress) -> ResolvedJob:
    resolved = program.settle(job, target)
    if reason := resolved.program.why_no_verdict(resolved):
        own = _without_verdict(resolved, reason)
        size = format_size(own.vram_bytes or own.ram_bytes or 0) + (" VRAM" if own.vram_bytes else " RAM")
        figures = f". Without counting that, {own.name} takes {size} (predicted)" if own.breakdown else ""
        _require_verdict(reason + figures)
    return at_longest(resolved, progress, searches=True) if job.longest else resolved


def search(
    resolved: ResolvedJob, runner: Runner | None, progress: Progress, *, explains: bool = True
) -> SearchResult:
    if runner is not None and (reason := runner.why_unusable()):
        if resolved.job.device == "cuda":
            raise AutofitError(reason)
        resolved, runner = resolved.with_note(f"Predicted only: {reason}."), None
    progress.status("Estimating recipes")
    for stage in resolved.program.stages(resolved, has_trials=runner is not None):
        result = Search(stage, runner, progress).run()
        if result.best or result.stopped:
            break
    result = explained(stage, result, progress) if explains else result
    for miss in result.candidates if result.best is None and result.stopped is None else ():
        if miss.ran_out:
            _require_verdict(stage.program.why_no_verdict(stage, miss))
    return result


def _without_verdict(resolved: ResolvedJob, reason: str) -> Candidate:
    """The user's own recipe, with its figures where those mean something."""
    if resolved.program.has_figures(resolved):
        with suppress(BadInput):
            (own,) = resolved.estimator.predict([resolved.space.plain()])
            return own.replace(outcome="unsupported", reason=reason)
    return as_they_stand(resolved, reason)


def _require_verdict(why_not: str | None) -> None:
    if why_not:
        raise Unsupported(f"no verdict: {why_not}")


def _run_of_plain_recipe(resolved: ResolvedJob, runner: Runner | None, progress: Progress) -> Run:
    """Its trial, or with no runner its prediction."""
    blank, known = resolved.space.blank(resolved.space.plain()), resolved.known
    if known and is_same(known.candidate.recipe, blank.recipe):
        return known
    if runner is None:
        progress.status("Dry-running")
        return Run(resolved.estimator.predict([blank.recipe])[0], resolved.space.setup(blank.recipe))
    workload = runner.with_weights(resolved.workload, resolved.job.random_weights, progress.status)
    progress.status(f"Running {blank.name} on {resolved.target.device_words}")
    run = runner.trial(resolved.trial(blank.recipe, workload))
    return replace(run, candidate=resolved.with_rates(run.candidate))


def estimate(call: Call, progress: Progress) -> EstimateResult:
    with opened(call, progress, searches=False) as program:
        target, runner = program.target(call.job, wants_trials=False)
        resolved = program.settle(call.job, target)
        if reason := resolved.program.why_no_verdict(resolved):
            return EstimateResult(**resolved.document(), **vars(_without_verdict(resolved, reason)))
        job = call.job
        if job.longest:
            resolved = at_longest(resolved, progress, searches=False)
            job = job.replace(seq_len=resolved.job.seq_len, longest=False)
        run = _run_of_plain_recipe(resolved, runner, progress)
        if run.error:
            raise run.error
        candidate, recipe, estimator = run.candidate, run.candidate.recipe, resolved.estimator
        if call.files and (reason := resolved.program.why_no_verdict(resolved, candidate)):
            candidate = candidate.replace(outcome="unsupported", reason=reason)
        elif runner is None and (failure := estimator.why_failed(recipe)):
            raise AutofitError(f"{call.job.model} cannot be estimated: {failure}")
        estimator.learn([run])
        (predicted,) = estimator.predict([recipe])
        changes = effects.of_estimate(resolved, predicted, job) if predicted.breakdown else []
        remarks = resolved.program.remarks(resolved, run)
        result = EstimateResult(
            **resolved.document(remarks.notes),
            **vars(candidate),
            why=why(
                resolved.budget,
                candidate,
                changes,
                [*resolved.space.diagnoses(candidate), *alternatives(resolved, predicted)],
                trains_few=resolved.space.whole_setup(recipe).peft is not None,
            ),
            effects=changes,
            timeline=[] if estimator.is_exact else estimator.timeline(recipe),
            skipped=resolved.space.skipped,
            unaccounted=remarks.unaccounted,
        )
        return result.replace(hours=result.hours_of(result))


def sweep(call: Call, progress: Progress) -> SweepTable:
    varied = sweeping.parse_values(assignments(call.apart.get("vary", {}), "--vary"))
    if call.job.longest:
        raise BadInput("a sweep takes no --seq-len max; vary the length, or use `find` or `estimate`")
    measures = bool(call.apart.get("measure"))
    job = call.job.replace(predict=call.job.predict and not measures)
    # By the numbers of cards and of machines, which a sweep may vary.
    targets: dict[Ranks, tuple[Target, Runner | None]] = {}

    def settle(program: Program, job: Job) -> tuple[ResolvedJob, Runner | None]:
        if (ranks := Ranks(job.gpus, job.nodes)) not in targets:
            target, runner = targets[ranks] = program.target(job, wants_trials=measures)
            if runner and (reason := runner.why_unusable()):
                raise AutofitError(reason)
        target, runner = targets[ranks]
        if measures and runner is None:
            raise BadInput(
                f"--measure needs {target.budget.describe()} here; leave it out to predict, or add --device virtual"
            )
        return program.settle(job, target), runner

    def judged(resolved: ResolvedJob, runner: Runner | None) -> Candidate:
        candidate = _run_of_plain_recipe(resolved, runner, progress).candidate
        if candidate.ran:
            progress.finished(candidate, reused=False)
        return candidate

    with opened(call, progress, searches=False) as program:
        progress.status("Sweeping")
        return sweeping.sweep(program, job, varied, settle, judged)
