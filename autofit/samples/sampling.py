"""Shuffle and split a dataset with no Python object for each sample, which would take 40 MB for a million."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch


class Shuffled(torch.utils.data.Sampler[int]):
    """The order that Trainer's own sampler gives."""

    def __init__(self, length: int, seed: int, epoch: Callable[[], int]) -> None:
        self._length, self._seed, self._epoch = length, seed, epoch

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self._seed + self._epoch())
        return map(int, torch.randperm(self._length, generator=generator, dtype=torch.int32).numpy())


class _Part(torch.utils.data.Dataset[Any]):
    def __init__(self, dataset: Any, chosen: Any, is_rest: bool) -> None:
        self._dataset, self._chosen, self._is_rest = dataset, chosen, is_rest
        # For each chosen sample, how many of the rest come before it.
        self._before = chosen - np.arange(len(chosen))

    def __len__(self) -> int:
        return len(self._dataset) - len(self._chosen) if self._is_rest else len(self._chosen)

    def __getitem__(self, index: int) -> Any:
        at = (
            index + np.searchsorted(self._before, index, side="right")
            if self._is_rest
            else self._chosen[index]
        )
        return self._dataset[int(at)]


def split_off(dataset: Any, count: int, seed: int) -> tuple[_Part, _Part]:
    """The rest, and this many samples at random."""
    chosen = np.sort(np.random.default_rng(seed).choice(len(dataset), count, replace=False))
    return _Part(dataset, chosen, is_rest=True), _Part(dataset, chosen, is_rest=False)
