"""What the commands and the Python functions share: from arguments to a document, leaving nothing behind."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from autofit.api import configs, own_command
from autofit.configs.documents import read_document
from autofit.configs.files import Files
from autofit.configs.framework import Framework
from autofit.errors import AutofitError, BadInput, Unsupported
from autofit.explain import effects, why
from autofit.export.folder import EXPORT_FILES
from autofit.hardware.machine import probe
from autofit.hardware.resolve import Target, resolve
from autofit.job import DEFAULT_EFFECTIVE_BATCH, Job, as_flag, assignments, key_name, make_job
from autofit.predict.predictor import Predictor
from autofit.process.deadline import Deadline, OutOfTime
from autofit.process.pool import Failure
from autofit.programs.command import export_name
from autofit.result import Candidate, EstimateResult, SearchResult, SweepTable
from autofit.search import finalists, quality, same_training, user_settings
from autofit.search import sweep as sweeping
from autofit.search.find import Search
from autofit.search.progress import Progress
from autofit.search.resolved import ResolvedJob, Session
from autofit.search.user_settings import Start
from autofit.setup import OWN_TASK, Builder, Value, Workload
from autofit.source import locate
from autofit.trial.launchers import ForkLauncher
from autofit.trial.run import Trial
from autofit.trial.runner import Runner

# Options that are not part of the Job, because they are objects or concern the output.
_APART = (
    "command",
    "model",
    "data",
    "config",
    "args",
    "emit",
    "batch",
    "loss_fn",
    "out",
    "json",
    "verbose",
    "vary",
    "measure",
)


@dataclass(frozen=True)
class Call:
    """One call's arguments: the job, and those that are no plain values."""

    job: Job
    builder: Builder | None = None
    apart: Mapping[str, Any] = field(default_factory=dict)
    # The user's own settings, from `config` or `args`.
    files: Files | None = None
    # The user's own training: a command, or a function that returns a Trainer.
    theirs: Workload | None = None

    @classmethod
    def of(cls, model: Any, options: Mapping[str, Any], takes: Sequence[str]) -> "Call":
        options = {name: value for name, value in {"model": model, **options}.items() if value is not None}
        options = {**_job_file(options.pop("job"), options), **options} if "job" in options else options
        theirs = own_command.workload_of(options) if "command" in takes else None
        apart = {name: options.pop(name) for name in _APART if name in options}
        if extra := apart.keys() - {"model", "data", "batch", "loss_fn", "out", "json", "verbose", *takes}:
            raise BadInput(f"{sorted(extra)[0]} is not an option of this command")
        if theirs is not None:
            name = export_name(theirs.command) if theirs.command else theirs.model
            return cls(make_job(name, options), None, apart, theirs=theirs)
        model, files = apart.get("model"), configs.files_of(apart.get("config"), apart.get("args"))
        if files is not None:
            options = user_settings.with_their_options(files, options)
            named = options.pop("model", None)
            model = named if model is None else model
        if model is None:
            raise BadInput(
                "name a model: a Hub id, a folder or a config.json, as in `autofit gpt2-large --vram 11GB`"
            )
        builder = builder_of(model, apart.get("batch"), apart.get("loss_fn"))
        name = str(getattr(model, "__name__", "model")) if builder else str(model)
        if builder and (
            clash := [
                key
                for key in ("data", "task", "set", "adapter", "max_pixels", "language")
                if key in options or key in apart
            ]
        ):
            raise BadInput(
                f"{clash[0]}= is for a transformers model given by name; your builder and batch= decide that"
            )
        if configs.frameworks_of(apart.get("emit")) and (builder or "set" in options):
            raise BadInput(
                "--emit writes a config that loads a model by its name, so it takes no builder and no --set"
            )
        return cls(make_job(name, options), builder, apart, files)

    @property
    def emits(self) -> list[Framework]:
        """The frameworks to write a new file for. A copy of the user's own file stands for its framework."""
        theirs = self.files.framework.name if self.files and configs.copy_names(self.files) else None
        return [
            framework
            for framework in configs.frameworks_of(self.apart.get("emit"))
            if framework.name != theirs
        ]

    @property
    def export_names(self) -> tuple[str, ...]:
        return (*EXPORT_FILES, *configs.copy_names(self.files).values(), *configs.new_names(self.emits))


