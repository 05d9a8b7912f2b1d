"""What a search, an estimate or a check found. These classes are the JSON documents."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field

from autofit.description import DataProfile
from autofit.facts import Holder
from autofit.frozen import Frozen
from autofit.hardware.budget import Budget
from autofit.setup import Setup, Value, Workload
from autofit.sizes import format_size

SCHEMA = 1
FOLDER = "$DIR"

Outcome = Literal["fits", "gpu_oom", "host_oom", "diverged", "unsupported", "timeout", "crashed"]
Offloader = Literal["torch", "deepspeed"]
RanOn = Literal["dry-run", "virtual-gpu", "gpu", "cpu"]


class Kind(NamedTuple):
    """The table has a row for each."""

    method: Value
    # How much of what is learned its other choices give up.
    lossy_cost: int
    offloads_with_deepspeed: bool


class Usage(Frozen):
    """Peak memory over a run, or over one of its phases."""

    # All that the process holds on the fullest card: reserved + context. None on a CPU.
    vram_bytes: int | None = None
    # Live tensors on the device that trains.
    allocated_bytes: int | None = None
    # The whole process tree of one machine.
    ram_bytes: int | None = None

    @staticmethod
    def highest(usages: Sequence["Usage"]) -> "Usage":
        return Usage(
            **{name: highest([getattr(usage, name) for usage in usages]) for name in Usage.model_fields}
        )


def highest(values: Sequence[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


class Figures(Usage):
    reserved_bytes: int | None = None
    context_bytes: int | None = None
    # On samples of the full length, and at the lengths of the user's data.
    samples_per_s: float | None = None
    data_samples_per_s: float | None = None
    # Times that the allocator had to release its cache to serve a request, once training was under way.
    allocator_retries: int = 0
    # Weights, gradients and optimizer state at their fullest, which no batch size changes.
    state_bytes: int | None = None
    peak_phase: str | None = None
    phases: dict[str, Usage] = {}
    # These two come from the dry run, and add up to its allocated_bytes and its ram_bytes.
    breakdown: dict[str, int] = {}
    ram_breakdown: dict[str, int] = {}
    fullest_rank: int = 0

    @property
    def speed(self) -> float:
        """Samples a second, on the user's data where that is known. Zero where nothing was timed."""
        return self.data_samples_per_s or self.samples_per_s or 0

    def with_peaks_of(self, ranks: Sequence["Figures"]) -> Self:
        """Each phase at its highest over the ranks. RAM is the first's, since that rank saves."""
        phases = {
            name: Usage.highest([rank.phases.get(name, usage) for rank in ranks]).replace(
                ram_bytes=usage.ram_bytes
            )
            for name, usage in ranks[0].phases.items()
        }
        return self.replace(
            phases=phases,
            vram_bytes=highest([rank.vram_bytes for rank in ranks]),
            reserved_bytes=highest([rank.reserved_bytes for rank in ranks]),
            ram_bytes=ranks[0].ram_bytes,
            ram_breakdown=ranks[0].ram_breakdown,
        )


