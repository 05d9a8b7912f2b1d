"""What a vision-language model gets for an image of a given size, also where there is only its config."""

import inspect
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from autofit.data.table import as_bad_input
from autofit.hub import snapshot
from autofit.library_types import ModelConfig
from autofit.setup import Workload
from autofit.source import optional_file

Inputs = dict[str, NDArray[Any]]

# An image processor's settings, each with the vision config's name for it.
_FROM_CONFIG = {
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "merge_size": "spatial_merge_size",
}
_TOKEN_KEYS = ("image_token_id", "image_token_index")
# For convolutional models, whose configs name no size.
USUAL_SIDE = 224
# Dry runs of one model share a process.
_KNOWN: dict[tuple[object, ...], Any] = {}


def image_token(config: ModelConfig) -> int | None:
    """The id whose places the image's features take. None for a model that takes them in another way."""
    ids = (getattr(part, key, None) for part in (config, config.get_text_config()) for key in _TOKEN_KEYS)
    return next((found for found in ids if isinstance(found, int)), None)


def argument_names(config: ModelConfig) -> set[str] | None:
    """Those of the model's forward. None for a model with code of its own."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING as classes

    if type(config) not in classes:
        return None
    return set(inspect.signature(classes[type(config)].forward).parameters)


def _processor_source(workload: Workload) -> tuple[str, str | None]:
    if workload.tokenizer:
        return workload.tokenizer, workload.tokenizer_revision
    return workload.model, workload.revision


def has_processor(workload: Workload) -> bool:
    source, revision = _processor_source(workload)
    return any(
        optional_file(source, name, revision)
        for name in ("preprocessor_config.json", "processor_config.json")
    )


def inputs_for(config: ModelConfig, workload: Workload, size: tuple[int, int], count: int = 1) -> Inputs:
    """The inputs of one sample with `count` images of this width and height. Large ones take no memory."""
    from torch.utils._python_dispatch import _disable_current_modes

    model = workload.model, workload.revision, workload.tokenizer, repr(workload.overrides)
    if (*model, size, count) not in _KNOWN:
        with _disable_current_modes():  # A dry run would make a processor's tensors fake.
            if model not in _KNOWN:
                _KNOWN[model] = _image_processor(config, workload)
            if _KNOWN[model] is None:
                made = _from_config(config, size, count)
            else:
                made = _KNOWN[model]([Image.new("RGB", size, "gray")] * count, return_tensors="pt")
            names = argument_names(config)
            taken = [name for name in made if not names or name in names]
            _KNOWN[*model, size, count] = {name: _constant(np.asarray(made[name])) for name in taken}
    return dict(_KNOWN[*model, size, count])


def _constant(values: NDArray[Any]) -> NDArray[Any]:
    """Not of zeros, which some models take for padding."""
    if values.dtype.kind == "f":
        return np.broadcast_to(np.float32(0.5), values.shape)
    is_constant = values.size > 1024 and bool((values == values.flat[0]).all())
    return np.broadcast_to(values.flat[0], values.shape) if is_constant else values


def _image_processor(config: ModelConfig, workload: Workload) -> Any:
    """The model's own, or else the usual one of its type, set to its config. None where there is neither."""
    from transformers.models.auto import image_processing_auto as auto

    if has_processor(workload):
        source, revision = _processor_source(workload)
        step = "install what it needs, or pass --task causal-lm for text alone"
        with as_bad_input(f"the image processor of {source} does not load", step):
            return auto.AutoImageProcessor.from_pretrained(
                snapshot(source, revision), revision=revision, trust_remote_code=workload.trust_remote_code
            )
    names = auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(config.model_type) or {}
    kinds = (auto.get_image_processor_class_from_name(names[key]) for key in sorted(names) if names[key])
    kind = next((kind for kind in kinds if kind and not getattr(kind, "is_dummy", False)), None)
    return kind and kind(**_settings(kind, getattr(config, "vision_config", None)))


def _settings(kind: type, vision: object) -> dict[str, Any]:
    settings: dict[str, Any] = {
        name: getattr(vision, key)
        for name, key in _FROM_CONFIG.items()
        if isinstance(getattr(kind, name, None), int) and isinstance(getattr(vision, key, None), int)
    }
    size, side = getattr(kind, "size", None) or {}, getattr(vision, "image_size", None)
    if "merge_size" in settings and "longest_edge" in size:  # There it is the most pixels, which we limit.
        settings["size"] = {**size, "longest_edge": max(size["longest_edge"], 2**24)}
    elif isinstance(side, int):
        for name in ("size", "crop_size", "max_image_size"):
            default = getattr(kind, name, None)
            if isinstance(default, dict) and (name != "size" or "longest_edge" not in default):
                settings[name] = dict.fromkeys(default, side)
    return settings


def _from_config(config: ModelConfig, size: tuple[int, int], count: int) -> Inputs:
    """The two usual layouts: a flat list of patches on a grid, or one square of the tower's own size."""
    vision, one = getattr(config, "vision_config", None) or config, np.float32(1)
    if "image_grid_thw" in (argument_names(config) or ()):
        patch, merge = vision.patch_size, getattr(vision, "spatial_merge_size", 1)
        columns, rows = (max(round(side / patch / merge), 1) * merge for side in size)
        shape = (count * rows * columns, 3 * getattr(vision, "temporal_patch_size", 1) * patch**2)
        grid = np.array([[1, rows, columns]] * count)
        return {"pixel_values": np.broadcast_to(one, shape), "image_grid_thw": grid}
    sides = image_shape(config)[1:]
    values = np.broadcast_to(one, (count, 3, *sides))
    return {"pixel_values": values, "image_sizes": np.array([sides] * count)}


def image_shape(config: ModelConfig) -> tuple[int, int, int]:
    """The channels, the height and the width that a model of fixed size takes."""
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or USUAL_SIDE
    height, width = (size, size) if isinstance(size, int) else size
    return getattr(vision, "num_channels", 3), height, width


def cost(inputs: Inputs) -> int:
    """The numbers that the vision tower gets."""
    arrays = (np.asarray(value) for value in inputs.values())
    return sum(array.size for array in arrays if array.dtype.kind == "f")


def capped(size: tuple[int, int], max_pixels: float) -> tuple[int, int]:
    factor = min((max_pixels / (size[0] * size[1])) ** 0.5, 1)
    return max(int(size[0] * factor), 1), max(int(size[1] * factor), 1)
