"""What the commands and the Python functions share: from arguments to a document, leaving nothing behind."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autofit.dryrun.predictor import Predictor
from autofit.errors import AutofitError, BadInput
from autofit.hardware.machine import probe
from autofit.hardware.resolve import Target, resolve
from autofit.job import DEFAULT_EFFECTIVE_BATCH, Job, as_flag, assignments, key_name, make_job
from autofit.process.deadline import Deadline, OutOfTime
from autofit.result import Assessment, Candidate, Findings, SweepTable
from autofit.search import explain, given
from autofit.search import sweep as sweeping
from autofit.search.case import Case, Subject
from autofit.search.find import Search
from autofit.search.progress import Progress
from autofit.setup import OWN_TASK, OwnModel, Workload
from autofit.trial.runner import Runner
from autofit.workload.config_files import UserConfig, from_arguments, read_configs
from autofit.workload.documents import read_document
from autofit.workload.source import fetch_weights, locate

# Options that are not part of the Job, because they are objects or concern the output.
_APART = ("model", "data", "config", "args", "batch", "loss_fn", "out", "json", "vary", "measure")


@dataclass(frozen=True)
class Call:
    """One call's arguments: the job, and those that are no plain values."""

    job: Job
    own: OwnModel | None = None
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
        own = own_model(model, apart.get("batch"), apart.get("loss_fn"))
        name = str(getattr(model, "__name__", "model")) if own else str(model)
        if own and (clash := [key for key in ("data", "task", "set") if key in options or key in apart]):
            raise BadInput(
                f"{clash[0]}= is for a transformers model given by name; your builder and batch= decide that"
            )
        return cls(make_job(name, options), own, apart)


def own_model(model: Any, batch: Any, loss_fn: Any) -> OwnModel | None:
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
    return OwnModel(model, batch, loss_fn)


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
def _opened(call: Call, progress: Progress) -> Iterator[tuple[Subject, Deadline, ExitStack]]:
    job, deadline = call.job, Deadline(call.job.timeout_s)
    machine = probe()
    resolve(job, machine, runs_trials=False)  # Bad flags are refused before anything is fetched.
    progress.status("Reading the model")
    with ExitStack() as stack:
        predictor = stack.enter_context(closing(Predictor(None, deadline)))
        predictor.expect(job.model)
        source = predictor.source = None if call.own else locate(job.model)
        workload = Workload(
            model=source.name if source else job.model,
            task=OWN_TASK if call.own else "",
            seq_len=0,
            text_column=job.text_column,
            has_weights=source is None or source.has_weights,
            trust_remote_code=job.trust_remote_code,
            own=call.own,
        )
        try:
            yield Subject(predictor, machine, workload, call.apart.get("data")), deadline, stack
        except OutOfTime:
            raise AutofitError(f"--timeout {job.timeout_s:g}s ran out before there was any result") from None


def _start_trials(job: Job, target: Target, deadline: Deadline, stack: ExitStack) -> Runner:
    runner = Runner(target.budget, target.gpus, job.trial_timeout_s, deadline)
    stack.callback(runner.close)
    return runner


def find(call: Call, progress: Progress) -> Findings:
    job, start = call.job, None
    if "args" in call.apart:
        job, start = given.from_arguments(call.apart["args"], job)
    job = job.but(effective_batch=job.effective_batch or DEFAULT_EFFECTIVE_BATCH)
    with _opened(replace(call, job=job), progress) as (subject, deadline, stack):
        target, runner = resolve(job, subject.machine, runs_trials=not job.predict), None
        if target.budget.here and not job.predict:
            runner = _start_trials(job, target, deadline, stack)
        case = Case.of(replace(subject, given=start), job, target)
        if runner is not None and (reason := runner.why_unusable()):
            if job.device == "cuda":
                raise AutofitError(reason)
            case, runner = (
                replace(case, target=replace(target, notes=(*target.notes, f"Predicted only: {reason}."))),
                None,
            )
        return Search(case, runner, progress).run()


