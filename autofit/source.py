"""Find a model's config and weights, here or on the Hub, without importing torch."""

import errno
import json
import os
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autofit.configs.documents import read_document
from autofit.errors import BadInput, first_line
from autofit.hub import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    COMMIT,
    PROCESSOR_FILES,
    WEIGHT_FILES,
    ask_hub,
    cached_folder,
    has_weights,
    is_known_to_lack,
)

# Unlike Path.exists, it is False for a name that is too long for a path, or is no path at all.
exists = os.path.exists
# Where transformers keeps further chat templates, and sentence-transformers its modules.
_TOKENIZER_PLACES = ("*", "additional_chat_templates/*", "[0-9]*_*/*")
_STARTS = {".py": "python ", ".sh": "bash ", ".ipynb": ""}
_OWN_COMMAND = "put your command after --, as in `autofit -- python train.py`"


@dataclass(frozen=True)
class Source:
    # A Hub id or an absolute path.
    name: str
    config: dict[str, Any]
    has_weights: bool
    # Changes when a local model's files do.
    stamp: str = ""
    # The commit of a Hub model.
    revision: str | None = None
    # A LoRA adapter to go on from, as a Hub id or an absolute path.
    adapter: str | None = None

    def with_tokenizer(self, name: str | None) -> "Source":
        """Its stamp also changes with the files of this tokenizer, which takes the place of its own."""
        return replace(self, stamp=f"{self.stamp};{_folder_stamp(name)}") if name else self


def locate_tokenizer(tokenizer: str) -> tuple[str, str | None]:
    """Its absolute folder, or its Hub id and commit."""
    path = Path(tokenizer).expanduser().absolute()
    step = "give a Hub id, or the folder that a tokenizer was saved in"
    if not tokenizer.strip() or (_is_meant_as_path(tokenizer) and not exists(path)):
        raise BadInput(f"--tokenizer {tokenizer!r} is no file or folder; {step}")
    if exists(path):
        if not any(optional_file(tokenizer, name) for name in PROCESSOR_FILES):
            raise BadInput(f"--tokenizer {tokenizer} has no {PROCESSOR_FILES[0]}; {step}")
        return str(path.parent if path.is_file() else path), None
    from huggingface_hub import errors

    folder = cached_folder(tokenizer)
    for name in sorted(PROCESSOR_FILES, key=lambda name: not exists(folder / name)):
        try:
            return tokenizer, _commit_of(_download(tokenizer, name, None))
        except Exception as error:  # The Hub client, the network and the disk raise their own kinds.
            if not (_is_not_on_the_hub(error) or isinstance(error, errors.HFValidationError)):
                raise BadInput(
                    f"--tokenizer {tokenizer} is not in the local cache, and {_cause(tokenizer, error)}"
                ) from None
    raise BadInput(
        f"--tokenizer {tokenizer} is no folder here, and the Hub has no tokenizer of that name; "
        "check the spelling, or run `hf auth login` if it is private"
    )


def _is_meant_as_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or Path(name).suffix == ".json" or name.count("/") > 1


def _commit_of(file: Path) -> str | None:
    """The cache keeps a commit's files in a folder of its name."""
    return file.parent.name if COMMIT.fullmatch(file.parent.name) else None


def locate(model: str, revision: str | None = None, adapter: str | None = None) -> Source:
    """An adapter that is given as the model stands for its base model too."""
    try:
        source = _locate(model, revision)
        # transformers writes a config beside an adapter that was added to a model without PEFT's wrapper.
        is_adapter = not source.has_weights and (Path(source.name) / ADAPTER_CONFIG).is_file()
    except BadInput:
        if not (is_adapter := _is_adapter(model)):
            raise
    if is_adapter:
        if adapter:
            raise BadInput(f"{model} is an adapter already; give its base model, or leave out --adapter")
        adapter, values = model, adapter_files(model)[0]
        try:
            source = _locate(str(values.get("base_model_name_or_path") or ""), values.get("revision"))
        except BadInput as error:
            raise BadInput(
                f"the base model of the adapter {model} is missing: {error}. Name it, as in `autofit BASE --adapter {shlex.quote(model)}`"
            ) from None
    if not adapter:
        return source
    values, weights = adapter_files(adapter)
    name = str(weights.parent) if exists(Path(adapter).expanduser()) else adapter
    return replace(source, adapter=name, stamp=f"{source.stamp};{file_stamp(weights)};{json.dumps(values)}")


def _is_adapter(model: str) -> bool:
    path = Path(model).expanduser()
    if exists(path):
        return path.name == ADAPTER_CONFIG or (path / ADAPTER_CONFIG).is_file()
    return optional_file(model, ADAPTER_CONFIG) is not None


