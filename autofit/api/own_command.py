"""`-- COMMAND`, a function that returns a Trainer, and `autofit run`."""

import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from autofit.cache import cache_folder
from autofit.errors import AutofitError, BadInput, NothingFits
from autofit.export.folder import SCRIPT, read_export
from autofit.hardware.budget import Budget
from autofit.hardware.machine import probe
from autofit.hardware.resolve import freest
from autofit.hooks import lookout, loopback, startup, variables
from autofit.inject import apply, running
from autofit.job import Job, flag_name
from autofit.process import keeper
from autofit.process.deadline import Deadline, OutOfTime
from autofit.programs import command as program
from autofit.report import changes as wording
from autofit.result import EstimateResult, SearchResult
from autofit.search.command import CommandSearch
from autofit.search.progress import Progress
from autofit.secrets import with_secrets, without_secrets
from autofit.setup import COMMAND_TASK, Builder, Workload
from autofit.trial.command import CommandRunner

# What the command decides for itself.
_NOT_FOR_COMMANDS = (
    "task seq_len target_len data text_column loss_on language max_pixels adapter set "
    "config args emit random_weights trust_remote_code"
)


def workload_of(options: Mapping[str, Any]) -> Workload | None:
    """None where the options name a model, or a function that builds one."""
    model, command = options.get("model"), options.get("command")
    is_function = callable(model) and not hasattr(model, "named_parameters")
    if command is None and not (is_function and not {"batch", "loss_fn"} & options.keys()):
        return None
    if foreign := [name for name in _NOT_FOR_COMMANDS.split() if name in options]:
        raise BadInput(
            f"{flag_name(foreign[0])} is for a model given by name; your own code decides that, so leave it out"
        )
    if command is None:
        return program.function_workload(Builder(options["model"], None))
    if model is not None:
        raise BadInput(
            f"give a model or a command, not both; the command loads its own, so leave out {model}"
        )
    words = command if isinstance(command, list | tuple) else [command]
    if len(words) == 1 and shutil.which(str(words[0])) is None:  # A whole line in quotes.
        with suppress(ValueError):
            words = shlex.split(str(words[0]))
    if not words:
        raise BadInput("no command follows --; write it like -- python train.py")
    return program.command_workload([str(word) for word in words])


@contextmanager
def _opened(job: Job, workload: Workload, progress: Progress) -> Iterator[CommandSearch]:
    if job.predict and not job.names_a_card:
        raise BadInput(
            "a command is judged by running it; leave out --predict, or name a virtual card with --gpu"
        )
    with closing(CommandRunner(workload, job.trial_timeout_s, Deadline(job.timeout_s))) as runner:
        try:
            yield CommandSearch(job, probe(), runner, progress)
        except OutOfTime:
            raise AutofitError(f"--timeout {job.timeout_s:g}s ran out before there was any result") from None


def estimate(job: Job, workload: Workload, progress: Progress) -> EstimateResult:
    with _opened(job, workload, progress) as search:
        return search.estimate()


def find(job: Job, workload: Workload, progress: Progress) -> SearchResult:
    with _opened(job, workload, progress) as search:
        return search.find()


def verify(
    result: SearchResult, workload: Workload, command: Sequence[str], job: Job, progress: Progress
) -> EstimateResult:
    """The stored command may be anyone's, so only one that is given again is run."""
    if command:
        workload = program.command_workload(command)
    elif workload.builder is None:
        raise BadInput(
            f"verify does not run the command that an export stores; if you trust it, add it: -- {_shown(workload.command)}"
            if workload.command
            else f"this export is for the Trainer that {workload.model}() returns; pass that function after the folder"
        )
    fitted = result.budget
    if not job.names_a_card and fitted.on_gpu:
        job = job.replace(vram_bytes=fitted.vram_bytes, gpu=fitted.gpu if job.device == "virtual" else None)
    with _opened(job if fitted.on_gpu else job.replace(device="cpu"), workload, progress) as search:
        if search.target.virtual and job.device != "virtual":
            raise AutofitError(
                f"this export is for {fitted.describe()}, which is not here; verify it there, or add --device virtual"
            )
        checked = search.estimate(result.setup, result.own_setup)
    return checked.replace(whole_run=True, verified=checked.fits and checked.evidence == "measured")


