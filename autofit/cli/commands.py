"""What each command does. Each returns its exit status; results go to stdout and the rest to stderr."""

import shutil
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console

from autofit.api import calls, checking, own_command
from autofit.api.calls import Call
from autofit.api.results import Result, Sweep
from autofit.backends.nodes import is_spare_process
from autofit.errors import INTERRUPTED, AutofitError, NothingFits, Unsupported
from autofit.export.folder import SWEEP_FILES, as_json, check_writable, holds_recipe
from autofit.job import make_job, short_name
from autofit.report import terminal, text
from autofit.report.live import showing_progress
from autofit.report.words import printable
from autofit.result import Document

DOES_NOT_FIT = NothingFits.exit_status


def stdout() -> Console:
    return Console(
        width=min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else text.WIDTH,
        highlight=False,
    )


def _print(document: Document, options: Mapping[str, Any], folder: str | None = None) -> None:
    if options.get("json"):
        sys.stdout.write(as_json(document.to_dict()))
    else:
        terminal.show(
            document, stdout(), folder, verbose=bool(options.get("verbose")), data=options.get("data")
        )


def _out(call: Call, names: tuple[str, ...]) -> Path:
    folder = Path(str(call.apart.get("out") or Path("autofit-out", short_name(call.job.model)))).expanduser()
    check_writable(folder, names)
    return folder


def _export(result: Result | Sweep, folder: Path) -> None:
    with warnings.catch_warnings(record=True) as notes:
        result.export(folder)
    for note in notes:
        if "is kept as" in str(note.message):
            print(note.message, file=sys.stderr)


def find(model: str | None, options: dict[str, Any]) -> int:
    call = Call.of(model, options, takes=["config", "emit", "command"])
    folder = _out(call, call.export_names)
    with showing_progress() as progress:
        result = calls.find(call, progress)
    is_written = result.best is not None or not (result.stopped or holds_recipe(folder))
    if result.best is not None or result.stopped is None:
        _export(Result(result), folder)
    _print(result, call.apart, str(folder) if is_written else None)
    if result.stopped == "interrupted":
        return INTERRUPTED
    return 0 if result.best is not None else DOES_NOT_FIT


def estimate(model: str | None, options: dict[str, Any]) -> int:
    call = Call.of(model, options, takes=["config", "command"])
    with showing_progress() as progress:
        result = calls.estimate(call, progress)
    _print(result, call.apart)
    is_searchable = call.theirs is None or "method" in result.recipe
    if result.outcome.endswith("_oom") and is_searchable and not call.apart.get("json"):
        text.emit(
            stdout(), text.line("\nTo search for a recipe that fits, use `find` in place of `estimate`.")
        )
    statuses = {"fits": 0, "unsupported": Unsupported.exit_status, "crashed": AutofitError.exit_status}
    return statuses.get(result.outcome, DOES_NOT_FIT)


def verify(folder: str, options: dict[str, Any], as_data: bool, command: list[str] | None) -> int:
    if is_spare_process():
        return 0
    with showing_progress() as progress:
        data = options.pop("data", None)
        result = checking.verify(
            Path(folder).expanduser(), None, make_job("", options), progress, data, command or ()
        )
    _print(result, {"json": as_data})
    if result.outcome in ("crashed", "unsupported"):
        return AutofitError.exit_status
    return 0 if result.fits else DOES_NOT_FIT


def run(folder: str, arguments: list[str], command: list[str] | None) -> int:
    def say(text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    return own_command.run(Path(folder).expanduser(), arguments, command or (), say)


def sweep(model: str | None, options: dict[str, Any]) -> int:
    call = Call.of(model, options, takes=["vary", "measure"])
    folder = _out(call, SWEEP_FILES)
    with showing_progress() as progress:
        table = calls.sweep(call, progress)
    _export(Sweep(table), folder)
    _print(table, call.apart)
    if not call.apart.get("json"):
        text.emit(stdout(), text.unwrapped(f"\nWrote {', '.join(SWEEP_FILES)} to {folder}"))
    return 0 if any(point.fits for point in table.points) else DOES_NOT_FIT
