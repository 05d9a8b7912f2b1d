"""Puts a Setup into a user's own files with the fewest changes, or into a new file of a framework."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autofit.configs.data_source import DataSource
from autofit.configs.deepspeed import ACCUM, DeepSpeedFile
from autofit.configs.editing import as_yaml, edited_text, edited_values
from autofit.configs.files import ConfigFile, Files, Keys, sections, value_at
from autofit.configs.framework import Framework
from autofit.configs.read import mapping
from autofit.configs.redaction import without_secrets
from autofit.configs.settings import UserConfig
from autofit.configs.trainer import MARKS
from autofit.configs.values import Settings, is_auto, key_name
from autofit.phrases import shell_path, shell_word
from autofit.ranks import Ranks
from autofit.setup import Setup

AllEdits = dict[ConfigFile, dict[Keys, Any]]


def edits(
    files: Files, original: UserConfig, setup: Setup, job_keys: Mapping[str, Any], world_size: int
) -> AllEdits:
    """What turns the files into this Setup, as far as their framework has keys for it."""

    def written(setup: Setup) -> dict[str, Any]:
        keys = [key for key in setup.training if original.evaluates or "_eval_" not in key]
        training = {key: setup.training[key] for key in keys}
        return files.framework.write(setup.replace(training=training))

    found: AllEdits = defaultdict(dict)
    old = written(original.setup)
    changed = {key: value for key, value in written(setup).items() if value != old.get(key)}
    for key in list(changed):
        changed = dict.fromkeys(files.framework.replaces.get(key, ())) | changed
    if changed.keys() & files.framework.replaces.get(ACCUM, ()) & files.keys.keys():
        changed[ACCUM] = setup.grad_accum  # It followed from the key that is cleared.
    for key, value in {**changed, **job_keys}.items() if files.flat else ():
        _set(files, found, key, value)
    _edit_deepspeed(files, found, original.setup, setup, world_size)
    return dict(found)


def _set(files: Files, found: AllEdits, name: str, value: object) -> None:
    """Where the key is written, or else beside the other TrainingArguments."""
    name, *inner = name.split(".")
    places = list(files.places(name, files.framework.other_names))
    if not places and value is not None:
        every = [(document, *section) for document in files.flat for section in sections(document.values)]
        document, keys, _ = max(every, key=lambda place: len(MARKS & set(map(key_name, place[2]))))
        places = [((*keys, name), document)]
    for keys, document in places:
        found[document][(*keys, *inner)] = value


def _edit_deepspeed(files: Files, found: AllEdits, old: Setup, new: Setup, world_size: int) -> None:
    if files.deepspeed is None and old.deepspeed is not None:
        assert files.launcher is not None  # accelerate makes this config, and its sharding stays.
        stated = files.launcher.values.get("deepspeed_config", {}).get(ACCUM)
        if not (stated is None or is_auto(stated)) and new.grad_accum != old.grad_accum:
            found[files.launcher]["deepspeed_config", ACCUM] = new.grad_accum
    elif files.deepspeed is None or new.deepspeed is None:
        if files.flat and new.deepspeed != old.deepspeed and not old.training.get("fsdp"):
            _set(files, found, "deepspeed", new.deepspeed)
    else:
        document, keys = files.deepspeed
        section = value_at(document.values, keys)
        file = DeepSpeedFile(mapping(section), document.source, Settings())
        changes = file.edits(old, new, Ranks(world_size))
        if changes and isinstance(section, str):
            found[document][keys] = edited_values(mapping(section), changes)
        elif changes:
            found[document] |= {(*keys, *path): value for path, value in changes.items()}


def copies(files: Files, found: AllEdits, names: Mapping[ConfigFile, str], folder: Path) -> dict[str, str]:
    """Each file's text with its edits and without its secrets, by its name in the folder.

    A path to another of them leads to the copy.
    """
    found = {document: dict(found.get(document, {})) for document in names}
    if files.deepspeed and files.deepspeed_named_at and found.get(files.deepspeed[0]):
        document, keys = files.deepspeed_named_at
        found[document][keys] = str(folder.absolute() / names[files.deepspeed[0]])
    texts = {}
    for document, changes in found.items():
        text = edited_text(Path(document.source), document.text, document.values, changes)
        texts[names[document]] = without_secrets(Path(document.source), text)
    return texts


def new_values(framework: Framework, setup: Setup, model: str, seq_len: int) -> dict[str, Any]:
    """The keys of a new file, less those for the data and the output."""
    keys = {framework.model_keys[0]: model, framework.length_keys[0]: seq_len, **framework.write(setup)}
    keys["deepspeed"] = setup.deepspeed
    given = {tuple(key.split(".")): value for key, value in keys.items() if value is not None}
    return edited_values({}, given)


def new_files(
    framework: Framework, values: Mapping[str, Any], fitted_for: str, source: DataSource | None, folder: Path
) -> dict[str, str]:
    """The text of a new config, and of what it needs beside it."""
    data = framework.data_keys(source, folder) | {"output_dir": values.get("output_dir", "trained")}
    recipe = {key: value for key, value in values.items() if key not in data}
    heading = "Your data and folder." if source else "Put your own data and folder here."
    text = f"# Fitted by autofit for {fitted_for}.\n{as_yaml(recipe)}\n# {heading}\n{as_yaml(data)}"
    return {framework.file_name: text} | (framework.data_texts(source) if source else {})


def command(files: Files, folder: str = "", names: Mapping[ConfigFile, str] = {}) -> str:
    """What trains with these files, or with their copies, which have these names in the folder."""

    def path(document: ConfigFile) -> str:
        return f"{folder}/{shell_word(names[document])}" if names else shell_path(str(document.path))

    if files.is_object:
        return "python YOUR_SCRIPT.py"
    alone, launched = files.framework.commands(files.keys)
    start = f"accelerate launch --config_file {path(files.launcher)} {launched}" if files.launcher else alone
    return " ".join([start, *map(path, files.flat[:1])])
