"""What each command does. Each returns its exit status; results go to stdout and the rest to stderr."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autofit.api import calls, checking, comparing, running
from autofit.api.call import Call
from autofit.api.exporting import TABLE_FILES, Destination, Stored, files_of
from autofit.api.rows import with_row, with_row_configs
from autofit.cli.invocation import Invocation
from autofit.errors import INTERRUPTED, AutofitError, BadInput, NothingFits, Unsupported
from autofit.export.folder import COMPARISON_FILES, EXPORT_FILES, REPORT, RESULT, SWEEP_FILES
from autofit.export.stored import read_stored
from autofit.export.trust import check_trusted
from autofit.export.writing import edited_files
from autofit.job import make_job, short_name
from autofit.phrases import shell_path
from autofit.process.nodes import is_spare_process
from autofit.report import terminal, text
from autofit.report.live import showing_progress
from autofit.report.words import printable
from autofit.result import Comparison, Document, SearchResult, SweepTable

DOES_NOT_FIT = NothingFits.exit_status
Options = dict[str, Any]
_TABLES = {SWEEP_FILES[0]: "sweep", COMPARISON_FILES[0]: "comparison"}


def _print(
    document: Document, options: Mapping[str, Any], invocation: Invocation, folder: Path | None = None
) -> None:
    if invocation.as_json:
        invocation.document = document.to_dict()
        return
    verbose, place = bool(options.get("verbose")), str(folder) if folder else None
    terminal.show(document, text.stdout(), place, verbose=verbose, data=options.get("data"))
    if folder and isinstance(document, SweepTable | Comparison):
        text.emit(text.stdout(), text.unwrapped(f"\nWrote {', '.join(files_of(document))} to {folder}"))


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def _call(options: Options, invocation: Invocation, takes: list[str]) -> Call:
    call = Call.of(options.pop("model"), options, takes=[*takes, "command"])
    invocation.as_json = bool(call.apart.get("json"))  # A job file may ask for it.
    return call


def _destination(call: Call, names: tuple[str, ...]) -> Destination:
    return Destination(str(call.apart.get("out") or Path("autofit-out", short_name(call.job.model))), names)


def _export_and_print(
    document: Stored,
    place: Destination,
    options: Mapping[str, Any],
    invocation: Invocation,
) -> None:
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
        _print(document, options, invocation, folder)


def _status(document: Stored) -> int:
    if isinstance(document, Comparison):
        return 0 if any(row.best for row in document.rows) else DOES_NOT_FIT
    fits = document.best if isinstance(document, SearchResult) else any(one.fits for one in document.points)
    return 0 if fits else DOES_NOT_FIT


def find(options: Options, invocation: Invocation) -> int:
    call = _call(options, invocation, ["config", "emit"])
    destination = _destination(call, call.export_names)
    with showing_progress() as progress:
        result = calls.find(call, progress)
    if result.best is None and result.stopped:
        _print(result, call.apart, invocation)
    else:
        _export_and_print(result, destination, call.apart, invocation)
    return INTERRUPTED if result.stopped == "interrupted" else _status(result)


def estimate(options: Options, invocation: Invocation) -> int:
    call = _call(options, invocation, ["config"])
    with showing_progress() as progress:
        result = calls.estimate(call, progress)
    _print(result, call.apart, invocation)
    if result.ran_out and not result.full_at_step and not invocation.as_json:
        hint = "To search for a recipe that fits, use `find` in place of `estimate`."
        text.emit(text.stdout(), "", text.line(hint))
    statuses = {"fits": 0, "unsupported": Unsupported.exit_status, "crashed": AutofitError.exit_status}
    return statuses.get(result.outcome, DOES_NOT_FIT)


def verify(options: Options, invocation: Invocation) -> int:
    if is_spare_process():
        return 0
    folder, command = Path(options.pop("folder")).expanduser(), options.pop("command") or ()
    data, _ = options.pop("data"), options.pop("json")
    with showing_progress() as progress:
        result = checking.verify(folder, None, make_job("", options), progress, data, command)
    _print(result, {}, invocation)
    if result.outcome in ("crashed", "unsupported"):
        return AutofitError.exit_status
    return 0 if result.fits else DOES_NOT_FIT


def run(options: Options, invocation: Invocation) -> int:
    folder = Path(options["folder"]).expanduser() if options["folder"] else None
    arguments, command = options.get("arguments", []), options["command"] or ()
    return running.run(folder, arguments, command, _say, guards=bool(options["guard"]))


def _stored_path(options: Options) -> Path:
    """The document that DIR stands for. A folder may hold a search and a sweep, so a file's name is taken too."""
    if options["command"] is not None:
        raise BadInput("this command reads an export and runs nothing; leave out -- COMMAND")
    path, names = Path(options["folder"]).expanduser(), (RESULT, *_TABLES)
    if path.name in names and path.is_file():
        return path
    return next((path / name for name in names if (path / name).is_file()), path / RESULT)


def show(options: Options, invocation: Invocation) -> int:
    path = _stored_path(options)
    folder = path.parent
    if path.name in _TABLES:
        table = read_stored(path, SweepTable) if path.name in SWEEP_FILES else read_stored(path, Comparison)
        _print(table, options, invocation, folder)
        return _status(table)
    result = read_stored(path, SearchResult)
    check_trusted(result, folder)  # It prints code to paste.
    _print(result, options, invocation, folder)
    if edited := [name for name in edited_files(folder) if name not in (RESULT, REPORT, *TABLE_FILES)]:
        _say(f"These figures are from before your edits to {', '.join(edited)}.")
    for name, kind in _TABLES.items():
        if (folder / name).is_file():
            _say(f"The folder also holds a {kind}: autofit show {shell_path(str(folder / name))}")
    return _status(result)


def export(options: Options, invocation: Invocation) -> int:
    path = _stored_path(options)
    if path.name != RESULT:
        raise BadInput(
            f"{path} is a {_TABLES[path.name]}, which has no recipes to export; search with the flags of its row"
        )
    if options["row"] is None:
        shown = f"autofit show {shell_path(str(path.parent))}"
        raise BadInput(f"--row is missing; give a number from the table that `{shown}` prints")
    result = with_row(with_row_configs(read_stored(path, SearchResult), path.parent), options["row"])
    names = (*EXPORT_FILES, *(name for config in result.configs for name in config.files))
    _export_and_print(result, Destination(options["out"] or path.parent, names), options, invocation)
    return 0


def sweep(options: Options, invocation: Invocation) -> int:
    call = _call(options, invocation, ["vary", "measure"])
    destination = _destination(call, SWEEP_FILES)
    with showing_progress() as progress:
        table = calls.sweep(call, progress)
    _export_and_print(table, destination, call.apart, invocation)
    return _status(table)


def compare(options: Options, invocation: Invocation) -> int:
    call = _call(options, invocation, comparing.TAKES)
    destination = _destination(call, COMPARISON_FILES)
    with showing_progress() as progress:
        comparison = comparing.compare(call, progress)
    _export_and_print(comparison, destination, call.apart, invocation)
    return _status(comparison)


def doctor(options: Options, invocation: Invocation) -> int:
    from autofit.cli.doctor import examine

    return examine(invocation, bool(options.get("test")))
