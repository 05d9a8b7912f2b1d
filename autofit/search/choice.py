"""Which recipes are worth a run next. None is, once nothing that is untried can win."""

from collections.abc import Sequence

from autofit.plugin import Recipe, When
from autofit.result import Candidate
from autofit.search import ranking
from autofit.search.history import History
from autofit.search.recipes import BATCH, identity

# Trials after which a search that has a fit stops. benchmarks/search.py finds the best recipe within these.
USUAL_TRIALS = 6
# How much faster than its estimate a neighbour of the leader may be. In benchmarks/search.py, T5 at half the
# micro-batch is up to 30% faster than predicted.
DOUBT = 0.3
# Until one trial has corrected them, the estimates may be this far out. The same benchmark tries 30%.
FIRST_REACH = 1.5


def next_dry_runs(estimates: Sequence[Candidate], history: History) -> list[Recipe]:
    """The best of each kind that no trial has had. They can run side by side."""
    tried = {trial.kind for trial in history.trials}
    budget = history.resolved.budget
    # A near miss is worth one run, and not one for each of its many kin.
    missed = {one.kind for one in history.candidates}
    hopes = [one for one in estimates if one.kind not in tried and (one.fits or one.kind not in missed)]
    hopes = [hope for hope in hopes if history.is_open(hope.recipe) and _is_worth_a_run(hope, history)]
    rows = ranking.best_of_each_kind(hopes, history.candidates, budget, history.resolved.estimator.near_miss)
    if history.resolved.job.winner_only:
        rows = [row for row in rows if _may_be_the_winner(row, rows, history)]
    return [row.recipe for row in rows] or ([] if tried else _unpredictable(hopes, history, ran=False))


def _may_be_the_winner(row: Candidate, rows: Sequence[Candidate], history: History) -> bool:
    """Were its exact dry run as much faster than its estimate as one can be."""
    fits = history.preferred([one for one in (*history.candidates, *rows) if one.fits and one is not row])
    if history.resolved.job.prefer == "quality" and fits and row.lossy_cost != fits[0].lossy_cost:
        return row.lossy_cost < fits[0].lossy_cost
    return ranking.may_win(row, fits, history.resolved.budget, history.resolved.estimator.near_miss - 1)


def _is_worth_a_run(hope: Candidate, history: History) -> bool:
    """The finer points of a tie are settled for the winner alone. Another row gives way to more speed, or less code."""
    fits, budget = [one for one in history.candidates if one.fits], history.resolved.budget
    if not (own := [fit for fit in fits if fit.kind == hope.kind]):
        return True
    row = ranking.best(own, budget)
    is_better = hope.speed * (1 - ranking.TIE) > row.speed or hope.needs_code < row.needs_code
    return is_better or ranking.may_win(hope, history.preferred(fits), budget)


def next_trial(estimates: Sequence[Candidate], history: History) -> Recipe | None:
    resolved, fits = history.resolved, history.fits(ran=True)
    most_ever = resolved.estimator.most_trials
    most = resolved.job.max_trials or min(USUAL_TRIALS if fits else most_ever, most_ever)
    hopes = [hope for hope in estimates if history.is_open(hope.recipe)]
    recipes: list[Recipe] = []
    if history.count < most:
        is_last = history.count == most - 1 > 1
        # Scaled estimates have the remedies in them already.
        if history.trials and resolved.estimator.is_exact and (fits or not is_last):
            recipes += filter(history.is_open, resolved.space.remedies(history.trials[-1]))
        if fits:
            recipes += _rivals(estimates, hopes, history)
        else:
            recipes += _first_fit(hopes, history, is_last)
    if history.count < most or fits:  # The options that the user has asked to compare are always run.
        recipes += _unpredictable(hopes, history, ran=True)
    return next(iter(recipes), None)


def _first_fit(hopes: Sequence[Candidate], history: History, is_last: bool) -> list[Recipe]:
    """The likeliest winner. Where none is expected to fit, or this is the last chance, the leanest."""
    budget = history.resolved.budget
    fitting = history.preferred([hope for hope in hopes if hope.fits])
    if fitting and not is_last:
        return [ranking.best(fitting, budget).recipe]
    reach = history.resolved.estimator.near_miss if history.trials else FIRST_REACH
    near = fitting or ranking.best_of_each_kind(hopes, history.trials, budget, reach)
    return [hope.recipe for hope in sorted(near, key=lambda hope: ranking.load(hope, budget))]


def _rivals(estimates: Sequence[Candidate], hopes: Sequence[Candidate], history: History) -> list[Recipe]:
    budget, fits = history.resolved.budget, history.fits(ran=True)
    if history.resolved.target.virtual:  # No trial is timed there, so the trials go to the table's rows.
        rows = ranking.best_of_each_kind([hope for hope in hopes if hope.fits], fits, budget, reach=1)
        return [row.recipe for row in ranking.rank(rows, budget)]
    # Until a kind has had a trial, its memory is corrected only by those of others, so a near miss may yet fit.
    tried, reach = {trial.kind for trial in history.trials}, history.resolved.estimator.near_miss
    hopes = [
        hope
        for hope in hopes
        if hope.fits or (hope.kind not in tried and ranking.load(hope, budget) <= reach)
    ]
    preferred = history.preferred([*fits, *hopes])
    fits, hopes = [one for one in preferred if one.ran], [one for one in preferred if not one.ran]
    if not fits:
        return [ranking.best(hopes, budget).recipe]
    leader, space = ranking.best(fits, budget), history.space
    # The leader may have a remedy that no estimate has.
    own_steps = min((space.steps(leader.recipe, one.recipe) for one in estimates), default=0)

    def order(hope: Candidate) -> tuple[bool, float]:
        is_other_batch = space.steps(leader.recipe, {**hope.recipe, BATCH: leader.recipe[BATCH]}) == own_steps
        return not is_other_batch, -hope.speed

    def may_win(hope: Candidate) -> bool:
        is_neighbour = space.steps(leader.recipe, hope.recipe) <= own_steps + 1
        return ranking.may_win(hope, fits, budget, DOUBT if is_neighbour else 0)

    return [hope.recipe for hope in sorted(filter(may_win, hopes), key=order)]


def _unpredictable(hopes: Sequence[Candidate], history: History, *, ran: bool) -> list[Recipe]:
    """Options that only a run can judge: the winner with those that the pins name, or else the nearest miss."""
    space, resolved = history.space, history.resolved
    base = winner = history.winner(ran=ran)
    if winner is None:
        misses = [
            one
            for one in [*hopes, *history.candidates]
            if one.ran_out and one.breakdown and space.allows(one.recipe)
        ]
        base = min(misses, key=lambda miss: ranking.load(miss, resolved.budget), default=None)
    changes = [
        {key: value}
        for key, allowed in (space.allowed.items() if base else ())
        for value, choice in allowed.items()
        if key != BATCH and value != space.first[key] and not resolved.estimator.can_predict(choice.option)
        if (key in resolved.job.pins if winner else choice.option.when <= When.LAST_RESORT)
    ]
    together = {key: value for change in changes for key, value in change.items()}
    recipes = [{**base.recipe, **change} for change in [*changes, together]] if base and changes else []
    unique = {identity(recipe): recipe for recipe in recipes}
    return [recipe for recipe in unique.values() if history.is_open(recipe) and not space.conflict(recipe)]
