"""Make a DataLoader give the batch of its data that takes the most memory, again and again."""

import copy
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import cycle, islice, repeat
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from autofit.hooks.upstream import lookup, replace, wrap
from autofit.inject.events import Note, Observations
from autofit.inject.plan import Plan

# Data that has to be read sample by sample is read for this long. Less, if the first ones all have one size.
SCAN_S, UNIFORM_SCAN_S, ENOUGH_SAMPLES = 60.0, 5.0, 256
# Text is ranked by its bytes, and this many of the longest are then collated to learn their true size.
FINALISTS = 32
# A largest size that this many samples share is taken for the length at which the command cuts them.
PLATEAU = 3
# The length of a loader that has none.
ENDLESS = 2**62

Sizes = dict[str, list[int]]


def size_of(value: Any) -> int:
    """In elements, or in bytes for text."""
    if isinstance(value, str):
        return len(value.encode(errors="replace"))
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        return len(value) if value and isinstance(value[0], int | float) else sum(map(size_of, value))
    if isinstance(value, torch.Tensor):
        return value.numel()
    size = getattr(value, "size", 1)  # An array's is a number, and an image's a pair.
    return size[0] * size[1] if isinstance(size, tuple) else size if isinstance(size, int) else 1


def _fields(row: Any) -> dict[str, int]:
    if isinstance(row, Mapping):
        return {str(name): size_of(value) for name, value in row.items()}
    if isinstance(row, tuple):
        return {str(position): size_of(value) for position, value in enumerate(row)}
    return {"": size_of(row)}


def _arrow_sizes(array: Any) -> Any:
    import numpy
    import pyarrow
    from pyarrow import compute, types

    array = getattr(array, "storage", array)
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_arrow_sizes, array.flatten()), numpy.zeros(len(array), dtype=int))
    if isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray | pyarrow.FixedSizeListArray):
        lengths = compute.list_value_length(array).fill_null(0).to_numpy().astype(int)
        if types.is_primitive(array.type.value_type):
            return lengths
        totals, ends = numpy.concatenate([[0], _arrow_sizes(array.flatten()).cumsum()]), lengths.cumsum()
        return totals[ends] - totals[ends - lengths]
    if array.type in (pyarrow.string(), pyarrow.large_string(), pyarrow.binary(), pyarrow.large_binary()):
        return compute.binary_length(array).fill_null(0).to_numpy().astype(int)
    return numpy.ones(len(array), dtype=int)


def _scanned(items: Iterator[Any], measure: Callable[[Any], int]) -> Iterator[Any]:
    start, sizes = time.monotonic(), set()
    for count, item in enumerate(items):
        sizes.add(measure(item))
        yield item
        is_uniform = len(sizes) == 1 and count >= ENOUGH_SAMPLES
        if time.monotonic() - start > (UNIFORM_SCAN_S if is_uniform else SCAN_S):
            return


def scan(dataset: Any) -> tuple[list[int], Sizes]:
    """The indexes of the samples that were read, and their sizes by field."""
    sizes: Sizes = {}
    if getattr(sys.modules.get("datasets"), "Dataset", None) in type(dataset).__mro__:
        for table in dataset.with_format("arrow", columns=dataset.format["columns"]).iter(4096):
            for name in table.column_names:
                sizes.setdefault(name, []).extend(_arrow_sizes(table[name].combine_chunks()).tolist())
        return list(range(len(dataset))), sizes
    # Sorted data has its longest at one end.
    last = len(dataset) - 1
    order = dict.fromkeys([last, 0, *random.Random(0).sample(range(last + 1), min(last + 1, 2**22))])
    read = ((index, _fields(dataset[index])) for index in order)
    rows = dict(_scanned(read, lambda row: sum(row[1].values())))
    names = {name: None for fields in rows.values() for name in fields}
    return list(rows), {name: [fields.get(name, 0) for fields in rows.values()] for name in names}


