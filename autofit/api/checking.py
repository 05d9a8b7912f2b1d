"""`verify`: the whole-run check of an export, on this machine."""

from contextlib import ExitStack
from pathlib import Path

from autofit.errors import AutofitError, BadInput, NothingFits
from autofit.export.folder import read_export
from autofit.hardware.machine import probe
from autofit.hardware.resolve import freest, resolve
from autofit.job import Job
from autofit.predict.predictor import Predictor
from autofit.process.deadline import Deadline
from autofit.programs.source import fetch_weights, locate
from autofit.result import Candidate, EstimateResult, Prediction, SearchResult
from autofit.search.measured import with_prediction
from autofit.search.progress import Progress
from autofit.setup import OWN_TASK, OwnModel, Workload
from autofit.trial.runner import Runner


def reopened(result: SearchResult, own: OwnModel | None, trust_remote_code: bool) -> Workload:
    """The stored workload, with what is never stored."""
    return result.workload.replace(own=own, trust_remote_code=trust_remote_code)


def require_builder(workload: Workload) -> None:
    if workload.task == OWN_TASK and workload.own is None:
        raise BadInput(
            f"this export is for a model built by {workload.model}(), which is not stored; "
            "pass it again in Python, as in autofit.load(folder, build, batch=...)"
        )


def verify(folder: Path, own: OwnModel | None, options: Job, progress: Progress) -> EstimateResult:
    result = read_export(folder)
    best, setup, fitted = result.best, result.setup, result.budget
    if best is None or setup is None:
        raise NothingFits(f"{folder} holds no recipe, since nothing fitted.", result.advice)
    workload, machine = reopened(result, own, options.trust_remote_code), probe()
    require_builder(workload)
    if fitted.nodes > 1:
        raise AutofitError(f"this export is for {fitted.nodes} machines, and verify runs on one")
    if fitted.card is not None and len(machine.gpus) < fitted.gpus:
        raise AutofitError(
            f"this export is for {fitted.describe()}, and {len(machine.gpus) or 'no'} GPU is here; verify it there"
        )
    machine = machine.replace(gpus=freest(machine, fitted.gpus, fitted.gpu) if fitted.card else ())
    # A card here may be smaller than the budget. Then the card is the budget.
    vram_bytes = fitted.vram_bytes and min([fitted.vram_bytes, *(gpu.total_bytes for gpu in machine.gpus)])
    sizes = {
        "vram_bytes": vram_bytes,
        "ram_bytes": fitted.ram_bytes,
        "gpus": fitted.gpus,
        "headroom": fitted.headroom,
    }
    target = resolve(options.replace(device=fitted.device, **sizes), machine, runs_trials=True)
    notes = list(target.notes)
    if target.budget.gpu != fitted.gpu:
        notes.append(f"It was fitted for {fitted.gpu}.")
    source = None if own else locate(workload.model)
    with ExitStack() as stack:
        runner = Runner(target.budget, target.gpus, options.trial_timeout_s, Deadline())
        stack.callback(runner.close)
        predictor = Predictor(source, Deadline())
        stack.callback(predictor.close)
        progress.status("Dry-running")
        (prediction,) = predictor.exact([(workload, setup, target.budget)])
        predictor.close()
        if reason := runner.why_unusable():
            raise AutofitError(reason)
        if options.random_weights:
            workload = workload.replace(has_weights=False)
        elif source is not None and workload.has_weights:
            progress.status("Fetching the weights")
            fetch_weights(workload.model)
        recipe = {**best.recipe, "batch_size": setup.batch_size, "grad_accum": setup.grad_accum}
        blank = Candidate(recipe=recipe, label=best.label, gives_up=best.gives_up, cost=best.cost)
        progress.status("Running the export: train, evaluate, save, resume")
        measured = runner.whole_run(blank, workload, setup, folder.absolute())
    predicted = blank.replace(**vars(prediction.figures)) if isinstance(prediction, Prediction) else None
    candidate = with_prediction(measured, predicted)
    return EstimateResult(
        budget=target.budget,
        workload=workload,
        parameters=result.parameters,
        notes=notes,
        **vars(candidate),
    )
