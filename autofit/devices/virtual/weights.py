"""Load and save checkpoints without their weights, which a virtual card neither needs nor has."""

from __future__ import annotations

import copy
import ctypes
import json
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial, wraps
from pathlib import Path
from typing import IO, Any, cast

import torch

from autofit.devices.virtual.values import COPIED_BYTES
from autofit.hooks.upstream import changed, lookup, replace, wrap
from autofit.library_types import ModelConfig

Tensors = dict[str, torch.Tensor]
# The kernel refuses to map a file for writing that is larger than RAM.
SHARD_BYTES = 2**31
_MARK = b"autofit: saved on a virtual GPU, without its weights\n"


def write_blank(tensors: Tensors, filename: str | os.PathLike[str], metadata: object = None) -> None:
    """A safetensors file of zeros, as a sparse file that takes no disk."""
    type_names = {dtype: name for name, dtype in lookup("safetensors.torch:_TYPES").items()}
    header: dict[str, object] = {"__metadata__": metadata or {"format": "pt"}}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        offsets = [end, end + tensor.nbytes]
        header[name] = {
            "dtype": type_names[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": offsets,
        }
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(filename).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def skip_safetensors_data() -> None:
    replace("safetensors.torch:save_file", write_blank)


def load_blank_checkpoints() -> None:
    """from_pretrained runs as it is, but where it would fetch the weights it gets files of zeros."""
    if tuple(map(int, lookup("transformers:__version__").split(".")[:2])) >= (4, 51):
        replace("transformers.modeling_utils:_get_resolved_checkpoint_files", _blank_checkpoint)
    else:
        path = "transformers.modeling_utils:PreTrainedModel.from_pretrained"
        load = lookup(path).__func__
        replace(path, classmethod(wraps(load)(partial(_from_blank_folder, load))))


def _blank_checkpoint(*_: object, **__: object) -> tuple[list[str], dict[str, Any]]:
    caller = sys._getframe(1).f_locals  # Only from_pretrained knows the model's class and its final config.
    if not {"cls", "config", "hf_quantizer"} <= caller.keys():
        raise changed("transformers", "from_pretrained with the variables cls, config and hf_quantizer")
    if type(caller["hf_quantizer"]).__name__.startswith("Bnb"):
        caller["hf_quantizer"].pre_quantized = False  # Blank weights are quantised as they load.
    folder, weight_map = _write_shards(caller["cls"], caller["config"])
    files = [str(folder / name) for name in dict.fromkeys(weight_map.values())]
    return files, {"weight_map": weight_map, "all_checkpoint_keys": list(weight_map)}


def _from_blank_folder(
    load: Callable[..., Any], kind: Any, pretrained_model_name_or_path: Any, *args: object, **kwargs: Any
) -> Any:
    """An older from_pretrained looks for its files itself, so it is given a folder that has them."""
    name, config = pretrained_model_name_or_path, cast(Any, kwargs.get("config"))
    if not hasattr(config, "to_dict"):
        overrides = {key: value for key, value in kwargs.items() if key != "torch_dtype"}
        config = kind.config_class.from_pretrained(config or name, **overrides)
    folder, weight_map = _write_shards(kind, config)
    config.save_pretrained(folder)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    model = load(
        kind, str(folder), *args, **kwargs | {"subfolder": "", "variant": None, "use_safetensors": None}
    )
    model.name_or_path = model.config.name_or_path = str(name)
    return model


def _write_shards(kind: type, config: ModelConfig) -> tuple[Path, dict[str, str]]:
    """A new folder of blank files, and the name of each tensor's file."""
    folder = Path(tempfile.mkdtemp(prefix="blank-", dir=os.environ["AUTOFIT_VIRTUAL_FOLDER"]))
    shards: list[Tensors] = []
    room = 0
    for name, tensor in _stored_tensors(kind, copy.deepcopy(config)).items():
        if tensor.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        room -= tensor.nbytes
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards):
        write_blank(shard, file := folder / f"model-{number:05}.safetensors")
        weight_map |= dict.fromkeys(shard, file.name)
    return folder, weight_map


