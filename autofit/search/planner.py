"""Find each method's most promising recipes, with coarse dry runs of few of the thousands that there are.

A method starts with the options that are always tried. Where memory is short the others come in, and each is
estimated once. The sum of the options' own effects is then a guess at every combination. The best guess is
estimated, and so on until no guess beats what has been estimated. benchmarks/planner.py compares that with
estimating everything.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from autofit.plugin import Recipe, When
from autofit.predict.coarse_figures import Coarse
from autofit.predict.predictor import Predictor, Question
from autofit.process.pool import Failure
from autofit.registry import stand_in
from autofit.result import Candidate, Kind, judge
from autofit.search import ranking
from autofit.search.guesses import guesses
from autofit.search.program import ResolvedJob
from autofit.search.recipes import ACCUM, BATCH, METHOD, distance, identity
from autofit.setup import Value
from autofit.trace.timing import Floats

# tests/predict/test_coarse.py holds a coarse estimate this near to the exact dry run.
NEAR_MISS = 1.05
# Last resorts mostly move bytes between the card and the host. They are slow to estimate, so they are left out
# for a method that needs this many times what both hold together.
BEYOND_MOVING = 1.5
# A method that does not fit yet is taken to end at most this many times as fast as its leanest recipes. Pinning,
# packing and a larger micro-batch may still come. It is a choice, and benchmarks/planner.py checks the winners.
BEYOND_TUNING = 4
# Effects that do not add up lead to one wrong guess after another. After this many in a row, it stops guessing.
PATIENCE = 2


class Planner:
    def __init__(self, resolved: ResolvedJob, predictor: Predictor) -> None:
        self.resolved, self.predictor = resolved, predictor
        self.space, self.budget = resolved.space, resolved.budget
        self.batches = self.space.batches()
        self._samples = np.array([self.budget.ranks.effective_batch(*batch) for batch in self.batches])
        self.limits = self.budget.vram_limit_bytes or np.inf, self.budget.ram_limit_bytes or np.inf
        # For each kind, what runs have shown its VRAM and its RAM to be, as multiples of the estimates.
        self.factors: dict[Kind, Floats] = {}
        self.failures: dict[Value, tuple[Recipe, Failure]] = {}
        self._known: dict[tuple[Value, ...], tuple[Recipe, Coarse | Failure]] = {}
        self._candidates: dict[tuple[Value, ...], list[Candidate]] = {}
        self._wants_table = not resolved.job.winner_only
        self._has_trials = resolved.target.takes_trials and not resolved.job.predict
        # For each method, how many rounds of estimates in a row have found nothing better.
        self._in_vain: Counter[Value] = Counter()
        self._grids = self.space.grids()
        self._levels = {method: min(when for _, when in grid) for method, grid in self._grids.items()}

    def refine(self) -> None:
        """Estimate until no method has a guess that looks better than its best.

        One method's guesses come one after another. So the other cores work on the other methods meanwhile, and on
        the exact dry runs of those that are settled.
        """
        predictor, rows = self.predictor, list[Question]()
        wanted: dict[Value, tuple[list[Recipe], list[Question]]] = {}
        # For a winner alone, those with few recipes go first, since a fit of theirs may rule out the others.
        due = sorted(self._grids, key=lambda method: 0 if self._wants_table else len(self._grids[method]))
        while True:
            for method in due:
                if recipes := self._wanted(method):
                    wanted[method] = recipes, self._questions(recipes)
                else:
                    wanted.pop(method, None)
                    rows += self._rows(method)
            predictor.ahead = [*rows, *(one for _, questions in wanted.values() for one in questions)]
            if not wanted:
                return
            ready = (
                method for method, (_, questions) in wanted.items() if all(map(predictor.knows, questions))
            )
            due = [next(ready, next(iter(wanted)))]
            self._take_round(due[0], wanted[due[0]][0])

    def _take_round(self, method: Value, recipes: Sequence[Recipe]) -> None:
        before = self.estimates(method)
        self.estimate(recipes)
        new = self.estimates(method)[len(before) :]
        is_better = ranking.best_of_each_kind(new, before, self.budget, np.inf)
        self._in_vain[method] = 0 if is_better else self._in_vain[method] + 1

    def correct(self, factors: dict[Kind, Floats]) -> None:
        for kind in {*factors, *self.factors}:
            if np.any(factors.get(kind, 1) != self.factors.get(kind, 1)):
                self._in_vain[kind.method], self._candidates = 0, {}
        self.factors = factors

    def estimate(self, recipes: Sequence[Recipe]) -> None:
        for recipe, coarse in zip(recipes, self.coarse(recipes), strict=True):
            self._known[identity(recipe)] = recipe, coarse
            if isinstance(coarse, Failure):
                self.failures.setdefault(recipe[METHOD], (recipe, coarse))

    def coarse(self, recipes: Sequence[Recipe]) -> list[Coarse | Failure]:
        return self.predictor.coarse(self._questions(recipes))

    def _questions(self, recipes: Sequence[Recipe]) -> list[Question]:
        setups = [self.space.setup({**recipe, BATCH: self.batches[0][0]}) for recipe in recipes]
        return [
            self.predictor.coarse_question(self.resolved.description, setup, self.budget, self.batches)
            for setup in (map(stand_in, setups) if self._has_trials else setups)
        ]

    def _rows(self, method: Value) -> list[Question]:
        """The exact dry runs that its rows of the table will need. None may be left to run beside a timed trial."""
        if self._has_trials or self.factors or not self._wants_table:
            return []
        workload, lengths = self.resolved.workload, self.resolved.description.lengths
        return [
            self.predictor.exact_question(workload, self.space.setup(row.recipe), self.budget, lengths)
            for row in ranking.best_of_each_kind(self.estimates(method), [], self.budget, NEAR_MISS)
        ]

    def speeds(self, coarse: Coarse) -> Floats:
        """At the lengths of the data, where there is any."""
        speeds: Floats = self._samples / coarse.seconds
        return speeds

    def known(self, method: Value | None = None) -> list[tuple[Recipe, Coarse]]:
        return [
            (recipe, coarse)
            for recipe, coarse in self._known.values()
            if isinstance(coarse, Coarse) and method in (None, recipe[METHOD])
        ]

    def estimates(self, method: Value | None = None) -> list[Candidate]:
        """Every estimated recipe at every batch size."""
        found: list[Candidate] = []
        for recipe, coarse in self.known(method):
            if (name := identity(recipe)) not in self._candidates:
                self._candidates[name] = [
                    self._candidate(recipe, coarse, at) for at in range(len(self.batches))
                ]
            found += self._candidates[name]
        return found

    def at_its_batch(self, recipes: Sequence[Recipe]) -> list[Candidate | None]:
        sizes = [size for size, _ in self.batches]
        return [
            self._candidate(recipe, coarse, sizes.index(int(recipe[BATCH])))
            if isinstance(coarse, Coarse) and recipe[BATCH] in sizes
            else None
            for recipe, coarse in zip(recipes, self.coarse(recipes), strict=True)
        ]

    def _candidate(self, recipe: Recipe, coarse: Coarse, column: int) -> Candidate:
        kind, (size, grad_accum) = self.space.kind(recipe), self.batches[column]
        vram, ram = coarse.peaks()[:, column] * self.factors.get(kind, 1)
        speed, has_lengths = self.speeds(coarse)[column], self.resolved.description.lengths is not None
        candidate = Candidate(
            recipe={**recipe, BATCH: size, ACCUM: grad_accum},
            vram_bytes=int(vram) if self.budget.on_gpu else None,
            ram_bytes=int(ram),
            samples_per_s=None if has_lengths else speed,
            data_samples_per_s=speed if has_lengths else None,
            cost=self.space.cost(recipe),
            lossy_cost=kind.lossy_cost,
            offloads_with=self.space.offloads_with(recipe),
            needs_code=bool(self.space.code(recipe)),
        )
        outcome, reason = judge(candidate, self.budget)
        return candidate.replace(outcome=outcome, reason=reason)

    def _wanted(self, method: Value) -> list[Recipe]:
        known = self.estimates(method)
        while True:
            recipes = [recipe for recipe, when in self._grids[method] if when <= self._levels[method]]
            centre = self._centre(known) if known else recipes[0]
            if self._is_beaten(known, have_savings=False):
                return []
            if wanted := self._with_new_options(recipes, centre):
                return wanted
            if self._is_beaten(known, have_savings=self._levels[method] > When.ALWAYS):
                return []
            is_last = self._levels[method] == When.LAST_RESORT
            if is_last and known and not any(one.fits for one in known):
                wanted = self._with_every_saving(recipes, known)
            if not wanted and self._in_vain[method] < PATIENCE:
                wanted = self._best_guesses(recipes, centre, known)
            if wanted:
                return wanted
            if is_last or not self._needs_more_options(method, known):
                return []
            self._levels[method], self._in_vain[method] = When(self._levels[method] + 1), 0

    def _is_beaten(self, known: Sequence[Candidate], *, have_savings: bool) -> bool:
        """Where only the winner is wanted: whether another method's fit is beyond the reach of this one."""
        if self._wants_table or self.resolved.job.prefer != "speed" or not known:
            return False
        method = known[0].recipe[METHOD]
        if self._levels[method] == When.ALWAYS:  # The options that add speed are still to come.
            return False
        reach = max(one.speed for one in known) * ranking.WORTH_CODE / (1 - ranking.TIE)
        if have_savings and not any(one.fits for one in known):
            loads = [ranking.load(one, self.budget) for one in known]
            lean = [one for one, load in zip(known, loads, strict=True) if load <= min(loads) * BEYOND_MOVING]
            reach = min(reach, max(one.speed for one in lean) * BEYOND_TUNING)
        return any(one.fits and one.speed > reach for one in self.estimates())

    def _centre(self, known: Sequence[Candidate]) -> Recipe:
        """The best so far. Failing that the fastest: of all at first, and of the leanest once it comes to last resorts."""
        loads = [ranking.load(one, self.budget) for one in known]
        most = 1.0 if min(loads) <= 1 else np.inf
        if most > 1 and self._levels[known[0].recipe[METHOD]] == When.LAST_RESORT:
            most = min(loads) * (NEAR_MISS if min(loads) <= BEYOND_MOVING else BEYOND_MOVING)
        near = [one for one, load in zip(known, loads, strict=True) if load <= most]
        return ranking.best(near, self.budget).recipe

    def _needs_more_options(self, method: Value, known: Sequence[Candidate]) -> bool:
        if not known:
            return False
        fits = [one for one in known if one.fits]
        if self._levels[method] == When.ALWAYS:  # They save memory, which may buy speed or room.
            if not fits:  # Unless the weights alone, in 16 bits or 4, are more than all the memory there is.
                is_quantised = "quantization_config" in self.space.setup(known[0].recipe).model
                least = self.resolved.description.facts.parameters * (0.5 if is_quantised else 2)
                return bool(least <= np.dot(self.limits, (self.budget.world_size, self.budget.nodes)))
            best, fastest = ranking.best(fits, self.budget), max(one.speed for one in known)
            is_slowed = best.speed < fastest * (1 - 2 * ranking.TIE)
            return is_slowed or ranking.load(best, self.budget) > ranking.TIGHT
        if self.resolved.job.prefer == "quality":
            fits = [fit for fit in fits if fit.lossy_cost == min(one.lossy_cost for one in known)]
        least = min(coarse.peaks(trains_only=True)[:, 0].sum() for _, coarse in self.known(method))
        return not fits and least <= BEYOND_MOVING * sum(self.limits)

    def _with_new_options(self, recipes: Sequence[Recipe], centre: Recipe) -> list[Recipe]:
        """For each option that no estimate has had, the recipe with it that is nearest to the centre."""
        covered = {
            choice
            for recipe in recipes
            if identity(recipe) in self._known
            for choice in self._choices(recipe).items()
        }
        wanted = []
        for recipe in sorted(recipes, key=lambda recipe: distance(recipe, centre)):
            if not covered.issuperset(choices := self._choices(recipe).items()):
                wanted.append(recipe)
                covered.update(choices)
        return wanted

    def _choices(self, recipe: Recipe) -> Recipe:
        """DeepSpeed's offload counts as a choice of its own, since it does more than DeepSpeed and offload add up to."""
        return {**recipe, "offloads with DeepSpeed": self.space.kind(recipe).offloads_with_deepspeed}

    def _best_guesses(
        self, recipes: Sequence[Recipe], centre: Recipe, known: Sequence[Candidate]
    ) -> list[Recipe]:
        estimated = [(self._choices(recipe), coarse) for recipe, coarse in self.known(centre[METHOD])]
        working = {choice for recipe, _ in estimated for choice in recipe.items()}
        unknown = [
            one
            for one in recipes
            if identity(one) not in self._known and working.issuperset(self._choices(one).items())
        ]
        if not unknown:
            return []
        hopes = self._leaders(
            unknown, guesses(estimated, list(map(self._choices, unknown)), self._choices(centre))
        )
        # Where nothing fits, the leanest is wanted however far off it is, since the advice starts from it.
        reach = NEAR_MISS if any(one.fits for one in known) else np.inf
        chosen = ranking.best_of_each_kind(hopes, known, self.budget, reach)
        wanted = {identity(hope.recipe) for hope in chosen}
        return [recipe for recipe in unknown if identity(recipe) in wanted]

    def _with_every_saving(self, recipes: Sequence[Recipe], known: Sequence[Candidate]) -> list[Recipe]:
        """The leanest so far with all other savings. They may do more than add up, which no guess shows.

        Under ZeRO-3, for one, checkpointing also frees gathered weights.
        """
        leanest, first = min(known, key=lambda one: ranking.load(one, self.budget)).recipe, self.space.first
        kept = {(key, leanest[key]) for key in recipes[0] if leanest[key] != first[key]}
        fuller = [recipe for recipe in recipes if kept <= recipe.items()]
        recipe = max(fuller, key=lambda one: (self.space.savings(one), -distance(one, leanest)))
        return [] if identity(recipe) in self._known else [recipe]

    def _leaders(self, recipes: Sequence[Recipe], guessed: Sequence[Coarse]) -> list[Candidate]:
        """Of each kind, the fastest guesses that fit and the leanest. Making thousands of candidates would be slow."""
        kinds = list(map(self.space.kind, recipes))
        peaks = np.array([guess.peaks() for guess in guessed])
        speeds = np.array([self.speeds(guess) for guess in guessed])
        leaders = []
        for kind in dict.fromkeys(kinds):
            factors = np.reshape(self.factors.get(kind, (1, 1)), (2, 1))
            vram, ram = np.moveaxis(peaks * factors, 1, 0)
            if self.budget.unified_memory:
                ram += vram
            shares = vram / self.limits[0], ram / self.limits[1]
            loads = np.maximum(*shares) + np.maximum(np.minimum(*shares) - 1, 0)  # As ranking.load.
            loads[[other != kind for other in kinds]] = np.inf
            fitting = np.where(loads <= 1, speeds, 0)
            is_leader = loads.round(2) == loads.round(2).min()
            if fitting.any():
                is_leader = fitting >= fitting.max() * (1 - ranking.TIE)
                # One that needs no code may win from further behind.
                for at in np.flatnonzero(fitting.max(axis=1) * ranking.WORTH_CODE >= fitting.max()).tolist():
                    if not self.space.code(recipes[at]):
                        is_leader[at] |= fitting[at] >= fitting[at].max() * (1 - ranking.TIE)
            leaders += [
                self._candidate(recipes[at], guessed[at], size) for at, size in np.argwhere(is_leader)
            ]
        return leaders
