"""The search with no trials: each method's best proposal gets an exact dry run, until one fits."""

from collections.abc import Callable, Sequence

from autofit.plugin import Recipe
from autofit.result import Candidate
from autofit.search.planner import Planner, pick
from autofit.search.ranking import rank
from autofit.search.resolved import ResolvedJob
from autofit.search.space import BATCH, METHOD, distance

MOST_STEPS_DOWN = 8
# A coarse estimate is too rough to turn a method down when it is over the budget by less than this.
NEAR_MISS = 1.08


def confirm(resolved: ResolvedJob, recipes: Sequence[Recipe]) -> list[Candidate]:
    """Each recipe's exact dry run, or that of a remedy for it that does better."""
    candidates = resolved.predict(recipes)
    remedies = [
        resolved.space.remedies(candidate) if _is_near(resolved, candidate) else []
        for candidate in candidates
    ]
    resolved.predict([recipe for group in remedies for recipe in group])
    return [
        rank([first, *resolved.predict(group)], resolved.budget)[0]
        for first, group in zip(candidates, remedies, strict=True)
    ]


def _is_near(resolved: ResolvedJob, candidate: Candidate) -> bool:
    """No setting helps where the tensors alone are too much for the card."""
    limit = resolved.budget.vram_limit_bytes
    return limit is None or (candidate.allocated_bytes or 0) + (candidate.context_bytes or 0) <= limit


def search(planner: Planner, found: list[Candidate], report: Callable[[str], None] = lambda _: None) -> None:
    """Adds to `found` as it goes, so that an interrupted search has its best so far."""
    open_methods = list(planner.searches)
    for _ in range(MOST_STEPS_DOWN):
        report("Estimating recipes")
        planner.refine()
        # A near miss by coarse estimate is worth one exact run, and not a run for each of its many kin.
        missed = {candidate.recipe[METHOD] for candidate in found}
        proposals = [
            planner.best(method) or (None if method in missed else planner.leanest(method))
            for method in open_methods
        ]
        recipes = [
            proposal.recipe for proposal in proposals if proposal is not None and proposal.load <= NEAR_MISS
        ]
        if not recipes:
            break
        report(f"Dry-running the best of {', '.join(str(recipe[METHOD]) for recipe in recipes)}")
        for candidate in confirm(planner.resolved, recipes):
            found.append(candidate)
            if candidate.fits:
                open_methods.remove(candidate.recipe[METHOD])
            else:
                planner.observe(candidate)


def for_comparison(planner: Planner, found: list[Candidate]) -> list[Candidate]:
    """What else the table shows: the nearest miss of each method that does not fit, and a runner-up."""
    recipes: list[Recipe] = []
    for method in planner.searches:
        if not any(candidate.recipe[METHOD] == method for candidate in found) and (
            proposal := planner.leanest(method)
        ):
            recipes.append(proposal.recipe)
    if fitting := [candidate for candidate in found if candidate.fits]:
        shown = min(fitting, key=lambda candidate: candidate.cost).recipe
        others = [
            proposal
            for proposal in planner.proposals(shown[METHOD])
            if proposal.load <= 1 and distance(proposal.recipe, shown)
        ]
        if others and not any(distance(pick(others).recipe, other.recipe) == 0 for other in found):
            recipes.append(pick(others).recipe)
    failed = {
        recipe[METHOD]: (recipe, failure)
        for recipe, failure in planner.failures()
        if not planner.estimates(recipe[METHOD])
    }
    smallest = planner.batches[0][0]
    return confirm(planner.resolved, recipes) + [
        planner.resolved.space.blank({**recipe, BATCH: smallest}).replace(
            outcome="unsupported", reason=failure.of_dry_run
        )
        for recipe, failure in failed.values()
    ]
