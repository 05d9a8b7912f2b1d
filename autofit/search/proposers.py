"""Which recipes are worth a trial next, with dry runs to go by and without."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from autofit.plugin import Recipe
from autofit.result import Candidate
from autofit.search.planner import Planner, Proposal, pick
from autofit.search.predicted import confirm
from autofit.search.ranking import TIE, rank
from autofit.search.resolved import ResolvedJob
from autofit.search.space import BATCH, METHOD, distance

# Until a trial has corrected them, predictions this far over the budget may still be wrong.
BENEFIT_OF_DOUBT = 1.5


def is_among(recipe: Recipe, candidates: Sequence[Candidate]) -> bool:
    return any(
        distance(recipe, other.recipe) == 0 and recipe[BATCH] == other.recipe[BATCH] for other in candidates
    )


class Proposer(ABC):
    # Trials after which a search that has a fit stops, and after which any search does.
    usual_trials, most_trials = 4, 20

    @abstractmethod
    def propose(self, trials: Sequence[Candidate]) -> list[Recipe]:
        """The untried recipes that could still win, the likeliest first."""

    def observe(self, candidate: Candidate) -> None:  # noqa: B027
        """Learn from a trial."""

    def predict(self, recipe: Recipe) -> Candidate | None:
        """The exact dry run of the recipe, or of a remedy that is better."""
        return None


class Guided(Proposer):
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        # The proposals behind the trials. A remedy's trial stands for its proposal.
        self._used: list[Candidate] = []

    def observe(self, candidate: Candidate) -> None:
        self.planner.observe(candidate)

    def predict(self, recipe: Recipe) -> Candidate | None:
        self._used.append(self.planner.resolved.space.blank(recipe))
        (candidate,) = confirm(self.planner.resolved, [recipe])
        return None if candidate.outcome == "unsupported" else candidate

    def _is_tried(self, recipe: Recipe, trials: Sequence[Candidate]) -> bool:
        return is_among(
            recipe, [*trials, *self._used, *(seen.candidate for seen in self.planner.correction.seen)]
        )

    def _remedies(self, trials: Sequence[Candidate]) -> list[Recipe]:
        suggested = self.planner.resolved.space.remedies(trials[-1]) if trials else []
        return [recipe for recipe in suggested if not self._is_tried(recipe, trials)]

    def _untried(self, trials: Sequence[Candidate]) -> list[Proposal]:
        return [
            proposal for proposal in self.planner.proposals() if not self._is_tried(proposal.recipe, trials)
        ]

    def propose(self, trials: Sequence[Candidate]) -> list[Recipe]:
        planner, resolved = self.planner, self.planner.resolved
        if remedies := self._remedies(trials):
            return remedies
        planner.refine()
        untried = self._untried(trials)
        proposals = [proposal for proposal in untried if proposal.load <= 1]
        fitting = standing(trials)
        if not fitting:
            if last_crash := next((trial for trial in trials[-1:] if trial.outcome == "crashed"), None):
                # Another method tells best whether the fault is in the recipe.
                proposals = [
                    proposal for proposal in proposals if proposal.recipe[METHOD] != last_crash.recipe[METHOD]
                ] or proposals
            if proposals:
                return [pick(proposals).recipe]
            # Where every save is predicted not to fit, one may be tried, since only that can measure one.
            leanest = min(
                (proposal for proposal in untried if proposal.saves or not trials),
                key=lambda proposal: (round(proposal.load, 2), proposal.cost),
                default=None,
            )
            return [leanest.recipe] if leanest and leanest.load <= BENEFIT_OF_DOUBT else []
        best = rank(fitting, resolved.budget)[0]
        speed = max(candidate.samples_per_s or 0 for candidate in fitting)

        def hope(proposal: Proposal) -> float:
            """Its best case over what it has to reach. One that gives up less need only tie."""
            bar = speed * (1 - TIE if proposal.cost < best.cost else 1 + TIE)
            return proposal.samples_per_s * (1 + planner.correction.doubt(proposal.recipe)) / bar

        hopeful = sorted((proposal for proposal in proposals if hope(proposal) > 1), key=hope, reverse=True)
        return [proposal.recipe for proposal in hopeful]


class EachMethod(Guided):
    """Where trials tell no speed: each method's best, and then the fit that gives up least."""

    usual_trials = 6  # They are quick.

    def propose(self, trials: Sequence[Candidate]) -> list[Recipe]:
        fitting = standing(trials)
        if not fitting or self._remedies(trials):
            return super().propose(trials)
        self.planner.refine()
        proposals = [proposal for proposal in self._untried(trials) if proposal.load <= 1]
        methods = {candidate.recipe[METHOD] for candidate in fitting}
        rivals = [proposal for proposal in proposals if proposal.recipe[METHOD] not in methods]
        least = min((proposal.cost for proposal in proposals), default=0)
        if not rivals and all(candidate.cost > least for candidate in fitting):
            rivals = [proposal for proposal in proposals if proposal.cost == least]
        return [pick(rivals).recipe] if rivals else []


class Blind(Proposer):
    """With no dry run: double the batch size until a trial fails, and then bisect."""

    usual_trials = most_trials = 24

    def __init__(self, resolved: ResolvedJob) -> None:
        self.sizes = [size for size, _ in resolved.space.batches()]
        grid = [entry for method in resolved.space.methods() for entry in resolved.space.grid(method)]
        if not grid:
            raise resolved.space.contradiction()
        self.grid = sorted(grid, key=lambda entry: entry[1])

    def propose(self, trials: Sequence[Candidate]) -> list[Recipe]:
        for recipe, when in self.grid:
            if when > self.grid[0][1] and standing(trials):
                break
            own = [trial for trial in trials if distance(recipe, trial.recipe) == 0]
            too_large = min((int(trial.recipe[BATCH]) for trial in own if not trial.fits), default=None)
            fitted = max((int(trial.recipe[BATCH]) for trial in standing(own)), default=0)
            between = [size for size in self.sizes if fitted < size < (too_large or self.sizes[-1] + 1)]
            if between and too_large:
                return [{**recipe, BATCH: between[len(between) // 2]}]
            if between:
                return [
                    {**recipe, BATCH: next((size for size in between if size >= 2 * fitted), between[-1])}
                ]
        return []


def standing(trials: Sequence[Candidate]) -> list[Candidate]:
    """The trials that fitted, less those whose recipe then failed the whole-run check."""
    failed = [trial for trial in trials if trial.whole_run and not trial.fits]
    return [
        trial for trial in trials if trial.fits and not trial.whole_run and not is_among(trial.recipe, failed)
    ]
