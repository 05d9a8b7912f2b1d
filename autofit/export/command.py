"""A command with a loop of its own, as it is to be typed, and the edited copies of the config files that it names."""

from collections.abc import Sequence
from pathlib import Path

from autofit.configs.documents import read_with_text
from autofit.configs.editing import edited_text
from autofit.inject.arguments import changed_command
from autofit.result import FOLDER
from autofit.setup import Setup, Workload


def copy_name(word: str) -> str:
    return f"fitted-{Path(word).name}"


def edited_configs(setup: Setup, command: Sequence[str], folder: Path) -> dict[str, str]:
    """The text of each, by the word that names it. `folder` is where the command starts."""
    texts, named = {}, {word.rpartition("=")[2] for word in command}
    for word in named & setup.files.keys():
        values, text = read_with_text(folder / word, "the command's config")
        edits = {tuple(key.split(".")): value for key, value in setup.files[word].items()}
        texts[word] = edited_text(folder / word, text, values, edits)
    return texts


def write_copies(setup: Setup, command: Sequence[str], scratch: Path) -> dict[str, str]:
    """For one run, from the files as they are now. Returns the path of each copy."""
    copies = {}
    for word, text in edited_configs(setup, command, Path()).items():
        (copy := scratch / copy_name(word)).write_text(text, "utf-8", newline="")
        copies[word] = str(copy)
    return copies


def typed_command(workload: Workload, setup: Setup | None) -> tuple[str, ...]:
    """With its variables in front. FOLDER stands for the export. Empty for any other program than such a command."""
    if setup is None or not setup.script:
        return ()
    copies = {word: f"{FOLDER}/{copy_name(word)}" for word in setup.files}
    own = [word for word in workload.command if word.partition("=")[0] not in setup.env]
    return (*(f"{name}={value}" for name, value in setup.env.items()), *changed_command(own, setup, copies))
