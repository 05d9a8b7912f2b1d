"""Count and measure the user's samples without storing them.

Every row is read. Of large data only some are encoded, and the others' lengths follow from their size in bytes.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from autofit.data.labels import MOST_CLASSES
from autofit.data.table import Record, located
from autofit.description import DataProfile
from autofit.errors import BadInput
from autofit.library_types import ModelConfig
from autofit.samples.reading import Placed, Reading
from autofit.setup import Workload
from autofit.tasks import tokens
from autofit.tasks.encoding import size_of
from autofit.tasks.tokens import Row

# Each of these takes a tokenizer about three seconds of one core.
_MOST_ROWS = 4000
_MOST_BYTES = 4 * 2**20
# A longer text is measured by its start.
_MOST_CHARS = 2**17
_EXAMPLE_TOKENS = 2048
_EXAMPLE_PIECES = 8
_PIECE_CHARS = 160

Lengths = NDArray[np.int64]


class Measurement:
    def __init__(self, data: object, workload: Workload, config: ModelConfig) -> None:
        self._reading = reading = Reading(data, workload, config)
        self._came_encoded = reading.task.input_name in reading.table.examples
        self._classes, self._longest_stored, self._estimated = 0, 0, False
        self._examples: list[Row] = []
        # For each raw sample, whether it is plain text.
        self._plain = bytearray()
        reading.require_length()
        lengths = self._measure(reading.ready_rows()) if self._came_encoded else self._of_raw()
        if not len(lengths):
            raise reading.no_samples()
        # For each sample, before any cut.
        self.inputs, self.targets, self._first_scored = lengths.T
        self.is_plain = np.frombuffer(self._plain or bytes(len(lengths)), dtype=bool)

    def _of_raw(self) -> Lengths:
        reading, found = self._reading, array("q")
        for place, sample in reading.samples():
            found.append(size_of(sample))
            with located(place):
                self._plain.append(reading.task.plain_text(sample) is not None)
        sizes = np.asarray(found)
        chosen, shares = _chosen(sizes), list[float]()

        def clipped() -> Iterator[Placed]:
            for index, (place, sample) in zip(chosen, reading.picked(set(chosen.tolist())), strict=True):
                start = reading.task.clipped(sample, _MOST_CHARS)
                shares.append(size_of(start) / sizes[index])
                yield place, start

        measured = self._measure(reading.encoded(clipped()))
        measured[:, 0] = measured[:, 0] / shares
        is_partial = len(chosen) < len(sizes) or any(share < 1 for share in shares)
        self._estimated = reading.task.has_length and is_partial
        if len(chosen) == len(sizes):
            return measured
        # A sample that was not encoded is taken to be like the one nearest in the order of sizes.
        ranks = np.argsort(np.argsort(sizes, kind="stable"))
        by_rank = np.argsort(ranks[chosen])
        nearest = np.interp(ranks, ranks[chosen][by_rank], np.arange(len(chosen))).round().astype(np.int64)
        return measured[by_rank[nearest]]

    def _measure(self, records: Iterable[Record]) -> Lengths:
        task, config, found = self._reading.task, self._reading.config, array("q")
        vocabulary = tokens.text_setting(config, "vocab_size") if task.has_length else 0
        for place, row in records:
            with located(place):
                lengths = task.input_length(row), task.target_length(row, config), task.first_scored(row)
                found.extend(lengths)
                if task.has_length and self._came_encoded:
                    self._longest_stored = max(self._longest_stored, np.size(row["input_ids"]))
                if task.new_head and self._came_encoded:
                    self._classes = max(self._classes, self._classes_needed(row))
                most = tokens.unpadded(row, "input_ids").max(initial=0) if task.has_length else -1
                if most >= vocabulary:
                    step = "encode the data with this model's tokenizer"
                    raise BadInput(f"the token id {most} is beyond the model's {vocabulary} tokens; {step}")
            if not self._examples and not self._came_encoded:
                self._examples.append(row)
        return np.array(found).reshape(-1, 3)

    def _classes_needed(self, row: Row) -> int:
        labels, by_token = np.asarray(tokens.labels_of(row)), self._reading.task.labels_tokens
        if not by_token and labels.size > 1:
            return labels.size
        if not by_token and (labels.dtype.kind == "f" or self._reading.wants_scores):
            return 1
        if (wrong := labels[(labels != tokens.IGNORED) & ((labels < 0) | (labels >= MOST_CLASSES))]).size:
            raise BadInput(
                f"the label {wrong.flat[0]} is no class number from 0 to {MOST_CLASSES - 1:,}; correct or remove it"
            )
        return max(int(labels.max(initial=0)) + 1, 2)

    def lost_share(self, workload: Workload) -> float:
        """The share of the average sample that the workload's lengths cut away."""
        kept = np.minimum(1, workload.seq_len / np.maximum(self.inputs, 1))
        kept = np.minimum(kept, tokens.target_len(workload) / np.maximum(self.targets, 1))
        kept = np.where(self._first_scored < workload.seq_len, kept, 0)
        return float(1 - np.where(self.is_plain, 1, kept).mean())

    def _pieces(self, lengths: Lengths, length: int) -> Lengths:
        """The lengths of the samples that plain texts of these lengths are split into."""
        if not len(lengths):
            return lengths
        room = self._reading.encoder.room(length)
        special = length - room
        full, rest = np.divmod(lengths - special, room)
        return np.concatenate([np.full(full.sum(), length), rest[rest > 0] + special])

    def profile(self, workload: Workload) -> tuple[DataProfile, list[str]]:
        """At the workload's lengths. With it come the notes on what is left out."""
        reading, task, notes = self._reading, self._reading.task, self._reading.notes
        kept = self._first_scored < workload.seq_len
        if unscored := int((~kept).sum()):
            notes.append(
                f"{'About ' if self._estimated else ''}{unscored:,} of {len(kept):,} rows are left out, "
                f"since {workload.seq_len} tokens end before their answer starts."
            )
        is_split = self.is_plain & (self.inputs > workload.seq_len)
        is_cut = (self.inputs > workload.seq_len) | (self.targets > tokens.target_len(workload))
        pieces = self._pieces(self.inputs[is_split], workload.seq_len)
        lengths = np.concatenate([self.inputs[kept & ~is_split], pieces])
        classes = None if self._came_encoded else reading.classes
        percentiles = np.percentile(lengths if len(lengths) else self.inputs, range(101), method="nearest")
        profile = DataProfile(
            samples=len(lengths),
            longest=int(self.inputs.max()),
            longest_target=int(self.targets.max()) if task.has_target else None,
            longest_stored=self._longest_stored,
            cut=int((is_cut & kept & ~is_split).sum()),
            split=int(is_split.sum()),
            skipped=reading.skipped + unscored,
            column=None if self._came_encoded else ",".join(reading.roles.inputs),
            labels=classes.count if classes else self._classes or None,
            label_names=classes.names if classes else (),
            percentiles=tuple(map(int, percentiles)) if task.has_length else (),
            tokens=int(np.minimum(lengths, workload.seq_len).sum()),
            target_tokens=int(np.minimum(self.targets[kept], tokens.target_len(workload)).sum()),
            estimated=self._estimated,
            example=example(reading, self._examples[0], workload) if self._examples else (),
        )
        return profile, notes


