"""What recipe.py checks as it is imported: that the libraries here can do what it asks of them."""

import inspect
import re
import warnings
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def require(sized: Mapping[str, str], oldest: Mapping[str, str], folder: Path) -> None:
    """`sized` has each library's version in the search."""
    others = []
    for name, version in sized.items():
        try:
            here = metadata.version(name)
        except metadata.PackageNotFoundError:
            raise _lacks(f"{name}, which is not installed", folder) from None
        if _release(here) < _release(oldest.get(name, "0")):
            raise _lacks(f"{name} {oldest[name]} or later, and this is {here}", folder)
        if version and _release(here) != _release(version):
            others.append(f"{name} {version} (this is {here})")
    if others:
        warnings.warn(f"This recipe was sized with {', '.join(others)}; its memory may differ.", stacklevel=2)


def require_settings(arguments: Sequence[str], checkpointing: Sequence[str], folder: Path) -> None:
    """The names of TrainingArguments, and the keywords of checkpointing, that the recipe relies on."""
    from transformers import PreTrainedModel, TrainingArguments, __version__

    enable = getattr(
        PreTrainedModel, "activation_checkpointing_enable", PreTrainedModel.gradient_checkpointing_enable
    )
    lacking = {*checkpointing} - {*inspect.signature(enable).parameters}
    lacking |= {*arguments} - {*inspect.signature(TrainingArguments).parameters}
    if lacking:
        raise _lacks(
            f"a newer transformers than {__version__}, which has no {', '.join(sorted(lacking))}", folder
        )


def _lacks(what: str, folder: Path) -> ImportError:
    return ImportError(f"this recipe needs {what}; install the libraries in {folder / 'requirements.txt'}")
