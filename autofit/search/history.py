"""What a study's runs say so far: which recipes stand, which is the winner, and which are not worth a run."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from autofit.export.command import typed_command
from autofit.plugin import Recipe
from autofit.result import Candidate, Row, SearchResult
from autofit.search import ranking
from autofit.search.program import ResolvedJob
from autofit.search.recipes import ACCUM, BATCH, METHOD, identity, is_same
from autofit.setup import Value
from autofit.trial.run import Run

_TIMING = ("samples_per_s", "data_samples_per_s", "timing_noise", "compile_s", "epoch_s", "tokens_per_s")


class History:
    def __init__(self, resolved: ResolvedJob, runs: Sequence[Run]) -> None:
        self.resolved, self.space, self.runs = resolved, resolved.space, runs
        # Every real run, in order, and how many of them count against --max-trials.
        self.trials = [run.candidate for run in runs if run.candidate.ran]
        self.count = sum(not trial.whole_run for trial in self.trials)

    @cached_property
    def candidates(self) -> list[Candidate]:
        """One for each recipe, from its last run. A whole run is not timed, so it keeps its trial's speed."""
        latest: dict[tuple[Value, ...], Candidate] = {}
        for run in self.runs:
            candidate = run.candidate
            earlier = latest.get(
                name := (*identity(candidate.recipe), candidate.recipe[BATCH], candidate.recipe[ACCUM])
            )
            if candidate.whole_run and earlier is not None:
                candidate = candidate.replace(**{field: getattr(earlier, field) for field in _TIMING})
            latest[name] = candidate
        return [one for one in latest.values() if not one.fits or self.space.allows(one.recipe)]

    def fits(self, *, ran: bool) -> list[Candidate]:
        """With the figures of their trials, so that a whole run's higher peaks do not reopen a tie."""
        standing = [one for one in self.candidates if one.fits and one.ran == ran]
        return [self.run_of(one.recipe).candidate if one.whole_run else one for one in standing]

    def winner(self, *, ran: bool) -> Candidate | None:
        if not (fits := self.preferred(self.fits(ran=ran))):
            return None
        recipe = ranking.best(fits, self.resolved.budget).recipe
        return next(one for one in self.candidates if is_same(one.recipe, recipe))

    def preferred(self, fits: Sequence[Candidate]) -> list[Candidate]:
        """With --prefer quality, speed decides only among those that give up least."""
        least = min((fit.lossy_cost for fit in fits), default=0)
        return [fit for fit in fits if self.resolved.job.prefer == "speed" or fit.lossy_cost == least]

    def run_of(self, recipe: Recipe) -> Run:
        """Its last run but for the whole-run check."""
        runs = [run for run in self.runs if is_same(run.candidate.recipe, recipe)]
        return next((run for run in reversed(runs) if not run.candidate.whole_run), runs[-1])

    def is_bettered(self, candidate: Candidate) -> bool:
        """Whether a remedy for it has been run."""
        remedies = self.space.remedies(candidate)
        return any(is_same(remedy, run.candidate.recipe) for remedy in remedies for run in self.runs)

    def is_open(self, recipe: Recipe) -> bool:
        """Whether it is untried, and no failure says that it would fail too."""
        for other in self._settled:
            if is_same(other.recipe, recipe):
                return False
            if not other.fits and identity(other.recipe) == identity(recipe):
                is_about_size = other.ran_out or other.outcome == "timeout"
                if int(recipe[BATCH]) > int(other.recipe[BATCH]) or not is_about_size:
                    return False
        return not any(choices <= recipe.items() for choices in self._suspects)

    @cached_property
    def _settled(self) -> list[Candidate]:
        """A failure no longer counts once the space has learnt its cause: it rules that batch out, or runs it otherwise."""
        return [
            one
            for one, setup in ((run.candidate, run.setup) for run in self.runs)
            if one.fits or (self.space.allows(one.recipe) and self.space.setup(one.recipe) == setup)
        ]

    @cached_property
    def _suspects(self) -> list[set[tuple[str, Value]]]:
        """For each run that failed with memory to spare, its choices that no other run has trained with."""
        working = {*self.space.first.items()}
        working.update(
            choice for one in self.trials if one.fits or one.ran_out for choice in one.recipe.items()
        )
        by_cause: dict[str | None, list[set[tuple[str, Value]]]] = {}
        for failed in self._settled:
            if failed.ran and not (failed.fits or failed.ran_out):
                choices = {choice for choice in failed.recipe.items() if choice[0] not in (BATCH, ACCUM)}
                cause = None if failed.outcome == "diverged" else failed.reason
                by_cause.setdefault(cause, []).append(choices - working)
        # What several failures of one cause have in common is the likelier culprit.
        common = [set.intersection(*group) for group in by_cause.values()]
        return list(filter(None, [*common, *(choices for group in by_cause.values() for choices in group)]))

    def result(
        self, best: Candidate | None, estimates: Sequence[Candidate] = (), notes: Sequence[str] = ()
    ) -> SearchResult:
        """With no winner, what is only predicted to fit is left out."""
        resolved = self.resolved
        shown = [one for one in self.candidates if one.ran or not self.is_bettered(one)]
        ranked = ranking.rank([*shown, *self._never_run(estimates)], resolved.budget)
        ranked = [one for one in ranked if best or not one.fits]
        ranked.sort(key=lambda one: not (best and is_same(one.recipe, best.recipe)))
        rows = [self._row(one, notes) for one in ranked if one.fits]
        remarks = resolved.program.remarks(resolved, self.run_of(best.recipe) if best else None)
        if best is None:
            notes = [*notes, *remarks.notes, *(self.space.suggestions(ranked[0]) if ranked else ())]
        result = SearchResult(
            **resolved.document(rows[0].notes if best else notes),
            best=best,
            candidates=ranked,
            ranked_by="epoch_s" if resolved.description.data else "samples_per_s",
            trials=self.trials,
            skipped=self.space.skipped,
            setup=rows[0].setup if best else None,
            command=typed_command(resolved.workload, rows[0].setup if best else None),
            rows=rows,
            own_setup=remarks.own_setup,
            by_hand=remarks.by_hand,
            unaccounted=remarks.unaccounted,
        )
        return result.replace(hours=best and result.hours_of(best))

    def _row(self, fit: Candidate, notes: Sequence[str]) -> Row:
        run = self.run_of(fit.recipe)
        remarks = self.resolved.program.remarks(self.resolved, run)
        checks = [
            one for one in self.runs if one.candidate.whole_run and is_same(one.candidate.recipe, fit.recipe)
        ]
        notes = [*notes, *remarks.notes, *(note for check in checks for note in check.notes)]
        document = self.resolved.document([*notes, *self.space.suggestions(fit)])
        return Row(setup=run.setup, by_hand=remarks.by_hand, notes=document["notes"])

    def _never_run(self, estimates: Sequence[Candidate]) -> Iterator[Candidate]:
        """The nearest miss of each method that was too far from fitting for a run."""
        is_exact = self.resolved.estimator.is_exact
        shown = {one.recipe[METHOD] for one in self.candidates if one.fits or is_exact}
        misses = [one for one in estimates if not one.fits and self.is_open(one.recipe)]
        for miss in ranking.rank(misses, self.resolved.budget):
            if miss.recipe[METHOD] not in shown:
                shown.add(miss.recipe[METHOD])
                words = self.space.blank(miss.recipe).model_dump(include={"recipe", "label", "gives_up"})
                yield miss.replace(
                    **words, reason=f"{miss.reason}, by a rough estimate" if miss.ran_out else miss.reason
                )
