"""A whole search, from a ResolvedJob to its SearchResult."""

from typing import Literal

from autofit.errors import AutofitError, Unsupported
from autofit.explain import effects, why
from autofit.explain.advice import advise
from autofit.process.deadline import OutOfTime
from autofit.result import Candidate, Prediction, SearchResult, load_ratio
from autofit.search import finalists, predicted
from autofit.search.planner import Planner
from autofit.search.progress import Progress
from autofit.search.proposers import Blind, EachMethod, Guided, is_among, standing
from autofit.search.ranking import rank
from autofit.search.resolved import ResolvedJob
from autofit.search.space import METHOD
from autofit.trial.contention import Busy
from autofit.trial.runner import Runner


class Search:
    def __init__(self, resolved: ResolvedJob, runner: Runner | None, progress: Progress) -> None:
        """With no runner it only predicts."""
        self.resolved, self.runner, self.progress = resolved, runner, progress
        self.notes: list[str] = []
        self.trials: list[Candidate] = []
        self.predictions: list[Candidate] = []

    def run(self) -> SearchResult:
        """Ctrl-C and the time limit end it with the best so far."""
        try:
            self._search()
            return self._explained(self._result(None))
        except KeyboardInterrupt:
            return self._result("interrupted")
        except OutOfTime:
            return self._result("timeout")

    def _search(self) -> None:
        resolved, runner = self.resolved, self.runner
        resolved.space.drop_broken(resolved.session.predictor.broken_modules)
        if runner is not None and resolved.budget.on_gpu:
            resolved.space.drop_broken(runner.broken_modules)
        planner, error = None, resolved.description.facts.dry_run_error
        if error is None:
            self.progress.status("Estimating recipes")
            planner = Planner(resolved)
            if runner is None:
                predicted.search(planner, self.predictions, self.progress)
            else:
                planner.refine()
            if not planner.estimates():
                failure = planner.failures()[0][1]
                if (failure.is_unsupported or resolved.space.own) and runner is None:
                    raise Unsupported(failure.reason)
                error, planner = failure.reason, None
        if runner is None:
            if planner is None:
                raise AutofitError(
                    f"{resolved.job.model} cannot be dry-run ({error}); search on the real device, by trials"
                )
            fitting = [fit for fit in rank(self.predictions, resolved.budget) if fit.fits]
            self.predictions += predicted.confirm(
                resolved, finalists.variants(resolved, next(iter(fitting), None))
            )
            self.predictions += predicted.for_comparison(planner, self.predictions)
            return
        from autofit.search.measured import MeasuredSearch, winner

        if planner is None:
            self.notes.append(f"The model cannot be dry-run ({error}), so the search went by trials alone.")
        if not resolved.target.virtual and (resolved.job.random_weights or not resolved.workload.has_weights):
            self.notes.append("Trials ran on random weights.")
        proposer = (
            (EachMethod if resolved.target.virtual else Guided)(planner) if planner else Blind(resolved)
        )
        try:
            MeasuredSearch(resolved, proposer, runner, self.progress, self.trials).run()
        except Busy as busy:
            if not ((best := winner(self.trials, resolved)) and best.whole_run):
                raise
            self.notes.append(f"The search ended early, and a faster recipe may fit: {busy}.")
        if not standing(self.trials) and len(self.trials) >= (resolved.job.max_trials or Guided.most_trials):
            self.notes.append("The search stopped at --max-trials; a recipe that it did not try may fit.")
        if planner is not None:
            self._predict_the_rest(planner)

    def _predict_the_rest(self, planner: Planner) -> None:
        """Each method that no trial has, at the speed that the trials suggest."""
        tried = {trial.recipe[METHOD] for trial in self.trials}
        proposals = [
            planner.best(method) or planner.leanest(method)
            for method in planner.searches
            if method not in tried
        ]
        for proposal in filter(None, proposals):
            (candidate,) = predicted.confirm(self.resolved, [proposal.recipe])
            speed = proposal.samples_per_s if candidate.samples_per_s else None
            self.predictions.append(self.resolved.with_rates(candidate.replace(samples_per_s=speed)))

    def _result(self, stopped: Literal["interrupted", "timeout"] | None) -> SearchResult:
        resolved, measured, best = self.resolved, [], None
        if self.trials:
            from autofit.search.measured import summary, winner

            measured, best = summary(self.trials), winner(self.trials, resolved)
        ranked = rank([*measured, *self.predictions], resolved.budget)
        if self.runner is None:
            best = next((candidate for candidate in ranked if candidate.fits), None)
        elif best is None:
            ranked = [candidate for candidate in ranked if not candidate.fits]
        if best is not None:
            ranked = [best, *(candidate for candidate in ranked if not is_among(candidate.recipe, [best]))]
        document = resolved.document()
        document["notes"] += self.notes + (resolved.space.suggestions(ranked[0]) if ranked else [])
        result = SearchResult(
            **document,
            best=best,
            candidates=ranked,
            trials=self.trials,
            skipped=resolved.space.skipped,
            stopped=stopped,
        )
        if best is None:
            return result
        by_hand = [option.by_hand for option in resolved.space.options(best.recipe) if option.by_hand]
        return result.replace(setup=resolved.space.setup(best.recipe), by_hand=by_hand)

    def _explained(self, result: SearchResult) -> SearchResult:
        resolved, best = self.resolved, result.best
        if best is None:
            return result.replace(advice=self._advice(result.candidates))
        if not best.breakdown:
            return result
        (prediction,) = resolved.predictions([best.recipe])
        assert isinstance(prediction, Prediction)
        base = resolved.judged(best.recipe, prediction)
        changes = effects.of_winner(resolved, base)
        reasons = why.why(resolved.budget, base, changes, trains_few=bool(result.setup and result.setup.peft))
        return result.replace(why=reasons, effects=changes, timeline=prediction.timeline)

    def _advice(self, candidates: list[Candidate]) -> list[str]:
        short = [candidate for candidate in candidates if candidate.outcome.endswith("_oom")]
        # A trial that was stopped does not tell how much it needed. Its dry run does.
        misses = [
            miss
            for miss in self.resolved.predict([miss.recipe for miss in short if miss.breakdown])
            if miss.breakdown
        ]
        # More memory is no cure for a run that diverged, hung or crashed.
        failed = [trial for trial in self.trials if not (trial.fits or trial.outcome.endswith("_oom"))]
        if failed or not misses:
            reasons = dict.fromkeys(f"{miss.label}: {miss.reason}" for miss in failed or candidates)
            return ["; ".join(list(reasons)[:3]) + "."] if reasons else []
        self.progress.status("Nothing fits: looking for what would")
        nearest = min(misses, key=lambda miss: load_ratio(miss, self.resolved.budget))
        if nearest.fits:
            nearest = nearest.replace(
                reason=f"failed its trial: {next(miss.reason for miss in short if miss.recipe == nearest.recipe)}"
            )
        return advise(self.resolved, nearest, misses)
