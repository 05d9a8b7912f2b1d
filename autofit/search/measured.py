"""The search with trials: try the likeliest recipes, then put the winner's export through a whole run."""

from collections.abc import Callable
from pathlib import Path

from autofit.cache import key_of
from autofit.errors import AutofitError
from autofit.export.folder import recipe_files
from autofit.plugin import Recipe
from autofit.result import Candidate, SearchResult, judge
from autofit.search import finalists
from autofit.search.progress import Progress
from autofit.search.proposers import Proposer, is_among, standing
from autofit.search.ranking import rank
from autofit.search.resolved import ResolvedJob
from autofit.search.study import Study
from autofit.source import file_stamp
from autofit.trial.run import Trial
from autofit.trial.runner import Runner

# This many trials that all die of the same error end the search.
SAME_BUG_LIMIT = 3


def summary(trials: list[Candidate]) -> list[Candidate]:
    """One candidate for each recipe: a whole run's verdict and peaks, with its trial's speed."""
    latest: dict[str, Candidate] = {}
    for trial in trials:
        earlier = latest.get(name := repr(sorted(trial.recipe.items())))
        if trial.whole_run and earlier is not None:
            timing = {
                name: getattr(earlier, name)
                for name in ("samples_per_s", "timing_noise", "compile_s", "epoch_s", "tokens_per_s")
            }
            trial = trial.replace(**timing)
        latest[name] = trial
    return list(latest.values())


def winner(trials: list[Candidate], resolved: ResolvedJob) -> Candidate | None:
    """By the trials' own figures, so that a whole run's higher peaks do not reopen a tie."""
    ranked = rank(standing(trials), resolved.budget)
    return next((candidate for candidate in summary(trials) if is_among(candidate.recipe, ranked[:1])), None)


class MeasuredSearch:
    def __init__(
        self,
        resolved: ResolvedJob,
        proposer: Proposer,
        runner: Runner,
        progress: Progress,
        trials: list[Candidate],
    ) -> None:
        """Appends to `trials` as it goes, so that an interrupted search has its best so far."""
        self.resolved, self.proposer, self.runner, self.progress, self.trials = (
            resolved,
            proposer,
            runner,
            progress,
            trials,
        )
        self.workload = runner.with_weights(resolved.workload, resolved.job.random_weights, progress.status)
        self.study = Study(self._key(), resolved.space, resolved.budget)

    def _key(self) -> str | None:
        resolved, machine = self.resolved, self.resolved.session.machine
        source = resolved.session.predictor.source
        if source is None:
            return None
        hardware = (
            machine.cpu_name,
            machine.cores,
            machine.ram_total_bytes,
            [gpu.uuid for gpu in resolved.target.gpus],
        )
        job = resolved.job.replace(model="", max_trials=None, timeout_s=None)
        options = {key: list(offered) for key, offered in resolved.space.offered.items()}
        return key_of(
            job,
            self.workload,
            source.config,
            source.stamp,
            hardware,
            options,
            resolved.space.given,
            self._data_stamp(),
        )

    def _data_stamp(self) -> str | None:
        """None with no data, and empty for data that is not one file."""
        data = self.resolved.description.data
        if data is None:
            return None
        return data.path + file_stamp(Path(data.path)) if data.path and Path(data.path).is_file() else ""

    def run(self) -> None:
        data = self.resolved.description.data
        for candidate in self.study.finished():
            # Only a file has a stamp that tells whether the data that was checked has changed.
            if not (candidate.whole_run and data and not self._data_stamp()):
                self._note(candidate, reused=True)
        while True:
            while self._may_go_on() and (shortlist := self.proposer.propose(self.trials)):
                speed = max((trial.samples_per_s or 0 for trial in standing(self.trials)), default=0)
                self._note(self.study.run(shortlist, speed, self._trial))
                self._stop_on_a_bug(SAME_BUG_LIMIT)
            for recipe in finalists.variants(self.resolved, winner(self.trials, self.resolved)):
                if not is_among(recipe, self.trials):
                    self._note(self.study.run([recipe], 0, self._trial))
            best = winner(self.trials, self.resolved)
            if best is None:
                self._stop_on_a_bug(1, whole_runs=True)
                return self._stop_on_a_bug(1)
            if best.whole_run:
                return None
            self._note(self.study.run([best.recipe], 0, self._whole_run))
            self._stop_on_a_bug(SAME_BUG_LIMIT, whole_runs=True)

    def _may_go_on(self) -> bool:
        count = sum(not trial.whole_run for trial in self.trials)
        if self.resolved.job.max_trials is not None:
            return count < self.resolved.job.max_trials
        return count < (self.proposer.usual_trials if standing(self.trials) else self.proposer.most_trials)

    def _note(self, candidate: Candidate, reused: bool = False) -> None:
        self.trials.append(self.resolved.with_rates(candidate))
        self.proposer.observe(candidate)
        self.progress.finished(candidate, reused)

    def _trial(self, recipe: Recipe, is_hopeless: Callable[[float], bool]) -> Candidate:
        space, predicted = self.resolved.space, self.proposer.predict(recipe)
        if predicted is not None and is_among(predicted.recipe, self.trials):
            predicted = self.resolved.predict([recipe])[0]
        blank = space.blank(predicted.recipe if predicted else recipe)
        setup = space.setup(blank.recipe)
        self.progress.status(f"Trial {len(self.trials) + 1}: {blank.label}, batch {setup.batch_size}")
        figures = predicted or finalists.expected_of(self.resolved, recipe)
        return self._with_all_ram(
            lambda: (
                self.runner.trial(Trial(blank, self.workload, setup, self.resolved.target, figures)).candidate
            )
        )

    def _whole_run(self, recipe: Recipe, _: Callable[[float], bool]) -> Candidate:
        resolved, blank = self.resolved, self.resolved.space.blank(recipe)
        self.progress.status(f"Checking the export of {blank.label}: train, evaluate, save, resume")
        setup, folder = resolved.space.setup(recipe), self.runner.scratch()
        for name, text in recipe_files(
            SearchResult(**resolved.document(), best=blank, candidates=[], setup=setup)
        ).items():
            (folder / name).write_text(text, "utf-8")
        trial = next(trial for trial in self.trials if is_among(recipe, [trial]))
        run = Trial(blank, self.workload, setup, resolved.target, trial.predicted, data=resolved.session.data)
        return self._with_all_ram(lambda: self.runner.whole_run(run, folder).candidate)

    def _with_all_ram(self, run: Callable[[], Candidate]) -> Candidate:
        """A run that ends for want of RAM below its budget is repeated, with the RAM that dry runs have held."""
        candidate = run()
        if candidate.outcome != "host_oom" or judge(candidate, self.resolved.budget)[0] != "fits":
            return candidate
        self.resolved.session.predictor.close()
        return run()

    def _stop_on_a_bug(self, count: int, whole_runs: bool = False) -> None:
        runs = [trial for trial in self.trials if trial.whole_run or not whole_runs]
        if len(runs) >= count and all(
            run.outcome == "crashed" and run.reason == runs[0].reason for run in runs
        ):
            what = "whole-run check" if whole_runs else "trial"
            log = f"\nThe log is {runs[-1].log}" if runs[-1].log else ""
            raise AutofitError(f"every {what} failed with {runs[0].reason}{log}")
