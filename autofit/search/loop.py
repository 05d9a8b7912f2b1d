"""The search, for every program and every device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from autofit.errors import AutofitError
from autofit.export.folder import recipe_files
from autofit.hardware.budget import Budget
from autofit.plugin import Recipe
from autofit.process.deadline import OutOfTime
from autofit.result import Candidate, SearchResult, judge
from autofit.search import choice, ranking
from autofit.search.history import History
from autofit.search.program import Progress, ResolvedJob
from autofit.search.space import METHOD, is_same
from autofit.search.study import Study, store
from autofit.trial.contention import Busy
from autofit.trial.run import Run, Trial
from autofit.trial.runner import Runner

# This many runs that all die of one error show that no recipe is to blame.
SAME_BUG_LIMIT = 3


class Search:
    def __init__(self, resolved: ResolvedJob, runner: Runner | None, progress: Progress) -> None:
        """With no runner it only predicts."""
        self.resolved, self.runner, self.progress = resolved, runner, progress
        self.space, self.estimator, self.budget = resolved.space, resolved.estimator, resolved.budget
        self.study = Study({key: list(values) for key, values in self.space.offered.items()}, self.budget)
        self.notes: list[str] = []
        self._estimates: list[Candidate] = []
        self._workload = resolved.workload
        self._key: str | None = None

    def loop(self) -> None:
        while True:
            self._estimates = self.estimator.estimates(self.study.runs)
            history = self.history
            winner = history.winner(ran=True)
            if self.runner and (recipe := choice.next_trial(self._estimates, history)):
                self._trial(self.runner, recipe)
            elif self.runner and winner and not winner.whole_run:
                self._whole_run(self.runner, history.run_of(winner.recipe))
            elif self._takes_dry_runs and (recipes := choice.next_dry_runs(self._estimates, history)):
                self._dry_runs(recipes)
            else:
                return

    @property
    def history(self) -> History:
        return History(self.resolved, self.study.runs)

    @property
    def _takes_dry_runs(self) -> bool:
        """Beside trials they fill the table's other rows, which only an exact prediction may."""
        return self.runner is None or self.estimator.is_exact

    def run(self) -> SearchResult:
        """Ctrl-C and the time limit end it with the best so far."""
        try:
            self.prepare()
            self.loop()
        except KeyboardInterrupt:
            return self._result("interrupted")
        except OutOfTime:
            return self._result("timeout")
        except Busy as busy:
            if not ((winner := self.history.winner(ran=True)) and winner.whole_run):
                raise
            self.notes.append(f"The search ended early, and a faster recipe may fit: {busy}.")
        if self.history.winner(ran=True) is None:
            self._stop_on_a_bug(1)
        return self._result(None)

    def prepare(self) -> None:
        resolved, runner = self.resolved, self.runner
        if runner is None:
            return
        if self.budget.on_gpu:
            self.space.drop_broken(runner.broken_modules)
        self._workload = runner.with_weights(
            self._workload, resolved.job.random_weights, self.progress.status
        )
        if not (resolved.target.virtual or self._workload.has_weights):
            self.notes.append("Trials ran on random weights.")
        self._key, runs = resolved.program.earlier_runs(resolved)
        for run in runs:
            self.study.record(run.candidate, run=run)
            if run is not resolved.known:
                self.progress.finished(run.candidate, reused=True)

    def _dry_runs(self, recipes: Sequence[Recipe]) -> None:
        for candidate in with_remedies(self.resolved, recipes):
            self.study.record(candidate, run=Run(candidate, self.space.setup(candidate.recipe)))

    def _trial(self, runner: Runner, recipe: Recipe) -> None:
        if self.estimator.is_exact:  # A remedy that a dry run can find saves a trial.
            first, *better = with_remedies(self.resolved, [recipe])
            if better and self.history.is_open(better[0].recipe):
                self.study.record(first, run=Run(first, self.space.setup(recipe)))
                recipe = better[0].recipe
        trial = self.resolved.trial(recipe, self._workload)
        self.progress.status(f"Trial {self.history.count + 1}: {trial.blank.name}")
        self._run(runner.trial, trial)

    def _whole_run(self, runner: Runner, winner: Run) -> None:
        """Of the winner's exported files."""
        trial = replace(self.resolved.trial(winner.candidate.recipe, self._workload), setup=winner.setup)
        self.progress.status(f"Checking the export of {trial.blank.name}: train, evaluate, save, resume")
        folder, export = runner.scratch(), self._exported(trial.blank, winner, candidates=[])
        for name, text in recipe_files(export).items():
            (folder / name).write_text(text, "utf-8")
        self._run(lambda trial: runner.whole_run(trial, folder), trial)

    def _run(self, start: Callable[[Trial], Run], trial: Trial) -> None:
        run = start(trial)
        if run.candidate.outcome == "host_oom" and judge(run.candidate, self.budget)[0] == "fits":
            self.estimator.close()  # The machine had no more RAM, and the dry runs hold some.
            run = start(trial)
        run = replace(run, candidate=self.resolved.with_rates(run.candidate))
        self.study.record(run.candidate, run=run)
        store(self._key, run, self.budget)
        self.progress.finished(run.candidate, reused=False)
        self._stop_on_a_bug(SAME_BUG_LIMIT)

    def _stop_on_a_bug(self, count: int) -> None:
        trials = self.history.trials
        for what, runs in (("whole-run check", [one for one in trials if one.whole_run]), ("trial", trials)):
            if len(runs) >= count and {(run.outcome, run.reason) for run in runs} == {
                ("crashed", runs[0].reason)
            }:
                log = f"\nThe log is {runs[-1].log}" if runs[-1].log else ""
                raise AutofitError(f"every {what} failed with {runs[0].reason}{log}")

    def _result(self, stopped: Literal["interrupted", "timeout"] | None) -> SearchResult:
        history = self.history
        best = history.winner(ran=self.runner is not None)
        ranked = ranking.rank([*self._shown(history), *self._never_run(history)], self.budget)
        if best is None:
            ranked = [candidate for candidate in ranked if not candidate.fits]
            most = self.resolved.job.max_trials or self.estimator.most_trials
            if history.count >= most:
                self.notes.append(
                    f"The search stopped after {most} trials; with a higher --max-trials one may fit."
                )
        else:
            ranked = [best, *(candidate for candidate in ranked if candidate is not best)]
        self.notes += self.space.suggestions(ranked[0]) if ranked else []
        run = history.run_of(best.recipe) if best else None
        self.notes += [
            note
            for one in history.runs
            if one.candidate.whole_run and one.candidate.fits
            for note in one.notes
        ]
        return self._exported(best, run, candidates=ranked).replace(trials=history.trials, stopped=stopped)

    def _shown(self, history: History) -> list[Candidate]:
        """A dry run that a remedy has bettered is left out."""
        return [
            candidate
            for candidate in history.candidates
            if candidate.ran or not history.is_bettered(candidate)
        ]

    def _never_run(self, history: History) -> list[Candidate]:
        """The nearest miss of each method that was too far from fitting for a run."""
        misses = [one for one in self._estimates if not one.fits and self.space.allows(one.recipe)]
        shown = {one.recipe[METHOD] for one in history.candidates if one.fits or self.estimator.is_exact}
        found = []
        for miss in sorted(misses, key=lambda miss: (round(ranking.load(miss, self.budget), 2), miss.cost)):
            if miss.recipe[METHOD] not in shown and not any(
                is_same(miss.recipe, one.recipe) for one in history.candidates
            ):
                shown.add(miss.recipe[METHOD])
                blank = self.space.blank(miss.recipe)
                reason = f"{miss.reason}, by a rough estimate" if miss.ran_out else miss.reason
                found.append(
                    miss.replace(
                        recipe=blank.recipe, label=blank.label, gives_up=blank.gives_up, reason=reason
                    )
                )
        return found

    def _exported(self, best: Candidate | None, run: Run | None, candidates: list[Candidate]) -> SearchResult:
        resolved = self.resolved
        remarks, document = (
            resolved.program.remarks(resolved, best.recipe if best else None, run),
            resolved.document(),
        )
        document["notes"] = list(dict.fromkeys([*document["notes"], *self.notes, *remarks.notes]))
        return SearchResult(
            **document,
            best=best,
            candidates=candidates,
            skipped=self.space.skipped,
            setup=run.setup if run else None,
            own_setup=remarks.own_setup,
            by_hand=remarks.by_hand,
            unaccounted=remarks.unaccounted,
        )


def with_remedies(resolved: ResolvedJob, recipes: Sequence[Recipe]) -> list[Candidate]:
    """The prediction of each recipe, and after those the remedies that are predicted to do better."""
    estimator, budget = resolved.estimator, resolved.budget
    firsts = estimator.predict(recipes)
    near = [one for one in firsts if _may_be_mended(one, budget)]
    remedies = [resolved.space.remedies(one) for one in near]
    estimator.prepare([(resolved, remedy) for group in remedies for remedy in group])
    bests = [
        ranking.rank([one, *estimator.predict(group)], budget)[0]
        for one, group in zip(near, remedies, strict=True)
    ]
    return firsts + [one for one in bests if one not in firsts]


def _may_be_mended(candidate: Candidate, budget: Budget) -> bool:
    """No setting helps where the training's tensors alone are too much for the card."""
    tensors_bytes = candidate.phases.get("training", candidate).allocated_bytes or 0
    return (
        budget.vram_limit_bytes is None
        or tensors_bytes + (candidate.context_bytes or 0) <= budget.vram_limit_bytes
    )
