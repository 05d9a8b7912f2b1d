"""A user's own command as a program, and a Setup's changes to it in the form that intercept.py applies."""

import inspect
import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autofit.errors import AutofitError
from autofit.hardware.budget import Budget
from autofit.hooks import startup
from autofit.inject import apply
from autofit.job import short_name
from autofit.registry import registry
from autofit.secrets import without_secrets
from autofit.setup import COMMAND_TASK, Builder, Setup, Workload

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


def source_of(name: str) -> list[str]:
    """A strategy's file and class, by which another environment loads it."""
    if name not in registry().strategies:
        raise AutofitError(f"this recipe uses the strategy {name!r}; install the package that provides it")
    kind = type(registry().strategies[name])
    return [inspect.getfile(kind), kind.__name__]


def for_intercept(changes: Setup, own: Setup | None, budget: Budget | None = None) -> dict[str, Any]:
    """`own` has the values that the changes replace. With a budget, the allocator is held to it."""
    return {
        **changes.model_dump(mode="json", include={"model", "peft", "training", "deepspeed"}),
        "own": (own or Setup()).model_dump(mode="json", include={"model", "training"}),
        "gpus": budget and budget.gpus,
        "hooks": [[*source_of(name), value] for name, value in changes.hooks.items()],
        "cap_bytes": budget and budget.vram_bytes,
        "context_bytes": budget and budget.context_bytes(changes),
    }


def environment(changes: Setup, own: Setup | None, budget: Budget) -> dict[str, str]:
    """The variables that make a command train with these changes."""
    return {
        **changes.env,
        **startup.environment("autofit.inject.apply:install"),
        apply.VARIABLE: json.dumps(for_intercept(changes, own, budget)),
    }
