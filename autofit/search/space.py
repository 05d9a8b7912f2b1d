"""The recipes that a job allows, and the Setup of each. Only strategies know what the keys mean."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autofit.backends.base import CPU_ENV
from autofit.errors import AutofitError, BadInput
from autofit.job import as_flag
from autofit.plugin import Context, Option, Recipe, Strategy, When
from autofit.registry import registry
from autofit.result import Candidate
from autofit.setup import LOADING_ENV, Setup, Value

# The two keys that the search itself knows: it shows each method's best, and scales by the batch size.
METHOD, BATCH, ACCUM = "method", "batch_size", "grad_accum"

# What every Setup starts from. These affect memory, so they are written out even where they are defaults.
_COMMON = {
    "max_grad_norm": 1.0,
    "dataloader_num_workers": 0,
    "auto_find_batch_size": False,
    "torch_compile": False,
    "use_cache": False,
    # Evaluation keeps only the loss, so it takes the same memory however long it is.
    "prediction_loss_only": True,
    "eval_accumulation_steps": 1,
}
_CONVENIENT = {"logging_steps": 10, "save_total_limit": 2, "report_to": []}


@dataclass(frozen=True)
class Choice:
    option: Option
    # None for a value from the user's own config that no strategy offers.
    strategy: Strategy | None = None


@dataclass(frozen=True)
class UserSettings:
    """Settings of the user's own, which the strategies start from."""

    setup: Setup
    # The choices that the Setup already stands for. They are not applied again.
    recipe: Recipe
    # TrainingArguments that no strategy may change.
    kept: Mapping[str, Any] = field(default_factory=dict)


def distance(first: Recipe, second: Recipe) -> int:
    """In how many choices, the batch apart, two recipes differ."""
    return sum(value != second.get(key) for key, value in first.items() if key not in (BATCH, ACCUM))


def identity(recipe: Recipe) -> tuple[Value, ...]:
    """The same for one recipe at any batch size."""
    return tuple(recipe[key] for key in sorted(recipe) if key not in (BATCH, ACCUM))


