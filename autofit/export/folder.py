"""Write and read an export. Files that autofit did not write are never touched."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from autofit.data.limits import TOO_DEEP, nests_too_deeply
from autofit.errors import BadInput
from autofit.export.migration import migrated
from autofit.export.trust import check_trusted
from autofit.formats.documents import read_document
from autofit.result import SCHEMA, SearchResult
from autofit.setup import COMMAND_TASK

RESULT, ARGUMENTS, DEEPSPEED, PEFT = "result.json", "training_args.json", "ds_config.json", "peft_config.json"
SCRIPT, REPORT, ACCELERATE = "train.py", "report.html", "accelerate_config.yaml"
EXPORT_FILES = (RESULT, ARGUMENTS, DEEPSPEED, PEFT, SCRIPT, REPORT, ACCELERATE)
SWEEP_FILES = ("sweep.json", "sweep.csv", "sweep.png")
# The checksums of the files that autofit wrote here.
MANIFEST = ".autofit.json"
_STAGING = ".autofit-"


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"


def recipe_files(result: SearchResult) -> dict[str, str]:
    """Every file of an export but the report."""
    texts = {RESULT: as_json(result.to_dict())}
    setup, budget = result.setup, result.budget
    if setup is None:
        return texts
    # DeepSpeed's config is inline, since a path would be looked up in the working directory.
    inline = {} if setup.deepspeed is None else {"deepspeed": setup.deepspeed}
    is_theirs = result.workload.task == COMMAND_TASK  # Then the files hold only what changes.
    texts[ARGUMENTS] = as_json(
        {**({} if is_theirs else {"output_dir": "trained"}), **setup.training, **inline}
    )
    if not is_theirs:
        texts[SCRIPT] = files("autofit.export").joinpath("train.py.template").read_text("utf-8")
    texts |= {
        name: as_json(config) for name, config in ((DEEPSPEED, setup.deepspeed), (PEFT, setup.peft)) if config
    }
    if budget.world_size > 1 and not is_theirs:
        launch = {
            "compute_environment": "LOCAL_MACHINE",
            "distributed_type": "MULTI_GPU" if budget.on_gpu else "MULTI_CPU",
            "num_machines": budget.nodes,
            "num_processes": budget.world_size,
        }
        texts[ACCELERATE] = "".join(f"{key}: {value}\n" for key, value in launch.items())
    return texts


def check_writable(folder: Path, names: tuple[str, ...]) -> None:
    """Refuse now what would fail, or would destroy something, after the search."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
        written = _manifest(folder)
        foreign = [name for name in names if os.path.lexists(folder / name) and name not in written]
    except (OSError, ValueError) as error:
        raise BadInput(
            f"--out {folder} cannot be written: {getattr(error, 'strerror', None) or error}"
        ) from None
    if foreign:
        raise BadInput(
            f"--out {folder} already holds {', '.join(foreign)}, which autofit did not write; choose another folder"
        )


def write_files(folder: Path, contents: Mapping[str, str | bytes], names: tuple[str, ...]) -> list[str]:
    """Replace autofit's files among `names` with `contents`. Returns a note for each edited one set aside.

    The first name is removed first and written last, so a folder that has it is complete.
    """
    from filelock import FileLock

    from autofit.cache import cache_folder

    data = {name: text.encode() if isinstance(text, str) else text for name, text in contents.items()}
    notes = []
    with FileLock(cache_folder("locks") / _checksum(os.fsencode(folder.resolve()))):
        check_writable(folder, names)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _remove_staging(folder)
            with tempfile.TemporaryDirectory(dir=folder, prefix=_STAGING) as temporary:
                staging, before = Path(temporary), _manifest(folder)
                after = {name: [_checksum(content)] for name, content in data.items()}
                both = {name: [*before.get(name, ()), *after.get(name, ())] for name in before | after}
                others = {name: sums for name, sums in before.items() if name not in names}
                staged = {**data, "during": as_json(both).encode(), "after": as_json(others | after).encode()}
                for name, content in staged.items():
                    (staging / name).write_bytes(content)
                (staging / "during").replace(folder / MANIFEST)
                for name in names:
                    notes += _remove(folder / name, before.get(name, []))
                for name in sorted(data, key=lambda name: name == names[0]):
                    (staging / name).replace(folder / name)
                (staging / "after").replace(folder / MANIFEST)
        except OSError as error:
            raise BadInput(f"--out {folder} cannot be written: {error.strerror}") from None
    return notes


def _remove_staging(folder: Path) -> None:
    """What an export that was killed left behind. Any other folder of such a name is the user's."""
    staged = {*EXPORT_FILES, *SWEEP_FILES, "during", "after"}
    for path in folder.glob(f"{_STAGING}*"):
        if path.is_dir() and not path.is_symlink():
            # A framework's config is staged too, under any name, but only after result.json.
            names = {file.name for file in path.iterdir()}
            if names <= staged or (RESULT in names and all(map(Path.is_file, path.iterdir()))):
                shutil.rmtree(path, ignore_errors=True)


def _remove(path: Path, checksums: list[str]) -> list[str]:
    if not path.exists():
        return []
    if path.is_file() and _checksum(path.read_bytes()) in checksums:
        path.unlink()
        return []
    kept = next(
        other for number in count(1) if not (other := path.with_name(f"{path.name}.edited-{number}")).exists()
    )
    path.rename(kept)
    return [f"Your edited {path.name} is kept as {kept}."]


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _manifest(folder: Path) -> dict[str, list[str]]:
    with suppress(OSError, ValueError, AttributeError, TypeError, RecursionError):
        return {name: list(sums) for name, sums in json.loads((folder / MANIFEST).read_bytes()).items()}
    return {}


def holds_recipe(folder: Path) -> bool:
    return (folder / ARGUMENTS).exists() and ARGUMENTS in _manifest(folder)


def read_export(folder: Path) -> SearchResult:
    """The stored result, with the Setup that the config files now describe, so that edits count."""
    if not (folder / RESULT).is_file():
        raise BadInput(f"{folder} is not an export: it has no {RESULT}")
    try:
        stored = dict(json.loads((folder / RESULT).read_bytes()))
        if nests_too_deeply(stored):
            raise RecursionError
    except RecursionError:
        raise BadInput(f"{folder / RESULT}: {TOO_DEEP}") from None
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"{folder / RESULT} cannot be read: {error}") from None
    if not isinstance(schema := stored.get("schema"), int) or schema > SCHEMA:
        raise BadInput(
            f"{folder / RESULT} has schema {schema}, and this autofit reads up to {SCHEMA}; upgrade it"
        )
    try:
        result = SearchResult.model_validate(migrated(stored))
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadInput(
            f"{folder / RESULT} is damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        ) from None
    # Only whoever opens the export can allow the model's own code.
    result, setup = result.replace(workload=result.workload.replace(trust_remote_code=False)), result.setup
    if setup is None:
        return result
    training = read_document(folder / ARGUMENTS, "the export")
    deepspeed = training.pop("deepspeed", None)
    if isinstance(deepspeed, str):
        deepspeed = read_document(folder / deepspeed, "the export")
    elif deepspeed is not None and deepspeed == setup.deepspeed:
        deepspeed = read_document(folder / DEEPSPEED, "the export")
    peft = read_document(folder / PEFT, "the export") if setup.peft or (folder / PEFT).exists() else None
    result = result.replace(setup=setup.replace(training=training, deepspeed=deepspeed, peft=peft))
    check_trusted(result, folder)
    return result
