"""Train a user's own command or function with a winner: `autofit run`, and `best.trainer()`."""

import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Any

from autofit.cache_folder import cache_folder
from autofit.errors import AutofitError, BadInput, NothingFits
from autofit.export.command import write_copies
from autofit.export.folder import SCRIPT, read_export
from autofit.hardware.budget import Budget
from autofit.hardware.machine import probe
from autofit.hardware.nvml import visible
from autofit.hardware.resolve import freest
from autofit.hooks import lookout, loopback, startup, variables
from autofit.inject import intercept
from autofit.process import keeper
from autofit.report import changes as wording
from autofit.result import SearchResult
from autofit.secrets import with_secrets, without_secrets
from autofit.setup import COMMAND_TASK
from autofit.trial.caller import room_to_train


def trainer(result: SearchResult, keywords: Mapping[str, Any]) -> Any:
    """What the user's function returns, with the winner applied."""
    workload, setup = result.workload, result.setup
    assert setup is not None and result.best is not None
    if workload.builder is None:
        raise BadInput(
            "this export is for a command; train with `autofit run DIR`"
            if workload.command
            else f"pass the Trainer, or the function that returns it, again, as in autofit.load(folder, {workload.model})"
        )
    if keywords:
        raise BadInput(f"this is your own Trainer, so set {next(iter(keywords))} where you make it")
    _, cap_bytes = room_to_train(workload.builder, result.best, result.budget)
    os.environ.update(setup.env)
    import torch
    from transformers import PreTrainedModel, Trainer  # noqa: F401  # Hooks on later imports would outlive the stack.

    if torch.cuda.is_initialized() and (settings := setup.env.get("PYTORCH_CUDA_ALLOC_CONF")):
        torch._C._accelerator_setAllocatorSettings(settings)
    with ExitStack() as stack:
        changes = intercept.Changes.of(setup, result.own_setup, result.budget)
        intercept.install(changes.replace(cap_bytes=cap_bytes), stack)
        return workload.builder.build()


def run(
    folder: Path | None,
    arguments: Sequence[str],
    command: Sequence[str],
    say: Callable[[str], None],
    *,
    guards: bool = False,
) -> int:
    """Train with an export, and return the exit status. `command` takes the place of a stored one."""
    if folder is None:
        if not (guards and command):
            raise BadInput(
                "name an export, as in `autofit run DIR`, or guard a command: `autofit run --guard -- COMMAND`"
            )
        return _call([*command, *arguments], intercept.Changes(guards=True), {}, None, say)
    result = read_export(folder)
    workload, setup, budget = result.workload, result.setup, result.budget
    if setup is None:
        raise NothingFits(f"{folder} holds no recipe, since nothing fitted.", result.advice)
    if workload.task != COMMAND_TASK:
        if not (folder / SCRIPT).is_file():
            raise BadInput(f"{folder} has no {SCRIPT}")
        command = [sys.executable, str((folder / SCRIPT).absolute()), *arguments, *command]
        say(f"Running {shown(command)}")
        if guards:
            return _call(command, intercept.Changes(guards=True), {}, None, say)
        with tempfile.TemporaryDirectory(prefix="autofit-") as temporary:
            return keeper.call(command, {}, Path(temporary), needs_hooks=False)
    if not (command or workload.command):
        raise BadInput(
            f"this export is for a Trainer in Python; use autofit.load(folder, {workload.model}).best.trainer()"
        )
    there = Path(workload.folder) if not command and Path(workload.folder).is_dir() else Path.cwd()
    line = shown([*(command or workload.command), *arguments])
    command = [*(command or with_secrets(workload.command, arguments)), *arguments]
    cards = _cards(budget)
    say(f"Running in {there}:\n  {line}")
    lines = wording.diff(result)
    say("\n  ".join(["with these changes:", *lines]) if lines else "with no changes.")
    changes = intercept.Changes.of(setup, result.own_setup, budget).replace(guards=guards)
    with chdir(there):
        return _call(command, changes, setup.env | cards, budget, say, has_changes=bool(lines))


def _call(
    command: Sequence[str],
    changes: intercept.Changes,
    held: Mapping[str, str],
    budget: Budget | None,
    say: Callable[[str], None],
    *,
    has_changes: bool = False,
) -> int:
    """`held` are the variables that the command cannot change."""
    with tempfile.TemporaryDirectory(prefix="autofit-") as temporary:
        meeting, needs_hooks = Path(temporary).resolve(), has_changes or changes.guards
        hooked, trained = meeting / keeper.HOOKED_FILE, meeting / keeper.TRAINER_FILE
        command, changes = changes.for_command(command, write_copies(changes.setup, command, meeting))
        env = {intercept.VARIABLE: changes.to_json(), intercept.MARK_VARIABLE: str(trained)}
        env |= startup.environment("autofit.inject.intercept:install_from_environment")
        env |= lookout.environment(hooked, cache_folder("hooks"), os.environ)
        env |= variables.environment(held, {**os.environ, **env})
        if budget is not None and budget.nodes == 1:
            env |= startup.environment("autofit.hooks.loopback:install", base={**os.environ, **env})
            env[loopback.VARIABLE] = f"{budget.gpus} {meeting}"
        status = keeper.call(command, env, meeting, needs_hooks=needs_hooks)
        if needs_hooks and status == 0 and not hooked.exists():
            raise AutofitError(
                f"the changes were not applied, since no Python on this machine loaded autofit's hooks. {lookout.ADVICE}"
            )
        if needs_hooks and status == 0 and not trained.exists():
            missed = (
                "import torch" if changes.setup.script or changes.guards else "reach a transformers Trainer"
            )
            say(f"The changes were not applied, since the command did not {missed}.")
        return status


def shown(command: Sequence[str]) -> str:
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
    return visible([gpu for gpu in machine.gpus if gpu in gpus])
