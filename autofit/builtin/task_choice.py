"""The task that a model and its data point to, where the user names none."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np

from autofit.data import columns
from autofit.data.columns import ColumnFinder
from autofit.data.table import Table, is_blank, optional, plain_name, shown
from autofit.errors import BadInput
from autofit.models.adapter import Adapter
from autofit.models.pooling import modules_of
from autofit.setup import Workload
from autofit.tasks import Task, dpo, embedding, get_task, image_text, infer_task
from autofit.tasks.encoding import as_list, clip
from autofit.tasks.tokens import Row

_CLASSES, _TAGS = "sequence-classification", "token-classification"
# The tasks of pretraining, which say little about what a model is now meant for.
_GENERAL = ("causal-lm", "masked-lm", "image-text")
# Enough rows for a few classes to come twice.
_ROWS = 200
# Longer than a sentence that has a tag for each word, or a document of them.
_TEXT_CHARS = 20_000
# Longer values are texts. The longest class of Banking77 has 48 characters.
_LABEL_CHARS = 64
# Corpora for language models have these too, to say where a text is from or how good it is.
_ALSO_METADATA = ("category", "score")
_METADATA = re.compile(
    r"(.*[_.])?(id|url|date|time|timestamp|year|source|split|lang|language|author|length|count)"
)


def choose_task(
    workload: Workload, config: Any, adapter: Adapter | None, table: Table | None
) -> tuple[Task, list[str]]:
    """By the adapter, the model's files, its config and the data's columns, in that order. With it comes a note."""
    if adapter and adapter.task:
        return get_task(adapter.task), []
    if any(kind == "Pooling" for kind, _ in modules_of(workload)):
        return get_task("embedding"), []
    task = infer_task(config)
    if table is None or task.name not in _GENERAL:
        return task, []
    if task.name == "image-text" and not image_text.has_images(table.examples):
        task = get_task("causal-lm")
    name, because = _of_data(task, ColumnFinder(table, workload.text_column))
    if name == task.name:
        return task, []
    return get_task(name), [f"The task is {name}, since the data has {' and '.join(because)}."]


def require_same_task(workload: Workload, table: Table) -> None:
    """Refuse data that a search would have taken for another task than the one that it chose unasked."""
    if not workload.default_task or workload.task not in _GENERAL:
        return
    name, because = _of_data(get_task(workload.task), ColumnFinder(table, workload.text_column))
    if name != workload.task:
        raise BadInput(
            f"{table.name} has {' and '.join(because)}, which is data for {name}, but the recipe was fitted for "
            f"{workload.task}; search again with this --data, or with --task {workload.task} to train that on it"
        )


def _of_data(task: Task, finder: ColumnFinder) -> tuple[str, Sequence[str]]:
    """The task, and the columns that tell it."""
    is_encoder = task.name == "masked-lm"
    # Columns that the user names are no pair to be found.
    if not finder.chosen:
        if not is_encoder and (pair := dpo.pair_in(finder)):
            return "dpo", pair
        if pair := finder.together(embedding.PAIRS[:3]):
            return "embedding", pair
    if is_encoder:
        return _for_encoder(finder)
    if task.name == "causal-lm":
        _refuse_labels(finder)
    return task.name, ()


def _refuse_labels(finder: ColumnFinder) -> None:
    """A decoder is trained as a classifier about as often as on the text of labelled data."""
    names = [name for group in columns.LABEL for name in group if name not in _ALSO_METADATA]
    if finder.every(columns.DIALOGUE["chat"]) or finder.every(columns.DIALOGUE["reply"]):
        names = ["label"]  # It marks bad answers, where the others sort dialogues by their topic.
    named = [column for column in finder.every(names) if not finder.chosen or column in finder.chosen]
    if finder.chosen == tuple(named):
        return
    rows = _first_rows(finder.table) if named else []
    for column in named:
        values = _values(rows, column)
        if _are_labels(values) and not ("input_ids" in finder.table.examples and len(as_list(values[0])) > 1):
            raise _unclear(finder, column, _CLASSES, "causal-lm")


def _for_encoder(finder: ColumnFinder) -> tuple[str, Sequence[str]]:
    table = finder.table
    if "input_ids" in table.examples:
        column = next(iter(finder.every(("labels", "label"))), None)
        if column and len(as_list(table.examples[column])) > 1:
            raise _unclear(finder, column, _TAGS, "masked-lm")
        return (_CLASSES, ("input_ids", column)) if column else ("masked-lm", ())
    rows = _first_rows(table)
    labels = finder.every([name for group in (*columns.TAGS, *columns.LABEL) for name in group])
    inputs = finder.chosen[:1] or finder.together(columns.TEXT_PAIRS)
    inputs = inputs or (finder.named(columns.WORDS[:2]) or finder.input(columns.TEXT, labels),)
    # A second name in --text-column is the label, unless it is the other text of a pair.
    named = [*finder.chosen[1:], *labels]
    others = [column for column in dict.fromkeys(named) if column not in inputs]
    for column in others:
        if _are_tags(rows, inputs[0], column):
            return _TAGS, (inputs[0], column)
    free = (
        column for column in finder.free([*inputs, *others]) if not _METADATA.fullmatch(plain_name(column))
    )
    unnamed = next(
        (
            column
            for column in free
            if _vary_as_labels(_values(rows, column)) or _are_tags(rows, inputs[0], column)
        ),
        None,
    )
    for column in others:
        values = _values(rows, column)
        if column in finder.chosen and not (_vary_as_labels(values) or finder.named(columns.LABEL) == column):
            continue
        is_certain = plain_name(column) in ("label", "labels")
        if not (is_certain or _are_labels(values)) or (unnamed and plain_name(column) in _ALSO_METADATA):
            raise _unclear(finder, column, _CLASSES, "masked-lm")
        return _CLASSES, (*inputs, column)
    if unnamed and not finder.chosen:
        guess = _TAGS if _are_tags(rows, inputs[0], unnamed) else _CLASSES
        raise _unclear(finder, unnamed, guess, "masked-lm", f" --text-column {inputs[0]},{unnamed}")
    return "masked-lm", ()


def _first_rows(table: Table) -> list[Row]:
    """With only the start of each text, so that they take little memory."""
    return [clip(dict(row), _TEXT_CHARS) for _, row in islice(table.records(), _ROWS)]


def _values(rows: Sequence[Row], column: str) -> list[Any]:
    values = (optional(row, column) for row in rows)
    return [value for value in values if not is_blank(value)]


def _are_labels(values: Sequence[Any]) -> bool:
    """Whether they could be classes or scores."""
    kinds = str | int | float | np.generic | Decimal
    return bool(values) and all(
        isinstance(value, kinds) and len(str(value)) <= _LABEL_CHARS for value in values
    )


def _vary_as_labels(values: Sequence[Any]) -> bool:
    """Whether they look like classes or scores: numbers, or words that come again."""
    if not _are_labels(values):
        return False
    texts = list(map(str, values))
    return len(set(texts)) < len(texts) or not any(character.isalpha() for character in "".join(texts))


def _are_tags(rows: Sequence[Row], words: str, tags: str) -> bool:
    """Whether most rows have a tag for each of several words."""
    rows = [row for row in rows if not is_blank(optional(row, tags))]
    if any(isinstance(optional(row, column), dict | bytes) for row in rows for column in (words, tags)):
        return False
    pairs = [(as_list(optional(row, words)), as_list(optional(row, tags))) for row in rows]
    matches = sum(len(sentence) == len(marks) > 1 for sentence, marks in pairs)
    # A text beside its paraphrase has as many words too, but tags are few and come again.
    every = [str(mark) for _, marks in pairs for mark in marks]
    is_named = plain_name(tags) in {name for group in columns.TAGS for name in group}
    return matches > len(rows) / 2 and (is_named or len(set(every)) <= len(every) / 2)


def _unclear(finder: ColumnFinder, column: str, labelled: str, general: str, flags: str = "") -> BadInput:
    return finder.error(
        f"has the column {shown(column)}, so the task is unclear",
        f"search with --task {labelled}{flags} to predict it, or --task {general} to train a language model",
    )
