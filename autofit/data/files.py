"""Opens whatever the user gave as data: a file, a pattern, a folder, a Hub dataset or a Python object."""

import glob
import lzma
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from autofit.data import arrow_files, folders
from autofit.data.columns import known_names
from autofit.data.conversations import as_row
from autofit.data.delimited import DelimitedFile
from autofit.data.folders import FORMATS, data_suffix
from autofit.data.json_files import JsonFile
from autofit.data.table import Record, Table, as_bad_input, listed, numbered, plain_name
from autofit.data.text_files import encoding_notes, encoding_of, open_bytes, open_text, text_records
from autofit.errors import BadInput

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_OTHER_FILE_SUFFIXES = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".xml", ".pkl")
_CARD_WITH_FILES = re.compile(rb"---\s.*?^configs:.*?^---", re.DOTALL | re.MULTILINE)
# In characters. A book may be one line.
_LONGEST_HEADER = 2**16
_SAVE_AS = "save it as .jsonl, .json, .csv, .tsv, .parquet or .txt"


def open_table(data: object, known: Collection[str] = (), *, held_out: bool = False) -> Table:
    """`known` has the column names, in plain form, by which a CSV header is told from a title.

    Of data with splits it takes `train`, or with `held_out` the one for validation.
    """
    if isinstance(data, Table):
        return data
    opener = _Opener(known, folders.HELD_OUT if held_out else folders.TRAIN)
    if not isinstance(data, str | os.PathLike):
        return opener.of_object(data, "the dataset")
    name = os.fspath(data)
    if not name.strip():
        raise BadInput("--data is empty; give a file, a folder or a Hub dataset")
    path = Path(name).expanduser()
    source, _, subset = name.rpartition(":") if re.search(r"..:[\w.-]+$", name) else (name, "", "")
    with _reading(path):
        if path.is_dir():
            return opener.of_folder(path)
        if path.is_file():
            return opener.of_files([path], str(path))
        if path.exists():
            raise BadInput(
                f"{path} is a pipe or a device, and data is read more than once; save it to a file"
            )
        if matches := sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207
            return opener.of_files(matches, name)
        if subset and Path(source).expanduser().is_dir():
            return opener.of_card(Path(source).expanduser(), subset)
    names_a_file = data_suffix(path) in (*FORMATS, *_OTHER_FILE_SUFFIXES)
    looks_local = names_a_file or ("/" in name and path.parent.is_dir())
    if looks_local or not (isinstance(data, str) and _HUB_ID.fullmatch(source)):
        raise BadInput(f"{path} does not exist (looked for {path.absolute()}); check the path")
    return opener.of_hub(source, subset or None)


def has_validation_split(data: object) -> bool:
    """Whether the data has a split for validation beside the one that trains."""
    return open_table(data, known_names(None)).has_validation


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    kinds = OSError, EOFError, ValueError, NotImplementedError, lzma.LZMAError
    with as_bad_input(f"{path} cannot be read", "check that it is complete and that you may read it", *kinds):
        try:
            yield
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise BadInput(f"{path} is not all in one encoding (see {near!r}); save it as UTF-8") from None