class Candidate(Figures):
    """One recipe and how it fared."""

    recipe: dict[str, Value]
    evidence: Literal["predicted", "measured"] = "predicted"
    verified: bool = False
    # Where the VRAM figures come from. Speed and RAM are the dry run's on a virtual GPU too.
    ran_on: RanOn = "dry-run"
    outcome: Outcome = "fits"
    reason: str | None = None
    # The recipe in a few words, and what the user gives up by it.
    label: str = ""
    gives_up: list[str] = []
    cost: int = 0
    # The part of the cost that changes what is learned.
    lossy_cost: int = 0
    # Whether the config files and the arguments of from_pretrained cannot say all of it.
    needs_code: bool = False
    # What keeps a part of it in RAM, if anything does.
    offloads_with: Offloader | None = None
    # Whether it is the user's own command as it stands.
    unchanged: bool = False
    # Spread of the timed steps, as a share of their median.
    timing_noise: float = 0.0
    # Whether this run was the whole-run check, and whether a trial was cut short as clearly slower.
    whole_run: bool = False
    pruned: bool = False
    # The time that torch.compile took in its trial. An epoch's time includes it.
    compile_s: float | None = None
    # Whether several samples share a row.
    packed: bool = False
    epoch_s: float | None = None
    tokens_per_s: float | None = None
    # For a command's run. How far its verdict holds, in words, and whether the script came to its end.
    reach: str | None = None
    ran_to_end: bool | None = None
    # The optimizer steps of the whole script, where its run has told them.
    total_steps: int | None = None
    # The lines that hold the most at the peak.
    holders: list[Holder] = []
    # What grows, in words. The peaks include that for the whole run.
    growth: str | None = None
    growth_bytes_per_step: int = 0
    full_at_step: int | None = None
    # The dry run's figures, beside a measurement.
    predicted: Figures | None = None
    log: str | None = None

    @property
    def ran(self) -> bool:
        """Whether it had a trial, on a real or a virtual device."""
        return self.ran_on != "dry-run"

    @property
    def fits(self) -> bool:
        return self.outcome == "fits"

    @property
    def ran_out(self) -> bool:
        return self.outcome in ("gpu_oom", "host_oom")

    @property
    def was_stopped(self) -> bool:
        """Whether its run ended before it had reached its peak."""
        return self.ran and not self.fits and not (self.reason or "").startswith("needs ")

    @property
    def needed(self) -> Usage:
        """Its peaks without the allocator's cache, which grows until the card is full."""
        if self.vram_bytes and self.allocated_bytes:
            return Usage(
                vram_bytes=self.allocated_bytes + (self.context_bytes or 0), ram_bytes=self.ram_bytes
            )
        return self

    @property
    def kind(self) -> Kind:
        return Kind(self.recipe.get("method", ""), self.lossy_cost, self.offloads_with == "deepspeed")

    @property
    def name(self) -> str:
        return f"{self.label}, batch {self.recipe['batch_size']}×{self.recipe['grad_accum']}"


class Effect(Frozen):
    """What one change to a recipe does, by dry run."""

    label: str
    flags: str
    # The labels of the other choices that those flags bring along.
    brings: list[str] = []
    # Changes to the peak of live tensors on the device, and to RAM.
    memory_bytes: int
    ram_bytes: int
    speed_ratio: float
    # The estimate with these flags added. None where the change was only scaled from another run.
    # For a search's winner it is rough, and `fits` is None.
    after: Usage | None = None
    fits: bool | None = None


class Moment(Frozen):
    """Live tensors on the device at one point of a step."""

    phase: str
    breakdown: dict[str, int]


class Prediction(Frozen):
    """All that one dry run tells."""

    figures: Figures
    timeline: list[Moment] = []


class Document(Frozen):
    """What every JSON document holds."""

    budget: Budget
    workload: Workload
    parameters: int = 0
    data: DataProfile | None = None
    # What the whole job trains on, counting each sample once for every epoch.
    samples_in_all: int | None = None
    # The libraries that were sized. Empty for a command, which has its own.
    versions: dict[str, str] = {}
    notes: list[str] = []

    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **self.model_dump(mode="json")}

    def hours_of(self, candidate: Candidate) -> float | None:
        """For the whole job's training steps."""
        if not (self.samples_in_all and candidate.fits and candidate.speed):
            return None
        return (self.samples_in_all / candidate.speed + (candidate.compile_s or 0)) / 3600


class EstimateResult(Document, Candidate):
    """One recipe, estimated or verified."""

    why: list[str] = []
    effects: list[Effect] = []
    # Only for a user's command.
    timeline: list[Moment] = []
    # Options that this job cannot have, each with its reason.
    skipped: dict[str, str] = {}
    # Keys of the user's config that are not in the figures, and cannot change the verdict.
    unaccounted: list[str] = []
    # For the whole job, where its length is known.
    hours: float | None = None


class FittedConfig(Frozen):
    """A framework's or a script's files that train with a winner. The figures are that framework's."""

    # trl, axolotl or llamafactory. Empty for a script's own files.
    framework: str
    # None where nothing that the files can say fits.
    best: Candidate | None = None
    files: list[str] = []
    # In a copy of the user's own files, each changed key with its new value.
    changes: dict[str, Any] = {}
    # What trains with the files, and what checks that. FOLDER stands for the export in both.
    command: str = ""
    check: str = ""
    # What the user has to do before that, such as pass a token that was left out.
    to_do: list[str] = []
    # Each file's text, given the folder. It is not stored, since a user's file may hold tokens.
    texts: Callable[[Path], dict[str, str]] | None = Field(default=None, exclude=True)
    # For a copy, the permissions of the user's file. The copy gets none that this lacks.
    modes: dict[str, int] = Field(default={}, exclude=True)


