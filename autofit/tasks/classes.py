"""Labels of tasks that give a whole sample one class, several classes or a number."""

from collections.abc import Sequence

import numpy as np

from autofit.errors import BadInput
from autofit.library_types import ModelConfig, Tensor
from autofit.tasks.tokens import Row, labels_of


def is_regression(config: ModelConfig) -> bool:
    return bool(config.num_labels == 1 or getattr(config, "problem_type", None) == "regression")


def sample_label(config: ModelConfig, index: int) -> object:
    if config.num_labels == 1:
        return float(index % 2)
    if getattr(config, "problem_type", None) in ("regression", "multi_label_classification"):
        return np.eye(1, config.num_labels, index % config.num_labels, dtype=np.float32)[0]
    return index % config.num_labels


def check_class_count(count: int, config: ModelConfig) -> None:
    if count > config.num_labels:
        raise BadInput(
            f"the data has {count} classes, but the model's head has {config.num_labels}; "
            f"pass --set num_labels={count}"
        )


def class_labels(rows: Sequence[Row], config: ModelConfig) -> Tensor:
    import torch

    labels = np.stack([np.asarray(labels_of(row)) for row in rows])
    if labels.dtype.kind not in "biuf":
        raise BadInput(f"an encoded sample has the label {labels.flat[0]!s}; give class numbers instead")
    if labels.size == len(rows):
        labels = labels.reshape(-1)
    if labels.ndim > 1 or is_regression(config):
        return torch.from_numpy(labels.astype(np.float32))
    if (labels % 1).any():
        raise BadInput("the labels are not whole numbers; for regression, pass --set num_labels=1")
    check_class_count(int(labels.max()) + 1, config)
    return torch.from_numpy(labels.astype(np.int64))
