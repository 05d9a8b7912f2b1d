"""Making, cutting and padding rows of token ids, without a tokenizer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autofit.data.labels import IGNORED as IGNORED
from autofit.errors import BadInput
from autofit.library_types import ModelConfig, Tensor
from autofit.setup import Workload
from autofit.sizes import round_up

Row = Mapping[str, Any]
Batch = dict[str, Tensor]
Ids = NDArray[np.int64]


def text_setting(config: ModelConfig, name: str) -> Any:
    """A setting of the config, or of its text part where the model has several parts."""
    value = getattr(config, name, None)
    return getattr(config.get_text_config(), name, None) if value is None else value


def pad_id(config: ModelConfig) -> int:
    # Some configs say -1, which no embedding takes.
    return max(text_setting(config, "pad_token_id") or 0, 0)


def target_len(workload: Workload) -> int:
    return workload.target_len or workload.seq_len


def random_ids(config: ModelConfig, length: int, *seed: int) -> Ids:
    """Ids of ordinary tokens: models treat padding and the end of a sequence differently."""
    special = np.hstack([pad_id(config), text_setting(config, "eos_token_id") or 0])
    # Low ids only: multimodal models keep their image and audio placeholders at the top.
    ordinary = np.setdiff1d(np.arange(min(text_setting(config, "vocab_size"), 1000)), special)
    return np.asarray(np.random.default_rng(seed).choice(ordinary, length), dtype=np.int64)


def uneven_ids(config: ModelConfig, workload: Workload, index: int) -> Ids:
    """Every other sample is one token short, since a padded batch takes a costlier attention path."""
    return random_ids(config, max(workload.seq_len - index % 2, 1), index)


def as_ids(values: ArrayLike) -> Ids:
    # Flat, because a tokenizer asked for tensors gives one sample the shape (1, length).
    return np.asarray(values, dtype=np.int64).reshape(-1)


def shared_start(first: Ids | list[int], second: Ids | list[int]) -> int:
    """How many tokens both begin with."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length


def required(row: Row, *names: str) -> Any:
    """The first of these columns that the row has."""
    for name in names:
        if row.get(name) is not None:
            return row[name]
    raise BadInput(f"an encoded sample needs `{names[0]}`, but this one has only {', '.join(row)}; add it")


def labels_of(row: Row) -> Any:
    return required(row, "labels", "label")


def unpadded(row: Row, *names: str) -> Ids:
    """A column with one value per token, less the padding that the row came with."""
    values, ids = as_ids(required(row, *names)), as_ids(required(row, "input_ids"))
    if len(values) != len(ids):
        raise BadInput(
            f"a sample has {len(ids)} input_ids but {len(values)} {names[0]}; "
            "give one per token, or choose another --task"
        )
    mask = row.get("attention_mask")
    return values if mask is None else values[as_ids(mask) != 0]


def padded(rows: Sequence[NDArray[Any]], limit: int, fill: int, multiple: int) -> Tensor:
    """Rows cut to the limit and filled on the right to the longest, whose length is rounded up to the multiple."""
    import torch

    block = np.full((len(rows), min(limit, round_up(max(map(len, rows)), multiple))), fill, dtype=np.int64)
    for line, row in zip(block, rows, strict=True):
        line[: len(row)] = row[:limit]
    return torch.from_numpy(block)


def encoder_inputs(rows: Sequence[Row], config: ModelConfig, limit: int, multiple: int) -> Batch:
    ids = [unpadded(row, "input_ids") for row in rows]
    batch = {
        "input_ids": padded(ids, limit, pad_id(config), multiple),
        "attention_mask": padded([np.ones_like(row) for row in ids], limit, 0, multiple),
    }
    has_segments = (getattr(config, "type_vocab_size", None) or 0) > 1
    if has_segments and all(row.get("token_type_ids") is not None for row in rows):
        batch["token_type_ids"] = padded(
            [unpadded(row, "token_type_ids") for row in rows], limit, 0, multiple
        )
    return batch


def token_labels(rows: Sequence[Row], limit: int, multiple: int) -> Tensor:
    return padded([unpadded(row, "labels", "label") for row in rows], limit, IGNORED, multiple)
