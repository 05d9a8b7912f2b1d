"""The search with no trials: each method's best lead gets an exact dry run, until one fits."""

from collections.abc import Callable, Sequence

from autofit.plugin import Recipe
from autofit.result import Candidate
from autofit.search.case import Case
from autofit.search.planner import Planner, pick
from autofit.search.ranking import rank
from autofit.search.space import BATCH, METHOD, distance

MOST_STEPS_DOWN = 8
# A sketch is too rough to turn a method down when it is over the budget by less than this.
NEAR_MISS = 1.08


def confirm(case: Case, recipes: Sequence[Recipe]) -> list[Candidate]:
    """Each recipe's exact dry run, or that of a remedy for it that does better."""
    candidates = case.predict(recipes)
    remedies = [
        case.space.remedies(candidate) if _is_near(case, candidate) else [] for candidate in candidates
    ]
    case.predict([recipe for group in remedies for recipe in group])
    return [
        rank([first, *case.predict(group)], case.budget)[0]
        for first, group in zip(candidates, remedies, strict=True)
    ]


def _is_near(case: Case, candidate: Candidate) -> bool:
    """No setting helps where the tensors alone are too much for the card."""
    limit = case.budget.vram_limit_bytes
    return limit is None or (candidate.allocated_bytes or 0) + (candidate.context_bytes or 0) <= limit


def search(planner: Planner, found: list[Candidate], report: Callable[[str], None] = lambda _: None) -> None:
    """Adds to `found` as it goes, so that an interrupted search has its best so far."""
    open_methods = list(planner.surveys)
    for _ in range(MOST_STEPS_DOWN):
        report("Sketching recipes")
        planner.refine()
        # A near miss by sketch is worth one exact run, and not a run for each of its many kin.
        missed = {candidate.recipe[METHOD] for candidate in found}
        leads = [
            planner.best(method) or (None if method in missed else planner.leanest(method))
            for method in open_methods
        ]
        recipes = [lead.recipe for lead in leads if lead is not None and lead.load <= NEAR_MISS]
        if not recipes:
            break
        report(f"Dry-running the best of {', '.join(str(recipe[METHOD]) for recipe in recipes)}")
        for candidate in confirm(planner.case, recipes):
            found.append(candidate)
            if candidate.fits:
                open_methods.remove(candidate.recipe[METHOD])
            else:
                planner.observe(candidate)


def for_comparison(planner: Planner, found: list[Candidate]) -> list[Candidate]:
    """What else the table shows: the nearest miss of each method that does not fit, and a runner-up."""
    recipes: list[Recipe] = []
    for method in planner.surveys:
        if not any(candidate.recipe[METHOD] == method for candidate in found) and (
            lead := planner.leanest(method)
        ):
            recipes.append(lead.recipe)
    if fitting := [candidate for candidate in found if candidate.fits]:
        shown = min(fitting, key=lambda candidate: candidate.cost).recipe
        others = [
            lead for lead in planner.leads(shown[METHOD]) if lead.load <= 1 and distance(lead.recipe, shown)
        ]
        if others and not any(distance(pick(others).recipe, other.recipe) == 0 for other in found):
            recipes.append(pick(others).recipe)
    failed = {
        recipe[METHOD]: (recipe, reason)
        for recipe, reason in planner.failures()
        if not planner.sketches(recipe[METHOD])
    }
    smallest = planner.batches[0][0]
    return confirm(planner.case, recipes) + [
        planner.case.space.blank({**recipe, BATCH: smallest}).but(
            outcome="unsupported", reason=f"the dry run failed: {reason}"
        )
        for recipe, reason in failed.values()
    ]
