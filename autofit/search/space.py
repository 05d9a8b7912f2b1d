"""The recipes that a job allows, and the Setup of each. Only strategies know what the keys mean."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from autofit.devices.base import CPU_ENV
from autofit.errors import AutofitError, BadInput
from autofit.job import Job, as_flag
from autofit.plugin import Context, Option, Recipe, Strategy, When
from autofit.registry import registry
from autofit.result import Candidate, Kind, Offloader
from autofit.search.recipes import (
    ACCUM,
    BATCH,
    LOSSY,
    METHOD,
    RATE,
    code_of,
    counts_labels,
    distance,
    identity,
    recipe_of,
    without_logits,
)
from autofit.setup import LOADING_ENV, Setup, Value
from autofit.trial.run import Run

# What every Setup starts from. These affect memory, so they are written out even where they are defaults.
_COMMON = {
    "max_grad_norm": 1.0,
    "dataloader_num_workers": 0,
    "auto_find_batch_size": False,
    "torch_compile": False,
    # Whatever evaluation keeps goes to RAM, so the card holds the same however long it is.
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
    """Settings of the user's own, which a recipe changes only where it differs from the one that they stand for."""

    # None where they gave none, and only want a framework's file.
    setup: Setup | None
    # TrainingArguments that no strategy may change.
    kept: Mapping[str, Any] = field(default_factory=dict)
    # The keys that are pinned to keep their choice, and not by a flag. A framework may overrule these.
    held: frozenset[str] = frozenset()
    # The setting that reads the model's logits, if any does.
    reads_logits: str | None = None
    # True where a trial has shown that they work, whatever their strategies would say.
    has_run: bool = False


