"""Find a model's config and weights, here or on the Hub, without importing torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofit.errors import AutofitError, BadInput, first_line
from autofit.formats.documents import read_document

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Source:
    # A Hub id or an absolute path.
    name: str
    config: dict[str, Any]
    has_weights: bool
    # Changes when a local model's files do.
    stamp: str = ""


def locate(model: str) -> Source:
    path = Path(model).expanduser()
    if not model.strip():
        raise BadInput("the model's name is empty; give a Hub id, a folder or a config.json")
    if not exists(path):
        if model.startswith((".", "/", "~")) or path.suffix == ".json" or model.count("/") > 1:
            raise BadInput(f"there is no file or folder {model}")
        with _hub_errors(model, "config.json"):
            return Source(model, _read_config(_download(model, "config.json")), has_weights=True)
    path = path.absolute()
    if path.name == "config.json":
        path = path.parent
    if path.is_file():
        return Source(str(path), _read_config(path), has_weights=False)
    if not (path / "config.json").is_file():
        raise BadInput(f"{model} has no config.json; give the folder of a whole transformers model")
    files = [file for file in sorted(path.iterdir()) if file.name in _WEIGHT_FILES or file.suffix == ".py"]
    has_weights = any(file.name in _WEIGHT_FILES for file in files)
    return Source(str(path), _read_config(path / "config.json"), has_weights, file_stamp(*files))


def file_stamp(*paths: Path) -> str:
    return ";".join(f"{path.name}:{path.stat().st_size}:{path.stat().st_mtime_ns}" for path in paths)


def fetch_weights(model: str) -> None:
    """Download a Hub model's weights now, so that no trial's time limit has to cover it."""
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    if exists(Path(model)):
        return
    for name in _WEIGHT_FILES:
        try:
            path = _download(model, name)
        except (EntryNotFoundError, HfHubHTTPError):
            continue
        if name.endswith(".index.json"):
            for shard in sorted(set(json.loads(path.read_text())["weight_map"].values())):
                with _hub_errors(model, shard):
                    _download(model, shard)
        return
    raise BadInput(
        f"the weights of {model} could not be downloaded; "
        "pass --random-weights to run trials without them, or --predict to run none"
    )


def exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):  # Too long for a path, or not a path at all.
        return False


def _download(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name, revision=_revision(model)))


def _revision(model: str) -> str | None:
    """The commit that `main` is at, as transformers asks for it. On any failure the download says why."""
    from huggingface_hub import HfApi, constants

    try:
        return HfApi().resolve_revision(model, local_files_only=constants.HF_HUB_OFFLINE)
    except Exception:
        return None


def _read_config(path: Path) -> dict[str, Any]:
    config = read_document(path, "model config")
    if "model_type" not in config:
        raise BadInput(f"{path} has no model_type, so it is not the config of a transformers model")
    return config


@contextmanager
def _hub_errors(model: str, name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except AutofitError:
        raise
    except errors.HFValidationError:
        raise BadInput(f"{model!r} is neither a path that exists nor a Hub id such as gpt2-large") from None
    except Exception as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.GatedRepoError):
            raise BadInput(
                f"{model} is gated: accept its terms at https://huggingface.co/{model}, then run `hf auth login`"
            ) from None
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            raise BadInput(
                f"{model} is no folder here, and the Hub has no {name} for it; "
                "check the spelling, or run `hf auth login` if it is private"
            ) from None
        raise BadInput(
            f"{model} is not in the local cache, and the Hub cannot be reached ({first_line(cause or error)}); "
            "connect, or give a folder that holds its config.json"
        ) from None