class Row(Frozen):
    """What an export of one row of the table needs, beside its candidate."""

    setup: Setup
    by_hand: list[str] = []
    notes: list[str] = []
    config: FittedConfig | None = None


class SearchResult(Document):
    """A search."""

    best: Candidate | None
    candidates: list[Candidate]
    # The figure that decided their order: with --data it is the time of an epoch.
    ranked_by: Literal["samples_per_s", "epoch_s"] = "samples_per_s"
    trials: list[Candidate] = []
    advice: list[str] = []
    why: list[str] = []
    effects: list[Effect] = []
    # Options left out, each with its reason.
    skipped: dict[str, str] = {}
    stopped: Literal["interrupted", "timeout"] | None = None
    # The winner's.
    setup: Setup | None = None
    # For a user's command, `setup` has only the changes, and this has what it ran with.
    own_setup: Setup | None = None
    by_hand: list[str] = []
    # For a command with a loop of its own, the words to type. FOLDER stands for the export.
    command: tuple[str, ...] = ()
    configs: list[FittedConfig] = []
    unaccounted: list[str] = []
    timeline: list[Moment] = []
    # One for each candidate that fits, in their order.
    rows: list[Row] = []
    # The number of the row that the user has chosen, which `best` and the winner's fields then stand for.
    row: int | None = None
    # For the whole job with the winner, where its length is known.
    hours: float | None = None


class Point(Candidate):
    values: dict[str, Any]


class SweepTable(Document):
    points: list[Point]
    # For each numeric name: the largest value that fits, for each combination of the other names.
    largest: list[dict[str, Any]] = []


class CardRow(Frozen):
    """What a search finds for one number of one card."""

    gpu: str
    gpus: int
    outcome: Outcome
    reason: str | None = None
    # The winner. None where nothing fits.
    best: Candidate | None = None
    seq_len: int | None = None
    samples_per_s: float | None = None
    hours: float | None = None
    # For one card and one hour, and for the whole job, in the user's own currency.
    price: float | None = None
    cost: float | None = None
    # Whether the speeds of this card's generation were fitted to published runs.
    speed_is_fitted: bool = False


class Comparison(Document):
    """Its budget has only what all the rows share."""

    rows: list[CardRow]


def _checks(usage: Usage, budget: Budget) -> list[tuple[Outcome, str, int | None, int | None]]:
    """For each budget: the outcome of going over it, its name, what is used, and its limit."""
    vram, ram = usage.vram_bytes, usage.ram_bytes
    if not budget.unified_memory:
        return [
            ("gpu_oom", "VRAM", vram, budget.vram_limit_bytes),
            ("host_oom", "RAM", ram, budget.ram_limit_bytes),
        ]
    # The two peaks are added as if they came at one moment, and the larger takes the blame.
    blamed: Outcome = "gpu_oom" if (vram or 0) >= (ram or 0) else "host_oom"
    together = (blamed, "unified memory", (vram or 0) + (ram or 0), budget.ram_limit_bytes)
    if budget.vram_bytes == budget.ram_bytes:
        return [together]
    return [("gpu_oom", "VRAM", vram, budget.vram_limit_bytes), together]


def judge(usage: Usage, budget: Budget) -> tuple[Outcome, str | None]:
    """Whether these peaks stay under both budgets less the headroom."""
    short = [
        (outcome, f"needs {format_size(used)} of {name}, {format_size(used - limit)} over the limit")
        for outcome, name, used, limit in _checks(usage, budget)
        if used is not None and limit is not None and used > limit
    ]
    return (short[0][0], "; ".join(reason for _, reason in short)) if short else ("fits", None)


def budget_shares(usage: Usage, budget: Budget) -> dict[str, float]:
    """The share of each budget that is in use: above 1 does not fit."""
    return {name: used / limit for _, name, used, limit in _checks(usage, budget) if used and limit}


def load_ratio(usage: Usage, budget: Budget) -> float:
    return max(budget_shares(usage, budget).values(), default=0.0)
