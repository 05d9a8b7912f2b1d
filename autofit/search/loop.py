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
        # Beside trials, dry runs fill the table's other rows.
        may_predict = self.runner is None or self.estimator.is_exact
        while True:
            self._estimates = self.estimator.estimates(self.study.runs)
            history = self.history
            winner = history.winner(ran=True)
            if self.runner and (recipe := choice.next_trial(self._estimates, history)):
                self._trial(self.runner, recipe)
            elif self.runner and winner and not winner.whole_run:
                self._whole_run(self.runner, history.run_of(winner.recipe))
            elif may_predict and (recipes := choice.next_dry_runs(self._estimates, history)):
                self._dry_runs(recipes)
            else:
                return

    @property
    def history(self) -> History:
        return History(self.resolved, self.study.runs)

    def run(self) -> SearchResult:
        """Ctrl-C and the time limit end it with the best so far."""
        try:
            self.prepare()
            self.loop()
            self._confirm_the_miss()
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

    def _confirm_the_miss(self) -> None:
        """That nothing fits is never said on coarse estimates alone."""
        if self.runner or self.study.runs or not self.estimator.is_exact:
            return
        if misses := [one for one in self._estimates if one.ran_out]:
            self._dry_runs([ranking.rank(misses, self.budget)[0].recipe])
            if self.history.winner(ran=False):
                self.loop()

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
        folder, export = runner.scratch(), self.history.result(winner.candidate)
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
            have_crashed = len(runs) >= count and all(run.outcome == "crashed" for run in runs)
            if have_crashed and len({run.reason for run in runs}) == 1:
                log = f"\nThe log is {runs[-1].log}" if runs[-1].log else ""
                raise AutofitError(f"every {what} failed with {runs[0].reason}{log}")

    def _result(self, stopped: Literal["interrupted", "timeout"] | None) -> SearchResult:
        history = self.history
        best = history.winner(ran=self.runner is not None)
        if best is None and history.count >= (self.resolved.job.max_trials or self.estimator.most_trials):
            self.notes.append("The search stopped at --max-trials; a recipe that it did not try may fit.")
        return history.result(best, self._estimates, self.notes).replace(stopped=stopped)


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
