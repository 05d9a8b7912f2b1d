"""What a trial's processes tell the caller. Each rank appends these to a file of its own, one line of JSON each."""

import re
from dataclasses import dataclass, field
from typing import Literal

from autofit.devices.meter import Peak
from autofit.facts import Holder, ModelFacts
from autofit.setup import Plain, Setup

# What programs call each of the options that autofit can change.
_BATCH = r"(?!.*(global|total|effective|nominal|sampl|num_|accum))(.*_)?((micro|mini)?batch(_?size)?|[mt]?bsz?)(_.*)?"
_NAMES = {
    "batch": _BATCH,
    "accumulation": r".*(accum|grad_acc|update_freq).*",
    "eval-batch": _BATCH,
    "checkpointing": r"(?!no_|disable)(.*(grad|act).*(checkpoint|ckpt).*|.*use_checkpoint.*|.*recompute.*|remat)",
}


@dataclass(frozen=True)
class Setting(Plain):
    """A count or a switch that a command may take, with the value that it has."""

    name: str
    # As inject/arguments.py spells it, or its path of keys in `file`.
    option: str
    value: bool | int | None
    takes_no_value: bool = False
    # True where nothing shows that the script takes it but a variable of that name.
    is_guess: bool = False
    file: str = ""

    def could_be(self, role: str) -> bool:
        """By its name alone."""
        name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", self.name).lower()
        is_for_evaluation = bool(re.search(r"(^|[._])(eval|val|test)", name))
        fits_role = is_for_evaluation == (role == "eval-batch") and isinstance(self.value, bool) == (
            role == "checkpointing"
        )
        return fits_role and bool(re.fullmatch(_NAMES[role], name.rpartition(".")[2]))


@dataclass(frozen=True, kw_only=True)
class Observations(Plain):
    """What a trial has learned of its program. As an event, it sets the fields that differ from their defaults."""

    # Its class, where a Trainer of the user's trains.
    trainer: str | None = None
    setup: Setup = field(default_factory=Setup)
    model: ModelFacts = field(default_factory=ModelFacts)
    world_size: int = 1
    zero_stage: int | None = None
    steps: int = 0
    samples: int | None = None
    # The longest sequence in its data, and the longest that its model embedded.
    longest: int = 0
    tokens: int = 0
    # Where a few of its samples or batches are far larger than the rest: the largest in words, with its size and theirs.
    outlier: tuple[str, int, int] | None = None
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
    # For a loop of the user's own: the name of its script, what that may take, and the rates of its first steps.
    script: str = ""
    settings: tuple[Setting, ...] = ()
    rates: tuple[float, ...] = ()
    # What a step's losses add up to where each is a mean of 1. None where the graph does not tell.
    loss_weight: float | None = None
    # Whether a forward pass could be followed from the batch to the loss.
    was_followed: bool = False
    # Whether its batches differ in size and come from no loader, so that only a run of them all finds the largest.
    has_uneven_batches: bool = False
    ran_to_end: bool = False
    # Only a trial that has come to its end shows that it does not.
    reads_logits: bool = True
    evaluation_multiple: int = 1
    # The predictions that a whole evaluation keeps, on the card and in one rank's RAM.
    piled_bytes: int = 0
    piled_ram_bytes: int = 0
    missing_modules: tuple[str, ...] = ()
    refusals: dict[str, str] = field(default_factory=dict)
    lacks_hub_kernels: bool = False
    # The attention kernel that it asked for, where a stand-in ran.
    attention: str | None = None
    loads_on_one_rank: bool = False
    # Whether it saved a checkpoint that training can resume from.
    resumes: bool = False
    compile_s: float | None = None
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


@dataclass(frozen=True, kw_only=True)
class Outlook(Plain):
    """How far a command's trial has come, and what the steps that it skips would add. The last one counts."""

    pid: int
    steps: int = 0
    total_steps: int | None = None
    ran_to_end: bool = False
    # False where steps were skipped whose batches could be larger, or a branch that could not be brought forward.
    covers_all: bool = True
    growth_bytes_per_step: int = 0
    # Whether that growth goes on for a number of steps that nothing has told.
    is_open_ended: bool = False
    # The steps of growth that its peaks have in them.
    grown_steps: int = 0
    # On the device: in the steps and epochs, and in an evaluation. And in the RAM beside a card.
    unseen_bytes: int = 0
    unseen_evaluation_bytes: int = 0
    unseen_ram_bytes: int = 0
    # What grows, in words.
    growth: str | None = None
    # Where it branches on the model's results, and whether a tensor's size came from values that were not there.
    on_values: tuple[str, ...] = ()
    guesses_sizes: bool = False


@dataclass(frozen=True)
class Held:
    holders: tuple[Holder, ...]


@dataclass(frozen=True)
class Entered:
    phase: str


@dataclass(frozen=True)
class Timed:
    """One whole optimizer step, at the program's own accumulation."""

    seconds: float
    # Of those, its last micro-step with the optimizer's step.
    last_s: float
    # The shape of its micro-batches, where they were shorter than the worst.
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class ReadsData:
    """The time limit waits meanwhile, since large data takes as long as it takes."""

    has_ended: bool


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Raised:
    """An exception that ended a process."""

    # The names of its class and bases.
    classes: tuple[str, ...]
    text: str
    traceback: str = ""


@dataclass(frozen=True)
class Finished:
    """A rank's last word. Any outcome but `fits` ends the trial on every rank."""

    outcome: Literal["fits", "diverged", "unsupported", "crashed"]
    reason: str | None = None
    # How many processes train together.
    processes: int = 1


Event = Observations | Outlook | Held | Entered | Peak | Timed | ReadsData | Note | Raised | Finished
