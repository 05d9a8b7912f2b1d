"""autofit's search against the whole grid and against accelerate's batch size finder, by real CPU trials.

All three use autofit's trials under the same RAM cap. The grid is method × checkpointing × optimizer × loss ×
every micro-batch. The search also runs with its memory predictions made 30% too low and 30% too high.
"""

import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import small_models
from accelerate.utils import find_executable_batch_size
from checks import Check, at_least, at_most, conclude, parser_for

import autofit
from autofit.api import calls
from autofit.api.call import Call
from autofit.plugin import Recipe, When
from autofit.predict.coarse_figures import Coarse
from autofit.predict.predictor import Predictor
from autofit.result import Candidate, SearchResult
from autofit.search.program import Progress
from autofit.search.space import Space

MODELS = ("bert-mlm", "t5", "gpt2")
JOB: dict[str, Any] = {"device": "cpu", "effective_batch": 8, "seq_len": 256}
GRID_KEYS = ("method", "checkpointing", "optimizer", "loss", "batch_size")
ERRORS = (1, 0.7, 1.3)
# One timing is noisy, so this many of the grid's leaders are timed again, and the best of them counts.
LEADERS = 3
TURNS = 7

Trial = Callable[[Recipe], Candidate]


def search(model: Path, job: dict[str, Any], error: float) -> tuple[SearchResult, float]:
    """The result and the seconds that it took, from an empty cache."""
    coarse, start = Predictor.coarse, time.perf_counter()

    def skewed(*arguments: Any) -> list[Coarse]:
        return [Coarse(np.vstack([one.table[:-1] * error, one.seconds])) for one in coarse(*arguments)]

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, AUTOFIT_CACHE=cache),
        mock.patch.object(Predictor, "coarse", skewed),
    ):
        result = calls.find(Call.of(model, job, takes=()), Progress())
    assert result.best is not None and result.best.verified
    return result, time.perf_counter() - start


def ram_budget(model: Path) -> str:
    """Between what plain training is predicted to need at micro-batches of 2 and 4, so that memory is short."""
    plain = {"method": "full", "checkpointing": "off", "optimizer": "adamw", "precision": "fp32", "zero": 0}
    points = autofit.sweep(model, {"batch_size": [2, 4]}, **JOB, **plain).points
    return f"{statistics.mean(point.ram_bytes for point in points) / 0.95 / 2**20:.0f}MiB"


def whole_grid(space: Space, trial: Trial) -> list[Candidate]:
    usual = [
        [value for value, choice in space.offered[key].items() if choice.option.when <= When.MEMORY_BINDS]
        for key in GRID_KEYS
    ]
    return [
        trial({**space.plain(), **dict(zip(GRID_KEYS, values, strict=True))})
        for values in itertools.product(*usual)
    ]


def finders_result(space: Space, trial: Trial) -> Candidate:
    @find_executable_batch_size(starting_batch_size=JOB["effective_batch"])
    def finder(size: int) -> Candidate:
        # It trains with any size that fits. The nearest that keeps the effective batch stands for it.
        run = trial({**space.plain(), "batch_size": max(one for one, _ in space.batches() if one <= size)})
        if not run.fits:
            raise RuntimeError("CUDA out of memory.")
        return run

    return finder()


def compare(model: Path, job: dict[str, Any]) -> Iterator[Check]:
    searches = {error: search(model, job, error) for error in ERRORS}
    call = Call.of(model, job, takes=())
    with calls.opened(call, Progress(), searches=True) as program:
        target, runner = program.target(call.job, wants_trials=True)
        resolved = program.settle(call.job, target)

        def trial(recipe: Recipe) -> Candidate:
            with mock.patch.object(type(resolved.estimator), "expected", return_value=None):
                return runner.trial(resolved.trial(recipe, resolved.workload)).candidate

        start = time.perf_counter()
        grid = whole_grid(resolved.space, trial)
        grid_s, found = time.perf_counter() - start, finders_result(resolved.space, trial)
        leaders = sorted((run for run in grid if run.fits), key=lambda run: -run.samples_per_s)[:LEADERS]
        rivals = {
            one.name: one for one in [*(result.best for result, _ in searches.values()), *leaders, found]
        }
        timings: dict[str, list[float]] = {name: [] for name in rivals}
        for _, name in itertools.product(range(TURNS), rivals):
            timings[name].append(trial(rivals[name].recipe).samples_per_s or 0)
    speeds = {name: statistics.median(runs) for name, runs in timings.items()}
    best = max((leader.name for leader in leaders), key=speeds.__getitem__)
    misses = sum(not run.fits for run in grid) / len(grid)
    print(
        f"{model.name}, {job['ram']}: {len(grid)} recipes in {grid_s:.0f} s, of which {misses:.0%} do not fit"
    )
    print(f"  the grid's best: {best}, {speeds[best]:.1f} samples/s")
    print(f"  the finder: {found.name}, {speeds[found.name] / speeds[best]:.1%} of the best")
    for error, (result, seconds) in searches.items():
        share, checks = speeds[result.best.name] / speeds[best], sum(one.whole_run for one in result.trials)
        trials = len(result.trials) - checks
        print(
            f"  autofit, memory predicted × {error}: {result.best.name}, {share:.1%} of the best, "
            f"{trials} trials, {seconds / grid_s:.1%} of the grid's time"
        )
        for one in result.trials:
            print(f"    {one.name}: {one.outcome}, {one.samples_per_s or 0:.1f} samples/s")
        if error == 1:
            yield at_least(f"{model.name}: the winner's speed over the grid's best", share, 0.97, ".1%")
            yield at_most(f"{model.name}: trials", trials, 6)
            yield at_most(f"{model.name}: whole runs", checks, 1)


def main() -> Iterator[Check]:
    only = parser_for(__doc__).parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        for name in filter(only.search, MODELS):
            model = small_models.save(name, Path(folder))
            yield from compare(model, {**JOB, "ram": ram_budget(model)})


if __name__ == "__main__":
    conclude(main())