def _stored_tensors(kind: type, config: ModelConfig) -> Tensors:
    """What save_pretrained would write for this model, on the meta device."""
    dtype = getattr(config, "dtype", None) or getattr(config, "torch_dtype", None) or torch.float32
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    config._attn_implementation = "eager"
    with torch.device("meta"):
        model = kind(config)
    tensors = {
        name: torch.empty(weight.shape, dtype=dtype, device="meta")
        for name, weight in model.named_parameters()
    }
    # From transformers 5 the files' layout may differ from the model's, and loading converts it on the card.
    to_stored_layout = getattr(sys.modules["transformers.modeling_utils"], "revert_weight_conversion", None)
    return dict(to_stored_layout(model, tensors)) if to_stored_layout else tensors


def save_for_absent_ranks() -> None:
    """DeepSpeed resumes only where every rank's files are there. Those that do not run get the first rank's."""

    def save(original: Callable[..., Any], engine: Any, folder: str, *args: object, **kwargs: Any) -> Any:
        result, running = original(engine, folder, *args, **kwargs), os.environ.get("AUTOFIT_VIRTUAL_RANKS")
        if running and engine.global_rank == 0:
            absent = {str(rank) for rank in range(engine.world_size)} - set(running.split(","))
            for file in list(Path(folder).glob("*/*zero_pp_rank_0_*")):
                for rank in absent:
                    link = file.with_name(file.name.replace("pp_rank_0_", f"pp_rank_{rank}_"))
                    with suppress(FileExistsError):
                        link.symlink_to(file.name)
        return result

    wrap("deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint", save)


def skip_pickled_data() -> None:
    """torch.save keeps only the size of a large storage, and torch.load makes an empty one in its place."""
    wrap("torch:save", _save)
    wrap("torch:load", _load)


class _BlankPickler(pickle.Pickler):
    def persistent_id(self, value: object) -> Any:
        if not isinstance(value, torch.storage.TypedStorage):
            return None
        storage = value._untyped_storage
        is_small = storage.nbytes() <= COPIED_BYTES // 16 and storage.device.type != "meta"
        # The virtual card's memory is this process's own.
        data = ctypes.string_at(storage.data_ptr(), storage.nbytes()) if is_small else b""
        return storage._cdata, value.dtype, str(storage.device), storage.nbytes(), data


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], map_location: object) -> None:
        super().__init__(file)
        self.restore = lookup("torch.serialization:_get_restore_location")(map_location)
        self.storages: dict[int, torch.UntypedStorage] = {}

    def persistent_load(self, saved: Any) -> Any:
        key, dtype, device, size_bytes, data = saved
        if key not in self.storages:
            on_host = torch.UntypedStorage(size_bytes)
            ctypes.memmove(on_host.data_ptr(), data, len(data))
            self.storages[key] = self.restore(on_host, device)
        return torch.storage.TypedStorage(wrap_storage=self.storages[key], dtype=dtype, _internal=True)


def _opened(f: Any, mode: str) -> Any:
    return Path(f).open(mode) if isinstance(f, str | os.PathLike) else nullcontext(f)


def _mark() -> bytes:
    return _MARK + os.environ["AUTOFIT_VIRTUAL_FOLDER"].encode() + b"\n"


def _save(save: Callable[..., Any], value: object, f: Any, *args: object, **kwargs: Any) -> Any:
    if isinstance(value, torch.storage.TypedStorage | torch.UntypedStorage):
        # pickle's way with a tensor, as for another rank.
        return save(value, f, *args, **kwargs)
    with _opened(f, "wb") as file:
        file.write(_mark())
        return _BlankPickler(file).dump(value)


def _load(load: Callable[..., Any], f: Any, map_location: object = None, *args: object, **kwargs: Any) -> Any:
    """Only what this run has saved is unpickled freely. Any other file goes through torch's own checks."""
    with _opened(f, "rb") as file:
        start = file.tell()
        if file.read(len(_mark())) == _mark():
            return _Unpickler(file, map_location).load()
        file.seek(start)
    return load(f, map_location, *args, **kwargs)
