"""Make a DataLoader give the batch of its data that takes the most memory, again and again."""

import copy
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import cycle, islice, repeat
from os import PathLike
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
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
# Sizes within this factor count as one, as those of images that differ only in their number of boxes.
_ALIKE = 1.01
# The largest is named where it is this many times as large as 99 in 100 are.
_FAR_LARGER = 2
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
    start, least, most = time.monotonic(), ENDLESS, 0
    for count, item in enumerate(items):
        least, most = min(least, size := measure(item)), max(most, size)
        yield item
        is_uniform = least * _ALIKE >= most and count >= ENOUGH_SAMPLES
        if time.monotonic() - start > (UNIFORM_SCAN_S if is_uniform else SCAN_S):
            return


def _names_a_file(row: Any) -> bool:
    return any(isinstance(leaf, str | PathLike) and os.path.isfile(leaf) for leaf in tree_leaves(row))  # noqa: PTH113


def scan(dataset: Any, collate: Callable[[list[Any]], Any]) -> tuple[list[int], Sizes]:
    """The indexes of the samples that were read, and their sizes by field."""
    sizes: Sizes = {}
    # A transform or the collator may make the sample, of which the table then holds only a name.
    is_read_late = _names_a_file(dataset[0])
    is_table = getattr(sys.modules.get("datasets"), "Dataset", None) in type(dataset).__mro__
    if is_table and dataset.format["type"] != "custom" and not is_read_late:
        for table in dataset.with_format("arrow", columns=dataset.format["columns"]).iter(4096):
            for name in table.column_names:
                sizes.setdefault(name, []).extend(_arrow_sizes(table[name].combine_chunks()).tolist())
        return list(range(len(dataset))), sizes
    # Sorted data has its longest at one end.
    last = len(dataset) - 1
    order = dict.fromkeys([last, 0, *random.Random(0).sample(range(last + 1), min(last + 1, 2**22))])
    read = (
        (index, _fields(collate([dataset[index]]) if is_read_late else dataset[index])) for index in order
    )
    rows = dict(_scanned(read, lambda row: sum(row[1].values())))
    names = {name: None for fields in rows.values() for name in fields}
    return list(rows), {name: [fields.get(name, 0) for fields in rows.values()] for name in names}


class Batches:
    """One pass through a DataLoader, which the trial may end early."""

    def __init__(self, owner: "WorstBatches", loader: DataLoader[Any], batches: Iterator[Any]) -> None:
        self._owner, self.loader, self._batches = owner, loader, batches
        # How many it has given, and how many in a row were evaluated, with the last of those.
        self.given = self.evaluated = self.last_evaluated = 0
        self.length = _length(loader)

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        if self._owner.applies() and not self._owner.goes_on(self):
            raise StopIteration
        batch = next(self._batches)
        self.given += 1
        self._owner.gave(self)
        return batch

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)


