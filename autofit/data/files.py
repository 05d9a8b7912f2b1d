"""Opens whatever the user gave as data: a file, a folder, a Hub dataset or a Python object."""

import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from autofit.data.delimited import DelimitedFile
from autofit.data.table import Record, Table, shown
from autofit.data.text_files import detect_encoding, json_records, text_records
from autofit.errors import BadInput, first_line

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "delimited"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")
_HUB_ID = re.compile(r"(?P<id>(\w[\w.-]*/)?\w[\w.-]*)(:(?P<subset>[\w.-]+))?")
_OTHER_FILE_SUFFIXES = (".xlsx", ".xls", ".ods", ".zip", ".gz", ".arrow", ".xml", ".pkl")


def open_table(data: Any, known: Collection[str] = ()) -> Table:
    """`known` has the column names, in plain form, by which a CSV header is told from a title."""
    if not isinstance(data, str | os.PathLike):
        return _object_table(data, "the dataset")
    name = os.fspath(data)
    if not name.strip():
        raise BadInput("--data is empty; give a file, a folder or a Hub dataset")
    path = Path(name).expanduser()
    with _reading(path):
        if path.is_dir():
            return _folder_table(path, known)
        if path.is_file():
            return _file_table(path, known)
        if path.exists():
            raise BadInput(f"{path} is a pipe or a device, and data is read twice; save it to a file")
    hub = _HUB_ID.fullmatch(name)
    looks_local = path.suffix.lower() in (*_FORMATS, *_OTHER_FILE_SUFFIXES) or (
        "/" in name and path.parent.is_dir()
    )
    if hub is None or looks_local or not isinstance(data, str):
        raise BadInput(f"{path} does not exist (looked for {path.absolute()}); check the path")
    return _hub_table(hub["id"], hub["subset"])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise BadInput(
            f"{path} cannot be read ({first_line(error)}); check that it is complete and that you may read it"
        ) from error


def _format(path: Path) -> str | None:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _file_table(path: Path, known: Collection[str]) -> Table:
    read: Callable[[], Iterator[Record]]
    class_names = {}
    match _format(path):
        case "json":
            read = partial(json_records, path, detect_encoding(path))
        case "text":
            read = partial(text_records, path, detect_encoding(path))
        case "delimited":
            read = DelimitedFile.inspect(path, detect_encoding(path), known).records
        case "parquet":
            import datasets
            from pyarrow import parquet

            read = partial(_parquet_records, path)
            class_names = _class_names(datasets.Features.from_arrow_schema(parquet.read_schema(path)))
        case _:
            raise BadInput(
                f"{path} has no known extension; save it as .jsonl, .json, .csv, .tsv, .parquet or .txt"
            )

    def records() -> Iterator[Record]:
        with _reading(path):
            yield from read()

    return Table(str(path), records, path.parent, class_names)


def _parquet_records(path: Path) -> Iterator[Record]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        batches = file.iter_batches(batch_size=64)
        yield from _numbered(chain.from_iterable(batch.to_pylist() for batch in batches), str(path))


def _folder_table(folder: Path, known: Collection[str]) -> Table:
    if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
        import datasets

        return replace(_object_table(datasets.load_from_disk(str(folder)), str(folder)), folder=folder)
    entries = _visible(folder.iterdir())
    files = [path for path in entries if path.is_file() and _format(path) and path.suffix.lower() != ".md"]
    if metadata := [path for path in files if path.stem.lower() == "metadata"]:
        return _file_table(metadata[0], known)
    training = [path for path in files if path.name.lower().startswith("train")]
    if not training and (folder / "train").is_dir():
        return _folder_table(folder / "train", known)
    if not training and next(_image_records(folder), None):
        return Table(str(folder), partial(_image_records, folder), folder)
    return _shards_table(folder, training or files, known)


def _shards_table(folder: Path, files: list[Path], known: Collection[str]) -> Table:
    if not files:
        raise BadInput(
            f"{folder} holds no data; it needs data files, a saved dataset, a folder of images for each "
            "class, or a metadata.csv that lists images or audio under file_name"
        )
    # Shards differ only in their numbers; other files may be a test set. Plain texts are one corpus.
    kinds = {"" if _format(path) == "text" else re.sub(r"\d+", "", path.name) for path in files}
    if len(kinds) > 1:
        raise BadInput(f"{folder} holds different files, {shown([path.name for path in files])}; give one")
    tables = [_file_table(path, known) for path in files]
    return replace(
        tables[0], name=str(folder), records=lambda: chain.from_iterable(table.records() for table in tables)
    )


def _image_records(folder: Path) -> Iterator[Record]:
    for class_folder in filter(Path.is_dir, _visible(folder.iterdir())):
        for path in _visible(class_folder.rglob("*")):
            if path.suffix.lower() in _IMAGE_SUFFIXES:
                yield str(path), {"image": str(path.relative_to(folder)), "label": class_folder.name}


def _visible(paths: Iterable[Path]) -> list[Path]:
    return sorted(path for path in paths if not path.name.startswith((".", "__MACOSX")))


def _hub_table(name: str, subset: str | None) -> Table:
    import datasets

    try:
        loaded = datasets.load_dataset(name, subset)
    except Exception as error:  # The Hub client, the network and each builder raise their own kinds.
        raise BadInput(
            f"{name} is not a file or folder here, and did not load from the Hub ({first_line(error)}); "
            "check the name, and write a subset as NAME:SUBSET"
        ) from error
    return _object_table(loaded, name)


def _object_table(data: Any, name: str) -> Table:
    import datasets

    if isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        if "train" not in data and len(data) != 1:
            raise BadInput(f"{name} has the splits {', '.join(data)} but no train; give one of them")
        data = data["train"] if "train" in data else next(iter(data.values()))
    if type(data).__name__ == "DataFrame" and hasattr(data, "iloc"):
        data = datasets.Dataset.from_pandas(data, preserve_index=False)
    if isinstance(data, datasets.Dataset):
        rows, class_names = _undecoded(data), _class_names(data.features)
        return Table(name, lambda: _numbered(rows, name), class_names=class_names, dataset=data)
    if isinstance(data, Mapping | Iterator) or not hasattr(data, "__getitem__"):
        raise BadInput(f"the data is a {type(data).__name__}; give a path, a Dataset or a list of dicts")
    if not hasattr(data, "__len__"):
        return Table(name, lambda: _numbered(data, name), dataset=data)
    # By index, because a torch Dataset need not raise IndexError at its end.
    return Table(name, lambda: _numbered((data[at] for at in range(len(data))), name), dataset=data)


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


def _class_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    inner = {column: getattr(feature, "feature", feature) for column, feature in features.items()}
    return {column: feature.names for column, feature in inner.items() if hasattr(feature, "names")}


def _numbered(rows: Iterable[Any], name: str) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping | str):
            raise BadInput(f"{name}, row {number} is a {type(row).__name__}; each sample must be a dict")
        yield f"{name}, row {number}", {"text": row} if isinstance(row, str) else row