class Space:
    # Why the micro-batch cannot be smaller than the program's own.
    why_not_smaller: str | None = None

    def __init__(self, context: Context, given: UserSettings | None = None) -> None:
        self.context, self.given = context, given
        self.skipped = {f"strategy {name}": reason for name, reason in registry().broken.items()}
        # Every option that can work, and of those the ones that the pins allow.
        self.offered: dict[str, dict[Value, Choice]] = {}
        self._unavailable: dict[str, dict[str, str]] = {}
        self.notes: list[str] = []
        self._code: dict[tuple[Value, ...], list[str]] = {}
        self._kinds: dict[tuple[Value, ...], Kind] = {}
        self._strategies: dict[tuple[str, Value], Strategy] = {}
        own = recipe_of(given.setup, context) if given and given.setup else {}
        working = (
            {choice for choice in own.items() if choice[0] != BATCH} if given and given.has_run else set()
        )
        for strategy in registry().strategies.values():
            key, offered = strategy.key, self.offered.setdefault(strategy.key, {})
            for option in strategy.options(context):
                self._strategies[key, option.value] = strategy
                if option.unavailable is None or (key, option.value) in working:
                    offered[option.value] = Choice(option, strategy)
                    continue
                self._unavailable.setdefault(key, {})[str(option.value)] = option.unavailable
                if option.is_expected and key not in context.job.pins and not working:
                    self.notes.append(f"Skipped {as_flag(key, option.value)}: {option.unavailable}.")
        self.own = {key: value for key, value in own.items() if key in self.offered}
        for key, value in self.own.items():
            if key != BATCH and (key, value) not in self._strategies:
                label = value if isinstance(value, str) else f"{key} {value}"
                self.offered[key][value] = Choice(Option(value, label=label))
        if given and given.setup and given.reads_logits:
            for key, option in without_logits(given.setup, context):
                del self.offered[key][option.value]
                reason = f"the model would return no logits, which your {given.reads_logits} needs"
                self._unavailable.setdefault(key, {})[str(option.value)] = reason
        self._own_conflicts = set(self._conflicts(self.own))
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
        # No recipe of a grid has a batch size, so `grid` cannot leave these out.
        if key == BATCH and allowed and not pins:
            allowed = {size: one for size, one in allowed.items() if one.option.when < When.ON_REQUEST}
            if not allowed:
                raise BadInput(
                    f"the effective batch cannot be split, since {self.context.model.keeps_batch}; "
                    "pass a smaller --effective-batch, or --batch-size to accumulate all the same"
                )
        if not allowed:
            word = (pins or list(unavailable))[0]
            what = "no micro-batch can" if key == BATCH and not pins else f"{as_flag(key, word)} cannot"
            raise BadInput(f"{what} be used: {unavailable[word]}")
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
            or self.own.get(key) == value
        ]
        broken = check(sorted({module for _, _, option in choices for module in option.needs}))
        for key, value, option in choices:
            if reason := next((broken[module] for module in option.needs if module in broken), None):
                self.skipped[as_flag(key, value)] = reason
                del self.allowed[key][value], self.offered[key][value]
                if not self.allowed[key]:
                    raise AutofitError(f"{as_flag(key, value)} cannot be used: {reason}")

    @property
    def first(self) -> Recipe:
        """The user's own choice for each key where the pins allow that, and else the first that they allow."""
        return {
            key: self.own[key] if self.own.get(key) in allowed else next(iter(allowed))
            for key, allowed in self.allowed.items()
        }

    def allows(self, recipe: Recipe) -> bool:
        """Whether a recipe that has been run may win."""
        return True

    def batch_note(self) -> str | None:
        """Why the program's own micro-batch stays, as a note."""
        return None

    def learn(self, runs: Sequence[Run]) -> None:
        """Take in what runs have shown of the program."""

    def grids(self) -> dict[Value, list[tuple[Recipe, When]]]:
        """The grid of each method that is searched."""
        pinned = METHOD in self.context.job.pins
        methods = [
            value
            for value, one in self.allowed[METHOD].items()
            if pinned or one.option.when < When.ON_REQUEST
        ]
        if found := {method: grid for method in methods if (grid := self.grid(method))}:
            return found
        raise self.contradiction()

    def grid(self, method: Value) -> list[tuple[Recipe, When]]:
        """The method's recipes, less their batch size, each with when it is worth trying.

        Options that are tried only on request come in just where the pins cannot do without them.
        """
        choices = {**self.allowed, METHOD: {method: self.allowed[METHOD][method]}}
        keys = [key for key in choices if key != BATCH]
        for unrequested in range(4):
            found: dict[tuple[Value, ...], tuple[Recipe, When]] = {}
            for asked, when in self._walk(keys, choices, {}, When.ALWAYS, unrequested):
                recipe = self._as_written(asked)
                if recipe is not None and recipe[METHOD] == method and not self._why_not_stock(recipe):
                    found[identity(recipe)] = (
                        recipe,
                        min(when, found.get(identity(recipe), (recipe, when))[1]),
                    )
            if found:
                return list(found.values())
        return []

    def _as_written(self, recipe: Recipe) -> Recipe | None:
        """What the recipe becomes in the user's file, if they have one."""
        return recipe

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
            reason = choice.strategy and choice.strategy.conflict(value, recipe)
            if reason and (key, reason) not in self._own_conflicts:
                continue
            if choice.option.finalists_only and len(choices[key]) > 1 and self.own.get(key) != value:
                continue
            asked_for = (
                key in self.context.job.pins or self.own.get(key) == value or len(self.allowed[key]) == 1
            )
            its_when = (
                When.ALWAYS
                if asked_for or not choice.strategy
                else choice.strategy.when(choice.option, recipe)
            )
            if its_when < When.ON_REQUEST:
                yield from self._walk(keys, choices, {**recipe, key: value}, max(when, its_when), unrequested)
            elif unrequested:
                yield from self._walk(keys, choices, {**recipe, key: value}, when, unrequested - 1)

    def _conflicts(self, recipe: Recipe) -> Iterator[tuple[str, str]]:
        for key, value in recipe.items():
            strategy = self._strategies.get((key, value))
            if strategy is not None and (reason := strategy.conflict(value, recipe)):
                yield key, reason

    def conflict(self, recipe: Recipe) -> str | None:
        """What the user's own settings already combine is run as it is."""
        for key, reason in self._conflicts(recipe):
            if (key, reason) not in self._own_conflicts:
                return f"{as_flag(key, recipe[key])}: {reason}"
        return self._why_not_stock(recipe)

    def code(self, recipe: Recipe) -> list[str]:
        """Its parts that need code. They are the same at every batch size, and it need not have one."""
        if (name := identity(recipe)) not in self._code:
            self._code[name] = code_of(self.setup({**recipe, BATCH: self.own.get(BATCH, 1)}))
        return self._code[name]

    def _why_not_stock(self, recipe: Recipe) -> str | None:
        if not (self.context.job.stock and (parts := self.code(recipe))):
            return None
        return f"No config file can say {parts[0]}; leave out --stock, or change the pins."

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
        for key, value in self.own.items():
            if key not in pinned and (reason := self._unavailable.get(key, {}).get(str(value))):
                raise BadInput(f"the config stands for {as_flag(key, value)}, which cannot be used: {reason}")
        start = {key: next(iter(offered)) for key, offered in self.offered.items()} | self.own | pinned
        recipe = self.nearest(self._as_written(start) or start, pinned)
        if recipe is None:
            raise self.contradiction(start)
        return recipe

    def contradiction(self, recipe: Recipe | None = None) -> BadInput:
        reason = self.conflict(recipe or self.first)
        held = self.given.held if self.given else ()
        pins = [
            as_flag(key, ",".join(words)) for key, words in self.context.job.pins.items() if key not in held
        ]
        if self.context.job.stock:
            pins.insert(0, "--stock")
        return BadInput(f"no recipe has {' '.join(pins) or 'your own settings'}. {reason}")

    def batches(self) -> list[tuple[int, int]]:
        """Each allowed micro-batch size with its accumulation, smallest first."""
        return [(size, self.grad_accum(size)) for size in sorted(map(int, self.allowed[BATCH]))]

    def grad_accum(self, size: int) -> int:
        total = self.context.job.effective_batch
        return self.context.budget.ranks.grad_accum(total, size) if isinstance(total, int) else 1

    def steps(self, first: Recipe, second: Recipe) -> int:
        """How far apart two recipes are. Each choice counts as one step, and so does the next micro-batch."""
        low, high = sorted(int(recipe[BATCH]) for recipe in (first, second))
        return distance(first, second) + sum(low < int(size) <= high for size in self.allowed[BATCH])

    def setup(self, recipe: Recipe) -> Setup:
        """What a run of the recipe is given, and an export holds."""
        return self.whole_setup(recipe)

    def whole_setup(self, recipe: Recipe) -> Setup:
        """All that it then trains with: the user's settings, and what strategies write differently for this recipe."""
        setup = self._applied(recipe, self.context)
        if self.given is None or self.given.setup is None:
            return setup.merge(training=_CONVENIENT)
        own = self._on_base(self.given.setup).patched(self._own_applied, setup)
        own = own.merge(training=self.given.kept).replace(pads=setup.pads)
        if recipe.get(METHOD) == self.own.get(METHOD) or RATE not in setup.training:
            return own
        return own.merge(training={RATE: self._rate(self.given.kept.get(RATE), setup.training[RATE])})

    def _rate(self, own: float | None, usual: float) -> float:
        """For another method than the user's: its usual rate, unless theirs already lies beyond that."""
        before = self._own_applied.training.get(RATE)
        if own is None or before is None:
            return usual
        # Where the model rules out the method that their settings stand for, the rate was meant for this one.
        if usual == before or str(self.own[METHOD]) in self._unavailable.get(METHOD, {}):
            return own
        return max(own, usual) if usual > before else min(own, usual)

    @cached_property
    def _own_applied(self) -> Setup:
        """Under a job with no flags, so that a flag such as the LoRA rank counts as a change."""
        asked = self.context.job
        job = Job(model=asked.model, effective_batch=asked.effective_batch, stock=asked.stock)
        return self._applied(self.own, replace(self.context, job=job))

    def _on_base(self, setup: Setup) -> Setup:
        on_cpu = not self.context.budget.on_gpu
        return setup.replace(
            training={**_COMMON, "use_cpu": on_cpu, **setup.training},
            env=LOADING_ENV | (CPU_ENV if on_cpu else {}) | setup.env,
            counts_labels=counts_labels(setup, self.context),
            stock=self.context.job.stock,
        )

    def _applied(self, recipe: Recipe, context: Context) -> Setup:
        setup = self._on_base(Setup())
        for key in self.offered:
            setup = self._apply(key, recipe, setup, context)
        return setup

    def _apply(self, key: str, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        # The batch's strategy takes any size, and a value that no strategy offers is already in the user's Setup.
        strategy = self._strategies.get((key, 1 if key == BATCH else recipe[key]))
        return setup if strategy is None else strategy.apply(recipe[key], recipe, setup, context)

    def options(self, recipe: Recipe) -> list[Option]:
        choices = [offered[recipe[key]] for key, offered in self.offered.items() if key != BATCH]
        return [one.strategy.beside(one.option, recipe) if one.strategy else one.option for one in choices]

    def offloads_with(self, recipe: Recipe) -> Offloader | None:
        options = self.options(recipe)
        if not any(option.moves_to_ram for option in options):
            return None
        return "deepspeed" if any("deepspeed" in option.needs for option in options) else "torch"

    def kind(self, recipe: Recipe) -> Kind:
        if (name := identity(recipe)) not in self._kinds:
            by_deepspeed = self.offloads_with(recipe) == "deepspeed"
            self._kinds[name] = Kind(recipe.get(METHOD, ""), self.lossy_cost(recipe), by_deepspeed)
        return self._kinds[name]

    def blank(self, recipe: Recipe) -> Candidate:
        """A recipe's Candidate, with no figures yet."""
        options, setup = self.options(recipe), self.whole_setup(recipe)
        full: dict[str, Value] = {}
        for key in self.offered:
            full[key] = recipe[key]
            if key == BATCH:
                full[ACCUM] = setup.grad_accum
        return Candidate(
            recipe=full,
            packed=setup.packs,
            label=", ".join(option.label for option in options if option.label),
            gives_up=[option.gives_up for option in options if option.gives_up],
            cost=self.cost(recipe),
            lossy_cost=self.lossy_cost(recipe),
            needs_code=bool(self.code(recipe)),
            offloads_with=self.offloads_with(recipe),
        )

    def savings(self, recipe: Recipe) -> float:
        """An order for recipes that nothing has sized: the shares of memory that their options free, added up."""
        return sum(1 - share for option in self.options(recipe) for share in option.leaves.values())

    def lossy_cost(self, recipe: Recipe) -> int:
        return sum(option.cost // LOSSY * LOSSY for option in self.options(recipe))

    def cost(self, recipe: Recipe) -> int:
        return sum(option.cost for option in self.options(recipe))

    def suggestions(self, candidate: Candidate) -> list[str]:
        """What strategies that were not searched have to say about the winner, or the nearest miss."""
        if self.given is not None or not (candidate.fits or candidate.outcome == "gpu_oom"):
            return []
        free = [
            strategy
            for strategy in registry().strategies.values()
            if strategy.key not in self.context.job.pins
        ]
        return list(filter(None, (strategy.suggest(candidate, self.context) for strategy in free)))

    def diagnoses(self, candidate: Candidate) -> list[str]:
        """Why it takes more memory than it needs, where a strategy knows."""
        setup, strategies = self.whole_setup(candidate.recipe), registry().strategies.values()
        return list(filter(None, (one.diagnose(setup, candidate, self.context) for one in strategies)))

    def remedies(self, candidate: Candidate, *, pinned_too: bool = False) -> list[Recipe]:
        """The variants that strategies suggest, given how this candidate fared."""
        found: list[Recipe] = []
        for key, allowed in (self.offered if pinned_too else self.allowed).items():
            strategy = self._strategies.get((key, candidate.recipe[key]))
            value = strategy and strategy.remedy(candidate.recipe[key], candidate)
            if (
                value is not None
                and value in allowed
                and self.conflict(changed := {**candidate.recipe, key: value}) is None
            ):
                found.append(changed)
        return found
