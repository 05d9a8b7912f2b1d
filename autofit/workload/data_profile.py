"""What a pass over the user's data found."""

from autofit.setup import Frozen


class DataProfile(Frozen):
    samples: int
    # Tokens in the longest input before any cut; 0 for images and speech.
    longest: int
    # Tokens in the longest target before any cut; None for a task without targets.
    longest_target: int | None = None
    # Samples that the input length or the target length cuts.
    cut: int = 0
    # Rows that have other values but an empty input. They are not among the samples.
    skipped: int = 0
    # The column that the input comes from; None for data that is already encoded.
    column: str | None = None
    # The classes that a head needs for this data: 1 for scores, None for a task without classes.
    labels: int | None = None
    # The name of each class by its number. Empty where the data has only numbers.
    label_names: tuple[str, ...] = ()
