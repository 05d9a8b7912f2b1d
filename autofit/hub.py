"""Load a model of the Hub from the local cache, so that a Hub which does not answer holds nothing up.

Given a Hub id, transformers and PEFT ask the Hub about it with no time limit, even where all its files are cached.
Given a folder they do not. This module needs no other part of autofit.
"""

import json
import re
import time
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

COMMIT = re.compile(r"[0-9a-f]{40}")
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
# A tokenizer or a processor has at least one of these.
PROCESSOR_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "tokenizer.model",
)
# Configs, chat templates, a model's own code, and the endings of every VOCAB_FILES_NAMES in transformers.
_SMALL_FILE = re.compile(
    r"(additional_chat_templates/)?[^/]+\.(json|jinja|py|txt|model|spm|codes|tokenizer|tiktoken)(\.v\d\w*)?"
)
# Chosen: how long the Hub gets to answer where the cache can stand in for it, and where it cannot.
_SHORT_WAIT_S, _LONG_WAIT_S = 3, 20
# Chosen: a search starts many processes within this time, and only the first waits for a silent Hub.
_SILENCE_S = 300


def snapshot(model: str, revision: str | None = None, *, weights: bool = False) -> str:
    """What to give from_pretrained: the model's folder, or its Hub id if what is needed has yet to be downloaded."""
    from huggingface_hub.errors import HfHubHTTPError

    if Path(model).exists():
        return str(Path(model).parent) if Path(model).is_file() else model
    folder = cached_folder(model, revision)
    has_processor = any((folder / name).is_file() for name in PROCESSOR_FILES)
    try:
        if not (COMMIT.fullmatch(revision or "") and _has_small_files(folder)):
            folder = _download_small_files(model, revision, has_processor or has_weights(folder))
    except HfHubHTTPError:  # from_pretrained says why, or gets by without the list of files.
        if not (weights or has_processor):
            return model
    except Exception:  # Each release of the Hub's client has its own errors for no connection.
        if not folder.is_dir():
            raise
    return str(folder) if has_weights(folder) or not weights else model


def cached_folder(model: str, revision: str | None = None) -> Path:
    """Where the cache keeps this commit, or the one that it last saw on `main`. It may not exist."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    commit = revision or "main"
    with suppress(OSError):
        commit = (repository / "refs" / commit).read_text().strip()
    return repository / "snapshots" / commit


def has_weights(folder: Path) -> bool:
    """A model's, with every shard, or an adapter's."""
    names = ADAPTER_WEIGHTS if (folder / ADAPTER_CONFIG).is_file() else WEIGHT_FILES
    for file in (folder / name for name in names if (folder / name).is_file()):
        shards = json.loads(file.read_bytes())["weight_map"].values() if file.suffix == ".json" else ()
        return all((folder / shard).is_file() for shard in set(shards))
    return False


def is_known_to_lack(folder: Path, name: str) -> bool:
    """Whether the commit of this cached folder has no such file."""
    return bool(_SMALL_FILE.fullmatch(name)) and _has_small_files(folder) and not (folder / name).exists()


def ask_hub(model: str, revision: str | None, is_cached: bool) -> Any:
    """The Hub's `ModelInfo`. It raises if that does not come in time."""
    from huggingface_hub import HfApi, constants

    mark, started = _note_file("silent-" + re.sub(r"\W+", "-", constants.ENDPOINT)), time.time()
    # With nothing to stand in for it, only the next question of the same command is spared.
    if mark.exists() and 0 <= started - mark.stat().st_mtime < (_SILENCE_S if is_cached else _SHORT_WAIT_S):
        raise TimeoutError("it did not answer a moment ago")
    try:
        return HfApi().model_info(
            model, revision=revision, timeout=_SHORT_WAIT_S if is_cached else _LONG_WAIT_S
        )
    except Exception:
        if time.time() - started >= _SHORT_WAIT_S:
            _write_note(mark, "")
        raise


def _download_small_files(model: str, revision: str | None, is_cached: bool) -> Path:
    from huggingface_hub import hf_hub_download

    info = ask_hub(model, revision, is_cached)
    folder = cached_folder(model, info.sha)
    names = [file.rfilename for file in info.siblings if _SMALL_FILE.fullmatch(file.rfilename)]
    for name in names:
        if not (folder / name).is_file():
            hf_hub_download(model, name, revision=revision)
    _write_note(_note_file(f"files-{folder.name}"), json.dumps(names))
    return folder


def _has_small_files(folder: Path) -> bool:
    """The cache alone cannot tell a file that the commit lacks from one that was never downloaded."""
    with suppress(OSError, ValueError):
        names = json.loads(_note_file(f"files-{folder.name}").read_bytes())
        return all((folder / name).is_file() for name in names)
    return False


def _note_file(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "autofit", "hub", "notes", name)


def _write_note(file: Path, text: str) -> None:
    with suppress(OSError):  # A cache that cannot be written costs only a short wait.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


def restore_hub_id(loaded: Any, model: str, revision: str | None = None) -> None:
    """Have what is saved of a loaded model name its Hub id and not the cache, and saving it need no Hub."""
    if Path(model).exists():
        return
    config, folder = loaded.config, cached_folder(model, revision)
    loaded.name_or_path = config.name_or_path = model
    loaded.hub_revision = revision  # For its adapter's config.
    if not (find_spec("peft") and (folder / "config.json").is_file()):
        return
    # At every save PEFT fetches the base model's config, to learn whether the vocabulary was resized.
    saving: Any = import_module("peft.utils.save_and_load")
    ask_peft = saving.check_file_exists_on_hf_hub

    def is_worth_fetching(repository: str, *args: Any, **keywords: Any) -> Any:
        if repository == model:
            stored = type(config).from_pretrained(folder)
            if getattr(config, "vocab_size", None) == getattr(stored, "vocab_size", None):
                return False
        return ask_peft(repository, *args, **keywords)

    saving.check_file_exists_on_hf_hub = is_worth_fetching
