"""Another row of a search's table in the winner's place, with no second search."""

import json
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from autofit.configs.documents import read_with_text
from autofit.configs.editing import edited_text
from autofit.errors import BadInput, NothingFits
from autofit.explain.why import why
from autofit.export.command import typed_command
from autofit.export.folder import EXPORT_FILES
from autofit.export.trust import check_trusted
from autofit.export.writing import manifest
from autofit.frozen import Frozen
from autofit.result import FittedConfig, SearchResult
from autofit.setup import COMMAND_TASK, differences

# The user's config files as each row would have them. They stay out of result.json, which is printed and passed round.
ROW_CONFIGS = ".autofit-rows.json"


class RowConfigs(Frozen):
    # The export's place when they were written. A path from one of them to another starts with it.
    folder: Path
    # For each row, each file's text by its name.
    texts: list[dict[str, str]]


def with_row(result: SearchResult, number: object) -> SearchResult:
    """The result with another row of its table in the winner's place. Nothing that was about the winner stays."""
    index = _row_index(result, number)
    candidate, row = result.candidates[index], result.rows[index]
    chosen = result.replace(
        row=index + 1,
        best=candidate,
        setup=row.setup,
        by_hand=row.by_hand,
        command=typed_command(result.workload, row.setup),
        notes=row.notes,
        hours=result.hours_of(candidate),
        configs=[row.config.replace(best=candidate)] if row.config else [],
    )
    check_trusted(chosen, Path(f"row {index + 1}"))
    if others := [one.framework for one in result.configs[1 if row.config else 0 :]]:
        note = f"The config for {' and '.join(others)} had a search of its own, so this row has none."
        chosen = chosen.replace(notes=[*row.notes, note])
    if index + 1 == (result.row or 1):
        return chosen
    own = result.own_setup if result.workload.task == COMMAND_TASK else None
    trains_few = bool(row.setup.peft or (own and own.peft))
    return chosen.replace(
        why=why(result.budget, candidate, [], trains_few=trains_few), effects=[], timeline=[]
    )


def _row_index(result: SearchResult, number: object) -> int:
    if result.best is None:
        raise NothingFits("no row can be exported, since nothing fitted.", result.advice)
    fits = sum(candidate.fits for candidate in result.candidates)
    choices = f"choose one from 1 to {fits}" if fits > 1 else "only row 1 fits"
    index = int(str(number)) - 1 if re.fullmatch(r"[0-9]{1,9}", str(number)) else -1
    if not 0 <= index < len(result.candidates):
        raise BadInput(f"--row {number} is no row of the table; {choices}")
    if not (candidate := result.candidates[index]).fits:
        raise NothingFits(f"row {index + 1} ({candidate.name}) does not fit: {candidate.reason}; {choices}")
    if index >= len(result.rows):
        raise BadInput(
            f"an earlier release wrote this export, and did not store the settings of row {index + 1}; "
            "run the same search again, and export the row from its folder"
        )
    if (config := result.rows[index].config) and config.texts is None:
        raise BadInput(
            f"{config.files[0]} cannot be written for row {index + 1}, since the export's {ROW_CONFIGS} is missing or damaged; "
            "copy the whole folder, or search again"
        )
    return index


def row_configs(result: SearchResult, folder: Path) -> str | None:
    """The text of ROW_CONFIGS, if the rows have config files."""
    texts = [row.config.texts(folder) for row in result.rows if row.config and row.config.texts]
    return json.dumps({"folder": str(folder.absolute()), "texts": texts}) if texts else None


def with_row_configs(result: SearchResult, folder: Path) -> SearchResult:
    """Each row's config with its files' texts, where the folder has them."""
    with suppress(OSError, ValueError, RecursionError):
        stored = RowConfigs.model_validate(json.loads((folder / ROW_CONFIGS).read_bytes()))
        mode = stat.S_IMODE((folder / ROW_CONFIGS).stat().st_mode)
        # The export may be someone else's, so a row gets no file but a config that is there to be read.
        allowed = manifest(folder).keys() - EXPORT_FILES

        def filled(config: FittedConfig | None, texts: dict[str, str]) -> FittedConfig | None:
            if config is None or list(texts) != config.files or not texts.keys() <= allowed:
                return config
            return config.replace(
                texts=partial(_moved, texts, stored.folder), modes=dict.fromkeys(texts, mode)
            )

        pairs = zip(result.rows, stored.texts, strict=True)
        rows = [row.replace(config=filled(row.config, texts)) for row, texts in pairs]
        own = dict(enumerate(stored.texts, 1)).get(result.row or 1, {})
        return result.replace(rows=rows, configs=[filled(config, own) for config in result.configs])
    return result


def _moved(texts: Mapping[str, str], old: Path, new: Path) -> dict[str, str]:
    """With their paths into the export leading to its new place."""
    paths = {str(old / name): str(new.absolute() / name) for name in ("", *texts)}
    moved = {}
    for name, text in texts.items():
        values = read_with_text(Path(name), "the export", text)[0]
        edits = differences(values, _replaced(values, paths))
        moved[name] = edited_text(Path(name), text, values, edits)
    return moved


def _replaced(values: Mapping[str, object], paths: Mapping[str, str]) -> dict[str, object]:
    changed = {
        key: paths[value] for key, value in values.items() if isinstance(value, str) and value in paths
    }
    inner = {key: _replaced(value, paths) for key, value in values.items() if isinstance(value, Mapping)}
    return {**values, **changed, **inner}
