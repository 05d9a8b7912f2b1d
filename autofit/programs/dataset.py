"""The user's data as encoded samples, and what a pass over it finds. Memory stays flat throughout."""

import atexit
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from autofit.data.columns import ColumnFinder, Roles, known_names
from autofit.data.files import open_table
from autofit.data.labels import Classes, find_classes
from autofit.data.table import Record, Table, cell, is_blank, shown
from autofit.errors import BadInput, first_line
from autofit.facts import DataProfile
from autofit.programs.processor import load_processor, require_processor
from autofit.programs.tasks import Task, get_task, tokens
from autofit.programs.tasks.base import Columns
from autofit.programs.tasks.classes import check_class_count
from autofit.programs.tasks.encoding import Encoder, Raw, as_list
from autofit.programs.tasks.tokens import Row
from autofit.setup import Workload

__all__ = ["load_processor", "prepare", "profile"]

_BATCH_ROWS = 128
_MODEL_INPUTS = ("attention_mask", "token_type_ids", "labels", "label")


def prepare(data: Any, workload: Workload, config: Any) -> Any:
    """A dataset whose rows the task's `collate` takes. One that is already encoded comes back as it is."""
    task, table = get_task(workload.task), open_table(data, known_names(workload.text_column))
    if task.is_encoded(table.examples):
        return _store(_encoded_batches(table, task), table) if table.dataset is None else table.dataset
    raw = _RawData(table, task, workload, config)
    if raw.classes is not None:
        if raw.classes.are_scores and config.num_labels != 1:
            raise BadInput(f"the labels in {table.name} are scores, not classes; pass --set num_labels=1")
        check_class_count(raw.classes.count, config)
    encoder = raw.encoder(workload.seq_len, tokens.target_len(workload))
    dataset = _store((batch for _, batch in raw.batches(encoder)), table)
    if task.finishes_on_read:
        dataset.set_transform(partial(task.finish, encoder=encoder))
    # What the model cannot take is better refused now than in the first training step.
    task.collate([dataset[0]], config, workload)
    return dataset


def profile(data: Any, workload: Workload, config: Any) -> DataProfile:
    """Count and measure the samples, without storing them."""
    task, table = get_task(workload.task), open_table(data, known_names(workload.text_column))
    if task.input_name in table.examples:
        _require_length(table)
        return _measure(_encoded_records(table, task), table, task, workload, config)
    raw = _RawData(table, task, workload, config)
    records = (
        (place, dict(zip(batch, values, strict=True)))
        for places, batch in raw.batches(raw.encoder(None, None))
        for place, *values in zip(places, *batch.values(), strict=True)
    )
    measured = _measure(records, table, task, workload, config)
    return measured.replace(
        skipped=raw.skipped,
        column=",".join(raw.roles.inputs),
        labels=raw.classes.count if raw.classes else None,
        label_names=raw.classes.names if raw.classes else (),
    )


@dataclass
class _RawData:
    table: Table
    task: Task
    workload: Workload
    config: Any
    # Rows with an empty input, in the latest whole pass.
    skipped: int = 0

    @cached_property
    def roles(self) -> Roles:
        _require_length(self.table)
        return self.task.roles(ColumnFinder(self.table, self.workload.text_column))

    @cached_property
    def classes(self) -> Classes | None:
        if not self.task.new_head:
            return None
        values = (
            (place, label)
            for place, sample in self._samples()
            for label in (as_list(sample.answer) if self.task.labels_tokens else [sample.answer])
        )
        names = self.table.class_names.get(self.roles.answer or "", ())
        return find_classes(values, self.config, names, _wants_scores(self.task, self.workload, self.config))

    def encoder(self, seq_len: int | None, target_len: int | None) -> Encoder:
        return Encoder(require_processor(self.workload), self.config, self.table.folder, seq_len, target_len)

    def batches(self, encoder: Encoder) -> Iterator[tuple[list[str], Columns]]:
        """Encoded columns, after the places of their rows."""
        samples = self._samples()
        while chunk := [(place, self._numbered(sample)) for place, sample in islice(samples, _BATCH_ROWS)]:
            try:
                batch = self.task.encode([sample for _, sample in chunk], encoder)
            except BadInput:
                self._blame(chunk, encoder)
                raise
            yield [place for place, _ in chunk], batch

    def _blame(self, chunk: list[tuple[str, Raw]], encoder: Encoder) -> None:
        """Encode a refused batch one sample at a time, to say where the fault is."""
        for place, sample in chunk:
            try:
                self.task.encode([sample], encoder)
            except BadInput as error:
                raise BadInput(f"{place}: {error}") from None

    def _samples(self) -> Iterator[tuple[str, Raw]]:
        skipped = 0
        for place, row in self.table.records():
            inputs = tuple(_optional(row, column) for column in self.roles.inputs)
            if not all(map(is_blank, inputs)):
                yield place, Raw(inputs, _optional(row, self.roles.answer) if self.roles.answer else None)
            elif not all(map(is_blank, row.values())):
                # An empty input is skipped, but a row of another shape is a mistake.
                try:
                    cell(row, self.roles.inputs[0])
                except KeyError:
                    raise BadInput(
                        f"{place} has no {self.roles.inputs[0]}, only {shown(list(row))}; correct it"
                    ) from None
                skipped += 1
        self.skipped = skipped

    def _numbered(self, sample: Raw) -> Raw:
        if self.classes is None:
            return sample
        if self.task.labels_tokens:
            return Raw(sample.inputs, [self.classes.number(tag) for tag in as_list(sample.answer)])
        return Raw(sample.inputs, self.classes.number(sample.answer))


