"""The user's data as another program has to be told of it: where it is, and which columns hold what."""

import csv
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autofit.data.columns import DIALOGUE, known_names
from autofit.data.files import open_table
from autofit.data.table import plain_name
from autofit.errors import BadInput

# With its spaces it is the name of no dataset on the Hub, so a file that still has it does not train.
NO_DATA = "PUT YOUR DATA HERE"
# The readers of `datasets` that all the frameworks have.
_BUILDERS = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet", ".txt": "text"}
_TURN_KEYS = ({"role": "role", "content": "content"}, {"role": "from", "content": "value"})


@dataclass(frozen=True)
class DataSource:
    # An absolute path, or the name of a dataset on the Hub.
    place: str
    # The framework that is to read it.
    title: str
    columns: tuple[str, ...]
    scores_all: bool
    # For a file, its reader.
    builder: str | None = None
    subset: str | None = None
    # For a conversation, the keys of a turn's `role` and of its `content`.
    turn_keys: Mapping[str, str] | None = None
    # For a prompt and its reply, the column of each part: prompt, reply, and perhaps context.
    parts: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, data: object, columns: str | None, title: str, *, scores_all: bool) -> "DataSource":
        """`columns` are those that the search read, joined by commas. Refuses data that only autofit reads so."""
        if not isinstance(data, str | os.PathLike):
            raise BadInput(
                f"a config of {title} names its data by a path; save the dataset, and pass that as data="
            )
        table, path = open_table(data, known_names(columns)), Path(data).expanduser().absolute()
        names = (columns,) if columns in table.examples else tuple((columns or "").split(","))
        source = cls(str(path), title, tuple(map(str, names)), scores_all)
        if columns is None:
            raise source.refusal("the data is encoded already")
        if path.is_file():
            if path.suffix not in _BUILDERS or not _reads_plainly(path, source.columns):
                raise source.refusal("it reads only plain UTF-8 files of JSON Lines, CSV, Parquet or text")
            source = replace(source, builder=_BUILDERS[path.suffix])
        elif not path.is_dir():
            if any(sign in str(data) for sign in "*?["):
                raise source.refusal("it takes no pattern")
            name, _, subset = str(data).partition(":")
            source = replace(source, place=name, subset=subset or None)
        return source._with_layout([table.examples.get(column) for column in source.columns])

    def _with_layout(self, values: list[Any]) -> "DataSource":
        if len(values) == 1 and isinstance(values[0], str):
            return self
        if len(values) == 1 and isinstance(values[0], list) and isinstance(turn := values[0][0], Mapping):
            for keys in _TURN_KEYS:
                if turn.keys() >= set(keys.values()):
                    return replace(self, turn_keys=keys)
        parts = {
            part: column
            for part in ("prompt", "context", "reply")
            for column in self.columns
            if plain_name(column) in DIALOGUE[part]
        }
        if "prompt" not in parts and "context" in parts:
            parts["prompt"] = parts.pop("context")
        are_texts = all(isinstance(value, str | None) for value in values)
        if are_texts and len(parts) == len(values) and {"prompt", "reply"} <= parts.keys():
            return replace(self, parts=parts)
        raise self.refusal("the columns are not one text, one conversation, or a prompt and its reply")

    @property
    def is_text(self) -> bool:
        return not (self.turn_keys or self.parts)

    @property
    def by_name(self) -> dict[str, str]:
        """The keywords of `datasets.load_dataset` that name it."""
        return {"path": self.place} | ({"name": self.subset} if self.subset else {})

    def refusal(self, why: str) -> BadInput:
        return BadInput(
            f"--emit cannot give {self.title} the data {self.place} ({', '.join(self.columns)}): {why}. Convert the data, "
            "or pass --seq-len in place of --data and name the data in the written file yourself"
        )


def _reads_plainly(path: Path, columns: tuple[str, ...]) -> bool:
    """Whether the file is UTF-8, and has these columns with no title above them and no other separator."""
    if path.suffix == ".parquet":
        return True
    with suppress(ValueError, csv.Error), path.open(encoding="utf-8-sig", newline="") as file:
        first = file.readline()
        while file.read(2**20):
            pass
        if path.suffix == ".csv":
            return set(columns) <= set(next(csv.reader([first])))
        return path.suffix == ".txt" or first.lstrip().startswith("[") or columns[0] in json.loads(first)
    return False
