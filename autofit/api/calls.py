"""What the commands and the Python functions share: from arguments to a document, leaving nothing behind."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autofit.errors import AutofitError, BadInput
from autofit.formats.documents import read_document
from autofit.formats.settings import UserConfig, from_arguments, read_configs
from autofit.hardware.machine import probe
from autofit.hardware.resolve import Target, resolve
from autofit.job import DEFAULT_EFFECTIVE_BATCH, Job, as_flag, assignments, key_name, make_job
from autofit.predict.predictor import Predictor
from autofit.process.deadline import Deadline, OutOfTime
from autofit.process.pool import Failure
from autofit.programs.source import locate
from autofit.result import Candidate, EstimateResult, SearchResult, SweepTable
from autofit.search import explain, user_settings
from autofit.search import sweep as sweeping
from autofit.search.find import Search
from autofit.search.progress import Progress
from autofit.search.resolved import ResolvedJob, Session
from autofit.setup import OWN_TASK, Builder, Workload
from autofit.trial.runner import Runner
from autofit.trial.virtual import runner_for

# Options that are not part of the Job, because they are objects or concern the output.
_APART = ("model", "data", "config", "args", "batch", "loss_fn", "out", "json", "vary", "measure")


@dataclass(frozen=True)
class Call:
    """One call's arguments: the job, and those that are no plain values."""

    job: Job
    builder: Builder | None = None
    apart: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, options: Mapping[str, Any], takes: Sequence[str]) -> "Call":
        options = {name: value for name, value in {"model": model, **options}.items() if value is not None}
        options = {**_job_file(options.pop("job"), options), **options} if "job" in options else options
        apart = {name: options.pop(name) for name in _APART if name in options}
        if extra := apart.keys() - {"model", "data", "batch", "loss_fn", "out", "json", *takes}:
            raise BadInput(f"{sorted(extra)[0]} is not an option of this command")
        model = apart.get("model")
        if model is None:
            raise BadInput(
                "name a model: a Hub id, a folder or a config.json, as in `autofit gpt2-large --vram 11GB`"
            )
        builder = builder_of(model, apart.get("batch"), apart.get("loss_fn"))
        name = str(getattr(model, "__name__", "model")) if builder else str(model)
        if builder and (clash := [key for key in ("data", "task", "set") if key in options or key in apart]):
            raise BadInput(
                f"{clash[0]}= is for a transformers model given by name; your builder and batch= decide that"
            )
        return cls(make_job(name, options), builder, apart)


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

    for name in {"model", "data", "config"} & options.keys():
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
        source = predictor.source = None if call.builder else locate(job.model)
        workload = Workload(
            model=source.name if source else job.model,
            task=OWN_TASK if call.builder else "",
            seq_len=0,
            text_column=job.text_column,
            loss_on=job.loss_on,
            revision=source.revision if source else None,
            has_weights=source is None or source.has_weights,
            trust_remote_code=job.trust_remote_code,
            builder=call.builder,
        )
        try:
            yield Session(predictor, machine, workload, call.apart.get("data")), deadline, stack
        except OutOfTime:
            raise AutofitError(f"--timeout {job.timeout_s:g}s ran out before there was any result") from None


def _start_trials(job: Job, target: Target, deadline: Deadline, stack: ExitStack) -> Runner:
    runner = runner_for(target, job.trial_timeout_s, deadline)
    stack.callback(runner.close)
    return runner


def find(call: Call, progress: Progress) -> SearchResult:
    job, start = call.job, None
    if "args" in call.apart:
        job, start = user_settings.from_arguments(call.apart["args"], job)
    job = job.replace(effective_batch=job.effective_batch or DEFAULT_EFFECTIVE_BATCH)
    with _opened(replace(call, job=job), progress) as (session, deadline, stack):
        target, runner = resolve(job, session.machine, runs_trials=not job.predict), None
        if target.takes_trials and not job.predict:
            runner = _start_trials(job, target, deadline, stack)
        resolved = ResolvedJob.of(replace(session, given=start), job, target)
        if runner is not None and (reason := runner.why_unusable()):
            if job.device == "cuda":
                raise AutofitError(reason)
            resolved, runner = (
                replace(
                    resolved, target=replace(target, notes=(*target.notes, f"Predicted only: {reason}."))
                ),
                None,
            )
        return Search(resolved, runner, progress).run()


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


def _user_config(call: Call, session: Session) -> UserConfig | None:
    files, arguments, job = call.apart.get("config"), call.apart.get("args"), call.job
    if files and arguments is not None:
        raise BadInput("give config= or args=, not both")
    if not files and arguments is None:
        return None
    facts = session.predictor.describe(
        job, session.workload.replace(overrides=job.overrides), session.data
    ).facts
    hidden_size, world_size = facts.hidden_size, job.gpus * job.nodes
    if arguments is not None:
        return from_arguments(
            user_settings.as_dict(arguments), hidden_size=hidden_size, world_size=world_size
        )
    paths = [Path(str(file)) for file in (files if isinstance(files, list | tuple) else [files])]
    return read_configs(paths, hidden_size=hidden_size, world_size=world_size)


def _tried(runner: Runner, resolved: ResolvedJob, workload: Workload, predicted: Candidate) -> Candidate:
    blank, setup = resolved.space.blank(predicted.recipe), resolved.space.setup(predicted.recipe)
    return resolved.with_rates(
        runner.trial(blank, workload, setup, predicted if predicted.breakdown else None)
    )


def estimate(call: Call, progress: Progress) -> EstimateResult:
    job = call.job
    with _opened(call, progress) as (session, deadline, stack):
        target, runner = resolve(job, session.machine, runs_trials=False), None
        if target.virtual and not job.predict:  # It imports its libraries while the dry run does.
            runner = _start_trials(job, target, deadline, stack)
        if (config := _user_config(call, session)) is not None:
            job = job.replace(seq_len=job.seq_len or config.seq_len)
            if job.effective_batch and "batch_size" in config.recipe and "batch_size" not in job.pins:
                job = job.pinned(batch_size=config.recipe["batch_size"])
            facts = ResolvedJob.of(session, job.replace(pins={})).description.facts
            session = replace(session, given=user_settings.from_config(config, job, facts))
        resolved = single_recipe(session, job)
        recipe = resolved.space.plain()
        progress.status("Dry-running")
        exact = session.predictor.exact_request(
            resolved.workload, resolved.space.setup(recipe), resolved.budget
        )
        session.predictor.run([exact, *explain.effect_requests(resolved, recipe)])
        (prediction,) = resolved.predictions([recipe])
        candidate = resolved.judged(recipe, prediction)
        if runner is not None:
            progress.status("Running it on the virtual GPU")
            runner.budget = resolved.budget
            candidate = _tried(runner, resolved, resolved.workload, candidate)
        elif isinstance(prediction, Failure) and not prediction.is_unsupported:
            raise AutofitError(f"{job.model} cannot be estimated: {candidate.reason}")
        effects = explain.effects(resolved, recipe)
        return EstimateResult(
            **resolved.document(),
            **vars(candidate),
            why=explain.why(resolved, candidate, effects),
            effects=effects,
            skipped=resolved.space.skipped,
            unaccounted=config.unaccounted if config else [],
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