class WorstBatches:
    """While `applies()`, every DataLoader gives its worst batch, for as long as `goes_on(batches given)`."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.applies: Callable[[], bool] = lambda: False
        self.goes_on: Callable[[int], bool] = lambda _: True
        # The size of the last batch that was given, if any, and how many batches its loader has.
        self.rows: int | None = None
        self.length = self._longest = 0
        self._found: dict[int, tuple[Any, Any]] = {}
        self._indexes = lookup("torch.utils.data:DataLoader._index_sampler").fget
        replace("torch.utils.data:DataLoader._index_sampler", property(self._index_sampler))
        wrap("torch.utils.data:DataLoader.__iter__", self._iterate)

    def _iterate(self, iterate: Any, loader: DataLoader[Any]) -> Any:
        if not self.applies() or torch.utils.data.get_worker_info() is not None:
            return iterate(loader)
        length = ENDLESS
        with suppress(TypeError):
            length = len(loader)
        if isinstance(loader.dataset, IterableDataset):
            batch = self._once(loader, lambda: self._largest_batch(iterate(loader)))
            copies = map(copy.deepcopy, repeat(batch, 0 if batch is None else length))
            return self._limited(copies, loader, length)
        return self._limited(iterate(loader), loader, length)

    def _limited(self, batches: Iterator[Any], loader: DataLoader[Any], length: int) -> Iterator[Any]:
        for count, batch in enumerate(batches):
            if not self.goes_on(count):
                return
            self.rows, self.length = loader.batch_size or 0, length
            yield batch

    def _once(self, loader: DataLoader[Any], find: Callable[[], Any]) -> Any:
        if id(loader) not in self._found:
            self._found[id(loader)] = loader, find()
        return self._found[id(loader)][1]

    def _index_sampler(self, loader: DataLoader[Any]) -> Any:
        sampler = self._indexes(loader)
        if not self.applies() or isinstance(loader.dataset, IterableDataset):
            return sampler
        return _Repeated(sampler, lambda: self._once(loader, lambda: self._worst_indexes(loader, sampler)))

    def _largest_batch(self, batches: Iterator[Any]) -> Any:
        largest, sizes, start = None, Counter[int](), time.monotonic()
        for batch in _scanned(batches, size_of):
            size = size_of(batch)
            largest = batch if size > max(sizes, default=-1) else largest
            sizes[size] += 1
            if sizes[max(sizes)] >= ENOUGH_SAMPLES and time.monotonic() - start > UNIFORM_SCAN_S:
                break
        if next(batches, None) is not None:
            self._read_in_part(sizes, "batches")
        return largest

    def _read_in_part(self, sizes: Counter[int], what: str) -> None:
        read = f"{sum(sizes.values())} {what} of its data"
        if sizes[max(sizes)] >= PLATEAU:
            text = f"Only {read} were read. Several share the largest size, which is taken as the limit."
            self.plan.report(Note(text))
        else:
            text = f"only {read} could be read in time, and a later one may be longer; cut the samples to a length"
            self.plan.report(Observations(unjudged=text))

    def _worst_indexes(self, loader: DataLoader[Any], sampler: Any) -> Any:
        first: Any = next(iter(sampler), None)
        if first is None:  # A small evaluation set may not fill one batch for each rank.
            return None
        dataset, leaves = loader.dataset, list(_leaves(first))
        are_numbers = leaves and all(hasattr(leaf, "__index__") for leaf in leaves)
        if not (are_numbers and hasattr(dataset, "__len__")):
            reason = "its sampler gives no plain indexes, so the longest samples were not found"
            self.plan.report(Observations(unjudged=reason))
            return first
        indexes, sizes = scan(dataset)
        totals = dict(zip(indexes, map(sum, zip(*sizes.values(), strict=True)), strict=False))
        if len(indexes) < len(dataset):
            self._read_in_part(Counter(totals.values()), "samples")
        self._longest = max([self._longest, *sizes.get("input_ids", ())])
        self.plan.report(Observations(longest=self._longest))
        inner = sampler
        while hasattr(inner, "batch_sampler"):  # accelerate wraps it to give each rank its share.
            inner = inner.batch_sampler
        if type(inner) is not BatchSampler:
            # It packs samples or keeps to a budget of tokens, so only its own batches can occur.
            return max(_scanned(iter(sampler), id), key=lambda batch: _cost(batch, totals))
        fields = [dict(zip(indexes, field, strict=True)) for field in sizes.values()]
        return _worst_of_any(loader, len(first), totals, fields)


def _leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, list | tuple) or getattr(batch, "ndim", 0) > 0:
        for item in batch:
            yield from _leaves(item)
    elif batch is not None:
        yield batch


def _cost(batch: Any, totals: Mapping[int, int]) -> int:
    """Its size once padded. A row is a sample, or a list of samples that are packed together."""
    rows = batch if isinstance(batch, list) else [batch]
    sizes = [sum(totals.get(int(leaf), 0) for leaf in _leaves(row)) for row in rows]
    return len(rows) * max(sizes, default=0)


def _worst_of_any(
    loader: DataLoader[Any], count: int, totals: dict[int, int], fields: list[dict[int, int]]
) -> list[int]:
    def collated(indexes: list[int]) -> int:
        return size_of(loader.collate_fn([loader.dataset[index] for index in indexes]))

    ranked = sorted(totals, key=totals.__getitem__, reverse=True)
    # Each field is padded to its own longest, such as a source and its target.
    longest = [max(field, key=field.__getitem__) for field in fields if len(set(field.values())) > 1]
    if not longest:
        return list(islice(cycle(ranked), count))
    alone = {index: collated([index]) for index in dict.fromkeys([*ranked[: count + FINALISTS], *longest])}
    finalists = sorted(alone, key=alone.__getitem__, reverse=True)
    # A sampler that repeats samples, as GRPO's does, can fill a batch that is larger than the data.
    batch = list(islice(cycle(dict.fromkeys([finalists[0], *longest, *finalists])), count))
    # With one shorter sample the batch has padding, and attention then needs a mask.
    shorter = next((index for index in ranked if totals[index] < totals[batch[0]]), None)
    if count > 1 and shorter is not None and len({totals[index] for index in batch}) == 1:
        return max([*batch[:-1], shorter], batch, key=collated)
    return batch


class _Repeated:
    """A sampler that gives one batch in place of each of its own."""

    def __init__(self, sampler: Any, find: Callable[[], Any]) -> None:
        self._sampler, self._find = sampler, find

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        batch = self._find()
        return (batch for _ in self._sampler)