def trainer(result: SearchResult, keywords: Mapping[str, Any]) -> Any:
    """What the user's function returns, with the winner applied."""
    workload, setup = result.workload, result.setup
    assert setup is not None
    if workload.builder is None:
        raise BadInput(
            "this export is for a command; train with `autofit run DIR`"
            if workload.command
            else f"pass the function that returns the Trainer again, as in autofit.load(folder, {workload.model})"
        )
    if keywords:
        raise BadInput(f"your function makes the Trainer, so set {next(iter(keywords))} there")
    os.environ.update(setup.env)
    import torch
    from transformers import PreTrainedModel, Trainer  # noqa: F401  # Hooks on later imports would outlive the stack.

    if torch.cuda.is_initialized() and (settings := setup.env.get("PYTORCH_CUDA_ALLOC_CONF")):
        torch._C._accelerator_setAllocatorSettings(settings)
    with ExitStack() as stack:
        apply.apply(program.for_intercept(setup, result.own_setup, result.budget), stack)
        return workload.builder.build()


def run(folder: Path, arguments: Sequence[str], command: Sequence[str], say: Callable[[str], None]) -> int:
    """Train with an export, and return the exit status. `command` takes the place of a stored one."""
    result = read_export(folder)
    workload, setup, budget = result.workload, result.setup, result.budget
    if setup is None:
        raise NothingFits(f"{folder} holds no recipe, since nothing fitted.", result.advice)
    if workload.task != COMMAND_TASK:
        if not (folder / SCRIPT).is_file():
            raise BadInput(f"{folder} has no {SCRIPT}")
        command = [sys.executable, str((folder / SCRIPT).absolute()), *arguments, *command]
        say(f"Running {_shown(command)}")
        with tempfile.TemporaryDirectory(prefix="autofit-") as temporary:
            return keeper.call(command, {}, Path(temporary), needs_hooks=False)
    if not (command or workload.command):
        raise BadInput(
            f"this export is for the Trainer that {workload.model}() returns; use autofit.load(folder, that).best.trainer()"
        )
    there = Path(workload.folder) if not command and Path(workload.folder).is_dir() else Path.cwd()
    shown = _shown([*(command or workload.command), *arguments])
    command = [*(command or with_secrets(workload.command, arguments)), *arguments]
    cards = _cards(budget)
    say(f"Running in {there}:\n  {shown}")
    say(
        "\n".join(["with these changes:", *(f"  {line}" for line in lines)])
        if (lines := wording.diff(result))
        else "with no changes."
    )
    with tempfile.TemporaryDirectory(prefix="autofit-") as temporary, chdir(there):
        meeting = Path(temporary).resolve()
        hooked, trained = meeting / keeper.HOOKED_FILE, meeting / keeper.TRAINER_FILE
        env = program.environment(setup, result.own_setup, budget) | {running.VARIABLE: str(trained)}
        env |= lookout.environment(hooked, cache_folder("hooks"), os.environ)
        env |= variables.environment(setup.env | cards, {**os.environ, **env})
        env |= startup.environment("autofit.inject.running:install", base={**os.environ, **env})
        if budget.nodes == 1:
            env |= startup.environment("autofit.hooks.loopback:install", base={**os.environ, **env})
            env[loopback.VARIABLE] = f"{budget.gpus} {meeting}"
        status = keeper.call(command, env, meeting, needs_hooks=bool(lines))
        if lines and status == 0 and not hooked.exists():
            raise AutofitError(
                f"the changes were not applied, since no Python on this machine loaded autofit's hooks. {lookout.ADVICE}"
            )
        if lines and status == 0 and not trained.exists():
            say("The changes were not applied, since the command came to no transformers Trainer.")
        return status


def _shown(command: Sequence[str]) -> str:
    return shlex.join(without_secrets(command))


def _cards(budget: Budget) -> dict[str, str]:
    """The variables that show a command as many cards as its trial had. On more, Trainer would multiply the batch."""
    machine = probe()
    if budget.on_gpu and not machine.gpus:
        return {}
    gpus = freest(machine, budget.gpus, budget.gpu) if budget.on_gpu else ()
    if budget.on_gpu and len(gpus) < budget.gpus:
        raise AutofitError(
            f"this export is for {budget.gpus} cards, and on the {len(gpus)} here the effective batch would be smaller; "
            f"search again with --gpus {len(gpus)}"
        )
    # DeepSpeed's launcher takes only indexes. Those of the driver's list hold where no card of it was dropped.
    visible = os.environ.get(variables.VISIBLE)
    names = visible.replace(" ", "").split(",") if visible else list(map(str, range(len(machine.gpus))))
    chosen = ",".join(
        gpu.uuid if machine.dropped_gpus or gpu.uuid.startswith("MIG-") else names[index]
        for index, gpu in enumerate(machine.gpus)
        if gpu in gpus
    )
    return {variables.VISIBLE: chosen, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
