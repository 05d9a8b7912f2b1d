"""`verify`: the whole-run check of an export, on this machine's device or on a virtual GPU."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from autofit.api.call import with_builder
from autofit.api.running import shown
from autofit.builtin.base import require_builder
from autofit.cache import library_versions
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
from autofit.programs.command import command_workload, stored
from autofit.result import Candidate, EstimateResult
from autofit.search.dry_runs import expected
from autofit.search.program import Progress
from autofit.setup import COMMAND_TASK, Builder, Setup, Workload
from autofit.source import exists, locate
from autofit.trial.launchers import CommandLauncher, ForkLauncher, Launcher
from autofit.trial.nodes import NodeLauncher
from autofit.trial.run import Observations, Trial
from autofit.trial.runner import Runner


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
    workload = with_builder(result.workload, builder).replace(trust_remote_code=options.trust_remote_code)
    require_builder(workload)
    options = options.replace(
        ram_bytes=fitted.ram_bytes, gpus=fitted.gpus, nodes=fitted.nodes, headroom=fitted.headroom
    )
    is_command = workload.task == COMMAND_TASK
    if command and not is_command:
        raise BadInput(f"{folder} was not fitted for a command; leave out -- COMMAND")
    if is_command:
        workload = _given_again(workload, command)
    node = _node_of(fitted, options, is_command)
    target = (_virtual_target if options.device == "virtual" else _real_target)(fitted, options)
    notes, source = list(target.notes), None
    if target.budget.gpu != fitted.gpu:
        notes.append(f"It was fitted for {fitted.gpu}.")
    if data is None and result.data is not None:
        data = _stored_data(result.data.path, folder)
        synthetic = "The search's data is not here, so batches are synthetic; pass --data."
        notes.append(f"The data is {data}." if data else synthetic)
    if not (builder or is_command):
        source = locate(workload.model, workload.revision)
        workload = workload.replace(has_weights=source.has_weights)
    launcher: Launcher
    if is_command:
        launcher = CommandLauncher(workload, Deadline())
    else:
        launcher = NodeLauncher(node, target, Deadline()) if node else ForkLauncher(target, Deadline())
    with closing(Runner(launcher, options.trial_timeout_s)) as runner:
        predicted = None
        if not (is_command or (node and node.index)):
            progress.status("Dry-running")
            with closing(Predictor(source, Deadline())) as predictor:
                predicted = expected(predictor, workload, setup, target.budget)
        if reason := runner.why_unusable():
            raise AutofitError(reason)
        workload = runner.with_weights(workload, options.random_weights, progress.status)
        if not (target.virtual or workload.has_weights):
            notes.append("It ran on random weights.")
        known = Observations(setup=result.own_setup or Setup()) if is_command else Observations()
        whole = known.setup.merge(training=setup.training)
        batch = {} if setup.script else {"batch_size": whole.batch_size, "grad_accum": whole.grad_accum}
        recipe = {**best.recipe, **batch}
        blank = Candidate(recipe=recipe, label=best.label, gives_up=best.gives_up, cost=best.cost)
        progress.status("Running the export: train, evaluate, save, resume")
        run = runner.whole_run(
            Trial(blank, workload, setup, target, predicted, known, whole=options.whole, data=data),
            folder.absolute(),
        )
    if run.error:
        raise run.error
    candidate = run.candidate
    if best.tokens_per_s and best.samples_per_s and candidate.samples_per_s:
        candidate = candidate.replace(
            tokens_per_s=best.tokens_per_s / best.samples_per_s * candidate.samples_per_s
        )
    return EstimateResult(
        budget=target.budget,
        workload=stored(workload),
        parameters=result.parameters,
        versions={} if is_command else library_versions(),
        notes=[*notes, *run.notes],
        **vars(candidate),
    )


def _given_again(workload: Workload, command: Sequence[str]) -> Workload:
    """The stored command may be anyone's, so only one that is given again is run."""
    if command:
        return command_workload(command).replace(seq_len=workload.seq_len)
    if workload.builder is None:
        raise BadInput(
            f"verify does not run the command that an export stores; if you trust it, add it: -- {shown(workload.command)}"
            if workload.command
            else f"this export is for the Trainer that {workload.model}() returns; pass that function after the folder"
        )
    return workload


def _stored_data(name: str | None, folder: Path) -> str | None:
    """What came with someone else's export is read only as a plain file: a folder's README can name any address."""
    if name is None or not exists(path := Path(name)):
        return None
    is_plain = path.is_file() and data_suffix(path) in FORMATS
    return name if is_plain or not path.resolve().is_relative_to(folder.resolve()) else None


def _node_of(fitted: Budget, options: Job, is_command: bool) -> Node | None:
    """This machine's place among several that run the export together."""
    node = this_node()
    if is_spare_process():
        raise BadInput("verify starts a machine's ranks itself; call it in the process of LOCAL_RANK 0 alone")
    if options.device == "virtual" or fitted.nodes == (node.count if node else 1) == 1:
        return None
    if is_command:
        raise AutofitError(
            "a command for several machines is verified on a virtual GPU; add --device virtual"
        )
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
