"""The search with no trials: each method's best proposal gets an exact dry run, until one fits."""

from collections.abc import Sequence
from itertools import compress

from autofit.explain import effects
from autofit.plugin import Recipe
from autofit.result import Candidate
from autofit.search.planner import Planner, in_turns, pick
from autofit.search.progress import Progress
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
    """No setting helps where the training's tensors alone are too much for the card."""
    limit, training = resolved.budget.vram_limit_bytes, candidate.phases.get("training", candidate)
    return limit is None or (training.allocated_bytes or 0) + (candidate.context_bytes or 0) <= limit


def search(
    planner: Planner, found: list[Candidate], progress: Progress | None = None, steps: int = MOST_STEPS_DOWN
) -> None:
    """A method gets its exact run as soon as it is settled, beside the others' estimates. `found` has the best so far."""
    resolved, steps_left = planner.resolved, dict.fromkeys(planner.searches, steps)
    running: list[Recipe] = []
    while steps_left:
        unsettled = [method for method in steps_left if all(recipe[METHOD] != method for recipe in running)]
        wanted = {method: planner.searches[method].wanted() for method in unsettled}
        for method in [method for method in unsettled if not wanted[method]]:
            # A near miss by coarse estimate is worth one exact run, and not a run for each of its many kin.
            has_missed = steps_left[method] < steps
            proposal = planner.best(method) or (None if has_missed else planner.leanest(method))
            steps_left[method] -= 1
            if proposal is None or proposal.load > NEAR_MISS or steps_left[method] < 0:
                del steps_left[method]
            else:
                running.append(proposal.recipe)
        if any(wanted.values()):
            # A miss corrects the estimates, so it waits for them. Otherwise the result would depend on timing.
            ended = resolved.session.predictor.start([resolved.exact_request(recipe) for recipe in running])
            due = [recipe for recipe in compress(running, ended) if resolved.predict([recipe])[0].fits]
        else:
            due = list(running)
            if due and progress:  # What the output will need runs now, while there is work for another core.
                resolved.predictions([*due, *_shown_later(planner, found, due)])
        for recipe, candidate in zip(due, confirm(resolved, due), strict=True):
            running.remove(recipe)
            found.append(candidate)
            if not candidate.fits:
                planner.observe(candidate)
                continue
            del steps_left[candidate.recipe[METHOD]]
            if progress and rank(found, resolved.budget)[0] is candidate:
                progress.leads(candidate)
        planner.estimate(in_turns(wanted.values()))


def _shown_later(planner: Planner, found: Sequence[Candidate], due: Sequence[Recipe]) -> list[Recipe]:
    fits = [fit for fit in rank(found, planner.resolved.budget) if fit.fits]
    changes = effects.cases_of_winner(planner.resolved, fits[0]) if fits else []
    return [
        *_runner_up(planner, [*(fit.recipe for fit in fits), *due]),
        *(recipe for _, _, recipe in changes),
    ]


def _runner_up(planner: Planner, fitting: Sequence[Recipe]) -> list[Recipe]:
    """The fastest recipe that gives up less than any of these."""
    cost = planner.resolved.space.cost
    shown = min(fitting, key=cost, default=None)
    if shown is None or planner.resolved.is_deep:
        return []
    others = [
        one for one in planner.proposals(shown[METHOD]) if one.load <= 1 and distance(one.recipe, shown)
    ]
    least = min((one.cost for one in others), default=0)
    others = [one for one in others if one.cost == least < cost(shown)]
    return [pick(others).recipe] if others else []


def for_comparison(planner: Planner, found: list[Candidate]) -> list[Candidate]:
    """What else the table shows: the nearest miss of each method that does not fit, and a runner-up."""
    recipes: list[Recipe] = []
    rough: list[Recipe] = []
    for method in planner.searches:
        if not any(candidate.recipe[METHOD] == method for candidate in found) and (
            proposal := planner.leanest(method)
        ):
            is_clear = (
                planner.resolved.is_deep and proposal.load > NEAR_MISS and any(fit.fits for fit in found)
            )
            (rough if is_clear else recipes).append(proposal.recipe)
    shown = [candidate.recipe for candidate in found]
    recipes += [
        recipe
        for recipe in _runner_up(planner, [fit.recipe for fit in found if fit.fits])
        if all(distance(recipe, other) for other in shown)
    ]
    failed = {
        recipe[METHOD]: (recipe, failure)
        for recipe, failure in planner.failures()
        if not planner.estimates(recipe[METHOD])
    }
    smallest = planner.batches[0][0]
    return (
        confirm(planner.resolved, recipes)
        + [planner.miss(recipe) for recipe in rough]
        + [
            planner.resolved.space.blank({**recipe, BATCH: smallest}).replace(
                outcome="unsupported", reason=failure.of_dry_run
            )
            for recipe, failure in failed.values()
        ]
    )
