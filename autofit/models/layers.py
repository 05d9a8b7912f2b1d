"""What a model's layers mean for its training: which can be quantised, which run slowly, which stay frozen."""

import inspect
import re
from collections import Counter
from contextlib import suppress
from typing import Any

import torch
import transformers

from autofit.models import quantization
from autofit.sizes import format_size

# How transformers marks a function that another package has a kernel for.
_FALLBACK = re.compile(r'@use_kernel_func_from_hub_with_fallback\(\s*"\w+",\s*"(\w+)"')
_PACKAGES = {"fla": "flash-linear-attention"}
_QUANTISED = "linear layers"


def weights_by_kind(model: Any) -> Counter[str]:
    """bitsandbytes quantises plain linear layers only, and not the output layer."""
    head = model.get_output_embeddings()
    kinds: dict[int, tuple[str, int]] = {}
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            is_linear = type(module) is torch.nn.Linear or isinstance(module, transformers.Conv1D)
            if module is head or isinstance(module, torch.nn.Embedding):
                kind = "embeddings"
            elif is_linear and name == "weight":
                kind = _QUANTISED
            else:
                kind = "experts" if "expert" in path or "moe" in path else "other weights"
            kinds[id(weight)] = kind, weight.numel()
    counts: Counter[str] = Counter()
    for kind, count in kinds.values():
        counts[kind] += count
    return counts


def quantised_share(model: Any) -> float:
    counts = weights_by_kind(model)
    return counts[_QUANTISED] / max(counts.total(), 1)


def layers_notes(model: Any, config: Any) -> list[str]:
    """What the user should know of a quantised checkpoint, a mixture of experts or a hybrid."""
    counts, method, found = weights_by_kind(model), quantization.method(config), []
    total, packages = max(counts.total(), 1), _missing_kernels(model)
    left = " and ".join(
        f"the {kind} ({count / total:.0%})"
        for kind, count in counts.most_common()
        if kind != _QUANTISED and count >= total / 100
    )
    share, rest = f"{counts[_QUANTISED] / total:.0%}", f"; {left} stay unquantised." if left else "."
    if method == "bitsandbytes":
        bits = quantization.bits(quantization.stored(config))
        found.append(
            f"The checkpoint stores {share} of its weights in {bits} bits, so only adapters train{rest}"
        )
    elif method in quantization.DEQUANTISED:
        why = " transformers cannot train them as they are stored." if method == "mxfp4" else ""
        size = format_size(2 * total)
        found.append(
            f"The checkpoint's {method.upper()} weights are dequantised on loading, and take {size} in 16 bits.{why}"
        )
    elif method is None and (counts["experts"] > total / 10 or packages):
        found.append(f"By itself, QLoRA stores {share} of this model's weights in 4 bits{rest}")
    if counts["experts"] > total / 10:
        # GroupedBlas.cpp, _grouped_mm_cuda.
        is_grouped = getattr(model.config.get_text_config(), "_experts_implementation", None) != "eager"
        unless = ", except in bf16 on cards such as the H100 and B200" if is_grouped else ""
        found.append(f"The experts run one after another{unless}. That can be slower than predicted.")
    if packages:
        found.append(
            f"It is sized for the plain PyTorch layers that transformers falls back to without "
            f"{' and '.join(packages)}. They are much slower, and take more memory."
        )
    return found


def _missing_kernels(model: Any) -> list[str]:
    """The packages with fast kernels for the model's linear attention or state-space layers."""
    names: set[str] = set()
    for module in {inspect.getmodule(kind) for kind in set(map(type, model.modules()))}:
        if module is not None and module.__name__.startswith("transformers.models."):
            with suppress(OSError):
                names.update(_FALLBACK.findall(inspect.getsource(module)))
    return sorted(_PACKAGES.get(name, name.replace("_", "-")) for name in names)


def vision_tower(model: Any, *, sees_images: bool) -> tuple[str, ...]:
    """The name of the image encoder. For text alone, those of all the parts beside the language model."""
    if model.config.is_encoder_decoder or model.config.get_text_config() is model.config:
        return ()
    names = {module: name for name, module in model.named_modules()}
    tower, decoder = model.get_encoder(modality="image"), model.get_decoder()
    if sees_images and tower is not model:
        return (names[tower],)
    if sees_images or not names.get(decoder) or decoder is model.base_model:
        return ()
    parent = model.get_submodule(names[decoder].rpartition(".")[0])
    return tuple(
        names[part]
        for part in parent.children()
        if part not in (decoder, model.get_output_embeddings()) and next(part.parameters(), None) is not None
    )
