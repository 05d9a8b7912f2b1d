"""What a trial has observed of a user's command."""

from typing import Literal

from autofit.facts import ModelFacts
from autofit.frozen import Frozen
from autofit.setup import Setup


class Seen(Frozen):
    """What the command's processes told of it."""

    # Its class, where a Trainer trains.
    trainer: str | None = None
    setup: Setup = Setup()
    model: ModelFacts = ModelFacts()
    world_size: int = 1
    zero_stage: int | None = None
    steps: int = 0
    samples: int | None = None
    # The longest sequence in its data, and the longest that its model embedded.
    longest: int = 0
    tokens: int = 0
    # What its loss is over a batch, where that can be put together from the losses of its parts.
    loss: Literal["sum", "mean of samples", "mean of labels"] | None = None
    has_own_loss: bool = False
    # Why another micro-batch would be another training.
    keeps_batch: str | None = None
    # Why it would be, if the user wrote that micro-batch into their own TrainingArguments.
    needs_run: str | None = None
    compares_samples: bool = False
    has_batch_norm: bool = False
    optimizer: str | None = None
    # Only a trial that has come to its end shows that it does not.
    reads_logits: bool = True
    evaluation_multiple: int = 1
    missing_modules: list[str] = []
    refusals: dict[str, str] = {}
    lacks_hub_kernels: bool = False
    loads_on_one_rank: bool = False
    generation_s: float = 0
    generations_per_step: float = 0
    vllm_bytes: int | None = None
    # Each of these ends the trial. Ranks per machine and machines, where they are not the budget's.
    launches: tuple[int, int] | None = None
    asks: str | None = None
    never_steps: bool = False
    returned: str | None = None
    # Why there can be no verdict that it fits.
    unjudged: str | None = None
