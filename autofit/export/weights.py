"""Turn what a run has saved into a model to ship: in its base model's type, and ready to generate."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from autofit.library_types import Model
from autofit.models.config import load_config
from autofit.setup import Workload
from autofit.source import optional_file

# By their names in a safetensors file.
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
# Rounding holds several copies of what it works on, so it takes this many numbers at a time.
_CHUNK = 2**18


def stored_dtype(workload: Workload) -> torch.dtype:
    """The type in which from_pretrained loads the base model: its config's, or else that of its weights."""
    if (dtype := load_config(workload).dtype) in _FLOATS.values():
        return dtype  # type: ignore[no-any-return]
    from transformers.modeling_utils import get_state_dict_dtype, load_state_dict

    index = optional_file(workload.model, _INDEX, workload.revision)
    names = (
        [min(json.loads(index.read_bytes())["weight_map"].values())]
        if index
        else [_WEIGHTS, "pytorch_model.bin"]
    )
    file = next(
        filter(None, (optional_file(workload.model, name, workload.revision) for name in names)), None
    )
    return get_state_dict_dtype(load_state_dict(str(file), "meta")) if file else torch.float32


def rounded(values: torch.Tensor, dtype: torch.dtype, generator: torch.Generator | None) -> torch.Tensor:
    """With a generator, a value goes to either neighbour, the more likely to the nearer.

    A fine-tuning moves most weights by less than half a step of bf16, so the nearest value is often the base model's.
    Rounding at random keeps every change on average (Gupta et al., 2015, arXiv:1502.02551).
    """
    result = values.to(dtype).contiguous()
    if generator is None or torch.finfo(dtype).eps <= torch.finfo(values.dtype).eps:
        return result
    for exact, near in zip(values.reshape(-1).split(_CHUNK), result.view(-1).split(_CHUNK), strict=True):
        error = exact.float() - near.float()
        far = torch.nextafter(near, torch.full_like(near, torch.inf).copysign(error).to(dtype))
        draw = torch.rand(len(near), generator=generator).to(near.device)
        near.copy_(torch.where(draw < error / (far.float() - near.float()), far, near))
    return result


def stays_in_fp32(model: Model, name: str) -> bool:
    """Whether the model loads this weight in fp32 at any dtype."""
    return any(re.search(part, name) for part in getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def convert_files(folder: Path, model: Model, dtype: torch.dtype, generator: torch.Generator | None) -> None:
    """Give the saved weights of this model another type."""
    size_bytes = sum(
        _convert(file, model, dtype, generator) for file in sorted(folder.glob("model*.safetensors"))
    )
    if (folder / _INDEX).exists():
        index = json.loads((folder / _INDEX).read_bytes())
        index["metadata"]["total_size"] = size_bytes
        (folder / _INDEX).write_text(json.dumps(index, indent=2))


def _convert(file: Path, model: Model, dtype: torch.dtype, generator: torch.Generator | None) -> int:
    """Returns the bytes of its tensors. safetensors would write them only from a whole copy in RAM."""
    with file.open("rb") as source:
        header = json.loads(source.read(int.from_bytes(source.read(8), "little")))
    entries = {name: entry for name, entry in header.items() if name != "__metadata__"}
    wanted = next(name for name, kind in _FLOATS.items() if kind == dtype)
    changed = {name for name, entry in entries.items() if entry["dtype"] in _FLOATS.keys() - {wanted}}
    changed = {name for name in changed if not stays_in_fp32(model, name)}
    # The widest numbers come first, which keeps every tensor aligned.
    names, end = sorted(entries, key=lambda name: (name in changed, entries[name]["data_offsets"])), 0
    for name in names:
        entry = entries[name]
        size_bytes = entry["data_offsets"][1] - entry["data_offsets"][0]
        if name in changed:
            entry["dtype"], size_bytes = wanted, math.prod(entry["shape"]) * dtype.itemsize
        entry["data_offsets"], end = [end, end + size_bytes], end + size_bytes
    if not changed:
        return end
    text, converted = json.dumps(header).encode(), file.with_suffix(".converted")
    text += b" " * (-len(text) % 8)
    with converted.open("wb") as target:
        target.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            # Opened for each tensor, since the pages that were read stay in RAM until it is closed.
            with safe_open(file, "pt") as tensors:  # type: ignore[no-untyped-call, unused-ignore]
                for part in tensors.get_tensor(name).reshape(-1).split(_CHUNK):
                    values = rounded(part, dtype, generator) if name in changed else part
                    target.write(values.view(torch.uint8).numpy().data)
    converted.replace(file)
    return end


def finish_configs(folder: Path, dtype: torch.dtype) -> None:
    """Training has turned the cache off, and has named its own type."""
    settings = {"use_cache": True, "dtype": str(dtype).removeprefix("torch.")}

    def finished(values: dict[str, Any]) -> dict[str, Any]:
        # A class may have one of these names too, and has a number for it.
        return values | {key: new for key, new in settings.items() if type(values.get(key)) is type(new)}

    for file in (folder / "config.json", folder / "generation_config.json"):
        if file.exists():
            file.write_text(json.dumps(json.loads(file.read_bytes(), object_hook=finished), indent=2) + "\n")
