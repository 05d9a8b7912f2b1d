"""What is known about a job's model and its data before any recipe is tried."""

from typing import Any

from pydantic import field_serializer

from autofit.facts import ModelFacts
from autofit.frozen import Frozen
from autofit.setup import Workload


class DataProfile(Frozen):
    """What a pass over the user's data found."""

    samples: int
    # Tokens in the longest input before any cut; 0 for images and speech.
    longest: int
    # Tokens in the longest target before any cut; None for a task without targets.
    longest_target: int | None = None
    # Of data that came encoded, the longest input as it is stored, padding included. A user's own collator keeps that.
    longest_stored: int = 0
    # Samples that the input length or the target length cuts.
    cut: int = 0
    # Rows that have other values but an empty input, or no answer within the length. They are not among the samples.
    skipped: int = 0
    # Plain texts that are longer than the length, and became several of the samples.
    split: int = 0
    # The column that the input comes from; None for data that is already encoded.
    column: str | None = None
    # The classes that a head needs for this data: 1 for scores, None for a task without classes.
    labels: int | None = None
    # The name of each class by its number. Empty where the data has only numbers.
    label_names: tuple[str, ...] = ()
    # Tokens in an input before any cut, at each percentile from 0 to 100. Empty for images and speech.
    percentiles: tuple[int, ...] = ()
    # Tokens in all the inputs, and in all the targets, after the cut.
    tokens: int = 0
    target_tokens: int = 0
    # Whether some lengths were estimated from the text's size, as they are for large data.
    estimated: bool = False
    # One sample decoded, in pieces, each with whether the loss counts it.
    example: tuple[tuple[str, bool], ...] = ()
    # Where the data was, if it was files on the machine that searched.
    path: str | None = None

    @field_serializer("example")
    def _without_example(self, example: object) -> tuple[()]:
        """Only the terminal shows it, since exports and reports are passed round."""
        return ()


class SampleLengths(Frozen):
    """What an epoch's time follows from. A column is padded by itself, as the inputs and the targets are."""

    # The tokens in each column after the cut, for all the samples or an even spread of them.
    rows: tuple[tuple[int, ...], ...]
    # For each column: the tokens that memory is sized for, and the texts that a sample has in it.
    fitted: tuple[int, ...]
    texts: tuple[int, ...]
    # The positions that every sample has beside these, for its images or its audio.
    other_tokens: int = 0
    pad_to: int = 1


class Description(Frozen):
    """A job's model and data, looked at."""

    workload: Workload
    facts: ModelFacts
    data: DataProfile | None = None
    # None without data, and where all samples have one size.
    lengths: SampleLengths | None = None
    notes: list[str] = []

    def padded_to(self, multiple: int) -> "Description":
        lengths = self.lengths and self.lengths.replace(pad_to=multiple)
        return self.replace(workload=self.workload.replace(pad_to=multiple), lengths=lengths)

    @field_serializer("data")
    def _with_example(self, data: DataProfile | None) -> dict[str, Any] | None:
        """A description is made in another process than the one that prints it."""
        return None if data is None else {**data.model_dump(), "example": data.example}
