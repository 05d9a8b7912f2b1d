"""Chooses the files of a folder that hold the samples, by the conventions of `datasets`."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from autofit.data.table import Record, listed
from autofit.data.text_files import COMPRESSIONS
from autofit.errors import BadInput

FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "delimited"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".parquet", ".pq", ".parq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
}
# The names of each split, and for evaluation the order in which they are taken.
TRAIN = ("train", "training")
VALIDATION = ("validation", "valid", "dev", "val")
EVALUATION = ("eval", "evaluation")
TEST = ("test", "testing")
# Training evaluates on these unasked. A test split is kept for the end, and often has no labels.
FOR_VALIDATION = (*VALIDATION, *EVALUATION)
HELD_OUT = (*FOR_VALIDATION, *TEST, *TRAIN)
_SPLITS = (TRAIN, VALIDATION, EVALUATION, TEST)

_IMAGE = re.compile(r"\.(png|jpe?g|jfif|bmp|gif|webp|avif|tiff?|ppm|pgm)", re.IGNORECASE)
_AUDIO = (".wav", ".flac", ".ogg", ".opus", ".mp3")
# Written by an operating system, by Excel or by Spark.
_HIDDEN = re.compile(r"(\.|__|~\$).*|_SUCCESS|_(common_)?metadata|thumbs\.db|desktop\.ini", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(
    r"(readme|license|licence|metadata|dataset_infos?|dataset_dict|state|config)(\.\w+)?", re.IGNORECASE
)


def data_suffix(path: Path) -> str:
    """The suffix that tells the format, under that of any compression."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSIONS else suffix


def walk(folder: Path) -> Iterator[Path]:
    """Every file that is not hidden, in the order of their names."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        shown = [name for name in sorted(folders) if not _HIDDEN.fullmatch(name)]
        # A link to a folder above would never end.
        folders[:] = [name for name in shown if not here.is_relative_to((here / name).resolve())]
        yield from (Path(parent, name) for name in sorted(names) if not _HIDDEN.fullmatch(name))


def choose(folder: Path, splits: Sequence[str]) -> tuple[list[Path], list[str]]:
    """The data files of the first of these splits, or the one folder whose subfolders are classes of images.

    With them come the names of what is left out.
    """
    files, has_media = [], False
    for path in walk(folder):
        if _is_image(path) or path.suffix.lower() in _AUDIO:
            has_media = True
        else:
            files.append(path)
    metadata = [path for path in files if path.stem.lower() == "metadata"]
    lists = [path for path in metadata if has_media and data_suffix(path) in FORMATS]
    data = lists or [path for path in files if not _ABOUT_THE_DATA.fullmatch(path.name)]
    tables = [path for path in data if path.parent == folder and data_suffix(path) in FORMATS]
    is_listed = lists or any(_split(path.name) for path in tables)
    if has_media and not is_listed and (root := _class_folders(folder, splits)):
        beside = [] if root == folder else [f"{path.name}/" for path in _subfolders(folder) if path != root]
        classless = [path.name for path in _entries(root) if _is_image(path)]
        return [root], [*beside, *(_name(path, folder) for path in data), *classless]
    chosen = _of_one_format(_of_split(data or metadata, folder, splits))
    if not chosen:
        raise BadInput(
            f"{folder} holds no data; it needs data files, a saved dataset, a folder of images for each "
            "class, or a metadata.csv that lists images or audio under file_name"
        )
    taken = set(chosen)
    is_saved = (chosen[0].parent / "state.json").is_file()
    others = [path for path in files if path not in taken and not (is_saved and path.suffix == ".json")]
    return chosen, [_name(path, folder) for path in others if path.stem.lower() != "readme"]


def validation(folder: Path, training: Sequence[Path], left_out: Sequence[str]) -> list[str]:
    """Of the names that training leaves out, those that are its validation split."""
    named = [name for name in left_out if _split(name) in (VALIDATION, EVALUATION)]
    if not named:
        return []
    # A script or a note may have such a word in its name too.
    paths, _ = choose(folder, HELD_OUT)
    kinds = {FORMATS.get(data_suffix(path)) for path in (paths[0], training[0])}
    if (len(kinds) > 1 and kinds & {None, "text"}) or set(paths) & set(training):
        return []
    return [name for name in named if _split(name) == _split(_name(paths[0], folder))]


def chosen_split(names: Sequence[str], splits: Sequence[str]) -> str | None:
    """The first of the splits that is among the names, or else the only name."""
    return next((split for split in splits if split in names), names[0] if len(names) == 1 else None)


def image_records(folder: Path) -> Iterator[Record]:
    for class_folder in _subfolders(folder):
        for path in filter(_is_image, walk(class_folder)):
            yield str(path), {"image": str(path.relative_to(folder)), "label": class_folder.name}


def _is_image(path: Path) -> bool:
    return bool(_IMAGE.fullmatch(path.suffix))


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not _HIDDEN.fullmatch(path.name))


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _class_folders(folder: Path, splits: Sequence[str]) -> Path | None:
    by_name = {path.name.lower(): path for path in _subfolders(folder)}
    # A folder named `train` with no subfolders is a class of vehicles.
    for root in (*(by_name[name] for name in splits if name in by_name), folder):
        if sum(any(map(_is_image, walk(path))) for path in _subfolders(root)) > 1:
            return root
    return None


def _split(name: str) -> tuple[str, ...]:
    """The names of the split that a word of this path names. A folder's word comes before its file's."""
    words = re.findall(r"[^\W\d_]+", name.lower())
    return next((split for word in words for split in _SPLITS if word in split), ())


def _of_split(files: list[Path], folder: Path, splits: Sequence[str]) -> list[Path]:
    names, by_split = [_name(path, folder) for path in files], defaultdict(list)
    for name, path in zip(names, files, strict=True):
        by_split[_split(name)].append(path)
    has_held_out = bool(by_split.keys() - {TRAIN, ()})
    # Alone among other files, training_notes.txt is one more text and not a split.
    is_plain = re.compile(r"(.*/)?train(ing)?([-_. \d]|of)*(/.*|(\.\w+)+)", re.IGNORECASE).fullmatch
    if not has_held_out and not any(map(is_plain, names)):
        return files
    for name in splits:
        if _split(name) in by_split:
            return by_split[_split(name)]
    if () not in by_split and len(by_split) > 1:
        raise BadInput(f"{folder} has no train split, only {listed(names)}; give one of them")
    return by_split.get(()) or files


def _of_one_format(files: list[Path]) -> list[Path]:
    """The files of the format that holds the most. Plain texts of any suffix are one corpus."""
    by_format = defaultdict(list)
    for path in files:
        suffix = data_suffix(path)
        by_format[".txt" if FORMATS.get(suffix) == "text" else suffix].append(path)
    known = [group for suffix, group in by_format.items() if suffix in FORMATS] or list(by_format.values())
    return max(known, key=lambda group: sum(path.stat().st_size for path in group), default=[])