class Space:
    def __init__(self, context: Context, given: UserSettings | None = None) -> None:
        self.context, self.given = context, given
        self.skipped = {f"strategy {name}": reason for name, reason in registry().broken.items()}
        # Every option that can work, and of those the ones that the pins allow.
        self.offered: dict[str, dict[Value, Choice]] = {}
        self._unavailable: dict[str, dict[str, str]] = {}
        for strategy in registry().strategies.values():
            offered = self.offered.setdefault(strategy.key, {})
            for option in strategy.options(context):
                if option.unavailable is None:
                    offered[option.value] = Choice(option, strategy)
                else:
                    self._unavailable.setdefault(strategy.key, {})[str(option.value)] = option.unavailable
        for key, value in given.recipe.items() if given else ():
            if key in self.offered:
                self.offered[key].setdefault(value, Choice(Option(value, label=str(value))))
        if unknown := sorted(context.job.pins.keys() - self.offered.keys()):
            raise BadInput(
                f"--pin {unknown[0]}: no strategy has that name; there are {', '.join(self.offered)}"
            )
        self.allowed = {key: self._allow(key) for key in self.offered}

    def _allow(self, key: str) -> dict[Value, Choice]:
        offered, unavailable = self.offered[key], self._unavailable.get(key, {})
        pins = self.context.job.pins.get(key)
        by_word = {str(value).lower(): value for value in offered}
        for word in pins or unavailable:
            if word in unavailable:
                self.skipped[as_flag(key, word)] = unavailable[word]
            elif word not in by_word:
                known = "a whole number from 1 up" if key == BATCH else ", ".join([*by_word, *unavailable])
                raise BadInput(f"{as_flag(key, word)} is unknown; it takes {known}")
        allowed = (
            {by_word[word]: offered[by_word[word]] for word in pins if word in by_word}
            if pins
            else dict(offered)
        )
        if not allowed:
            word = (pins or list(unavailable))[0]
            raise BadInput(f"{as_flag(key, word)} cannot be used: {unavailable[word]}")
        return allowed

    def drop_broken(
        self, check: Callable[[Sequence[str]], Mapping[str, str]], most: When | None = When.LAST_RESORT
    ) -> None:
        """Leave out the options whose libraries do not import."""
        choices = [
            (key, value, choice.option)
            for key, allowed in self.allowed.items()
            for value, choice in allowed.items()
            if (most is not None and choice.option.when <= most)
            or key in self.context.job.pins
            or self._is_forced(key, value)
        ]
        broken = check(sorted({module for _, _, option in choices for module in option.needs}))
        for key, value, option in choices:
            if reason := next((broken[module] for module in option.needs if module in broken), None):
                self.skipped[as_flag(key, value)] = reason
                del self.allowed[key][value], self.offered[key][value]
                if not self.allowed[key]:
                    raise AutofitError(f"{as_flag(key, value)} cannot be used: {reason}")

    def _is_forced(self, key: str, value: Value) -> bool:
        return self.given is not None and self.given.recipe.get(key) == value

    def grid(self, method: Value) -> list[tuple[Recipe, When]]:
        """The method's recipes, less their batch size, each with when it is worth trying.

        Options that are tried only on request come in just where the pins cannot do without them.
        """
        choices = {**self.allowed, METHOD: {method: self.allowed[METHOD][method]}}
        keys = [key for key in choices if key != BATCH]
        for unrequested in range(4):
            if found := list(self._walk(keys, choices, {}, When.ALWAYS, unrequested)):
                return found
        return []

    def _walk(
        self,
        keys: list[str],
        choices: Mapping[str, dict[Value, Choice]],
        recipe: Recipe,
        when: When,
        unrequested: int,
    ) -> Iterator[tuple[Recipe, When]]:
        if len(recipe) == len(keys):
            yield recipe, when
            return
        key = keys[len(recipe)]
        for value, choice in choices[key].items():
            if choice.strategy is not None and choice.strategy.conflict(value, recipe):
                continue
            asked_for = key in self.context.job.pins or choice.strategy is None or len(self.allowed[key]) == 1
            its_when = (
                When.ALWAYS
                if asked_for or not choice.strategy
                else choice.strategy.when(choice.option, recipe)
            )
            if its_when < When.ON_REQUEST:
                yield from self._walk(keys, choices, {**recipe, key: value}, max(when, its_when), unrequested)
            elif unrequested:
                yield from self._walk(keys, choices, {**recipe, key: value}, when, unrequested - 1)

    def methods(self) -> list[Value]:
        pinned = METHOD in self.context.job.pins
        return [
            value
            for value, choice in self.allowed[METHOD].items()
            if pinned or choice.option.when < When.ON_REQUEST
        ]

    def conflict(self, recipe: Recipe) -> str | None:
        for key, value in recipe.items():
            strategy = self.offered[key][value].strategy if key != ACCUM else None
            if (
                strategy is not None
                and not self._is_forced(key, value)
                and (reason := strategy.conflict(value, recipe))
            ):
                return f"{as_flag(key, value)}: {reason}"
        return None

    def nearest(self, recipe: Recipe, fixed: Mapping[str, Value]) -> Recipe | None:
        """The valid recipe that has these values, and otherwise differs least from `recipe`."""
        front = [{**recipe, **fixed}]
        free = [key for key in self.offered if key not in fixed and key not in (METHOD, BATCH)]
        for _ in range(3):
            if valid := next((changed for changed in front if self.conflict(changed) is None), None):
                return valid
            front = [
                {**old, key: value}
                for old in front
                for key in free
                for value in self.offered[key]
                if value != old[key]
            ]
        return None

    def plain(self) -> Recipe:
        """The pinned choices, the user's own config, and for the rest each strategy's first option."""
        pinned = {key: next(iter(self.allowed[key])) for key in self.context.job.pins}
        own = (
            {key: value for key, value in self.given.recipe.items() if key in self.offered}
            if self.given
            else {}
        )
        start = {key: next(iter(offered)) for key, offered in self.offered.items()} | own | pinned
        recipe = self.nearest(start, own | pinned)
        if recipe is None:
            raise self.contradiction(start)
        return recipe

    def contradiction(self, recipe: Recipe | None = None) -> BadInput:
        reason = self.conflict(recipe or {key: next(iter(allowed)) for key, allowed in self.allowed.items()})
        pins = " ".join(as_flag(key, ",".join(words)) for key, words in self.context.job.pins.items())
        return BadInput(f"no recipe has {pins}. {reason}")

    def batches(self) -> list[tuple[int, int]]:
        """Each allowed micro-batch size with its accumulation, smallest first."""
        recipe = {key: next(iter(offered)) for key, offered in self.offered.items()}
        sizes = sorted(int(size) for size in self.allowed[BATCH])
        return [(size, self._apply(BATCH, {**recipe, BATCH: size}, Setup()).grad_accum) for size in sizes]

    def setup(self, recipe: Recipe) -> Setup:
        on_gpu = self.context.budget.on_gpu
        setup = Setup(
            training={**_COMMON, "use_cpu": not on_gpu}, env=LOADING_ENV | ({} if on_gpu else CPU_ENV)
        )
        given = self.given or UserSettings(Setup(training=_CONVENIENT), {})
        setup = setup.merge(
            **{name: part for name, part in vars(given.setup).items() if isinstance(part, dict)}
        )
        for key in self.offered:
            if not self._is_forced(key, recipe[key]):
                setup = self._apply(key, recipe, setup)
        return setup.merge(training=given.kept)

    def _apply(self, key: str, recipe: Recipe, setup: Setup) -> Setup:
        strategy = self.offered[key][recipe[key]].strategy
        return setup if strategy is None else strategy.apply(recipe[key], recipe, setup, self.context)

    def options(self, recipe: Recipe) -> list[Option]:
        return [offered[recipe[key]].option for key, offered in self.offered.items()]

    def blank(self, recipe: Recipe) -> Candidate:
        """A recipe's Candidate, with no figures yet."""
        options = self.options(recipe)
        full: dict[str, Value] = {}
        for key in self.offered:
            full[key] = recipe[key]
            if key == BATCH:
                full[ACCUM] = self.setup(recipe).grad_accum
        return Candidate(
            recipe=full,
            label=", ".join(option.label for option in options if option.label),
            gives_up=[option.gives_up for option in options if option.gives_up],
            cost=self.cost(recipe),
        )

    def cost(self, recipe: Recipe) -> int:
        return sum(
            self.offered[key][value].option.cost for key, value in recipe.items() if key not in (BATCH, ACCUM)
        )

    def remedies(self, candidate: Candidate) -> list[Recipe]:
        """The variants that strategies suggest, given how this candidate fared."""
        found: list[Recipe] = []
        for key, allowed in self.allowed.items():
            strategy = self.offered[key][candidate.recipe[key]].strategy
            value = strategy and strategy.remedy(candidate.recipe[key], candidate)
            if (
                value is not None
                and value in allowed
                and self.conflict(changed := {**candidate.recipe, key: value}) is None
            ):
                found.append(changed)
        return found
