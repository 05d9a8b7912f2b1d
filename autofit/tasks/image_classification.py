"""Give an image a class."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autofit.data import columns, media
from autofit.data.columns import ColumnFinder, Roles
from autofit.errors import BadInput
from autofit.library_types import ModelConfig
from autofit.setup import Workload
from autofit.tasks import classes, pixels, tokens
from autofit.tasks.base import Columns, Task
from autofit.tasks.encoding import Encoder, Raw
from autofit.tasks.tokens import Batch, Row


class ImageClassification(Task):
    name = "image-classification"
    auto_class = "AutoModelForImageClassification"
    auto_mapping = "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"
    new_head = True
    has_length = False
    input_name = "pixel_values"
    processor_class = "AutoImageProcessor"

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        values = np.random.default_rng(index).random(pixels.image_shape(config), dtype=np.float32)
        return {"pixel_values": values, "labels": classes.sample_label(config, index)}

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        import torch

        images = np.stack([np.asarray(tokens.required(row, "pixel_values"), np.float32) for row in rows])
        height, width = images.shape[-2:]
        _, fitted_height, fitted_width = pixels.image_shape(config)
        if height * width > fitted_height * fitted_width:
            raise BadInput(
                f"the images are {height}×{width}, but memory is fitted for {fitted_height}×{fitted_width}; "
                f"resize them, or pass --set image_size={max(height, width)}"
            )
        values = torch.from_numpy(images.reshape(len(rows), -1, height, width))
        return {"pixel_values": values, "labels": classes.class_labels(rows, config)}

    def roles(self, finder: ColumnFinder) -> Roles:
        return finder.input_and_answer(columns.IMAGE, columns.LABEL)

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        side = encoder.seq_len and _least_side(encoder.config)
        return {
            "pixel_values": [media.store_image(sample.inputs[0], encoder.folder, side) for sample in samples],
            "labels": [sample.answer for sample in samples],
        }

    def finish(self, stored: Row, encoder: Encoder) -> Row:
        channels = pixels.image_shape(encoder.config)[0]
        image = media.load_image(stored["pixel_values"], channels, _least_side(encoder.config))
        return {**stored, "pixel_values": encoder.processor([image])["pixel_values"][0]}


def _least_side(config: ModelConfig) -> int:
    """Large enough that the processor's own resizing gives nearly the pixels that the whole image would."""
    return max(2 * max(pixels.image_shape(config)[1:]), 2 * pixels.USUAL_SIDE)
