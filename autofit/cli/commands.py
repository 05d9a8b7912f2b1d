"""What each command does. Each returns its exit status; results go to stdout and the rest to stderr."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autofit.api import calls, checking, running
from autofit.api.call import Call
from autofit.api.exporting import Destination
from autofit.errors import INTERRUPTED, AutofitError, NothingFits, Unsupported
from autofit.export.folder import SWEEP_FILES, as_json
from autofit.job import make_job, short_name
from autofit.process.nodes import is_spare_process
from autofit.report import terminal, text
from autofit.report.live import showing_progress
from autofit.report.words import printable
from autofit.result import Document, SearchResult, SweepTable

DOES_NOT_FIT = NothingFits.exit_status


def _print(document: Document, options: Mapping[str, Any], folder: str | None = None) -> None:
    if options.get("json"):
        sys.stdout.write(as_json(document.to_dict()))
    else:
        verbose = bool(options.get("verbose"))
        terminal.show(document, text.stdout(), folder, verbose=verbose, data=options.get("data"))


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def _destination(call: Call, names: tuple[str, ...]) -> Destination:
    return Destination(str(call.apart.get("out") or Path("autofit-out", short_name(call.job.model))), names)


def _export_and_print(document: SearchResult | SweepTable, place: Destination, call: Call) -> Path | None:
    """The result is printed however the export ends."""
    folder = None
    try:
        folder, notes = place.export(document)
        for note in notes:
            _say(note)
    except AutofitError as error:
        raise AutofitError(
            f"{error}. The result is above; to export it, run the same command again with a folder that can be written"
        ) from None
    finally:
        _print(document, call.apart, str(folder) if folder else None)
    return folder


def find(options: dict[str, Any]) -> int:
    call = Call.of(options.pop("model"), options, takes=["config", "emit", "command"])
    destination = _destination(call, call.export_names)
    with showing_progress() as progress:
        result = calls.find(call, progress)
    if result.best is None and result.stopped:
        _print(result, call.apart)
    else:
        _export_and_print(result, destination, call)
    if result.stopped == "interrupted":
        return INTERRUPTED
    return 0 if result.best is not None else DOES_NOT_FIT


def estimate(options: dict[str, Any]) -> int:
    call = Call.of(options.pop("model"), options, takes=["config", "command"])
    with showing_progress() as progress:
        result = calls.estimate(call, progress)
    _print(result, call.apart)
    is_searchable = call.own_code is None or "method" in result.recipe
    if result.ran_out and is_searchable and not call.apart.get("json"):
        hint = "To search for a recipe that fits, use `find` in place of `estimate`."
        text.emit(text.stdout(), "", text.line(hint))
    statuses = {"fits": 0, "unsupported": Unsupported.exit_status, "crashed": AutofitError.exit_status}
    return statuses.get(result.outcome, DOES_NOT_FIT)


def verify(options: dict[str, Any]) -> int:
    if is_spare_process():
        return 0
    folder, command = Path(options.pop("folder")).expanduser(), options.pop("command") or ()
    data, as_data = options.pop("data"), options.pop("json")
    with showing_progress() as progress:
        result = checking.verify(folder, None, make_job("", options), progress, data, command)
    _print(result, {"json": as_data})
    if result.outcome in ("crashed", "unsupported"):
        return AutofitError.exit_status
    return 0 if result.fits else DOES_NOT_FIT


def run(options: dict[str, Any]) -> int:
    folder = Path(options["folder"]).expanduser()
    return running.run(folder, options.get("arguments", []), options["command"] or (), _say)


def sweep(options: dict[str, Any]) -> int:
    call = Call.of(options.pop("model"), options, takes=["vary", "measure", "command"])
    destination = _destination(call, SWEEP_FILES)
    with showing_progress() as progress:
        table = calls.sweep(call, progress)
    folder = _export_and_print(table, destination, call)
    if not call.apart.get("json"):
        text.emit(text.stdout(), text.unwrapped(f"\nWrote {', '.join(SWEEP_FILES)} to {folder}"))
    return 0 if any(point.fits for point in table.points) else DOES_NOT_FIT


def doctor(options: dict[str, Any]) -> int:
    from autofit.cli.doctor import examine

    examine(bool(options["json"]))
    return 0
