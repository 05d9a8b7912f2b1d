"""Shuffle and split a dataset with no Python object for each sample, which would take 40 MB for a million."""

from array import array
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset


class Shuffled(torch.utils.data.Sampler[int]):
    """The order that Trainer's own sampler gives."""

    def __init__(self, length: int, seed: int, epoch: Callable[[], int]) -> None:
        self._length, self._seed, self._epoch = length, seed, epoch

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self._seed + self._epoch())
        return map(int, torch.randperm(self._length, generator=generator, dtype=torch.int32).numpy())


def split_off(dataset: Any, count: int, seed: int) -> tuple[Subset[object], Subset[object]]:
    """The rest, and this many samples at random."""
    chosen = np.sort(np.random.default_rng(seed).choice(len(dataset), count, replace=False))
    rest = np.delete(np.arange(len(dataset), dtype=np.int32), chosen)
    return Subset(dataset, array("i", rest.tobytes())), Subset(dataset, chosen.tolist())