@dataclass(frozen=True)
class _Opener:
    known: Collection[str]
    splits: tuple[str, ...]

    def of_folder(self, folder: Path) -> Table:
        card = folder / "README.md"
        if card.is_file() and _CARD_WITH_FILES.match(card.read_bytes()):
            return self.of_card(folder, None)
        paths, left_out = folders.choose(folder, self.splits)
        if paths[0].is_dir():
            table = Table(str(folder), partial(folders.image_records, paths[0]), paths[0])
        else:
            table = self.of_files(paths, str(folder))
        return self._beside(table, left_out, folders.validation(folder, paths, left_out))

    def _beside(self, table: Table, others: Sequence[str], validation: list[str] | None = None) -> Table:
        """The table, told of the files or splits that it is not from, and which of them are for `validation`."""
        if self.splits == folders.HELD_OUT:
            return table
        if validation is None:
            validation = [name for name in others if name in folders.FOR_VALIDATION]
        if left_out := [name for name in others if name not in validation]:
            table.notes.append(f"Left out of {table.name}: {listed(left_out)}.")
        return replace(table, has_validation=bool(validation))

    def of_card(self, folder: Path, subset: str | None) -> Table:
        """A copy of a Hub dataset, whose README.md says which files are which."""
        import datasets

        with as_bad_input(f"{folder} does not load as its README.md says", "write a subset as FOLDER:SUBSET"):
            files = datasets.load_dataset_builder(str(folder), subset).config.data_files
        split, others = self._split_of(files, str(folder))
        paths = [Path(file) for file in files[split]]
        table = self.of_files([path for path in paths if path.stem == "metadata"] or paths, str(folder))
        return self._beside(table, others)

    def of_hub(self, name: str, subset: str | None) -> Table:
        import datasets

        problem = f"{name} is not a file or folder here, and did not load from the Hub"
        with as_bad_input(problem, "check the name, and write a subset as NAME:SUBSET"):
            loaded = datasets.load_dataset(name, subset)
        split, others = self._split_of(loaded, name)
        if paths := [Path(file["filename"]) for file in loaded[split].cache_files]:
            rows = partial(_records, lambda: chain.from_iterable(map(arrow_files.arrow_rows, paths)), name)
            names = arrow_files.class_names(loaded[split].features)
            return self._beside(Table(name, rows, class_names=names), others)
        return self._beside(self.of_object(loaded[split], name), others)

    def of_files(self, paths: Sequence[Path], name: str) -> Table:
        if not any(data_suffix(path) in FORMATS for path in paths):
            return self._of_other_format(paths, name)
        tables = [self._of_file(path) for path in paths]
        folder = Path(os.path.commonpath([path.absolute().parent for path in paths]))
        return Table(
            name,
            lambda: chain.from_iterable(map(partial(_from, folder), paths, tables)),
            folder,
            tables[0].class_names,
            has_schema=len(tables) == 1 and tables[0].has_schema,
            notes=[note for table in tables for note in table.notes][:8],
            has_validation=all(table.has_validation for table in tables),
        )

    def _of_file(self, path: Path) -> Table:
        kind = FORMATS.get(data_suffix(path))
        if kind is None:
            raise BadInput(f"{path} has no known extension; {_SAVE_AS}")
        with _reading(path):
            if kind not in ("parquet", "arrow"):
                return self._of_text(path, kind)
            rows = partial(arrow_files.parquet_rows if kind == "parquet" else arrow_files.arrow_rows, path)
            names = arrow_files.stored_class_names(path, kind == "parquet")
            return Table(str(path), partial(_records, rows, str(path)), class_names=names)

    def _of_text(self, path: Path, kind: str) -> Table:
        with open_bytes(path) as content:
            encoding = encoding_of(content)
        if encoding is None:
            raise BadInput(f"{path} is not plain text; save it as text in UTF-8")
        notes = encoding_notes(path, encoding)
        if kind == "json":
            file = JsonFile(path, encoding, self.splits)
            return self._beside(Table(str(path), file.records, has_schema=False, notes=notes), file.left_out)
        if kind == "delimited" or self._has_header(path, encoding):
            sheet = DelimitedFile.inspect(path, encoding, self.known)
            if sheet.has_title:
                notes.append(f"Left out of {path}: what is above the header on line {sheet.header_line}.")
            return Table(str(path), sheet.records, notes=notes)
        return Table(str(path), partial(text_records, path, encoding), notes=notes)

    def _has_header(self, path: Path, encoding: str) -> bool:
        """A spreadsheet saves a table with tabs as .txt."""
        with open_text(path, encoding) as file:
            names = file.readline(_LONGEST_HEADER).split("\t")
        return sum(plain_name(name.strip('\ufeff"\n ')) in self.known for name in names) > 1

    def _of_other_format(self, paths: Sequence[Path], name: str) -> Table:
        """Archives, WebDataset, XML, CoNLL, FASTA and whatever else `datasets` has a reader for."""
        import datasets

        problem = f"{name} has no known extension, and `datasets` cannot read it"
        folder = paths[0].absolute().parent
        with as_bad_input(problem, _SAVE_AS):
            files = [glob.escape(str(path.absolute())) for path in paths]
            stream = datasets.load_dataset(str(folder), data_files=files, split="train", streaming=True)

        def records() -> Iterator[Record]:
            with as_bad_input(problem, _SAVE_AS):
                yield from _records(lambda: stream.decode(False) if stream.features else stream, name)

        return Table(name, records, folder, arrow_files.class_names(stream.features or {}))

    def of_object(self, data: Any, name: str) -> Table:
        import datasets

        if isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
            split, others = self._split_of(data, name)
            return self._beside(self.of_object(data[split], name), others)
        if type(data).__name__ == "DataFrame" and hasattr(data, "iloc"):
            data = datasets.Dataset.from_pandas(data, preserve_index=False)
        if isinstance(data, datasets.Dataset):
            rows, class_names = _undecoded(data), arrow_files.class_names(data.features)
            return Table(name, partial(_records, lambda: rows, name), class_names=class_names, dataset=data)
        if isinstance(data, Mapping | Iterator) or not hasattr(data, "__getitem__"):
            raise BadInput(f"the data is a {type(data).__name__}; give a path, a Dataset or a list of dicts")
        if not hasattr(data, "__len__"):
            return Table(name, partial(_records, lambda: data, name), dataset=data)
        # By index, because a torch Dataset need not raise IndexError at its end.
        records = partial(_records, lambda: (data[at] for at in range(len(data))), name)
        return Table(name, records, dataset=data, has_schema=not isinstance(data, list | tuple))

    def _split_of(self, splits: Iterable[object], name: str) -> tuple[str, list[str]]:
        """The split to read, and the others."""
        names = [str(split) for split in splits]
        chosen = folders.chosen_split(names, self.splits)
        if chosen is None:
            raise BadInput(f"{name} has the splits {listed(names)} but no train; give one of them")
        return chosen, [split for split in names if split != chosen]


def _from(folder: Path, path: Path, table: Table) -> Iterator[Record]:
    """One file's rows, with a list's `file_name` starting from the folder that holds all the lists."""
    inner = path.absolute().parent.relative_to(folder)
    with _reading(path):
        for place, row in table.records():
            is_listed = inner.parts and isinstance(row.get("file_name"), str) and row["file_name"]
            yield place, {**row, "file_name": str(inner / row["file_name"])} if is_listed else row


def _undecoded(dataset: Any) -> Any:
    """Plain Python rows, with images and audio left as paths or bytes."""
    import datasets

    if dataset.format["type"] == "custom":
        return dataset
    dataset = dataset.with_format(None)
    for column, feature in dataset.features.items():
        if isinstance(feature, datasets.Image | datasets.Audio):
            dataset = dataset.cast_column(column, type(feature)(decode=False))
    return dataset


def _records(rows: Callable[[], Iterable[object]], name: str) -> Iterator[Record]:
    for place, row in numbered(map(as_row, rows()), name):
        if not isinstance(row, Mapping):
            raise BadInput(f"{place} is a {type(row).__name__}; each sample must be a dict")
        yield place, row
