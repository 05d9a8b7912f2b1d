"""Fit the constants of autofit.trace.timing.EFFICIENCY to published speeds.

    python benchmarks/fit_timing.py DATA/measurements/runs.jsonl --models DATA

It minimises a robust loss on the logarithm of the step time. A prior holds each constant near a plausible
value, since the runs cover a few cards and the constants serve all the cards of a generation.
"""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")

import numpy as np
from checks import Check, at_least, at_most, conclude
from published import PublishedRun
from scores import (
    Pair,
    Row,
    chosen_rows,
    errors,
    measured,
    of_quality,
    own_stdout,
    percentiles,
    rankings,
    row_parser,
    spread,
)

from autofit.trace.base import Trace
from autofit.trace.timing import EFFICIENCY, Efficiency, Floats, Hardware, generation, step_seconds

PRIORS = {
    "volta": Efficiency(0.7, 0.8, 120, 0.5, 0.3, 0.4, 0.75, 4e-6, 15e-6),
    "turing": Efficiency(0.7, 0.7, 100, 0.5, 0.3, 0.4, 0.75, 4e-6, 15e-6),
    "ampere": Efficiency(0.7, 0.7, 200, 0.7, 0.35, 0.4, 0.75, 4e-6, 15e-6),
}
# How far each constant may plausibly be from its prior, as a standard deviation of its logarithm.
PRIOR_SPREAD = np.array(astuple(Efficiency(0.2, 0.2, 0.3, 0.3, 0.5, 0.5, 0.15, 0.5, 0.5)))
CEILING = np.log(astuple(Efficiency(0.95, 0.95, 1000, 1, 1, 0.95, 0.95, 1, 1)))
# The scatter of one run's log time. Beyond it a residual counts linearly.
NOISE = 0.1
QUALITY_WEIGHTS = {"A": 1.0, "B": 0.5, "C": 0.25}
ITERATIONS, DAMPING, DELTA = 12, 0.6, 0.02


@dataclass(frozen=True)
class Timed:
    row: Row
    trace: Trace
    hardware: Hardware
    generation: str
    grad_accum: int

    def log_speeds(self, constants: Floats) -> Floats:
        """The logarithm of tokens per second, for each row of logarithms of the constants."""
        hardware = replace(self.hardware, efficiency=Efficiency(*np.exp(constants).T))
        seconds = step_seconds(self.trace, hardware, self.grad_accum, None, np.ones(len(constants)))
        return np.log(self.row["batch_size"] * self.row["seq_len"] * self.grad_accum / seconds)

    def scored(self, constants: Floats) -> Pair:
        speed = float(np.exp(self.log_speeds(constants[None])[0]))
        return self.row, {"run": self.row["run"], "tokens_per_s": speed}


def fit(runs: list[Timed], prior: Efficiency) -> Floats:
    """Gauss-Newton with Huber weights. A source's runs share their errors, so many count for less each."""
    constants = centre = np.log(astuple(prior))
    if not runs:
        return constants
    sizes = Counter(run.row.get("source_name") for run in runs)
    trust = np.array(
        [
            QUALITY_WEIGHTS.get(run.row.get("quality"), 0.25) / sizes[run.row.get("source_name")] ** 0.25
            for run in runs
        ]
    )
    wanted = np.log([measured(run.row, "tokens_per_s") for run in runs])
    for _ in range(ITERATIONS):
        nudged = constants + np.vstack([np.zeros_like(centre), DELTA * np.eye(len(centre))])
        speeds = np.array([run.log_speeds(nudged) for run in runs])
        slopes, residuals = (speeds[:, 1:] - speeds[:, :1]) / DELTA, wanted - speeds[:, 0]
        weighted = slopes.T * trust / (NOISE * np.maximum(NOISE, abs(residuals)))
        step = np.linalg.solve(
            weighted @ slopes + np.diag(PRIOR_SPREAD**-2),
            weighted @ residuals + (centre - constants) / PRIOR_SPREAD**2,
        )
        constants = np.minimum(constants + DAMPING * step, CEILING)
    return constants


def summary(title: str, pairs: list[Pair]) -> str:
    ranked = [is_right for is_right, _ in rankings(pairs)]
    lines = [f"\n{title}: rows, median error, 90th percentile"]
    for quality in QUALITY_WEIGHTS:
        lines.append(f"  quality {quality} {spread(errors(of_quality(pairs, quality), 'tokens_per_s'))}")
    return "\n".join([*lines, f"  ranking   {sum(ranked)} of {len(ranked)}"])


def timed_run(row: Row, models: Path, cache: Path | None) -> Timed:
    run = PublishedRun(row, models)
    hardware, name = Hardware.of(run.budget, run.setup), generation(run.budget.card.capability)
    return Timed(row, Trace(spans=run.trace(cache).spans), hardware, name, run.setup.grad_accum)


def main() -> Iterator[Check]:
    options = row_parser(__doc__).parse_args()
    rows = [row for row in chosen_rows(options) if measured(row, "tokens_per_s") and row.get("gpu")]
    with own_stdout():
        timed = [timed_run(row, options.models, options.cache) for row in rows]
    print("#", ", ".join(field.name for field in fields(Efficiency)))
    fitted, held_out, drift = [], [], 0.0
    for name, prior in PRIORS.items():
        runs = [run for run in timed if run.generation == name]
        constants = fit(runs, prior)
        values = ", ".join(f"{value:.3g}" for value in np.exp(constants))
        print(f'"{name}": Efficiency({values}),  # {len(runs)} runs')
        drift = max(drift, abs(np.exp(constants) / astuple(EFFICIENCY[name]) - 1).max())
        fitted += [run.scored(constants) for run in runs]
        for model in {run.row["model_config"] for run in runs}:
            constants = fit([run for run in runs if run.row["model_config"] != model], prior)
            held_out += [run.scored(constants) for run in runs if run.row["model_config"] == model]
    print(summary("fitted to all runs", fitted), summary("each model left out", held_out), "", sep="\n")
    yield at_most("the fit's largest difference from a constant in the code", drift, 0.08, ".1%")
    if found := errors(of_quality(held_out, "A"), "tokens_per_s"):
        median, high = percentiles(found)
        yield at_most("each model left out, quality A, median error", median, 0.08, ".1%")
        yield at_most("each model left out, quality A, 90th percentile", high, 0.27, ".1%")
    if ranked := [is_right for is_right, _ in rankings(held_out)]:
        yield at_least(
            "each model left out, pairs in the right order", sum(ranked) / len(ranked), 0.96, ".1%"
        )


if __name__ == "__main__":
    conclude(main())
