"""Find each method's most promising recipes while estimating few of the thousands that there are.

A method starts with the options that are always tried. Only if memory costs it speed are the others
estimated, one at a time. From then on a linear model of those estimates says which combination looks best;
that one is estimated, the model is fitted again, and so on until nothing unestimated looks better.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from autofit.plugin import Recipe, When
from autofit.process.pool import Failure
from autofit.result import Candidate, Usage, judge
from autofit.search.correction import Correction, Observation
from autofit.search.ranking import TIE
from autofit.search.resolved import ResolvedJob
from autofit.search.space import BATCH, METHOD, distance, identity
from autofit.setup import Value
from autofit.trace.base import WINDOWS
from autofit.trace.timing import Floats

# Rounds of the linear model at each level of `When`.
MOST_ROUNDS = 6
# The linear model's guess is worth a coarse estimate up to this far over the budget.
SLACK = 1.04
# A coarse estimate counts this much less in the model for each choice in which it differs from the best recipe.
FALL_OFF = 0.3
# How far over both budgets together a method may be for last resorts to be estimated.
SPREAD_DOUBT = 1.5
# Guesses that are looked at closely in a round.
SHORTLIST = 48
# The windows that a trial goes through.
_TRAINING = [index for index, (phase, _) in enumerate(WINDOWS) if phase not in ("evaluation", "save")]
_LOADING, _SAVING = ([WINDOWS.index((phase, 0))] for phase in ("load", "save"))

_BETWEEN_STEPS = [index for index, (phase, _) in enumerate(WINDOWS) if phase in ("load", "optimizer", "save")]


@dataclass(frozen=True)
class Proposal:
    """A recipe at one batch size, as its corrected estimate has it."""

    recipe: Recipe
    samples_per_s: float
    # The fuller budget's share in use.
    load: float
    cost: int
    # False while its save is predicted to take too much RAM, and no save has been measured.
    saves: bool = True


def pick(proposals: Sequence[Proposal]) -> Proposal:
    """As ranking does."""
    fastest = max(proposal.samples_per_s for proposal in proposals)
    return min(
        (proposal for proposal in proposals if proposal.samples_per_s >= fastest * (1 - TIE)),
        key=lambda proposal: (proposal.cost, proposal.load),
    )


def in_turns(groups: Iterable[Sequence[Recipe]]) -> list[Recipe]:
    """One of each group at a time. Neighbours in a group may share a trace, which the first has by then made."""
    return [recipe for turn in zip_longest(*groups) for recipe in turn if recipe is not None]


class Planner:
    def __init__(self, resolved: ResolvedJob) -> None:
        self.resolved, self.correction = resolved, Correction()
        self.batches = resolved.space.batches()
        self.sizes, accums = (np.array(column, dtype=float) for column in zip(*self.batches, strict=True))
        self._samples = self.sizes * accums * resolved.budget.world_size
        limits = (resolved.budget.vram_limit_bytes, resolved.budget.ram_limit_bytes)
        self._limits = np.array([limit or np.inf for limit in limits])
        self._estimates: dict[tuple[Value, ...], tuple[Recipe, Floats | Failure]] = {}
        grids = {method: resolved.space.grid(method) for method in resolved.space.methods()}
        self.searches = {method: MethodSearch(self, grid) for method, grid in grids.items() if grid}
        if not self.searches:
            raise resolved.space.contradiction()

    def refine(self) -> None:
        """Estimate until no method has anything left that looks better than its best."""
        while wanted := in_turns([search.wanted() for search in self.searches.values()]):
            self.estimate(wanted)

    def estimate(self, recipes: Sequence[Recipe]) -> None:
        requests = [
            self.resolved.coarse_request({**recipe, BATCH: self.batches[0][0]}, self.batches)
            for recipe in recipes
        ]
        answers = self.resolved.session.predictor.run(requests)
        for recipe, answer in zip(recipes, answers, strict=True):
            self._estimates[identity(recipe)] = (
                recipe,
                answer if isinstance(answer, Failure) else np.array(answer),
            )

    def is_estimated(self, recipe: Recipe) -> bool:
        return identity(recipe) in self._estimates

    def estimates(self, method: Value | None = None) -> list[tuple[Recipe, Floats]]:
        return [
            (recipe, estimate)
            for recipe, estimate in self._estimates.values()
            if not isinstance(estimate, Failure) and method in (None, recipe[METHOD])
        ]

    def failures(self) -> list[tuple[Recipe, Failure]]:
        return [
            (recipe, estimate)
            for recipe, estimate in self._estimates.values()
            if isinstance(estimate, Failure)
        ]

    def proposals(self, method: Value | None = None) -> list[Proposal]:
        """Every estimated recipe at every batch size that no failure rules out, whether it fits or not."""
        return [
            proposal
            for recipe, estimate in self.estimates(method)
            for proposal in self.proposals_of(recipe, estimate)
        ]

    def _loads(self, memory: Floats, recipe: Recipe | None) -> Floats:
        """As result.load_ratio, for corrected estimates of VRAM and RAM."""
        vram, ram = (
            side * factor for side, factor in zip(memory, self.correction.memory_factors(recipe), strict=True)
        )
        is_unified = self.resolved.budget.unified_memory
        shares = vram / self._limits[0], (ram + vram * is_unified) / self._limits[1]
        # Over two separate budgets is further from fitting than over one.
        loads: Floats = np.maximum(*shares) + np.maximum(np.minimum(*shares) - 1, 0) * (not is_unified)
        return loads

    def load_of(self, estimate: Floats) -> float:
        """At the smallest batch."""
        return float(self._loads(peaks(estimate)[:, 0], None))

    def load_between_steps(self, estimate: Floats) -> float:
        return float(self._loads(peaks(estimate, _BETWEEN_STEPS)[:, 0], None))

    def proposals_of(self, recipe: Recipe, estimate: Floats) -> list[Proposal]:
        memory = peaks(estimate)
        loads = self._loads(memory, recipe)
        # A trial does not save, so what it shows of RAM cannot lower the prediction for that.
        has_saved = any(
            seen.candidate.whole_run and seen.candidate.evidence == "measured"
            for seen in self.correction.seen
        )
        saving = 0 if has_saved else float(peaks(estimate, _SAVING)[1, 0] / self._limits[1])
        loads = np.maximum(loads, saving)
        speeds = (
            self._samples / np.maximum(estimate[-1], 1e-9) * self.correction.speed_factors(recipe, self.sizes)
        )
        out, cost = self.correction.ruled_out(recipe, self.sizes, memory), self.resolved.space.cost(recipe)
        return [
            Proposal({**recipe, BATCH: size}, float(speeds[index]), float(loads[index]), cost, saving <= 1)
            for index, (size, _) in enumerate(self.batches)
            if not out[index]
        ]

    def shortlist(self, estimates: Floats) -> list[int]:
        """Of many estimates, the indexes of the quickest that may fit and of the leanest."""
        stacked = np.moveaxis(estimates, 0, 1)
        loads = self._loads(peaks(stacked), None)
        speeds = np.where(loads <= SLACK, self._samples / np.maximum(stacked[-1], 1e-9), 0).max(axis=1)
        return sorted(
            {
                *np.argsort(-speeds, kind="stable")[:SHORTLIST],
                *np.argsort(loads[:, 0], kind="stable")[:SHORTLIST],
            }
        )

    def best(self, method: Value | None = None) -> Proposal | None:
        fitting = [proposal for proposal in self.proposals(method) if proposal.load <= 1]
        return pick(fitting) if fitting else None

    def leanest(self, method: Value | None = None) -> Proposal | None:
        smallest = [
            proposal for proposal in self.proposals(method) if proposal.recipe[BATCH] == self.batches[0][0]
        ]
        return min(
            smallest,
            key=lambda proposal: (round(proposal.load, 2), proposal.cost, -proposal.samples_per_s),
            default=None,
        )

    def miss(self, recipe: Recipe) -> Candidate:
        """A recipe that clearly does not fit at its smallest batch, by its coarse estimate alone."""
        estimate, budget = self._estimates[identity(recipe)][1], self.resolved.budget
        assert not isinstance(estimate, Failure)
        vram, ram = map(int, peaks(estimate)[:, 0])
        usage = Usage(vram_bytes=vram if budget.on_gpu else None, ram_bytes=ram)
        outcome, reason = judge(usage, budget)
        blank = self.resolved.space.blank(recipe)
        return blank.replace(
            **vars(usage),
            outcome=outcome if reason else "gpu_oom",
            reason=f"{reason or 'is too large'}, by a coarse estimate",
        )

    def is_hopeless(self, method: Value) -> bool:
        """A lower bound: its weights alone, in 16 bits or fewer, are more than all the cards and all the RAM hold."""
        budget, least = self.resolved.budget, np.inf
        for recipe, estimate in self.estimates(method):
            setup = self.resolved.space.setup({**recipe, BATCH: self.batches[0][0]})
            is_wide = setup.model.get("dtype", "float32") == "float32"
            loaded_bytes = peaks(estimate, _LOADING)[0, 0] - (budget.context_bytes(setup) or 0)
            # Loading takes more than the weights: DDP's buckets are as large again.
            least = min(least, loaded_bytes / (2 if is_wide else 1) / (2 if budget.world_size > 1 else 1))
        return bool(least > SLACK * self._limits @ (budget.world_size, budget.nodes))

    def could_be_spread(self, method: Value) -> bool:
        """Last resorts mostly move bytes between the card and the host, so both together have to be near enough."""
        totals = [peaks(estimate, _TRAINING)[:, 0].sum() for _, estimate in self.estimates(method)]
        return bool(min(totals, default=np.inf) <= SPREAD_DOUBT * self._limits.sum())

    def observe(self, candidate: Candidate) -> None:
        """Correct the estimates by what an exact dry run or a trial found."""
        known = self.estimates(candidate.recipe[METHOD])
        if not known:
            return
        # A remedy's recipe has no estimate of its own, and stands for the one that it came from.
        recipe, estimate = min(known, key=lambda pair: distance(pair[0], candidate.recipe))
        column = int(np.abs(self.sizes - int(candidate.recipe[BATCH])).argmin())
        only_trained = candidate.evidence == "measured" and not candidate.whole_run
        vram, ram = peaks(estimate, _TRAINING if only_trained else slice(None))[:, column]
        speed = self._samples[column] / estimate[-1][column]
        self.correction.add(
            Observation(candidate.replace(recipe={**candidate.recipe, **recipe}), (vram, ram), speed)
        )
        for search in self.searches.values():
            search.rounds = min(search.rounds, MOST_ROUNDS - 2)


def peaks(estimate: Floats, windows: list[int] | slice = slice(None)) -> Floats:
    """VRAM and RAM, of one column of a coarse estimate or of each."""
    most: Floats = estimate[:-1].reshape(2, len(WINDOWS), *estimate.shape[1:])[:, windows].max(axis=1)
    return most


class MethodSearch:
    """The search within one method."""

    def __init__(self, planner: Planner, grid: list[tuple[Recipe, When]]) -> None:
        self.planner, self.grid = planner, grid
        self.method = grid[0][0][METHOD]
        self.level = min(when for _, when in grid)
        self.rounds = 0

    def wanted(self) -> list[Recipe]:
        """The recipes to estimate next."""
        while True:
            recipes = [recipe for recipe, when in self.grid if when <= self.level]
            if wanted := self._untried_options(recipes) or self._most_promising(recipes):
                return wanted
            if self.level == When.LAST_RESORT or not self._is_pressed():
                return []
            self.level, self.rounds = When(self.level + 1), 0

    def _is_pressed(self) -> bool:
        best = self.planner.best(self.method)
        if best is None:
            has_estimates = bool(self.planner.estimates(self.method))
            if not has_estimates or self.planner.is_hopeless(self.method):
                return False
            return self.level == When.ALWAYS or self.planner.could_be_spread(self.method)
        # Failures leave no proposals, so what memory costs is read off the estimates themselves.
        estimates = self.planner.estimates(self.method)
        seconds = next(estimate[-1] for recipe, estimate in estimates if distance(recipe, best.recipe) == 0)
        column = [size for size, _ in self.planner.batches].index(int(best.recipe[BATCH]))
        per_sample = np.array([size * accum for size, accum in self.planner.batches])
        quickest = min((estimate[-1] / per_sample).min() for _, estimate in estimates)
        return bool(self.level == When.ALWAYS and quickest < (seconds / per_sample)[column] * (1 - 2 * TIE))

    def _centre(self, recipes: list[Recipe]) -> Recipe:
        """The best so far. Failing that the fastest: of all at first, and later of the leanest few."""
        proposals, leanest = self.planner.proposals(self.method), self.planner.leanest(self.method)
        if self.level == When.LAST_RESORT and leanest is not None:
            # Far from fitting, a slower recipe's small saving says nothing about what is left after offloading.
            near = leanest.load * (SLACK if leanest.load <= SPREAD_DOUBT else SPREAD_DOUBT)
            proposals = [proposal for proposal in proposals if proposal.load <= near]
        proposal = self.planner.best(self.method) or (pick(proposals) if proposals else None)
        return recipes[0] if proposal is None else proposal.recipe

    def _untried_options(self, recipes: list[Recipe]) -> list[Recipe]:
        """For each option that no estimate has had, the recipe with it that is nearest to the best so far."""
        centre = self._centre(recipes)
        covered = {
            choice for recipe in recipes if self.planner.is_estimated(recipe) for choice in recipe.items()
        }
        wanted = []
        for recipe in sorted(recipes, key=lambda recipe: distance(recipe, centre)):
            if not covered.issuperset(recipe.items()):
                wanted.append(recipe)
                covered.update(recipe.items())
        return wanted

    def _most_promising(self, recipes: list[Recipe]) -> list[Recipe]:
        planner = self.planner
        known = planner.estimates(self.method)
        working = {choice for recipe, _ in known for choice in recipe.items()}
        unknown = [
            recipe
            for recipe in recipes
            if not planner.is_estimated(recipe) and working.issuperset(recipe.items())
        ]
        if not unknown or self.rounds >= MOST_ROUNDS:
            return []
        self.rounds += 1
        best, leanest = planner.best(self.method), planner.leanest(self.method)
        anchor = best or leanest
        guesses = _interpolate(known, unknown, anchor.recipe if anchor else known[0][0])
        proposals = [
            proposal
            for index in planner.shortlist(guesses)
            for proposal in planner.proposals_of(unknown[index], guesses[index])
        ]
        fitting = [proposal for proposal in proposals if proposal.load <= SLACK]
        chosen = []
        if fitting:
            chosen = [pick(fitting), max(fitting, key=lambda proposal: proposal.samples_per_s)]
        if best is not None:
            chosen = [proposal for proposal in chosen if _may_beat(proposal, best)]
        elif proposals:
            leaner = min(proposals, key=lambda proposal: (round(proposal.load, 2), proposal.cost))
            is_worth_it = leanest is None or leaner.load < leanest.load * (
                0.99 if leaner.load <= SLACK else 0.95
            )
            chosen += [leaner] * is_worth_it + self._with_least_state(known, unknown, guesses)
        recipes = [
            {key: value for key, value in proposal.recipe.items() if key != BATCH} for proposal in chosen
        ]
        return list({identity(recipe): recipe for recipe in recipes}.values())

    def _with_least_state(
        self, known: list[tuple[Recipe, Floats]], unknown: list[Recipe], guesses: Floats
    ) -> list[Proposal]:
        """The recipe that holds least between steps, with every other saving added.

        The linear model can miss it: under ZeRO-3, checkpointing also frees gathered weights.
        """
        planner, plain = self.planner, self.grid[0][0]
        base, estimate = min(known, key=lambda pair: planner.load_between_steps(pair[1]))
        if planner.load_between_steps(estimate) > SLACK:
            return []
        own = {key: value for key, value in base.items() if value != plain[key]}
        fuller = [index for index, recipe in enumerate(unknown) if own.items() <= recipe.items()]
        leanest = min(fuller, key=lambda index: planner.load_of(guesses[index]), default=None)
        return [] if leanest is None else planner.proposals_of(unknown[leanest], guesses[leanest])[:1]


def _may_beat(proposal: Proposal, best: Proposal) -> bool:
    """It has to be clearly faster if it gives up more, and only about as fast if it gives up less."""
    return proposal.samples_per_s > best.samples_per_s * (
        1 + TIE * (np.sign(proposal.cost - best.cost) or 0.5)
    )


def _interpolate(known: list[tuple[Recipe, Floats]], recipes: list[Recipe], centre: Recipe) -> Floats:
    """Guess estimates as the sum of each option's own effect, fitted most closely around `centre`."""
    choices = sorted({choice for recipe, _ in known for choice in recipe.items()}, key=str)

    def features(recipes: Sequence[Recipe]) -> Floats:
        return np.array([[recipe[key] == value for key, value in choices] for recipe in recipes], dtype=float)

    weights = np.array([FALL_OFF ** distance(recipe, centre) for recipe, _ in known])[:, None]
    estimates = np.array([estimate.ravel() for _, estimate in known])
    effects = np.linalg.lstsq(
        features([recipe for recipe, _ in known]) * weights, estimates * weights, rcond=1e-9
    )[0]
    guesses: Floats = (features(recipes) @ effects).reshape(len(recipes), *known[0][1].shape)
    # Savings do not add up without end: no step is much quicker than the quickest seen.
    guesses[:, -1] = np.maximum(guesses[:, -1], 0.7 * np.min([estimate[-1] for _, estimate in known], axis=0))
    return guesses
