"""Store a search, a sweep or a comparison in a folder, so that neither it nor the result that is there gets lost."""

import os
from collections.abc import Iterable
from functools import reduce
from operator import and_
from pathlib import Path
from typing import NamedTuple

from autofit.api.rows import ROW_CONFIGS, row_configs
from autofit.configs.redaction import without_secrets
from autofit.export.command import copy_name, edited_configs
from autofit.export.folder import (
    ARGUMENTS,
    COMPARISON_FILES,
    EXPORT_FILES,
    REPORT,
    RESULT,
    SWEEP_FILES,
    as_json,
    recipe_files,
)
from autofit.export.writing import check_writable, locked, manifest, unused_name, write_files
from autofit.result import Comparison, SearchResult, SweepTable
from autofit.setup import Setup

Stored = SearchResult | SweepTable | Comparison
TABLE_FILES = (*SWEEP_FILES, *COMPARISON_FILES)


def files_of(table: SweepTable | Comparison) -> tuple[str, ...]:
    return SWEEP_FILES if isinstance(table, SweepTable) else COMPARISON_FILES


class Exported(NamedTuple):
    # None where nothing was written.
    folder: Path | None
    notes: list[str]


class Destination:
    """A folder, and what it held when the work began."""

    def __init__(self, folder: str | os.PathLike[str], names: Iterable[str] = ()) -> None:
        self.folder = Path(folder).expanduser()
        check_writable(self.folder, names)
        self._at_start = manifest(self.folder)

    def export(self, document: Stored) -> Exported:
        return self._search(document) if isinstance(document, SearchResult) else self._table(document)

    def _search(self, result: SearchResult) -> Exported:
        from autofit.report.page import report_page

        files, best = {**recipe_files(result), REPORT: report_page(result)}, result.best
        with locked(self.folder):
            check_writable(self.folder, ())
            holds_recipe, why = self._holds(ARGUMENTS), None
            if holds_recipe and best is None:
                return Exported(
                    None, [f"Nothing was written: the earlier export in {self.folder} is kept as it was."]
                )
            if holds_recipe and result.stopped and result.row is None and best and not best.verified:
                why = "This search did not finish"
            elif holds_recipe and self._has_changed(RESULT):
                why = "Another search finished first"
            folder, notes = self._place(why)
            for config in result.configs:
                files |= config.texts(folder) if config.texts else {}
            modes = {name: mode for config in result.configs for name, mode in config.modes.items()}
            workload = result.workload
            edited = edited_configs(result.setup or Setup(), workload.command, Path(workload.folder))
            for word, text in edited.items():
                files[copy_name(word)] = without_secrets(own := Path(workload.folder, word), text)
                modes[copy_name(word)] = own.stat().st_mode
                if files[copy_name(word)] != text:
                    notes.append(
                        f"{copy_name(word)} lacks the secrets of {word}; `autofit run` trains with them."
                    )
            if texts := row_configs(result, folder):
                files[ROW_CONFIGS], modes[ROW_CONFIGS] = texts, reduce(and_, modes.values(), 0o666)
            # The configs that the search wrote for its winner are not the chosen row's.
            stale = [name for name in manifest(folder) if result.row and name not in TABLE_FILES]
            names = tuple(dict.fromkeys([*EXPORT_FILES, *files, *stale]))
            notes += write_files(folder, files, names, keep_earlier=holds_recipe and not why, modes=modes)
        return Exported(folder, notes)

    def _table(self, table: SweepTable | Comparison) -> Exported:
        from autofit.report import comparison, sweep_files

        kind, forms = ("sweep", sweep_files) if isinstance(table, SweepTable) else ("comparison", comparison)
        names, contents = (
            files_of(table),
            (as_json(table.to_dict()), forms.as_csv(table), forms.as_png(table)),
        )
        files, document = dict(zip(names, contents, strict=True)), names[0]
        with locked(self.folder):
            why = f"Another {kind} finished first" if self._has_changed(document) else None
            folder, notes = self._place(why)
            notes += write_files(folder, files, names, keep_earlier=self._holds(document) and not why)
        return Exported(folder, notes)

    def _holds(self, name: str) -> bool:
        return (self.folder / name).exists() and name in manifest(self.folder)

    def _has_changed(self, name: str) -> bool:
        return self._holds(name) and manifest(self.folder)[name] != self._at_start.get(name)

    def _place(self, why_not_here: str | None) -> tuple[Path, list[str]]:
        if why_not_here is None:
            return self.folder, []
        folder = self.folder / unused_name(self.folder, "later")
        return folder, [f"{why_not_here}, so the export in {self.folder} stays, and this one is in {folder}."]
