"""What a task is: its model class, its worst sample, and how data becomes its batches."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from autofit.data.columns import ColumnFinder, Roles
from autofit.data.conversations import Note
from autofit.data.table import is_blank, optional, shown
from autofit.errors import BadInput
from autofit.library_types import ModelConfig, Tensor
from autofit.setup import Workload
from autofit.tasks.encoding import Encoder, Raw, clip, size_of
from autofit.tasks.tokens import IGNORED, Batch, Row, as_ids, labels_of, unpadded

Columns = dict[str, list[Any]]


def model_classes(auto_classes: Sequence[str], config: ModelConfig) -> tuple[str, tuple[str, ...]]:
    """The first Auto class that has this model, and the names of the classes that it would load."""
    from transformers.models.auto import modeling_auto

    for auto_class in auto_classes[:1] if config.is_encoder_decoder else auto_classes:
        if remote := (getattr(config, "auto_map", None) or {}).get(auto_class):
            return auto_class, (remote.rpartition(".")[2],)
        # The table of names behind the lazy one, which would import the model's code.
        if names := getattr(modeling_auto, auto_class)._model_mapping._model_mapping.get(config.model_type):
            return auto_class, (names,) if isinstance(names, str) else tuple(names)
    return auto_classes[0], ()


class Task(ABC):
    name: str
    # The transformers Auto class, and those for the model types that it lacks.
    auto_class: str
    other_auto_classes: Sequence[str] = ()
    # None where PEFT's wrappers would pass arguments that the model does not take.
    peft_task: str | None = None
    new_head = False
    has_target = False
    # False where --seq-len means nothing.
    has_length = True
    # The model's input: data that has this column is already encoded.
    input_name = "input_ids"
    # Whether a sample has a label for each token, and not one in all.
    labels_tokens = False
    # Whether plain text gets the end token, so that the model learns to stop.
    closes_text = False
    processor_class = "AutoTokenizer"
    processor_options: Mapping[str, Any] = {}
    # The Trainer and its arguments' class, and the package that they need beyond autofit's own.
    trainer = "autofit.builtin.trainer:WeightedTrainer"
    arguments_class = "transformers:TrainingArguments"
    needs: str | None = None
    # What the arguments are unless the recipe sets them.
    default_arguments: Mapping[str, Any] = {}
    # For `full` and `lora`, where they differ from those of fine-tuning.
    learning_rates: Mapping[str, float] = {}

    @property
    def auto_classes(self) -> tuple[str, ...]:
        return self.auto_class, *self.other_auto_classes

    def supports(self, config: ModelConfig) -> bool:
        return bool(model_classes(self.auto_classes, config)[1])

    def owns(self, architecture: str, config: ModelConfig) -> bool:
        """Whether this entry of a config's `architectures` is a model for this task, listed or only named so."""
        ending = self.auto_class.removeprefix("AutoModel")
        return architecture in model_classes(self.auto_classes, config)[1] or architecture.endswith(ending)

    @abstractmethod
    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        """A seeded, encoded sample. Any batch of consecutive ones is the worst batch for memory."""

    @abstractmethod
    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        """Encoded rows as the model's inputs, with `labels`, cut to the workload's lengths."""

    def count_scored(self, batch: Batch) -> Tensor | None:
        """How many terms the batch's loss is the mean of. None where that is not known."""
        labels = batch.get("labels")
        if labels is None or not hasattr(labels, "ne"):
            return None
        return (labels[..., 1:] if self.peft_task == "CAUSAL_LM" else labels).ne(IGNORED).sum()

    @abstractmethod
    def roles(self, finder: ColumnFinder) -> Roles:
        """The columns of raw data that this task reads."""

    def read(self, row: Row, roles: Roles, encoder: Encoder, note: Note) -> Raw | None:
        """One row's values, or None to leave it out. Whatever is left out gets a `note`.

        Every row goes through this, also where only some are encoded, so it must be quick.
        """
        inputs = tuple(optional(row, column) for column in roles.inputs)
        if all(map(is_blank, inputs)):
            return self.empty(row, roles, note)
        return Raw(inputs, optional(row, roles.answer) if roles.answer else None)

    def empty(self, row: Row, roles: Roles, note: Note) -> Raw | None:
        """An empty input is left out, but a row of another shape is a mistake."""
        if all(map(is_blank, row.values())):
            return None
        if all(optional(row, column, absent=...) is ... for column in roles.inputs):
            raise BadInput(f"has no {roles.inputs[0]}, only {shown(list(row))}; correct it")
        note("Rows with an empty input are left out")
        return None

    def clipped(self, sample: Raw, chars: int) -> Raw:
        """The sample with only the start of each long text, so that a book costs no more to encode than a page."""
        if size_of(sample) <= chars:
            return sample
        inputs = tuple(clip(value, chars) for value in sample.inputs) if self.has_length else sample.inputs
        return Raw(inputs, sample.answer if self.new_head else clip(sample.answer, chars))

    def plain_text(self, sample: Raw) -> str | None:
        """The sample's text, where any part of it is a sample too. A long one is then split, and not cut."""
        return None

    @abstractmethod
    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        """Raw samples as the columns to store. A value of None is left out of its row."""

    def finish(self, stored: Row, encoder: Encoder) -> Row:
        """The part of encoding that is done at each read, because it is random or its result is large."""
        return stored

    def is_encoded(self, names: Collection[str]) -> bool:
        """Whether `collate` takes rows with these columns."""
        return self.input_name in names

    def input_length(self, row: Row) -> int:
        """The tokens in an encoded row's input, or in the longest of its inputs, without padding."""
        return len(unpadded(row, "input_ids")) if self.has_length else 0

    def text_lengths(self, row: Row) -> list[int]:
        """The tokens in each of an encoded row's texts, for a task that pads them apart."""
        return []

    def first_scored(self, row: Row) -> int:
        """The position of the first token that the loss counts. A sample that is cut before it is left out."""
        return 0

    def target_length(self, row: Row, config: ModelConfig) -> int:
        """The tokens in an encoded row's target, without padding."""
        return int((as_ids(labels_of(row)) != IGNORED).sum()) if self.has_target else 0
