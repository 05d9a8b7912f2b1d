"""Find the images that take a vision-language model the most memory, and the tokens that they become."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from autofit.data import media
from autofit.data.table import located
from autofit.devices.fake.device import Fake
from autofit.errors import BadInput, Unsupported, first_line
from autofit.hardware.budget import Budget
from autofit.library_types import Model, ModelConfig
from autofit.models import loading, quantization
from autofit.models.config import config_at_depth, load_config
from autofit.models.processor import load_processor
from autofit.nested import tensors_in
from autofit.samples.reading import Reading
from autofit.setup import Images, Setup, Workload
from autofit.tasks import get_task, pixels
from autofit.tasks.tokens import Batch

# LLaMA-Factory's default.
DEFAULT_MAX_PIXELS = 768 * 768
# A model that cuts an image into tiles makes the most of them at one of these shapes.
_ASPECTS = (1, 4 / 3, 2, 1 / 3)
_SHAPES_TO_AN_OCTAVE = 3
# The methods that get the image's features, just before they go among the text's.
_MERGERS = ("get_placeholder_mask", "inputs_merger")

Size = tuple[int, int]


def sized_for_images(
    workload: Workload, config: ModelConfig, max_pixels: int | None, reading: Reading | None
) -> tuple[Workload, str]:
    """The workload with its worst images, and a note that says which they are."""
    if getattr(config, "vision_config", ...) is None:
        raise Unsupported(f"the config of {workload.model} has no vision tower")
    if reading is None:
        max_pixels, count = max_pixels or DEFAULT_MAX_PIXELS, 1
        sizes = _shapes_of(max_pixels)
    else:
        sizes, count = _in_data(reading, max_pixels)
        if not count:
            none = Images(max_pixels=DEFAULT_MAX_PIXELS, count=0, width=0, height=0)
            return workload.replace(images=none), "Sized for text alone, since the data has no images."
        if max_pixels:  # It holds for later data too, whose images may be larger than these.
            sizes += _shapes_of(max_pixels)
        max_pixels = max_pixels or max(map(math.prod, sizes))
    has_processor = pixels.has_processor(workload)
    try:
        costs = {size: pixels.cost(pixels.inputs_for(config, workload, size)) for size in sizes}
        width, height = max(sizes, key=lambda size: (costs[size], math.prod(size)))
        values = costs[width, height]
        images = Images(max_pixels=max_pixels, count=count, width=width, height=height, values=values)
        counted = _by_processor(workload, config, images) if has_processor else None
        images = counted or _by_model(workload, config, images)
        if not has_processor:  # Then the inputs are a guess, which the model may not take.
            _run(workload, config, images, lambda model, batch: model(**batch))
    except _WrongWidth as wrong:
        # No checkpoint can be so, but a config that was written by hand can.
        key, (made, taken) = "vision_config.out_hidden_size", wrong.args
        stated = getattr(getattr(config, "vision_config", None), "out_hidden_size", None)
        if workload.has_weights or key in workload.overrides or stated != made:
            raise Unsupported(
                f"the vision tower of {workload.model} gives features of width {made}, and its text model takes {taken}"
            ) from None
        workload = workload.replace(overrides={**workload.overrides, key: taken})
        workload, note = sized_for_images(workload, load_config(workload), max_pixels, reading)
        return workload, f"{note} Its {key} is taken as {taken}, since the text model cannot take {made}."
    except BadInput:
        raise
    except Exception as error:  # Each processor and each model fails in its own way.
        step = "" if has_processor else "; save its processor beside its config"
        problem = f"the images of {workload.model} cannot be sized"
        raise Unsupported(f"{problem} ({first_line(error)}){step}") from error
    note = f"Sized for {f'{count} images' if count > 1 else 'one image'} of {width}×{height} in each sample"
    if images.tokens:
        note += f", which adds {count * (images.tokens + images.tags):,} tokens to its text"
    if not has_processor:
        note += f", by the defaults of {config.model_type} since the model has no processor"
    note += ". --max-pixels limits images, and --task causal-lm trains on text alone."
    return workload.replace(images=images), note


def _shapes_of(area: int) -> list[Size]:
    return [(int((area * aspect) ** 0.5), int((area / aspect) ** 0.5)) for aspect in _ASPECTS]


def _in_data(reading: Reading, max_pixels: int | None) -> tuple[list[Size], int]:
    """The largest image of each shape, and the most images in a sample."""
    largest: dict[int, Size] = {}
    count = 0
    for place, sample in reading.samples():
        count = max(count, len(sample.answer))
        for image in sample.answer:
            with located(place):
                size = pixels.capped(media.image_size(image, reading.table.folder), max_pixels or math.inf)
            shape = round(_SHAPES_TO_AN_OCTAVE * math.log2(size[0] / size[1]))
            largest[shape] = max(largest.get(shape, size), size, key=math.prod)
    return list(largest.values()), count


def _by_processor(workload: Workload, config: ModelConfig, images: Images) -> Images | None:
    processor = load_processor(workload)  # It may have no tokenizer, and then does not load.
    if processor is None or (mark := getattr(processor, "image_token", None)) is None:
        return None
    image = Image.new("RGB", (images.width, images.height), "gray")
    made = processor(text=[str(mark)], images=[[image]], add_special_tokens=False, return_tensors="pt")
    (ids,) = made["input_ids"]
    tokens = int((ids == pixels.image_token(config)).sum())
    return images.replace(tokens=tokens, tags=len(ids) - tokens)


class _Counted(Exception):
    pass


class _WrongWidth(Exception):
    pass


def _by_model(workload: Workload, config: ModelConfig, images: Images) -> Images:
    """Run the vision tower on fake tensors, and count the features that come out."""
    if pixels.image_token(config) is None:
        return images
    shapes, width = _run(workload, config, images.replace(tokens=1), _features)
    if shapes and shapes[0][-1] != width:
        raise _WrongWidth(shapes[0][-1], width)
    return images.replace(tokens=sum(shape.numel() for shape in shapes) // width)


def _run(workload: Workload, config: ModelConfig, images: Images, use: Callable[[Model, Batch], Any]) -> Any:
    """Call `use` with a shallow model and one short sample of one image, on fake tensors."""
    one = workload.replace(seq_len=8, images=images.replace(count=1))
    task, text = get_task(workload.task), config.get_text_config()
    try:
        shallow = config_at_depth(config, text.num_hidden_layers, min(2, text.num_hidden_layers))
        loading.skeleton(one, Setup(), shallow)
    except Exception:  # The config ties other keys to the depth.
        shallow = copy.deepcopy(config)
    with Fake(Budget()) as device, torch.no_grad():
        model = loading.load_model(one, device.enter(Setup()), quantization.without(shallow), device)
        return use(model, task.collate([task.sample(config, one, 0)], config, one))


def _features(model: Model, batch: Batch) -> tuple[list[torch.Size], int]:
    """The shapes of the image's features, and the width that the text model takes."""

    def count(*args: object, inputs_embeds: object = None, **kwargs: object) -> None:
        raise _Counted(_shapes([inputs_embeds, *args, *kwargs.values()])[1:])  # The text's come first.

    width = model.get_input_embeddings().weight.shape[1]
    mergers = [(module, name) for module in model.modules() for name in _MERGERS if hasattr(module, name)]
    for module, name in mergers:
        setattr(module, name, count)
    if not mergers:
        owner = next((module for module in model.modules() if hasattr(module, "get_image_features")), None)
        if owner is None:
            return [], width
        names = inspect.signature(owner.get_image_features).parameters
        made = owner.get_image_features(**{name: value for name, value in batch.items() if name in names})
        return _shapes([getattr(made, "pooler_output", made)]), width
    try:
        model(**batch)
    except _Counted as counted:
        return list(counted.args[0]), width
    return [], width


def _shapes(values: object) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(values) if tensor.is_floating_point()]