def single_case(subject: Subject, job: Job, *, runs_trials: bool = False) -> Case:
    """The case of one recipe. With no budget asked for, it is judged against none."""
    for key, words in job.pins.items():
        if len(words) > 1:
            raise BadInput(
                f"{as_flag(key, ','.join(words))} names several recipes; give one value, or use sweep --vary"
            )
    case = Case.of(subject, job, resolve(job, subject.machine, runs_trials=runs_trials))
    if not (job.vram_bytes or job.ram_bytes or job.gpu):
        case = case.with_budget(case.budget.but(vram_bytes=None, ram_bytes=None))
    case.space.drop_broken(subject.predictor.broken_modules, most=None)
    return case


def _user_config(call: Call, subject: Subject) -> UserConfig | None:
    files, arguments, job = call.apart.get("config"), call.apart.get("args"), call.job
    if files and arguments is not None:
        raise BadInput("give config= or args=, not both")
    if not files and arguments is None:
        return None
    facts = subject.predictor.describe(job, subject.workload.but(overrides=job.overrides), subject.data).facts
    hidden_size, world_size = facts.hidden_size, job.gpus * job.nodes
    if arguments is not None:
        return from_arguments(given.as_dict(arguments), hidden_size=hidden_size, world_size=world_size)
    paths = [Path(str(file)) for file in (files if isinstance(files, list | tuple) else [files])]
    return read_configs(paths, hidden_size=hidden_size, world_size=world_size)


def estimate(call: Call, progress: Progress) -> Assessment:
    job = call.job
    with _opened(call, progress) as (subject, _, _):
        if (config := _user_config(call, subject)) is not None:
            job = job.but(seq_len=job.seq_len or config.seq_len)
            if job.effective_batch and "batch_size" in config.recipe and "batch_size" not in job.pins:
                job = job.pinned(batch_size=config.recipe["batch_size"])
            facts = Case.of(subject, job.but(pins={})).description.facts
            subject = replace(subject, given=given.from_config(config, job, facts))
        case = single_case(subject, job)
        recipe = case.space.plain()
        progress.status("Dry-running")
        exact = subject.predictor.exact_request(case.workload, case.space.setup(recipe), case.budget)
        subject.predictor.run([exact, *explain.effect_requests(case, recipe)])
        (candidate,) = case.predict([recipe])
        if candidate.outcome == "unsupported":
            raise AutofitError(f"{job.model} cannot be estimated: {candidate.reason}")
        effects = explain.effects(case, recipe)
        return Assessment(
            **case.document(),
            **vars(candidate),
            why=explain.why(case, candidate, effects),
            effects=effects,
            skipped=case.space.skipped,
            unaccounted=config.unaccounted if config else [],
        )


def sweep(call: Call, progress: Progress) -> SweepTable:
    job, measures = call.job, bool(call.apart.get("measure"))
    varied = sweeping.parse_values(assignments(call.apart.get("vary", {}), "--vary"))
    with _opened(call, progress) as (subject, deadline, stack):
        runners: dict[int, Runner] = {}

        def open_case(subject: Subject, job: Job) -> Case:
            case = single_case(subject, job, runs_trials=measures)
            if measures and not case.budget.here:
                raise BadInput(f"--measure needs {case.budget.describe()} here; leave it out to predict")
            return case

        def measure(case: Case, predicted: Candidate) -> Candidate:
            from autofit.search.measured import with_prediction

            workload = case.workload.but(has_weights=case.workload.has_weights and not job.random_weights)
            if case.budget.gpus not in runners:
                runners[case.budget.gpus] = _start_trials(job, case.target, deadline, stack)
                if reason := runners[case.budget.gpus].why_unusable():
                    raise AutofitError(reason)
                if workload.has_weights and workload.own is None:
                    fetch_weights(workload.model)
            blank, setup = case.space.blank(predicted.recipe), case.space.setup(predicted.recipe)
            measured = case.with_epoch(runners[case.budget.gpus].trial(blank, workload, setup))
            progress.finished(measured, reused=False)
            return with_prediction(measured, predicted if predicted.breakdown else None)

        progress.status("Sweeping")
        return sweeping.sweep(subject, job, varied, open_case, measure if measures else None)
