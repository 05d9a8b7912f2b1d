"""What a strategy is made of. Built-in and third-party strategies use this same public module.

A strategy is loaded in a user's command too, so this imports only the standard library.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from autofit.blocks import is_expert_stack, live_models, repeated_blocks
from autofit.errors import BadInput
from autofit.facts import ModelFacts
from autofit.setup import Setup, Value

if TYPE_CHECKING:
    from autofit.description import DataProfile
    from autofit.hardware.budget import Budget
    from autofit.hardware.cards import Card
    from autofit.job import Job
    from autofit.result import Candidate
else:
    Candidate = Any  # Strategies import it for their annotations, and the real one needs pydantic.

__all__ = ["BadInput", "Candidate", "Context", "Option", "Recipe", "Setup", "Strategy", "Value", "When"]
__all__ += ["is_expert_stack", "live_models", "repeated_blocks"]

Recipe = Mapping[str, Value]


class When(IntEnum):
    """How hard a search has to be pressed before it tries an option. A pinned option is always tried."""

    ALWAYS = 0
    MEMORY_BINDS = 1
    LAST_RESORT = 2
    ON_REQUEST = 3


@dataclass(frozen=True)
class Option:
    """One value of a recipe key."""

    value: Value
    when: When = When.ALWAYS
    # What the user gives up by it, and how much: between equally fast recipes the lower sum wins.
    gives_up: str = ""
    cost: int = 0
    # Modules that must import.
    needs: tuple[str, ...] = ()
    # Why it cannot be used for this job.
    unavailable: str | None = None
    # What a script that has only the config files must do, or must not.
    by_hand: str = ""
    # Its name in a table. Empty for the plain choice.
    label: str = ""
    # Where the pins leave a choice, it is tried on the winner alone: no coarse estimate tells what it gains.
    finalists_only: bool = False
    # Whether users count on it, so that the output says why it is unavailable.
    is_expected: bool = False
    # Roughly, the share of each kind of memory that it leaves, and its step time, against the plain option's.
    # A user's command has no dry run, so these say which options are worth a run of it.
    leaves: Mapping[str, float] = field(default_factory=dict)
    slowdown: float = 1
    # Whether what it takes off the card goes to RAM.
    moves_to_ram: bool = False


@dataclass(frozen=True)
class Context:
    """The job that a strategy is asked about."""

    job: Job
    budget: Budget
    model: ModelFacts = field(default_factory=ModelFacts)
    seq_len: int = 1024
    data: DataProfile | None = None
    # Whether the search starts from the user's own config or TrainingArguments.
    has_settings: bool = False
    # Those settings. They are empty for a new file of a framework's.
    own: Setup = field(default_factory=Setup)

    @property
    def card(self) -> Card | None:
        """None on a CPU."""
        return self.budget.card

    @property
    def capability(self) -> tuple[int, int] | None:
        """The card's compute capability; None on a CPU."""
        return self.card.capability if self.card else None


class Strategy(ABC):
    """One technique. Register the class in the entry-point group `autofit.strategies`.

    The module must not import torch at its top: the caller's process loads it too.
    """

    # The recipe key that it offers values for. Several strategies may share one, as the methods do.
    key: str
    # Strategies apply in rising order, and `conflict` and `when` see the keys before their own.
    order: int = 100
    # Whether its options change what is learned. A search of a user's config file then keeps their choice.
    changes_training: bool = False
    # What its hooks do, for the output's list of what the config files lack: "the chunked loss".
    code: str = ""
    # The entry point's name, set when it is loaded.
    name: str = ""
    # True in a trial of a user's command. Where the hooks' memory depends on the data, they then take the worst case.
    is_trial: bool = False

    @abstractmethod
    def options(self, context: Context) -> Sequence[Option]:
        """Its options, the plain one first."""

    @abstractmethod
    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        """The Setup with this value written into it."""

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        """The value that a user's own settings stand for, which need not be an option. None for the plain one.

        By default it is the option that would change nothing in them. `recipe` has the keys before this one.
        """
        plain, *others = (option.value for option in self.options(context))
        for value in reversed(others):
            is_there = (
                self.conflict(value, recipe) is None and self.apply(value, recipe, setup, context) == setup
            )
            if is_there and self.apply(value, recipe, Setup(), context) != self.apply(
                plain, recipe, Setup(), context
            ):
                return value
        return None

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        """Why this value cannot go with the choices made so far."""
        return None

    def when(self, option: Option, recipe: Recipe) -> When:
        """When to try the option, where that depends on the choices made so far."""
        return option.when

    def beside(self, option: Option, recipe: Recipe) -> Option:
        """The option as it is in this recipe, where its `leaves` or its `slowdown` depend on the other choices."""
        return option

    def remedy(self, value: Value, candidate: Candidate) -> Value | None:
        """Another value that is worth a try, given how a candidate with this one fared."""
        return None

    def suggest(self, candidate: Candidate, context: Context) -> str | None:
        """A sentence that names an option which was not searched, and would help this winner or nearest miss."""
        return None

    def diagnose(self, setup: Setup, candidate: Candidate, context: Context) -> str | None:
        """Where a library makes these settings take more memory than they need: the cause, and the way round."""
        return None

    def stand_in(self, setup: Setup) -> Setup:
        """The Setup without what a dry run cannot see of this strategy. It plans trials, and gives no verdict."""
        return setup

    def probe(self, model: Any, inputs: Mapping[str, Any]) -> str | None:
        """Why it cannot work on this model. The answer is in `context.model.refusals[name]`.

        `inputs` is a small batch. The weights may have no values, and other probes get the same model.
        """
        return None

    def while_loading(self, value: Value, stack: ExitStack) -> None:  # noqa: B027
        """Change how a model is loaded. `stack` closes once it is. Called for `setup.hooks[name]`, like `prepare`."""

    def prepare(self, value: Value, model: Any) -> None:  # noqa: B027
        """Change the loaded model. Called, wherever a model is loaded, for `setup.hooks[name]`."""

    def attach(self, value: Value, trainer: Any) -> None:  # noqa: B027
        """Change the Trainer once it is made. Called for `setup.hooks[name]` too."""

    def install(self, value: Value) -> None:  # noqa: B027
        """Change a loop of the user's own, as soon as it has imported torch. Called for `setup.hooks[name]` there.

        Such a loop gets a strategy's hooks only if the strategy has this method.
        """
