"""`-- COMMAND`, a function that returns a Trainer, and `autofit run`."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from autofit.errors import AutofitError, BadInput, NothingFits
from autofit.export.folder import SCRIPT, read_export
from autofit.hardware.machine import probe
from autofit.job import Job, flag_name
from autofit.process import loopback, startup
from autofit.process.deadline import Deadline, OutOfTime
from autofit.programs import command as program
from autofit.programs import intercept
from autofit.report import changes as wording
from autofit.result import EstimateResult, SearchResult
from autofit.search.command import CommandSearch
from autofit.search.progress import Progress
from autofit.setup import COMMAND_TASK, Builder, Workload
from autofit.trial.command import CommandRunner

# What the command decides for itself.
_NOT_FOR_COMMANDS = (
    "task seq_len target_len data text_column loss_on max_pixels adapter set "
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
            f"verify does not run the command that an export stores; if you trust it, add it: -- {shlex.join(workload.command)}"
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
        intercept.apply(program.for_intercept(setup, result.own_setup, result.budget), stack)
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
        say(f"Running {shlex.join(command)}")
        return _call(command, {})
    if not (command or workload.command):
        raise BadInput(
            f"this export is for the Trainer that {workload.model}() returns; use autofit.load(folder, that).best.trainer()"
        )
    there = Path(workload.folder) if not command and Path(workload.folder).is_dir() else Path.cwd()
    command = [*(command or workload.command), *arguments]
    say(f"Running in {there}:\n  {shlex.join(command)}")
    say(
        "\n".join(["with these changes:", *(f"  {line}" for line in lines)])
        if (lines := wording.diff(result))
        else "with no changes."
    )
    with tempfile.TemporaryDirectory(prefix="autofit-") as meeting, chdir(there):
        env = program.environment(setup, result.own_setup, budget)
        if budget.nodes == 1:
            env |= startup.environment("autofit.process.loopback:install", base={**os.environ, **env})
            env[loopback.VARIABLE] = f"{budget.gpus} {meeting}"
        return _call(command, env)


def _call(command: Sequence[str], env: dict[str, str]) -> int:
    """Ctrl-C reaches the command by itself, and SIGTERM is passed on, so that it can save before it ends."""
    try:
        process = subprocess.Popen(command, env={**os.environ, **env})
    except OSError as error:
        raise BadInput(f"{command[0]} cannot be started: {error.strerror}") from None
    with ExitStack() as stack:
        for number, handler in (
            (signal.SIGINT, lambda *_: None),
            (signal.SIGTERM, lambda *_: process.terminate()),
        ):
            stack.callback(signal.signal, number, signal.signal(number, handler))
        status = process.wait()
    return status if status >= 0 else 128 - status