def _chosen(sizes: Lengths) -> Lengths:
    """The indexes to encode: all, or else the first, the largest and an even spread of the rest."""
    costs, order = np.minimum(sizes, _MOST_CHARS), np.argsort(sizes, kind="stable")
    if len(sizes) <= _MOST_ROWS and costs.sum() <= _MOST_BYTES:
        return np.arange(len(sizes))
    largest = order[::-1][: _MOST_ROWS // 8]
    largest = largest[np.cumsum(costs[largest]) <= _MOST_BYTES / 3]
    count = int(min(_MOST_ROWS / 2, _MOST_BYTES / 2 / costs.mean()))
    return np.unique([0, *largest, *order[np.linspace(0, len(order) - 1, count).astype(np.int64)]])


def example(reading: Reading, row: Row, workload: Workload) -> tuple[tuple[str, bool], ...]:
    """An encoded row as the model sees it, in short pieces, each with whether the loss counts it."""
    task, classes, tokenizer = reading.task, reading.classes, reading.encoder.tokenizer
    ids = list(row.get("input_ids", ()))[: min(workload.seq_len, _EXAMPLE_TOKENS)]
    labels = row.get("labels")
    if isinstance(labels, list) and not task.has_target:
        runs = groupby(zip(ids, labels, strict=False), key=lambda pair: pair[1] != tokens.IGNORED)
        pieces = [(tokenizer.decode([token for token, _ in run]), is_scored) for is_scored, run in runs]
    else:
        pieces = [(tokenizer.decode(ids), labels is None)] if ids else []
        if isinstance(labels, list):
            pieces.append((tokenizer.decode(labels[: tokens.target_len(workload)]), True))
        elif labels is not None:
            pieces.append((classes.names[labels] if classes and classes.names else str(labels), True))
    half = _PIECE_CHARS // 2
    short = [
        (text if len(text) <= _PIECE_CHARS else f"{text[:half]} … {text[-half:]}", scored)
        for text, scored in pieces
    ]
    return (*short[:_EXAMPLE_PIECES], ("…", False)) if len(short) > _EXAMPLE_PIECES else tuple(short)