def adapter_files(adapter: str) -> tuple[dict[str, Any], Path]:
    """A LoRA adapter's config, and the file of its weights."""
    if (file := optional_file(adapter, ADAPTER_CONFIG)) is None:
        raise BadInput(f"{adapter} has no {ADAPTER_CONFIG}; give the folder that PEFT saved the adapter in")
    values = read_document(file, "adapter config")
    if (kind := str(values.setdefault("peft_type", "LORA")).upper()) != "LORA":
        raise BadInput(f"{adapter} is a {kind} adapter, and only LoRA can be trained further")
    weights = next(filter(None, (optional_file(adapter, name) for name in ADAPTER_WEIGHTS)), None)
    if weights is None:
        raise BadInput(f"{adapter} has no {ADAPTER_WEIGHTS[0]}; copy the whole of the adapter's folder")
    return values, weights


def optional_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """A file of a model's folder or of its repository on the Hub. None where it is not to be had."""
    path = Path(model).expanduser().absolute()
    if exists(path):
        file = (path.parent if path.is_file() else path) / name
        return file if file.is_file() else None
    from huggingface_hub import try_to_load_from_cache

    try:
        if revision and is_known_to_lack(cached_folder(model, revision), name):
            return None
        # For a commit, the cache also remembers the files that it does not have.
        if revision and (cached := try_to_load_from_cache(model, name, revision=revision)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        return _download(model, name, revision)
    except Exception:  # The Hub client, the network and the disk raise their own kinds.
        return None


def _locate(model: str, revision: str | None) -> Source:
    path = Path(model).expanduser()
    if not model.strip():
        raise BadInput("the model's name is empty; give a Hub id, a folder or a config.json")
    if (start := _STARTS.get(path.suffix)) is not None and not path.is_dir():
        raise BadInput(
            f"{model} is a program, which goes after --, as in `autofit -- {start}{shlex.quote(model)}`"
        )
    if "out of memory" in model.lower():
        raise BadInput(f"that is an error's message. To fit the training that printed it, {_OWN_COMMAND}")
    if not exists(path):
        if _is_meant_as_path(model):
            raise BadInput(f"there is no file or folder {model}")
        file = _hub_config(model, revision)
        return Source(model, _read_config(file), has_weights=True, revision=_commit_of(file))
    path = path.absolute()
    if path.name in ("config.json", ADAPTER_CONFIG):
        path = path.parent
    if path.is_file():
        return Source(str(path), _read_config(path), has_weights=False)
    if not (path / "config.json").is_file():
        raise BadInput(
            f"{model} has no config.json; give the folder of a whole transformers model. For any other, {_OWN_COMMAND}"
        )
    files = [file for file in sorted(path.iterdir()) if file.name in WEIGHT_FILES or file.suffix == ".py"]
    is_whole = any(file.name in WEIGHT_FILES for file in files)
    return Source(str(path), _read_config(path / "config.json"), is_whole, file_stamp(*files))


def file_stamp(*paths: Path) -> str:
    """The time of change also tells a file that was replaced with its old time kept, as by `cp -p`."""
    stats = {path: path.stat() for path in paths}
    return ";".join(
        f"{path}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}" for path, stat in stats.items()
    )


def require_weights(model: str, revision: str | None = None) -> None:
    """Refuse to train a model whose weights are not to be had now, whatever the search found."""
    path = Path(model)
    step = "give a folder that has them, as in autofit.load(EXPORT, FOLDER)"
    if path.is_absolute() and not exists(path):
        raise BadInput(f"there is no model at {model}; copy it there, or {step}")
    # The weights beside a config file of another name are another model's.
    is_bare_config = path.name != "config.json" and path.is_file()
    if exists(path) and (is_bare_config or not any(optional_file(model, name) for name in WEIGHT_FILES)):
        where = "put them in a folder with this file as its config.json" if is_bare_config else "copy them in"
        raise BadInput(
            f"{model} has no weights ({WEIGHT_FILES[0]}), so training would start from random ones; {where}, or {step}"
        )
    fetch_weights(model, revision, step)


def fetch_weights(
    model: str,
    revision: str | None = None,
    step: str = "pass --random-weights to run trials without them, or --predict to run none",
) -> None:
    """Download a Hub model's weights now, so that no trial's time limit has to cover it."""
    if exists(Path(model)) or has_weights(cached_folder(model, revision)):
        return
    from huggingface_hub import hf_hub_download

    cause = f"the Hub has none of {', '.join(WEIGHT_FILES)} for it"
    for name in WEIGHT_FILES:
        try:
            path = _download(model, name, revision)
            if name.endswith(".index.json"):
                for shard in sorted(set(json.loads(path.read_text("utf-8"))["weight_map"].values())):
                    name = shard
                    hf_hub_download(model, shard, revision=revision)
            return
        except Exception as error:  # The Hub client, the network and the disk raise their own kinds.
            if name not in WEIGHT_FILES or _root_and_status(error)[1] != 404:
                cause = _cause(model, error)
                break
    raise BadInput(f"the weights of {model} could not be downloaded: {cause}. Or {step}")


def _download(model: str, name: str, revision: str | None) -> Path:
    """The cache stands in for a Hub that does not answer, and a commit's cached file needs no Hub at all."""
    from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(model, name, revision=revision)
    if revision and isinstance(cached, str):
        return Path(cached)
    try:  # The calls below would wait for ever.
        ask_hub(model, revision, cached is not None or has_weights(cached_folder(model, revision)))
    except Exception as error:
        if isinstance(cached, str):
            return Path(cached)
        if not isinstance(error, errors.HfHubHTTPError):
            raise
    # The commit that `main` is at, as transformers asks for it. On any failure the download says why.
    with suppress(Exception):
        revision = revision or HfApi().resolve_revision(model, local_files_only=constants.HF_HUB_OFFLINE)
    return Path(hf_hub_download(model, name, revision=revision))


def _read_config(path: Path) -> dict[str, Any]:
    config = read_document(path, "model config")
    if "model_type" not in config:
        raise BadInput(
            f"{path} has no model_type, so it is not the config of a transformers model. For any other, {_OWN_COMMAND}"
        )
    return config


def _hub_config(model: str, revision: str | None) -> Path:
    from huggingface_hub import errors

    try:
        return _download(model, "config.json", revision)
    except errors.HFValidationError:
        raise BadInput(f"{model!r} is neither a path that exists nor a Hub id such as gpt2-large") from None
    except Exception as error:  # The Hub client, the network and the disk raise their own kinds.
        if _is_not_on_the_hub(error):
            raise BadInput(
                f"{model} is no folder here, and the Hub has no config.json for it; "
                "check the spelling, or run `hf auth login` if it is private. "
                f"For a model that is not from transformers, {_OWN_COMMAND}"
            ) from None
        raise BadInput(
            f"{model} is not in the local cache, and {_cause(model, error)}, or give a folder that holds its config.json"
        ) from None


def _is_not_on_the_hub(error: BaseException) -> bool:
    from huggingface_hub import errors

    root, status = _root_and_status(error)
    return status in (401, 403, 404) and not isinstance(root, errors.GatedRepoError)


def _root_and_status(error: BaseException) -> tuple[BaseException, int | None]:
    """The error behind a miss in the cache, and its HTTP status unless that is for a missing commit."""
    from huggingface_hub import errors

    root = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
    if isinstance(root, errors.HfHubHTTPError) and not isinstance(root, errors.RevisionNotFoundError):
        return root, root.response.status_code
    return root, None


def _cause(model: str, error: BaseException) -> str:
    """Why a download failed, and the next step."""
    from huggingface_hub import constants, errors

    root, status = _root_and_status(error)
    if isinstance(root, errors.GatedRepoError):
        return f"it is gated; accept its terms at https://huggingface.co/{model}, then run `hf auth login`"
    if isinstance(root, errors.RevisionNotFoundError):
        return "the Hub no longer has the commit that the export names; search again"
    if status == 429:
        return "the Hub limits the rate of your requests (429); wait a few minutes, or run `hf auth login` for a higher limit"
    if status in (401, 403):
        return f"the Hub refuses access ({status}); run `hf auth login` with a token that may read it"
    if status is not None:
        return f"the Hub answered with an error ({status}); try again later"
    if isinstance(root, OSError) and root.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return f"{constants.HF_HUB_CACHE} cannot be written ({root.strerror}); point HF_HOME to another disk"
    if constants.HF_HUB_OFFLINE:
        return "the Hub cannot be reached while HF_HUB_OFFLINE is set; unset it"
    return f"the Hub cannot be reached, or the connection dropped ({first_line(root)}); connect and try again"


def folders_stamp(source: Source) -> str:
    """Changes with any file of the model's or the adapter's folder, since a tokenizer may read any of them."""
    return ";".join(map(_folder_stamp, filter(None, (source.name, source.adapter))))


def _folder_stamp(name: str) -> str:
    if not ((path := Path(name)).is_absolute() and exists(path)):
        return ""
    folder, stamps = path.parent if path.is_file() else path, []
    for file in sorted(file for pattern in _TOKENIZER_PLACES for file in folder.glob(pattern)):
        with suppress(OSError):  # A link may lead nowhere.
            if file.is_file():
                stamps.append(file_stamp(file))
    return ";".join(stamps)
