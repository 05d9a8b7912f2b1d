"""The predictions that Trainer piles up over an evaluation set, for compute_metrics or for `predict`."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from autofit.builtin.fit import predicted_lengths
from autofit.inject.phases import Callback
from autofit.tasks import TASKS
from autofit.tasks.tokens import text_setting

# Trainer joins each batch to the pile by copying both.
COPIES = 2
# Logits come back in fp32, and labels are int64.
_VALUE_BYTES, _LABEL_BYTES = 4, 8


class Shape(NamedTuple):
    """What one sample leaves."""

    # The logits of one position.
    width: int
    # The most positions. None where a sample has one prediction.
    positions: int | None
    # What an encoder-decoder returns beside its logits: the encoder's states.
    other_values: int

    @classmethod
    def of(cls, trainable: Any) -> Shape | None:
        """None for a trainable whose evaluation gives only a loss."""
        lengths = predicted_lengths(trainable.workload)
        return lengths and shape_for(trainable.config, TASKS[trainable.workload.task].new_head, *lengths)

    @property
    def nbytes(self) -> int:
        position = self.width * _VALUE_BYTES + _LABEL_BYTES
        return (self.positions or 1) * position + self.other_values * _VALUE_BYTES

    def for_rows(self, rows: Any) -> Shape:
        """Trainer pads all predictions to the longest."""
        if self.positions is None:
            return self
        lengths = (
            np.size(row.get("labels", row.get("input_ids", ()))) if isinstance(row, Mapping) else 0
            for row in islice(rows, len(rows))
        )
        return self._replace(positions=max(lengths, default=0) or self.positions)


def shape_for(config: Any, new_head: bool, positions: int | None, input_length: int) -> Shape:
    states = 0
    if config.is_encoder_decoder:
        states = getattr(config, "max_source_positions", input_length) * config.hidden_size
    return Shape(config.num_labels if new_head else text_setting(config, "vocab_size"), positions, states)


class Pile(Callback):
    """Holds, through an evaluation, the memory that the predictions of so many samples would take."""

    def __init__(self, shape: Shape, samples: int, device: Any) -> None:
        self.shape, self.samples, self.device = shape, samples, device
        self._held: list[torch.Tensor] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not control.should_evaluate:
            return
        on_card, in_ram = 0, COPIES * self.samples
        if self.device.budget.on_gpu and args.eval_accumulation_steps:
            between = args.eval_accumulation_steps * args.per_device_eval_batch_size * args.world_size
            on_card = COPIES * min(between, self.samples)
        elif self.device.budget.on_gpu:
            on_card, in_ram = COPIES * self.samples, self.samples
        # RAM that was never written is not resident, so a real run would not measure it.
        make = torch.ones if self.device.computes else torch.empty
        self._held = [
            make(samples * self.shape.nbytes, dtype=torch.uint8, device=place)
            for samples, place in ((on_card, self.device.name), (in_ram, "cpu"))
        ]

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._held = []
