"""What is known about a model and its data before any recipe is tried."""

from itertools import pairwise
from typing import Any

from pydantic import field_serializer

from autofit.setup import Frozen, Workload


class ModelFacts(Frozen):
    # Zero where the model could not be built without real memory.
    parameters: int = 0
    largest_tensor: int = 0
    hidden_size: int | None = None
    positions: int | None = None
    layers: int | None = None
    # Two small layer counts from which the full depth can be extrapolated; none if layers are not alike.
    coarse_depths: tuple[int, ...] = ()
    # Every size that the model's tensors might be a multiple of, whatever the batch.
    dimensions: tuple[int, ...] = ()
    from_transformers: bool = True
    supports_checkpointing: bool = False
    attention_kernels: tuple[str, ...] = ()
    task: str = ""
    # The config's name for the architecture.
    model_type: str | None = None
    # Whether it has repeated layers; fewer heads of keys than of queries; and no recurrence or convolution in time.
    has_layers: bool = False
    grouped_heads: bool = False
    only_attends: bool = False
    # The task's PEFT task_type, and whether the task adds an untrained head.
    peft_task: str | None = None
    new_head: bool = False
    # False where an input is no sequence of tokens, as with images.
    has_length: bool = True
    # The model's children beside its body.
    head_modules: tuple[str, ...] = ()
    # The modules that encode images; for text alone, all those beside the language model.
    vision_tower: tuple[str, ...] = ()
    # By method, where the task needs others than fine-tuning does.
    learning_rates: dict[str, float] = {}
    # The method that the checkpoint is quantised with, and its BitsAndBytesConfig where that is bitsandbytes.
    quantised_with: str | None = None
    quantization_config: dict[str, Any] = {}
    # The share of the weights that bitsandbytes would quantise.
    quantisable: float = 1.0
    # The PEFT config of the adapter that training goes on from.
    adapter: dict[str, Any] | None = None
    # What the installed transformers calls checkpointing, and the keywords that it takes.
    checkpointing_argument: str = "gradient_checkpointing"
    checkpointing_keywords: tuple[str, ...] = ()
    # Strategy name to the reason why its `probe` refused this model.
    refusals: dict[str, str] = {}
    # Why its samples affect each other, so that accumulation cannot stand in for a part of the batch.
    keeps_batch: str | None = None
    # Why the model cannot be dry-run, if so.
    dry_run_error: str | None = None

    @property
    def why_only_adapters(self) -> str | None:
        """Why the model's own weights cannot train, if so."""
        if self.adapter is not None:
            return "training goes on from a LoRA adapter"
        return (
            "the checkpoint's weights are quantised, so only adapters can train"
            if self.quantization_config
            else None
        )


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

    def padded_tokens(self, batch_size: int, seq_len: int) -> float:
        """The mean length of a random batch, which is that of its longest sample after the cut."""
        lengths = [min(length, seq_len) for length in self.percentiles]
        means = [(low + high) / 2 for low, high in pairwise(lengths)]
        # The last hundredth may hold one outlier or many. The sum of all tokens tells which.
        rest = self.tokens / self.samples * len(means) - sum(means[:-1])
        means[-1] = min(max(rest, lengths[-2]), lengths[-1])
        below = [(at / len(means)) ** batch_size for at in range(len(lengths))]
        return sum(mean * (high - low) for mean, (low, high) in zip(means, pairwise(below), strict=True))


class Description(Frozen):
    """A job's model and data, looked at."""

    workload: Workload
    facts: ModelFacts
    data: DataProfile | None = None
    notes: list[str] = []

    @field_serializer("data")
    def _with_example(self, data: DataProfile | None) -> dict[str, Any] | None:
        """A description is made in another process than the one that prints it."""
        return None if data is None else {**data.model_dump(), "example": data.example}