def _wants_scores(task: Task, workload: Workload, config: Any) -> bool:
    """Whether whole numbers are scores. Some configs with no head at all say num_labels=1."""
    has_head = any(task.owns(name, config) for name in config.architectures or ())
    is_meant = has_head or "num_labels" in workload.overrides or config.problem_type == "regression"
    return config.num_labels == 1 and is_meant and not task.labels_tokens


def _optional(row: Row, column: str) -> Any:
    try:
        return cell(row, column)
    except KeyError:
        return None


def _require_length(table: Table) -> None:
    if table.dataset is not None and not isinstance(table.dataset, Sized):
        raise BadInput("a streamed dataset can be neither counted nor encoded here; give one with a length")


def _encoded_records(table: Table, task: Task) -> Iterator[Record]:
    """The model's inputs alone, as arrays."""
    names = [name for name in (task.input_name, *_MODEL_INPUTS) if name in table.examples]
    for place, row in table.records():
        yield place, {name: _numbers(row.get(name), f"{place}: {name}") for name in names}


def _numbers(value: Any, name: str) -> Any:
    try:
        # A CSV cell holds a list or a number as text.
        array = np.asarray(json.loads(value) if isinstance(value, str) else value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise BadInput(f"{name} is {shown(value)}; in encoded data it must hold only numbers")
    return array


def _encoded_batches(table: Table, task: Task) -> Iterator[Columns]:
    records = _encoded_records(table, task)
    while rows := [row for _, row in islice(records, _BATCH_ROWS)]:
        yield {name: [row[name].tolist() for row in rows] for name in rows[0]}


def _measure(
    records: Iterable[Record], table: Table, task: Task, workload: Workload, config: Any
) -> DataProfile:
    samples = longest = longest_target = cut = classes = 0
    vocabulary = tokens.text_setting(config, "vocab_size") if task.has_length else 0
    are_scores = task.new_head and _wants_scores(task, workload, config)
    for place, row in records:
        try:
            ids = tokens.unpadded(row, "input_ids") if task.has_length else tokens.as_ids([])
            target = task.target_length(row, config) if task.has_target else 0
            classes = max(classes, _classes_needed(row, task, are_scores) if task.new_head else 0)
        except BadInput as error:
            raise BadInput(f"{place}: {error}") from None
        if len(ids) and ids.max() >= vocabulary:
            raise BadInput(
                f"{place}: the token id {ids.max()} is beyond the model's {vocabulary} tokens; "
                "encode the data with this model's tokenizer"
            )
        samples += 1
        longest, longest_target = max(longest, len(ids)), max(longest_target, target)
        cut += len(ids) > workload.seq_len or target > tokens.target_len(workload)
    if not samples:
        raise _no_samples(table)
    return DataProfile(
        samples=samples,
        longest=longest,
        longest_target=longest_target if task.has_target else None,
        cut=cut,
        labels=classes or None,
    )


def _classes_needed(row: Row, task: Task, are_scores: bool) -> int:
    labels = np.asarray(tokens.required(row, "labels", "label"))
    if not task.labels_tokens and labels.size > 1:
        return labels.size
    if not task.labels_tokens and (labels.dtype.kind == "f" or are_scores):
        return 1
    return max(int(labels.max(initial=0)) + 1, 2)


def _no_samples(table: Table) -> BadInput:
    return BadInput(f"{table.name} has no samples: every input is empty; check the file and --text-column")


def _store(batches: Iterable[Columns], table: Table) -> Any:
    """Write the batches to an Arrow file that lasts as long as this process, and map it."""
    import datasets
    import pyarrow

    # Not the system's temporary folder, which is often held in RAM.
    cache = Path(datasets.config.HF_DATASETS_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="autofit-", dir=cache)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = str(Path(folder) / "samples.arrow")
    try:
        blocks = map(pyarrow.table, batches)
        first = next(blocks, None)
        if first is None:
            raise _no_samples(table)
        with pyarrow.ipc.new_stream(path, first.schema) as writer:
            for block in chain([first], blocks):
                writer.write_table(block.cast(first.schema))
    except pyarrow.ArrowException as error:
        raise BadInput(
            f"the rows of {table.name} differ in type ({first_line(error)}); write them all alike"
        ) from error
    return datasets.Dataset.from_file(path)
