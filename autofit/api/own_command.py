"""`-- COMMAND`, and a function that returns a Trainer."""

import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from autofit.api.running import shown
from autofit.errors import AutofitError, BadInput
from autofit.hardware.machine import probe
from autofit.job import Job, flag_name
from autofit.process.deadline import Deadline, OutOfTime
from autofit.programs import command as program
from autofit.result import EstimateResult, SearchResult
from autofit.search.command import CommandSearch
from autofit.search.progress import Progress
from autofit.setup import Builder, Workload
from autofit.trial.launchers import CommandLauncher
from autofit.trial.runner import Runner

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
    with closing(Runner(CommandLauncher(workload, Deadline(job.timeout_s)), job.trial_timeout_s)) as runner:
        try:
            yield CommandSearch(job, probe(), program.stored(workload), runner, progress)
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
            f"verify does not run the command that an export stores; if you trust it, add it: -- {shown(workload.command)}"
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
        search.checks = True
        return search.estimate(result.setup, result.own_setup)
