"""Find each method's most promising recipes while sketching few of the thousands that there are.

A method starts with the options that are always tried. Only if memory costs it speed are the others
sketched, one at a time. From then on a linear model of those sketches says which combination looks best;
that one is sketched, the model is fitted again, and so on until nothing unsketched looks better.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autofit.dryrun.timing import Floats
from autofit.dryrun.trace import WINDOWS
from autofit.plugin import Recipe, When
from autofit.process.pool import Failure
from autofit.result import Candidate
from autofit.search.case import Case
from autofit.search.correction import Correction, Observation
from autofit.search.ranking import TIE
from autofit.search.space import BATCH, METHOD, distance, identity
from autofit.setup import Value

# Rounds of the linear model at each level of `When`.
MOST_ROUNDS = 6
# The linear model's guess is worth a sketch up to this far over the budget.
SLACK = 1.04
# A sketch counts this much less in the model for each choice in which it differs from the best recipe.
FALL_OFF = 0.3
# How far over both budgets together a method may be for last resorts to be sketched.
SPREAD_DOUBT = 1.5
# Guesses that are looked at closely in a round.
SHORTLIST = 48
# The windows that a trial goes through.
_TRAINING = [index for index, (phase, _) in enumerate(WINDOWS) if phase not in ("evaluation", "save")]


@dataclass(frozen=True)
class Lead:
    """A recipe at one batch size, as its corrected sketch has it."""

    recipe: Recipe
    samples_per_s: float
    # The fuller budget's share in use.
    load: float
    cost: int


def pick(leads: Sequence[Lead]) -> Lead:
    """As ranking does."""
    fastest = max(lead.samples_per_s for lead in leads)
    return min(
        (lead for lead in leads if lead.samples_per_s >= fastest * (1 - TIE)),
        key=lambda lead: (lead.cost, lead.load),
    )


class Planner:
    def __init__(self, case: Case) -> None:
        self.case, self.correction = case, Correction()
        self.batches = case.space.batches()
        self.sizes, accums = (np.array(column, dtype=float) for column in zip(*self.batches, strict=True))
        self._samples = self.sizes * accums * case.budget.world_size
        limits = (case.budget.vram_limit_bytes, case.budget.ram_limit_bytes)
        self._limits = np.array([limit or np.inf for limit in limits])
        self._sketches: dict[tuple[Value, ...], tuple[Recipe, Floats | Failure]] = {}
        grids = {method: case.space.grid(method) for method in case.space.methods()}
        self.surveys = {method: Survey(self, grid) for method, grid in grids.items() if grid}
        if not self.surveys:
            raise case.space.contradiction()

    def refine(self) -> None:
        """Sketch until no method has anything left that looks better than its best."""
        while wanted := [recipe for survey in self.surveys.values() for recipe in survey.wanted()]:
            self.sketch(wanted)

    def sketch(self, recipes: Sequence[Recipe]) -> None:
        requests = [
            self.case.sketch_request({**recipe, BATCH: self.batches[0][0]}, self.batches)
            for recipe in recipes
        ]
        for recipe, answer in zip(recipes, self.case.subject.predictor.run(requests), strict=True):
            self._sketches[identity(recipe)] = (
                recipe,
                answer if isinstance(answer, Failure) else np.array(answer),
            )

    def is_sketched(self, recipe: Recipe) -> bool:
        return identity(recipe) in self._sketches

    def sketches(self, method: Value | None = None) -> list[tuple[Recipe, Floats]]:
        return [
            (recipe, sketch)
            for recipe, sketch in self._sketches.values()
            if not isinstance(sketch, Failure) and method in (None, recipe[METHOD])
        ]

    def failures(self) -> list[tuple[Recipe, str]]:
        return [
            (recipe, sketch.reason)
            for recipe, sketch in self._sketches.values()
            if isinstance(sketch, Failure)
        ]

    def leads(self, method: Value | None = None) -> list[Lead]:
        """Every sketched recipe at every batch size that no failure rules out, whether it fits or not."""
        return [lead for recipe, sketch in self.sketches(method) for lead in self.leads_of(recipe, sketch)]

    def leads_of(self, recipe: Recipe, sketch: Floats) -> list[Lead]:
        memory = peaks(sketch)
        loads = (memory * (self.correction.memory_factors(recipe) / self._limits)[:, None]).max(axis=0)
        speeds = (
            self._samples / np.maximum(sketch[-1], 1e-9) * self.correction.speed_factors(recipe, self.sizes)
        )
        out, cost = self.correction.ruled_out(recipe, self.sizes, memory), self.case.space.cost(recipe)
        return [
            Lead({**recipe, BATCH: size}, float(speeds[index]), float(loads[index]), cost)
            for index, (size, _) in enumerate(self.batches)
            if not out[index]
        ]

    def shortlist(self, sketches: Floats) -> list[int]:
        """Of many sketches, the indexes of the quickest that may fit and of the leanest."""
        stacked = np.moveaxis(sketches, 0, 1)
        loads = (peaks(stacked) * (self.correction.memory_factors(None) / self._limits)[:, None, None]).max(
            axis=0
        )
        speeds = np.where(loads <= SLACK, self._samples / np.maximum(stacked[-1], 1e-9), 0).max(axis=1)
        return sorted(
            {
                *np.argsort(-speeds, kind="stable")[:SHORTLIST],
                *np.argsort(loads[:, 0], kind="stable")[:SHORTLIST],
            }
        )

    def best(self, method: Value | None = None) -> Lead | None:
        fitting = [lead for lead in self.leads(method) if lead.load <= 1]
        return pick(fitting) if fitting else None

    def leanest(self, method: Value | None = None) -> Lead | None:
        smallest = [lead for lead in self.leads(method) if lead.recipe[BATCH] == self.batches[0][0]]
        return min(
            smallest, key=lambda lead: (round(lead.load, 2), lead.cost, -lead.samples_per_s), default=None
        )

    def could_be_spread(self, method: Value) -> bool:
        """Last resorts mostly move bytes between the card and the host, so both together have to be near enough."""
        totals = [peaks(sketch, _TRAINING)[:, 0].sum() for _, sketch in self.sketches(method)]
        return bool(min(totals, default=np.inf) <= SPREAD_DOUBT * self._limits.sum())

    def observe(self, candidate: Candidate) -> None:
        """Correct the sketches by what an exact dry run or a trial found."""
        known = self.sketches(candidate.recipe[METHOD])
        if not known:
            return
        # A remedy's recipe has no sketch of its own, and stands for the one that it came from.
        recipe, sketch = min(known, key=lambda pair: distance(pair[0], candidate.recipe))
        column = int(np.abs(self.sizes - int(candidate.recipe[BATCH])).argmin())
        only_trained = candidate.evidence == "measured" and not candidate.whole_run
        vram, ram = peaks(sketch, _TRAINING if only_trained else slice(None))[:, column]
        speed = self._samples[column] / sketch[-1][column]
        self.correction.add(
            Observation(candidate.but(recipe={**candidate.recipe, **recipe}), (vram, ram), speed)
        )
        for survey in self.surveys.values():
            survey.rounds = min(survey.rounds, MOST_ROUNDS - 2)


def peaks(sketch: Floats, windows: list[int] | slice = slice(None)) -> Floats:
    """VRAM and RAM, of one column of a sketch or of each."""
    most: Floats = sketch[:-1].reshape(2, len(WINDOWS), *sketch.shape[1:])[:, windows].max(axis=1)
    return most


class Survey:
    """The search within one method."""

    def __init__(self, planner: Planner, grid: list[tuple[Recipe, When]]) -> None:
        self.planner, self.grid = planner, grid
        self.method = grid[0][0][METHOD]
        self.level = min(when for _, when in grid)
        self.rounds = 0

    def wanted(self) -> list[Recipe]:
        """The recipes to sketch next."""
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
            has_sketches = bool(self.planner.sketches(self.method))
            return has_sketches and (self.level == When.ALWAYS or self.planner.could_be_spread(self.method))
        # Failures leave no leads, so what memory costs is read off the sketches themselves.
        sketches = self.planner.sketches(self.method)
        seconds = next(sketch[-1] for recipe, sketch in sketches if distance(recipe, best.recipe) == 0)
        column = [size for size, _ in self.planner.batches].index(int(best.recipe[BATCH]))
        per_sample = np.array([size * accum for size, accum in self.planner.batches])
        quickest = min((sketch[-1] / per_sample).min() for _, sketch in sketches)
        return bool(self.level == When.ALWAYS and quickest < (seconds / per_sample)[column] * (1 - 2 * TIE))

    def _centre(self, recipes: list[Recipe]) -> Recipe:
        """The best so far. Failing that the fastest: of all at first, and later of the leanest few."""
        leads, leanest = self.planner.leads(self.method), self.planner.leanest(self.method)
        if self.level == When.LAST_RESORT and leanest is not None:
            leads = [lead for lead in leads if lead.load <= leanest.load * SLACK]
        lead = self.planner.best(self.method) or (pick(leads) if leads else None)
        return recipes[0] if lead is None else lead.recipe

    def _untried_options(self, recipes: list[Recipe]) -> list[Recipe]:
        """For each option that no sketch has had, the recipe with it that is nearest to the best so far."""
        centre = self._centre(recipes)
        covered = {
            choice for recipe in recipes if self.planner.is_sketched(recipe) for choice in recipe.items()
        }
        wanted = []
        for recipe in sorted(recipes, key=lambda recipe: distance(recipe, centre)):
            if not covered.issuperset(recipe.items()):
                wanted.append(recipe)
                covered.update(recipe.items())
        return wanted

    def _most_promising(self, recipes: list[Recipe]) -> list[Recipe]:
        planner = self.planner
        known = planner.sketches(self.method)
        working = {choice for recipe, _ in known for choice in recipe.items()}
        unknown = [
            recipe
            for recipe in recipes
            if not planner.is_sketched(recipe) and working.issuperset(recipe.items())
        ]
        if not unknown or self.rounds >= MOST_ROUNDS:
            return []
        self.rounds += 1
        best, leanest = planner.best(self.method), planner.leanest(self.method)
        anchor = best or leanest
        guesses = _interpolate(known, unknown, anchor.recipe if anchor else known[0][0])
        leads = [
            lead
            for index in planner.shortlist(guesses)
            for lead in planner.leads_of(unknown[index], guesses[index])
        ]
        fitting = [lead for lead in leads if lead.load <= SLACK]
        chosen = []
        if fitting:
            chosen = [pick(fitting), max(fitting, key=lambda lead: lead.samples_per_s)]
        if best is not None:
            chosen = [lead for lead in chosen if _may_beat(lead, best)]
        elif leads:
            leaner = min(leads, key=lambda lead: (round(lead.load, 2), lead.cost))
            chosen += [leaner] if leanest is None or leaner.load < leanest.load * 0.99 else []
        recipes = [{key: value for key, value in lead.recipe.items() if key != BATCH} for lead in chosen]
        return list({identity(recipe): recipe for recipe in recipes}.values())


def _may_beat(lead: Lead, best: Lead) -> bool:
    """It has to be clearly faster if it gives up more, and only about as fast if it gives up less."""
    return lead.samples_per_s > best.samples_per_s * (1 + TIE * (np.sign(lead.cost - best.cost) or 0.5))


def _interpolate(known: list[tuple[Recipe, Floats]], recipes: list[Recipe], centre: Recipe) -> Floats:
    """Guess sketches as the sum of each option's own effect, fitted most closely around `centre`."""
    choices = sorted({choice for recipe, _ in known for choice in recipe.items()}, key=str)

    def features(recipes: Sequence[Recipe]) -> Floats:
        return np.array([[recipe[key] == value for key, value in choices] for recipe in recipes], dtype=float)

    weights = np.array([FALL_OFF ** distance(recipe, centre) for recipe, _ in known])[:, None]
    sketches = np.array([sketch.ravel() for _, sketch in known])
    effects = np.linalg.lstsq(
        features([recipe for recipe, _ in known]) * weights, sketches * weights, rcond=1e-9
    )[0]
    guesses: Floats = (features(recipes) @ effects).reshape(len(recipes), *known[0][1].shape)
    # Savings do not add up without end: no step is much quicker than the quickest seen.
    guesses[:, -1] = np.maximum(guesses[:, -1], 0.7 * np.min([sketch[-1] for _, sketch in known], axis=0))
    return guesses
