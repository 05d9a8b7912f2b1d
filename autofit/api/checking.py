"""`verify`: the whole-run check of an export, on this machine's device or on a virtual GPU."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from autofit.api import own_command
from autofit.builtin.base import require_builder
from autofit.data.folders import FORMATS, data_suffix
from autofit.errors import AutofitError, BadInput, NothingFits
from autofit.export.folder import read_export
from autofit.hardware.budget import Budget
from autofit.hardware.machine import probe
from autofit.hardware.resolve import Target, freest, resolve
from autofit.job import Job
from autofit.predict.predictor import Predictor
from autofit.process.deadline import Deadline
from autofit.process.nodes import Node, is_spare_process, this_node
from autofit.result import Candidate, EstimateResult, Figures, Prediction, SearchResult
from autofit.search import finalists
from autofit.search.progress import Progress
from autofit.setup import COMMAND_TASK, Builder, Setup, Workload
from autofit.source import Source, exists, locate
from autofit.trial.launchers import ForkLauncher
from autofit.trial.nodes import NodeLauncher
from autofit.trial.run import Trial
from autofit.trial.runner import Runner


def reopened(result: SearchResult, builder: Builder | None, trust_remote_code: bool) -> Workload:
    """The stored workload, with what is never stored."""
    return result.workload.replace(builder=builder, trust_remote_code=trust_remote_code)


def verify(
    folder: Path,
    builder: Builder | None,
    options: Job,
    progress: Progress,
    data: Any = None,
    command: Sequence[str] = (),
) -> EstimateResult:
    result = read_export(folder)
    best, setup, fitted = result.best, result.setup, result.budget
    if best is None or setup is None:
        raise NothingFits(f"{folder} holds no recipe, since nothing fitted.", result.advice)
    workload = reopened(result, builder, options.trust_remote_code)
    require_builder(workload)
    options = options.replace(
        ram_bytes=fitted.ram_bytes, gpus=fitted.gpus, nodes=fitted.nodes, headroom=fitted.headroom
    )
    if workload.task == COMMAND_TASK:
        return own_command.verify(result, workload, command, options, progress)
    if command:
        raise BadInput(f"{folder} was not fitted for a command; leave out -- COMMAND")
    node = _node_of(fitted, options)
    target = (_virtual_target if options.device == "virtual" else _real_target)(fitted, options)
    notes = [*target.notes, *[f"It was fitted for {fitted.gpu}."] * (target.budget.gpu != fitted.gpu)]
    if data is None and result.data is not None:
        data = _stored_data(result.data.path, folder)
        notes.append(
            f"The data is {data}."
            if data
            else "The search's data is not here, so batches are synthetic; pass --data."
        )
    source = None if builder else locate(workload.model, workload.revision)
    if source is not None:
        workload = workload.replace(has_weights=source.has_weights)
    if not (target.virtual or (workload.has_weights and not options.random_weights)):
        notes.append("It ran on random weights.")
    launcher = NodeLauncher(node, target, Deadline()) if node else ForkLauncher(target, Deadline())
    with closing(Runner(launcher, options.trial_timeout_s)) as runner:
        progress.status("Dry-running")
        predicted = None if node and node.index else _predicted(source, workload, setup, target.budget)
        if reason := runner.why_unusable():
            raise AutofitError(reason)
        workload = runner.with_weights(workload, options.random_weights, progress.status)
        recipe = {**best.recipe, "batch_size": setup.batch_size, "grad_accum": setup.grad_accum}
        blank = Candidate(recipe=recipe, label=best.label, gives_up=best.gives_up, cost=best.cost)
        progress.status("Running the export: train, evaluate, save, resume")
        trial = Trial(blank, workload, setup, target, predicted, data=data)
        candidate = runner.whole_run(trial, folder.absolute()).candidate
    if best.tokens_per_s and best.samples_per_s and candidate.samples_per_s:
        candidate = candidate.replace(
            tokens_per_s=best.tokens_per_s / best.samples_per_s * candidate.samples_per_s
        )
    return EstimateResult(
        budget=target.budget, workload=workload, parameters=result.parameters, notes=notes, **vars(candidate)
    )


def _stored_data(name: str | None, folder: Path) -> str | None:
    """What came with someone else's export is read only as a plain file: a folder's README can name any address."""
    if name is None or not exists(path := Path(name)):
        return None
    is_plain = path.is_file() and data_suffix(path) in FORMATS
    return name if is_plain or not path.resolve().is_relative_to(folder.resolve()) else None


def _predicted(source: Source | None, workload: Workload, setup: Setup, budget: Budget) -> Figures | None:
    with closing(Predictor(source, Deadline())) as predictor:
        (prediction,) = predictor.exact([(workload, setup, budget)])
        if isinstance(prediction, Prediction):
            return prediction.figures
        return finalists.expected(predictor, workload, setup, budget)


def _node_of(fitted: Budget, options: Job) -> Node | None:
    """This machine's place among several that run the export together."""
    node = this_node()
    if is_spare_process():
        raise BadInput("verify starts a machine's ranks itself; call it in the process of LOCAL_RANK 0 alone")
    if options.device == "virtual" or fitted.nodes == (node.count if node else 1) == 1:
        return None
    if node is None or node.count != fitted.nodes:
        command = f"torchrun --nnodes {fitted.nodes} --node-rank N --master-addr HOST -m autofit verify DIR"
        raise AutofitError(
            f"this export is for {fitted.describe()}; run `{command}` on each machine, or add --device virtual"
        )
    return node


def _virtual_target(fitted: Budget, options: Job) -> Target:
    if not fitted.on_gpu:
        raise BadInput(
            "this export was fitted for a CPU, so it has no card for --device virtual to stand for"
        )
    if options.names_a_card:
        return resolve(options.replace(gpu=options.gpu or fitted.gpu), probe(), runs_trials=False)
    return Target(fitted.replace(here=False), virtual=True)


def _real_target(fitted: Budget, options: Job) -> Target:
    machine = probe()
    if options.names_a_card:
        raise BadInput("--gpu and --vram name a virtual card; add --device virtual, or leave them out")
    if options.device not in ("auto", fitted.device):
        raise BadInput(
            f"this export is for {fitted.describe()}, and cannot be verified with --device {options.device}"
        )
    if fitted.on_gpu and len(machine.gpus) < fitted.gpus:
        raise AutofitError(
            f"this export is for {fitted.describe()}, and {len(machine.gpus) or 'no'} GPU is here; "
            "verify it there, or add --device virtual"
        )
    machine = machine.replace(gpus=freest(machine, fitted.gpus, fitted.gpu) if fitted.on_gpu else ())
    # A card here may be smaller than the budget. Then the card is the budget.
    vram_bytes = fitted.vram_bytes and min([fitted.vram_bytes, *(gpu.total_bytes for gpu in machine.gpus)])
    options = options.replace(device=fitted.device, vram_bytes=vram_bytes, nodes=1)
    target = resolve(options, machine, runs_trials=True)
    return replace(target, budget=target.budget.replace(nodes=fitted.nodes))
