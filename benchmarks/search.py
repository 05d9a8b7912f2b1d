"""autofit's search against the whole grid and against accelerate's batch size finder, by real CPU trials.

All three use autofit's trials under the same RAM cap. The grid is method × checkpointing × optimizer × loss ×
every micro-batch. The search also runs with its memory predictions made 30% too low and 30% too high.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import small_models
from accelerate.utils import find_executable_batch_size

import autofit
from autofit.api import calls
from autofit.hardware.machine import probe
from autofit.job import make_job
from autofit.plugin import Recipe
from autofit.predict.predictor import Predictor, Question
from autofit.process.deadline import Deadline
from autofit.result import Candidate
from autofit.search.progress import Progress
from autofit.search.resolved import ResolvedJob, Session
from autofit.setup import Workload
from autofit.source import locate
from autofit.trial.launchers import ForkLauncher
from autofit.trial.run import Trial
from autofit.trial.runner import Runner

MODELS = ("bert-mlm", "t5", "gpt2")
JOB: dict[str, Any] = {"device": "cpu", "effective_batch": 8, "seq_len": 256}
GRID_KEYS = ("method", "checkpointing", "optimizer", "loss", "batch_size")
# One timing is noisy, so this many of the grid's leaders are timed again, and the best of them counts.
LEADERS = 3
TURNS = 5


class Clock(Progress):
    def __init__(self) -> None:
        self.start = self.last_trial = time.perf_counter()

    def finished(self, trial: Candidate, reused: bool) -> None:
        if not trial.whole_run:
            self.last_trial = time.perf_counter()


def search(model: Path, job: dict[str, Any], error: float) -> tuple[Recipe, int, float, float]:
    """The winner, its trials, and the seconds up to the last trial and in all, from an empty cache."""
    run = Predictor.run

    def skewed(self: Predictor, requests: Sequence[Question], **keywords: Any) -> list[Any]:
        answers = zip(requests, run(self, requests, **keywords), strict=True)
        return [
            [*([size * error for size in row] for row in answer[:-1]), answer[-1]]
            if request.function.endswith(":coarse_estimate") and isinstance(answer, list)
            else answer
            for request, answer in answers
        ]

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, AUTOFIT_CACHE=cache),
        mock.patch.object(Predictor, "run", skewed),
    ):
        result = calls.find(calls.Call.of(model, job, takes=()), clock := Clock())
    assert result.best is not None and result.best.verified
    trials = sum(not trial.whole_run for trial in result.trials)
    return result.best.recipe, trials, clock.last_trial - clock.start, time.perf_counter() - clock.start


def ram_budget(model: Path) -> str:
    """Between what plain training is predicted to need at micro-batches of 2 and 4, so it binds."""
    plain = {"method": "full", "checkpointing": "off", "optimizer": "adamw", "precision": "fp32", "zero": 0}
    points = autofit.sweep(model, {"batch_size": [2, 4]}, **JOB, **plain).points
    return f"{statistics.mean(point.ram_bytes for point in points) / 0.95 / 2**20:.0f}MiB"


def compare(model: Path, job: dict[str, Any]) -> None:
    searches = {error: search(model, job, error) for error in (1, 0.7, 1.3)}
    source = locate(str(model))
    with closing(Predictor(source, Deadline())) as predictor:
        session = Session(predictor, probe(), Workload(model=source.name, task="", seq_len=0))
        resolved = ResolvedJob.of(session, make_job(str(model), job))
    space, plain = resolved.space, resolved.space.plain()
    start = time.perf_counter()
    with closing(Runner(ForkLauncher(resolved.target, Deadline()), 300)) as runner:

        def trial(recipe: Recipe) -> Candidate:
            return runner.trial(
                Trial(space.blank(recipe), resolved.workload, space.setup(recipe), resolved.target)
            ).candidate

        usual = {
            key: [value for value, choice in space.offered[key].items() if choice.option.when <= 1]
            for key in GRID_KEYS
        }
        grid = [
            trial({**plain, **dict(zip(usual, values, strict=True))})
            for values in itertools.product(*usual.values())
        ]
        grid_s = time.perf_counter() - start
        finder_runs = []

        @find_executable_batch_size(starting_batch_size=job["effective_batch"])
        def finder(size: int) -> Recipe:
            # It trains with any size that fits. The nearest that keeps the effective batch stands for it.
            recipe = {
                **plain,
                "batch_size": max(other for other in usual["batch_size"] if int(other) <= size),
            }
            finder_runs.append(size)
            if not trial(recipe).fits:
                raise RuntimeError("CUDA out of memory.")
            return recipe

        try:
            found = [finder()]
        except RuntimeError:
            found = []
        leaders = sorted((run for run in grid if run.fits), key=lambda run: -(run.samples_per_s or 0))[
            :LEADERS
        ]
        rivals = [*(recipe for recipe, *_ in searches.values()), *(run.recipe for run in leaders), *found]
        names = [f"{space.blank(recipe).label}, batch {recipe['batch_size']}" for recipe in rivals]
        speeds: dict[str, list[float]] = {name: [] for name in names}
        for _, (name, recipe) in itertools.product(
            range(TURNS), dict(zip(names, rivals, strict=True)).items()
        ):
            speeds[name].append(trial(recipe).samples_per_s or 0)
    speed = [statistics.median(speeds[name]) for name in names]
    best = max(range(3, 3 + len(leaders)), key=speed.__getitem__)
    ruled_out = sum(not run.fits for run in grid) / len(grid)
    print(
        f"{model.name}, {job['seq_len']} tokens, {job['ram']}: {len(grid)} recipes in {grid_s:.0f} s, {ruled_out:.0%} do not fit"
    )
    print(f"  the grid's best: {names[best]}, {speed[best]:.1f} samples/s")
    for index, (error, (_, trials, trials_s, all_s)) in enumerate(searches.items()):
        print(
            f"  autofit, predictions × {error}: {names[index]}, {speed[index] / speed[best]:.1%} of the best, {trials} trials, "
            f"{trials_s / grid_s:.1%} of the grid's time ({all_s / grid_s:.1%} with the whole-run check)"
        )
    outcome = f"{names[-1]}; autofit is {speed[0] / speed[-1]:.2f} × as fast" if found else "nothing"
    print(f"  the finder, in {len(finder_runs)} runs: {outcome}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="one model's name")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        for name in MODELS:
            if only in (None, name):
                model = small_models.save(name, Path(folder))
                compare(model, {**JOB, "ram": ram_budget(model)})


if __name__ == "__main__":
    main()
