"""Count and measure the user's samples without storing them.

Every row is read. Of large data only some are encoded, and the others' lengths follow from their size in bytes.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby, zip_longest

import numpy as np
from numpy.typing import NDArray

from autofit.data.labels import MOST_CLASSES
from autofit.data.table import Record, located
from autofit.description import DataProfile, SampleLengths
from autofit.errors import BadInput
from autofit.library_types import ModelConfig
from autofit.samples.reading import Placed, Reading
from autofit.setup import Workload
from autofit.tasks import tokens
from autofit.tasks.embedding import fitted_lengths
from autofit.tasks.encoding import Raw, size_of
from autofit.tasks.tokens import Row

# Each of these takes a tokenizer about three seconds of one core.
_MOST_ROWS = 4000
_MOST_BYTES = 4 * 2**20
# A longer text is measured by its start.
_MOST_CHARS = 2**17
# The lengths of this many samples stand for an epoch. They miss only what fewer than one in 4,000 have.
_SPREAD = 2000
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
        self.inputs, self.targets, self._first_scored = lengths.T[:3]
        # For an embedding, each of a sample's texts. Zero for a negative that it does not have.
        self.texts = lengths[:, 3:]
        self.is_plain = np.frombuffer(self._plain or bytes(len(lengths)), dtype=bool)

    @property
    def lists_negatives(self) -> bool:
        """Whether their places say nothing, since they do not come one to a column."""
        return self._came_encoded or len(self._reading.roles.inputs) != self.texts.shape[1]

    def _of_raw(self) -> Lengths:
        reading, found = self._reading, array("q")
        # For each part of a sample, such as its target: the largest size, and the sample that has it.
        largest: dict[int, tuple[int, int]] = {}
        for index, (place, sample) in enumerate(reading.samples()):
            found.append(sum(parts := _sizes(sample)))
            for part, size in enumerate(parts):
                if size > largest.get(part, (0, 0))[0]:
                    largest[part] = size, index
            with located(place):
                self._plain.append(reading.task.plain_text(sample) is not None)
        sizes = np.asarray(found)
        chosen, shares = _chosen(sizes, [index for _, index in largest.values()]), list[float]()

        def clipped() -> Iterator[Placed]:
            for index, (place, sample) in zip(chosen, reading.picked(set(chosen.tolist())), strict=True):
                start = reading.task.clipped(sample, _MOST_CHARS)
                shares.append(sum(_sizes(start)) / sizes[index])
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
        texts: list[list[int]] = []
        vocabulary = tokens.text_setting(config, "vocab_size") if task.has_length else 0
        for place, row in records:
            with located(place):
                lengths = task.input_length(row), task.target_length(row, config), task.first_scored(row)
                found.extend(lengths)
                if own := task.text_lengths(row):
                    texts.append(own)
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
        return np.column_stack([np.array(found).reshape(-1, 3), *zip_longest(*texts, fillvalue=0)])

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
        kept = self._kept_shares(workload)
        kept = np.where(self._first_scored < workload.seq_len, kept, 0)
        return float(1 - np.where(self.is_plain, 1, kept).mean())

    def _kept_shares(self, workload: Workload) -> NDArray[np.float64]:
        """Of each sample, the share that is left of the part that loses most."""
        limits = [workload.seq_len, tokens.target_len(workload), *self._text_limits(workload)]
        parts = np.column_stack([self.inputs, self.targets, self.texts])
        shares: NDArray[np.float64] = (limits / parts.clip(min=1)).min(axis=1).clip(max=1)
        return shares

    def _text_limits(self, workload: Workload) -> list[int]:
        return fitted_lengths(workload, count := self.texts.shape[1])[:count]

    def _trained(self, workload: Workload) -> Lengths:
        """The input and the target of each sample that trains, once long texts are split, and before the cut."""
        is_split = self.is_plain & (self.inputs > workload.seq_len)
        pieces = self._pieces(self.inputs[is_split], workload.seq_len)
        whole = np.column_stack([self.inputs, self.targets])[
            (self._first_scored < workload.seq_len) & ~is_split
        ]
        return np.concatenate([whole, np.column_stack([pieces, np.zeros_like(pieces)])])

    def lengths(self, workload: Workload) -> SampleLengths | None:
        """What the time of an epoch at the workload's lengths follows from."""
        task, images = self._reading.task, workload.images
        columns = workload.columns or ((1, workload.seq_len), (1, tokens.target_len(workload)))
        texts, fitted = np.array(columns).T
        if workload.columns:
            rows = np.maximum.reduceat(self.texts, texts.cumsum() - texts, axis=1)
        else:
            used = [task.has_length, task.has_target]
            rows, texts, fitted = self._trained(workload)[:, used], texts[used], fitted[used]
        if not rows.size:
            return None
        rows = rows.clip(1, fitted)
        count, order = min(len(rows), _SPREAD), np.argsort(rows @ texts, kind="stable")
        spread = rows[order[((np.arange(count) + 0.5) * len(rows) / count).astype(np.int64)]]
        others = images.count * (images.tokens + images.tags) if images else 0
        if not task.has_length:
            others = getattr(self._reading.config, "max_source_positions", 0)
        return SampleLengths(
            rows=spread.tolist(), fitted=fitted.tolist(), texts=texts.tolist(), other_tokens=others
        )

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
        is_cut, lengths = self._kept_shares(workload) < 1, self._trained(workload)[:, 0]
        cut_inputs = np.minimum(lengths, workload.seq_len)
        if self.texts.size:
            cut_inputs = np.minimum(self.texts, self._text_limits(workload))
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
            tokens=int(cut_inputs.sum()),
            target_tokens=int(np.minimum(self.targets[kept], tokens.target_len(workload)).sum()),
            estimated=self._estimated,
            example=example(reading, self._examples[0], workload) if self._examples else (),
        )
        return profile, notes


def _sizes(sample: Raw) -> list[int]:
    return [size_of(part) + 1 for part in (sample.answer, *sample.inputs)]


def _chosen(sizes: Lengths, wanted: list[int]) -> Lengths:
    """The indexes to encode: all, or else the first, those wanted, the largest and an even spread of the rest."""
    costs, order = np.minimum(sizes, _MOST_CHARS), np.argsort(sizes, kind="stable")
    if len(sizes) <= _MOST_ROWS and costs.sum() <= _MOST_BYTES:
        return np.arange(len(sizes))
    largest = order[::-1][: _MOST_ROWS // 8]
    largest = largest[np.cumsum(costs[largest]) <= _MOST_BYTES / 3]
    count = int(min(_MOST_ROWS / 2, _MOST_BYTES / 2 / costs.mean()))
    return np.unique([0, *wanted, *largest, *order[np.linspace(0, len(order) - 1, count).astype(np.int64)]])


def example(reading: Reading, row: Row, workload: Workload) -> tuple[tuple[str, bool], ...]:
    """An encoded row as the model sees it, in short pieces, each with whether the loss counts it."""
    task, classes, tokenizer = reading.task, reading.classes, reading.encoder.tokenizer
    ids = list(row.get("input_ids", ()))[: min(workload.seq_len, _EXAMPLE_TOKENS)]
    labels = row.get("labels")
    if isinstance(labels, list) and not task.has_target:
        runs = groupby(zip(ids, labels, strict=False), key=lambda pair: pair[1] != tokens.IGNORED)
        pieces = [(tokenizer.decode([token for token, _ in run]), is_scored) for is_scored, run in runs]
    else:
        pieces = [(tokenizer.decode(ids), labels is None and task.name != "embedding")] if ids else []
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