def builder_of(model: Any, batch: Any, loss_fn: Any) -> Builder | None:
    if hasattr(model, "named_parameters") and not isinstance(model, type):
        raise BadInput(
            "pass the model's name, or a function that builds it: a search loads it in other processes"
        )
    if not callable(model):
        if not isinstance(model, str | Path):
            raise BadInput(f"the model is a name, a path or a function that builds it, not {model!r}")
        if batch is not None or loss_fn is not None:
            raise BadInput(
                "batch= and loss_fn= go with a function that builds the model; for a size, use batch_size="
            )
        return None
    if not callable(batch):
        raise BadInput(
            "a model of your own needs batch=, a function of batch size and length that returns its inputs"
        )
    return Builder(model, batch, loss_fn)


def _job_file(path: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """A job file's options. Its `pin` and `set` are merged into those of the flags, which win."""
    options = {
        key_name(name): value
        for name, value in read_document(Path(path), "--job").items()
        if value is not None
    }
    # The file may be someone else's, so it can start no code.
    options.pop("trust_remote_code", None)
    if "command" in options:
        raise BadInput(f"--job {path} may not name a command; put it after --")
    for name in ("pin", "set"):
        if name in options and name in flags:
            flags[name] = assignments(options[name], f"--{name}") | assignments(flags[name], f"--{name}")
    if "pin" in options:  # A flag of its own also wins over the file's pin, and --pin over the file's key.
        options["pin"] = {
            key: value
            for key, value in assignments(options["pin"], "--pin").items()
            if key_name(key) not in flags
        }
    for key in assignments(flags.get("pin", {}), "--pin"):
        options.pop(key_name(key), None)

    def beside(value: Any) -> Any:
        there = Path(path).parent / str(value)
        return str(there) if not Path(str(value)).exists() and there.exists() else value

    for name in {"model", "data", "config", "adapter"} & options.keys():
        options[name] = (
            [beside(item) for item in options[name]]
            if isinstance(options[name], list)
            else beside(options[name])
        )
    return options


@contextmanager
def _opened(call: Call, progress: Progress) -> Iterator[tuple[Session, Deadline, ExitStack]]:
    job, deadline = call.job, Deadline(call.job.timeout_s)
    machine = probe()
    resolve(job, machine, runs_trials=False)  # Bad flags are refused before anything is fetched.
    progress.status("Reading the model")
    with ExitStack() as stack:
        predictor = stack.enter_context(closing(Predictor(None, deadline)))
        predictor.expect(job.model)
        source = predictor.source = None if call.builder else locate(job.model, adapter=job.adapter)
        workload = Workload(
            model=source.name if source else job.model,
            task=OWN_TASK if call.builder else "",
            seq_len=0,
            text_column=job.text_column,
            loss_on=job.loss_on,
            language=job.language,
            revision=source.revision if source else None,
            adapter=source.adapter if source else None,
            has_weights=source is None or source.has_weights,
            trust_remote_code=job.trust_remote_code,
            builder=call.builder,
        )
        try:
            yield Session(predictor, machine, workload, call.apart.get("data")), deadline, stack
        except OutOfTime:
            raise AutofitError(f"--timeout {job.timeout_s:g}s ran out before there was any result") from None


def _start_trials(job: Job, target: Target, deadline: Deadline, stack: ExitStack) -> Runner:
    runner = Runner(ForkLauncher(target, deadline), job.trial_timeout_s)
    stack.callback(runner.close)
    return runner


def _start(call: Call, session: Session, *, searches: bool, emit: Framework | None = None) -> Start:
    source = session.predictor.source
    return Start(call.files, source.config if source else {}, searches, emit)


def find(call: Call, progress: Progress) -> SearchResult:
    """One search for the user's own settings, and one for each framework to emit. The first is the result."""
    if call.theirs is not None:
        return own_command.find(call.job, call.theirs, progress)
    emits: list[Framework | None] = [*[None] * (call.files is not None or not call.emits), *call.emits]
    results, fitted = [], []
    call = replace(call, job=finalists.with_a_card(call.job, runs_trials=True))
    with _opened(call, progress) as (session, deadline, stack):
        for emit in emits:
            start = _start(call, session, searches=True, emit=emit)
            resolved, result = _search(call.job, start, session, deadline, stack, progress)
            results.append(result)
            fitted.append(configs.fitted_config(call.job, start, resolved, result))
            if result.stopped:
                break
    return results[0].replace(configs=list(filter(None, fitted)), stopped=results[-1].stopped)


def _search(
    job: Job, start: Start, session: Session, deadline: Deadline, stack: ExitStack, progress: Progress
) -> tuple[ResolvedJob, SearchResult]:
    if start.framework.name and job.device != "virtual":
        job = job.replace(
            predict=True
        )  # A trial runs autofit's Trainer, so it would not measure the framework's.
    target, runner = _noted(resolve(job, session.machine, runs_trials=not job.predict), start), None
    if target.takes_trials and not job.predict:
        runner = _start_trials(job, target, deadline, stack)
    if start.files or start.emit:
        session, job = user_settings.begun(start, session, job)
    job = job.replace(effective_batch=job.effective_batch or DEFAULT_EFFECTIVE_BATCH)
    resolved = ResolvedJob.of(session, job, target)
    _require_verdict(start, resolved, None)
    configs.check_expressible(start, resolved)
    if runner is not None and (reason := runner.why_unusable()):
        if job.device == "cuda":
            raise AutofitError(reason)
        notes = (*target.notes, f"Predicted only: {reason}.")
        resolved, runner = replace(resolved, target=replace(target, notes=notes)), None
    try:
        result = quality.search(resolved, partial(_at_their_batch_first, start, runner, progress))
    except Unsupported as error:
        _require_verdict(
            start, resolved, user_settings.as_they_stand(resolved, start, str(error)) if start.files else None
        )
        raise
    for miss in result.candidates if result.best is None and result.stopped is None else ():
        if miss.outcome.endswith("_oom"):
            _require_verdict(start, resolved, miss)
    context = resolved.space.context
    said = user_settings.explained(start, resolved, result.best.recipe if result.best else None)
    return resolved, result.replace(
        notes=[*result.notes, *said],
        own_setup=user_settings.own_setup(start, context),
        unaccounted=user_settings.unaccounted(start, context),
    )


def _at_their_batch_first(
    start: Start, runner: Runner | None, progress: Progress, resolved: ResolvedJob
) -> SearchResult:
    theirs = same_training.at_own_batch(resolved, start.config(resolved.space.context))
    if theirs is not None and quality.may_fit(theirs):
        result = Search(theirs, runner, progress).run()
        if result.best is not None or result.stopped:
            return result
    return Search(resolved, runner, progress).run()


def _require_verdict(start: Start, resolved: ResolvedJob, candidate: Candidate | None) -> None:
    if reason := user_settings.why_no_verdict(start, resolved, candidate):
        raise Unsupported(f"no verdict: {reason}")


def _noted(target: Target, start: Start) -> Target:
    title = start.framework.title
    note = f"The figures are for {title}, with its defaults and its way of loading and scoring."
    return replace(target, notes=(*target.notes, note)) if title else target


def single_recipe(session: Session, job: Job, *, runs_trials: bool = False) -> ResolvedJob:
    """The case of one recipe. With no budget asked for, it is judged against none."""
    for key, words in job.pins.items():
        if len(words) > 1:
            raise BadInput(
                f"{as_flag(key, ','.join(words))} names several recipes; give one value, or use sweep --vary"
            )
    resolved = ResolvedJob.of(session, job, resolve(job, session.machine, runs_trials=runs_trials))
    if not job.names_a_budget:
        resolved = resolved.with_budget(resolved.budget.replace(vram_bytes=None, ram_bytes=None))
    resolved.space.drop_broken(session.predictor.broken_modules, most=None)
    return resolved


def _tried(runner: Runner, resolved: ResolvedJob, workload: Workload, predicted: Candidate) -> Candidate:
    blank, setup = resolved.space.blank(predicted.recipe), resolved.space.setup(predicted.recipe)
    figures = predicted if predicted.breakdown else finalists.expected_of(resolved, predicted.recipe)
    return resolved.with_rates(
        runner.trial(Trial(blank, workload, setup, resolved.target, figures)).candidate
    )


def estimate(call: Call, progress: Progress) -> EstimateResult:
    job = call.job
    if call.theirs is not None:
        return own_command.estimate(job, call.theirs, progress)
    job = finalists.with_a_card(job, runs_trials=False)
    with _opened(call, progress) as (session, deadline, stack):
        target, runner = resolve(job, session.machine, runs_trials=False), None
        if target.virtual and not job.predict:  # It imports its libraries while the dry run does.
            runner = _start_trials(job, target, deadline, stack)
        start = _start(call, session, searches=False)

        def again(pins: Mapping[str, Value], effective_batch: int | None) -> ResolvedJob:
            """The job as the same command line would give it, with these flags added."""
            changed = job.pinned(**pins).replace(effective_batch=effective_batch or job.effective_batch)
            return single_recipe(
                *(user_settings.begun(start, session, changed) if start.files else (session, changed))
            )

        resolved = again({}, None)
        resolved = replace(resolved, target=_noted(resolved.target, start))
        if reason := user_settings.why_no_verdict(start, resolved):
            return EstimateResult(
                **resolved.document(), **vars(user_settings.as_they_stand(resolved, start, reason))
            )
        recipe = resolved.space.plain()
        progress.status("Dry-running")
        (prediction,) = resolved.predictions([recipe])
        candidate = dry = resolved.judged(recipe, prediction)
        if runner is not None:
            progress.status("Running it on the virtual GPU")
            candidate = _tried(runner, resolved, resolved.workload, candidate)
        elif isinstance(prediction, Failure) and not (prediction.is_unsupported or start.files):
            raise AutofitError(f"{job.model} cannot be estimated: {candidate.reason}")
        if start.files and (reason := user_settings.why_no_verdict(start, resolved, candidate)):
            candidate = candidate.replace(outcome="unsupported", reason=reason)
        changes = effects.of_estimate(resolved, dry, again) if dry.breakdown else []
        trains_few = resolved.space.setup(recipe).peft is not None
        document = resolved.document()
        document["notes"] += user_settings.explained(start, resolved, recipe)
        return EstimateResult(
            **document,
            **vars(candidate),
            why=why.why(resolved.budget, candidate, changes, trains_few=trains_few),
            effects=changes,
            skipped=resolved.space.skipped,
            unaccounted=user_settings.unaccounted(start, resolved.space.context),
        )


def sweep(call: Call, progress: Progress) -> SweepTable:
    job = call.job
    measures = bool(call.apart.get("measure")) or (job.device == "virtual" and not job.predict)
    varied = sweeping.parse_values(assignments(call.apart.get("vary", {}), "--vary"))
    with _opened(call, progress) as (session, deadline, stack):
        runners: dict[tuple[int, int], Runner] = {}

        def resolve_job(session: Session, job: Job) -> ResolvedJob:
            resolved = single_recipe(session, job, runs_trials=measures)
            if measures and not resolved.target.takes_trials:
                raise BadInput(
                    f"--measure needs {resolved.budget.describe()} here; leave it out to predict, or add --device virtual"
                )
            return resolved

        def measure(resolved: ResolvedJob, predicted: Candidate) -> Candidate:
            ranks = resolved.budget.gpus, resolved.budget.nodes
            if ranks not in runners:
                runners[ranks] = _start_trials(job, resolved.target, deadline, stack)
                if reason := runners[ranks].why_unusable():
                    raise AutofitError(reason)
            workload = runners[ranks].with_weights(resolved.workload, job.random_weights, progress.status)
            measured = _tried(runners[ranks], resolved, workload, predicted)
            progress.finished(measured, reused=False)
            return measured

        progress.status("Sweeping")
        return sweeping.sweep(session, job, varied, resolve_job, measure if measures else None)
