"""Batches for a workload: the worst one that it can make, and the collator that keeps others within it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from autofit.programs.tasks import get_task
from autofit.setup import Workload

_INPUT_KEYS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_TARGET_KEYS = ("labels", "decoder_input_ids", "decoder_attention_mask")


@dataclass(frozen=True)
class WorstCase:
    """A dataset whose every batch is the worst for memory. It is its own collator."""

    workload: Workload
    config: Any
    length: int = 1

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        return index

    def __call__(self, indexes: Sequence[int]) -> dict[str, Any]:
        workload = self.workload
        if workload.own is not None:
            return {"inputs": workload.own.batch(len(indexes), workload.seq_len)}
        task = get_task(workload.task)
        rows = [task.sample(self.config, workload, index) for index in range(len(indexes))]
        return task.collate(rows, self.config, workload)


@dataclass(frozen=True)
class Collator:
    """The task's collator or the user's, held to the lengths that the recipe was fitted for."""

    workload: Workload
    config: Any
    given: Callable[[Any], Any] | None = None

    def __call__(self, rows: Any) -> Mapping[str, Any]:
        workload = self.workload
        if workload.own is not None:
            return {"inputs": (self.given or default_collate)(rows)}
        if self.given is None:
            return get_task(workload.task).collate(rows, self.config, workload)
        batch = dict(self.given(rows))
        caps = dict.fromkeys(_INPUT_KEYS, workload.seq_len) if "input_ids" in batch else {}
        caps |= (
            dict.fromkeys(_TARGET_KEYS, workload.target_len or workload.seq_len)
            if caps or workload.target_len
            else {}
        )
        has_tokens = workload.task != "sequence-classification"
        for key, cap in caps.items():
            value = batch.get(key)
            if isinstance(value, torch.Tensor) and value.dim() == 2 and (key != "labels" or has_tokens):
                batch[key] = value[:, :cap].contiguous()
        return batch
