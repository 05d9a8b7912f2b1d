"""Give an image a class."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autofit.data import columns, media
from autofit.data.columns import ColumnFinder, Roles
from autofit.errors import BadInput
from autofit.setup import Workload
from autofit.tasks import classes, tokens
from autofit.tasks.base import Columns, Task
from autofit.tasks.encoding import Encoder, Raw
from autofit.tasks.tokens import Batch, Row

# For convolutional models, whose configs name no size.
_USUAL_IMAGE_SIZE = 224


class ImageClassification(Task):
    name = "image-classification"
    auto_class = "AutoModelForImageClassification"
    auto_mapping = "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"
    class_ending = "ForImageClassification"
    new_head = True
    has_length = False
    input_name = "pixel_values"
    processor_class = "AutoImageProcessor"
    finishes_on_read = True

    def sample(self, config: Any, workload: Workload, index: int) -> dict[str, Any]:
        pixels = np.random.default_rng(index).random(_image_shape(config), dtype=np.float32)
        return {"pixel_values": pixels, "labels": classes.sample_label(config, index)}

    def collate(self, rows: Sequence[Row], config: Any, workload: Workload) -> Batch:
        import torch

        images = np.stack([np.asarray(tokens.required(row, "pixel_values"), np.float32) for row in rows])
        height, width = images.shape[-2:]
        _, fitted_height, fitted_width = _image_shape(config)
        if height * width > fitted_height * fitted_width:
            raise BadInput(
                f"the images are {height}×{width}, but memory is fitted for {fitted_height}×{fitted_width}; "
                f"resize them, or pass --set image_size={max(height, width)}"
            )
        pixels = torch.from_numpy(images.reshape(len(rows), -1, height, width))
        return {"pixel_values": pixels, "labels": classes.class_labels(rows, config)}

    def roles(self, finder: ColumnFinder) -> Roles:
        return finder.input_and_answer(columns.IMAGE, columns.LABEL)

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        side = encoder.seq_len and _least_side(encoder.config)
        return {
            "pixel_values": [media.store_image(sample.inputs[0], encoder.folder, side) for sample in samples],
            "labels": [sample.answer for sample in samples],
        }

    def finish(self, stored: Columns, encoder: Encoder) -> Columns:
        if "pixel_values" not in stored:
            return stored
        channels = _image_shape(encoder.config)[0]
        images = [
            media.load_image(image, channels, _least_side(encoder.config)) for image in stored["pixel_values"]
        ]
        return {**stored, "pixel_values": list(encoder.processor(images)["pixel_values"])}


def _least_side(config: Any) -> int:
    """Large enough that the processor's own resizing gives nearly the pixels that the whole image would."""
    return max(2 * max(_image_shape(config)[1:]), 2 * _USUAL_IMAGE_SIZE)


def _image_shape(config: Any) -> tuple[int, int, int]:
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or _USUAL_IMAGE_SIZE
    height, width = (size, size) if isinstance(size, int) else size
    return getattr(vision, "num_channels", 3), height, width
