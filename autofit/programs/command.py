"""A user's own command as a program."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from autofit.job import short_name
from autofit.secrets import without_secrets
from autofit.setup import COMMAND_TASK, Builder, Workload

_LONGEST_TITLE = 60


def command_workload(command: Sequence[str]) -> Workload:
    return Workload(
        model=_title(command), task=COMMAND_TASK, seq_len=0, command=tuple(command), folder=str(Path.cwd())
    )


def stored(workload: Workload) -> Workload:
    """As results and exports have it: with no secret in its command."""
    if not workload.command:
        return workload
    return workload.replace(model=_title(workload.command), command=without_secrets(workload.command))


def _title(command: Sequence[str]) -> str:
    program, *arguments = without_secrets(command)
    title = shlex.join([Path(program).name, *arguments])
    return title if len(title) <= _LONGEST_TITLE else title[: _LONGEST_TITLE - 1] + "…"


def function_workload(builder: Builder) -> Workload:
    name = getattr(builder.build, "__name__", "function")
    return Workload(model=name, task=COMMAND_TASK, seq_len=0, builder=builder)


def export_name(command: Sequence[str]) -> str:
    """That of its config or its script."""
    command = without_secrets(command)
    files = [word for word in command if word.endswith((".py", ".yaml", ".yml", ".sh"))]
    return short_name(Path(files[-1]).stem if files else Path(command[0]).name)