class WorstBatches:
    """While `applies()`, every DataLoader gives its worst batch, for as long as `goes_on(its Batches)`."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.applies: Callable[[], bool] = lambda: False
        self.goes_on: Callable[[Batches], bool] = lambda _: True
        # How many batches were given, and where the last came from. Its rows are 0 where they are not known.
        self.count = self.rows = self.length = self._longest = 0
        self.last: Batches | None = None
        # False for one that a loader had begun to read before training did.
        self.is_worst = self.gives_worst = True
        self._found: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._rows: dict[int, int] = {}
        self._read_early: dict[int, int] = {}
        self._followed: set[type] = set()
        self._indexes = lookup("torch.utils.data:DataLoader._index_sampler").fget
        replace("torch.utils.data:DataLoader._index_sampler", property(self._index_sampler))
        wrap("torch.utils.data:DataLoader.__init__", self._made)
        self._follow(DataLoader)

    def _made(self, initialise: Any, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        self._follow(_iterating_class(loader))
        initialise(loader, *args, **kwargs)

    def _follow(self, kind: Any) -> None:
        """A subclass may iterate in its own way, with or without its base's method."""
        if kind not in self._followed:
            self._followed.add(kind)
            own = kind.__iter__
            kind.__iter__ = lambda one: self._iterate(own, one) if _iterating_class(one) is kind else own(one)

    def _iterate(self, iterate: Any, loader: DataLoader[Any]) -> Any:
        if torch.utils.data.get_worker_info() is not None:
            return iterate(loader)
        if self.applies() and self.gives_worst and isinstance(loader.dataset, IterableDataset):
            batch = self._once(loader, lambda: self._largest_batch(iterate(loader)))
            return Batches(
                self, loader, map(copy.deepcopy, repeat(batch, 0 if batch is None else _length(loader)))
            )
        return Batches(self, loader, iterate(loader))

    def gave(self, batches: Batches) -> None:
        key = id(loader := batches.loader)
        self.count, self.last, self.length = self.count + 1, batches, batches.length
        self.rows = self._rows.get(key) or loader.batch_size or 0
        self.is_worst = not self._read_early.get(key)
        self._read_early[key] = max(self._read_early.get(key, 0) - 1, 0)
        if batches.given == 1:
            # What only this still refers to would look like the script's own leak. A list takes no weak reference.
            self._found = {at: found for at, found in self._found.items() if sys.getrefcount(found[0]) > 2}

    def _once(self, loader: DataLoader[Any], find: Callable[[], Any]) -> Any:
        """A script may make a new loader of the same data for each epoch."""
        key = id(loader.dataset), loader.batch_size or id(loader)
        if key not in self._found:
            self._found[key] = loader.dataset if loader.batch_size else loader, find()
        return self._found[key][1]

    def _index_sampler(self, loader: DataLoader[Any]) -> Any:
        sampler = self._indexes(loader)
        if isinstance(loader.dataset, IterableDataset) or torch.utils.data.get_worker_info() is not None:
            return sampler
        return _Sampler(sampler, lambda: self._each_indexes(loader, sampler))

    def _each_indexes(self, loader: DataLoader[Any], sampler: Any) -> Iterator[Any]:
        key = id(loader)
        self._read_early[key] = 0
        for indexes in sampler:
            if self.applies():
                if self.gives_worst:
                    indexes = self._once(loader, lambda: self._worst_indexes(loader, sampler))
            else:
                self._read_early[key] += 1
            self._rows[key] = len(indexes) if isinstance(indexes, list | tuple) else 0
            yield indexes

    def _largest_batch(self, batches: Iterator[Any]) -> Any:
        largest, place, sizes, start = None, 0, Counter[int](), time.monotonic()
        for number, batch in enumerate(_scanned(batches, size_of), 1):
            if (size := size_of(batch)) > max(sizes, default=-1):
                largest, place = batch, number
            sizes[size] += 1
            if sizes[max(sizes)] >= ENOUGH_SAMPLES and time.monotonic() - start > UNIFORM_SCAN_S:
                break
        if next(batches, None) is not None:
            self._read_in_part(sizes, "batches")
        self._note_outlier(f"Batch {place:,} of its data", sorted(sizes.elements()))
        return largest

    def _note_outlier(self, name: str, sizes: list[int]) -> None:
        """For the first data that is read, which is the training's."""
        if (
            not self._found
            and sizes
            and sizes[-1] >= _FAR_LARGER * (usual := sizes[len(sizes) * 99 // 100]) > 0
        ):
            self.plan.report(Observations(outlier=(name, sizes[-1], usual)))

    def _read_in_part(self, sizes: Counter[int], what: str) -> None:
        read = f"{sum(sizes.values())} {what} of its data"
        are_alike = min(sizes) * _ALIKE >= max(sizes)
        if (sizes.total() if are_alike else sizes[max(sizes)]) >= PLATEAU:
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
        indexes, sizes = scan(dataset, loader.collate_fn)
        totals = dict(zip(indexes, map(sum, zip(*sizes.values(), strict=True)), strict=False))
        if len(indexes) < len(dataset):
            self._read_in_part(Counter(totals.values()), "samples")
        self._note_outlier(
            f"The sample at index {max(totals, key=totals.__getitem__, default=0):,}", sorted(totals.values())
        )
        self._longest = max([self._longest, *sizes.get("input_ids", ())])
        self.plan.report(Observations(longest=self._longest))
        inner = sampler
        while hasattr(inner, "batch_sampler"):  # accelerate wraps it to give each rank its share.
            inner = inner.batch_sampler
        if type(inner) is not BatchSampler:
            # It packs samples or keeps to a budget of tokens, so only its own batches can occur.
            epoch = islice(sampler, _length(loader))  # It may have no end.
            cost = partial(_cost, totals=totals)
            return max(_scanned(epoch, cost), key=cost)
        fields = [dict(zip(indexes, field, strict=True)) for field in sizes.values()]
        return _worst_of_any(loader, len(first), totals, fields)


def _iterating_class(loader: DataLoader[Any]) -> type:
    return next(kind for kind in type(loader).__mro__ if "__iter__" in vars(kind))


def _length(loader: DataLoader[Any]) -> int:
    try:
        return len(loader)
    except TypeError:
        return ENDLESS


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


class _Sampler:
    """It has a sampler's length, and other indexes."""

    def __init__(self, sampler: Any, each: Callable[[], Iterator[Any]]) -> None:
        self._sampler, self._each = sampler, each

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._each()
