"""The user's data as one task reads it: its columns, its classes and its samples, with notes on what is left out."""

import json
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autofit.data.columns import ColumnFinder, Roles, known_names
from autofit.data.files import open_table
from autofit.data.labels import Classes, find_classes
from autofit.data.table import Notes, Record, listed, located, shown
from autofit.data.totals import with_totals_marked
from autofit.errors import BadInput
from autofit.library_types import ModelConfig
from autofit.models.language import prompt_tokenizer
from autofit.models.processor import require_processor
from autofit.setup import Workload
from autofit.tasks import get_task, tokens
from autofit.tasks.embedding import fitted_lengths
from autofit.tasks.encoding import BATCH_CHARS, Encoder, Raw, chars_for, size_of
from autofit.tasks.tokens import Row

_BATCH_ROWS = 256
_MODEL_INPUTS = ("attention_mask", "token_type_ids", "labels", "label")

# A sample, after the place where the user will find it.
Placed = tuple[str, Raw]


class Reading:
    def __init__(
        self,
        data: object,
        workload: Workload,
        config: ModelConfig,
        *,
        held_out: bool = False,
        classes: Classes | None = None,
    ) -> None:
        """Evaluation data is `held_out`, and takes the `classes` of the training data."""
        self.workload, self.config, self.task = workload, config, get_task(workload.task)
        self.table = open_table(data, known_names(workload.text_column), held_out=held_out)
        self._given_classes = classes
        # Set it to share one that is already loaded: a large vocabulary takes hundreds of megabytes.
        self.processor: Any = None
        # Both of the latest whole pass.
        self._notes, self.skipped = Notes(), 0
        # For each row of that pass, whether it gave a sample.
        self._gives = bytearray()
        self._splits = Notes()
        # Of the samples that were encoded for training, and of those that may have been cut.
        self.rows_encoded = self.rows_cut = 0

    @cached_property
    def roles(self) -> Roles:
        self.require_length()
        finder = ColumnFinder(self.table, self.workload.text_column)
        roles = self.task.roles(finder)
        self.table.notes.extend(finder.guesses)
        self._name_unused([*roles.inputs, roles.answer])
        return roles

    @cached_property
    def encoder(self) -> Encoder:
        """One that cuts nothing."""
        processor = self.processor or require_processor(self.workload)
        prompt_tokenizer(processor, self.workload, self.config)
        scores_all = self.workload.loss_on != "assistant"
        return Encoder(processor, self.config, self.table.folder, scores_all, self.workload.images)

    @cached_property
    def classes(self) -> Classes | None:
        if not self.task.new_head:
            return None
        names = self.table.class_names.get(self.roles.answer or "", ())
        if self._given_classes is not None:
            return self._given_classes.with_stored_names(names)
        are_tags, config, overrides = self.task.labels_tokens, self.config, self.workload.overrides
        answers = ((place, sample.answer) for place, sample in self.samples())
        # The number of classes that the user set: not transformers' default of 2, a trained head's or a search's.
        is_set = "num_labels" in overrides or (config.num_labels > 2 and not self._has_head)
        given = config.num_labels if is_set and "label2id" not in overrides else None
        return find_classes(answers, config, names, self.wants_scores, given, are_tags)

    @property
    def _has_head(self) -> bool:
        return any(self.task.owns(name, self.config) for name in self.config.architectures or ())

    @property
    def wants_scores(self) -> bool:
        """Whether whole numbers are scores. Some configs with no head at all say num_labels=1."""
        is_asked = "num_labels" in self.workload.overrides or self.config.problem_type == "regression"
        is_meant = is_asked or self._has_head
        return self.config.num_labels == 1 and is_meant and not self.task.labels_tokens

    @property
    def notes(self) -> list[str]:
        return [*self.table.notes, *self._notes.sentences(), *self._splits.sentences()]

    def samples(self) -> Iterator[Placed]:
        roles, encoder, notes, skipped = self.roles, self.encoder, Notes(), 0
        gives = bytearray()
        for (place, row), is_total in with_totals_marked(self.table.records()):
            notes.place = place
            if is_total:
                notes.add("Rows of totals are left out")
            with located(place):
                sample = None if is_total else self.task.read(row, roles, encoder, notes.add)
            gives.append(sample is not None)
            if sample is not None:
                yield place, sample
            elif notes.last_place == place:
                skipped += 1
        self._notes, self.skipped, self._gives = notes, skipped, gives

    def picked(self, indexes: Container[int]) -> Iterator[Placed]:
        """Some of the samples that the latest pass gave, by their places in it. Other rows are only parsed."""
        for index, (place, row) in enumerate(compress(self.table.records(), self._gives)):
            if index in indexes and (sample := self.task.read(row, self.roles, self.encoder, lambda _: None)):
                yield place, sample

    def encoded(self, samples: Iterable[Placed]) -> Iterator[Record]:
        """Each sample as a row, with nothing cut. The caller has clipped them."""
        for chunk in self._chunks(samples):
            yield from self._encode(chunk, self.encoder)

    def training_rows(self, samples: Iterable[Placed]) -> Iterator[Record]:
        """The rows to store, at the workload's lengths. Long plain text gives several, and all else is cut."""
        task, length, target_len = self.task, self.workload.seq_len, tokens.target_len(self.workload)
        encoder = replace(self.encoder, seq_len=length, target_len=target_len)
        chars, self._splits = chars_for(max(length, target_len)), Notes()
        for chunk in self._chunks(samples):
            rows = self._encode([(place, task.clipped(sample, chars)) for place, sample in chunk], encoder)
            for (place, sample), (_, row) in zip(chunk, rows, strict=True):
                text, is_full = task.plain_text(sample), task.input_length(row) >= length
                self.rows_encoded += 1
                is_cut = self._cuts_a_column(place, row)
                if text is None and (is_cut or is_full or task.target_length(row, self.config) >= target_len):
                    self.rows_cut += 1
                if text is None or (len(text) <= chars and not is_full):
                    yield place, row
                    continue
                self._splits.place = place
                for index, ids in enumerate(encoder.split(text, closed=task.closes_text)):
                    if index:
                        self._splits.add(f"Texts of over {length} tokens are split into several samples")
                    yield place, {"input_ids": ids}

    def _cuts_a_column(self, place: str, row: Row) -> bool:
        """Whether one of an embedding's texts is longer than its column was fitted for."""
        if not (lengths := self.task.text_lengths(row)):
            return False
        with located(place):
            limits = fitted_lengths(self.workload, len(lengths))
        exceeded = [limit for length, limit in zip(lengths, limits, strict=False) if length > limit]
        if exceeded:
            self._splits.place = place
            self._splits.add(f"Texts are cut to the {exceeded[0]} tokens that their column was fitted for")
        return bool(exceeded)

    def _chunks(self, samples: Iterable[Placed]) -> Iterator[list[Placed]]:
        chunk: list[Placed] = []
        size = 0
        for placed in samples:
            chunk.append(placed)
            size += size_of(placed[1]) if self.task.has_length else BATCH_CHARS
            if size >= BATCH_CHARS or len(chunk) == _BATCH_ROWS:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk

    def _encode(self, chunk: list[Placed], encoder: Encoder) -> list[Record]:
        classes = self.classes
        try:
            with located(chunk[0][0]):
                batch = self.task.encode([self._numbered(sample, classes) for _, sample in chunk], encoder)
        except BadInput:  # One at a time, they tell which is at fault.
            if len(chunk) == 1:
                raise
            return [record for placed in chunk for record in self._encode([placed], encoder)]
        return [
            (place, {name: value for name, value in zip(batch, values, strict=True) if value is not None})
            for (place, _), *values in zip(chunk, *batch.values(), strict=True)
        ]

    def _numbered(self, sample: Raw, classes: Classes | None) -> Raw:
        if classes is None:
            return sample
        if self.task.labels_tokens:
            return Raw(sample.inputs, [classes.number(tag) for tag in sample.answer])
        return Raw(sample.inputs, classes.number(sample.answer))

    def ready_rows(self) -> Iterator[Record]:
        """Of data that came encoded, the model's inputs alone, as arrays."""
        names = [name for name in (self.task.input_name, *_MODEL_INPUTS) if name in self.table.examples]
        self._name_unused(names)
        for place, row in self.table.records():
            yield place, {name: _numbers(row.get(name), f"{place}: {name}") for name in names}

    def require_length(self) -> None:
        if self.table.dataset is not None and not hasattr(self.table.dataset, "__len__"):
            raise BadInput("a streamed dataset can be neither counted nor encoded; give one with a length")

    def no_samples(self) -> BadInput:
        why = " ".join(self.notes) or "Every input is empty."
        step = "pass --loss-on all" if "no answer" in why else "check the file and --text-column"
        return BadInput(f"{self.table.name} has no samples to train on; {step}. {why}")

    def _name_unused(self, used: Iterable[str | None]) -> None:
        taken = tuple(f"{name}." for name in used if name)
        if unused := [name for name in self.table.examples if not f"{name}.".startswith(taken)]:
            self.table.notes.append(f"Columns left out: {listed(unused)}.")


def _numbers(value: object, name: str) -> NDArray[Any]:
    try:
        # A CSV cell holds a list or a number as text.
        array = np.asarray(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, RecursionError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise BadInput(f"{name} is {shown(value)}; in encoded data it must hold only numbers")
    return array
