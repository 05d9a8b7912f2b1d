"""Fit the constants of autofit.trace.timing to published speeds.

    python benchmarks/fit_timing.py DATA/measurements/runs.jsonl --models DATA

It minimises a robust loss on the logarithm of the step time. A prior holds each constant near a plausible
value, since the runs cover a few cards and the constants serve all the cards of a generation.
The files sharded.jsonl and programs.jsonl beside that one give the runs of Hopper, of Ada and of convolutional nets.
"""

import os
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")

import numpy as np
from checks import Check, at_least, at_most, conclude
from published import PublishedRun, as_a_dry_run_sees_it
from published_programs import DOUBTED, PublishedProgram, kind_of, need_libraries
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

from autofit.errors import Unsupported
from autofit.trace.base import Trace
from autofit.trace.timing import (
    CUDNN,
    EFFICIENCY,
    Cudnn,
    Efficiency,
    Floats,
    Hardware,
    generation,
    step_seconds,
)

PRIORS = {
    "volta": Efficiency(0.7, 0.8, 120, 0.5, 0.3, 0.4, 0.75, 4e-6, 15e-6),
    "turing": Efficiency(0.7, 0.7, 100, 0.5, 0.3, 0.4, 0.75, 4e-6, 15e-6),
    "ampere": Efficiency(0.7, 0.7, 200, 0.7, 0.35, 0.4, 0.75, 4e-6, 15e-6),
    # Its cache is twelve times Ampere's, so more of its work never reaches the memory.
    "ada": Efficiency(0.7, 0.7, 400, 0.7, 0.35, 0.4, 0.85, 4e-6, 15e-6),
    "hopper": Efficiency(0.7, 0.7, 300, 0.55, 0.3, 0.4, 0.75, 4e-6, 15e-6),
    "cudnn": Cudnn(0.8, 1, 0.6, 0.5, 0.1, 0.1, 1, 1, 5e11, 0.2),
}
# How far each constant may plausibly be from its prior, as a standard deviation of its logarithm.
SPREADS = {
    Efficiency: Efficiency(0.2, 0.2, 0.3, 0.3, 0.5, 0.5, 0.15, 0.5, 0.5),
    Cudnn: Cudnn(0.3, 0.5, 0.7, 0.7, 1, 1, 0.4, 0.4, 1, 0.7),
}
CEILINGS = {
    Efficiency: Efficiency(0.95, 0.95, 1000, 1, 1, 0.95, 1.5, 1, 1),
    Cudnn: Cudnn(1.2, 3, 1.4, 1.4, 1, 1, 2, 2, 1e13, 1),
}
# The scatter of one run's log time. Beyond it a residual counts linearly.
NOISE = 0.1
QUALITY_WEIGHTS = {"A": 1.0, "B": 0.5, "C": 0.25}
ITERATIONS, DAMPING, DELTA = 12, 0.6, 0.02


@dataclass(frozen=True)
class Timed:
    row: Row
    trace: Trace
    hardware: Hardware
    # The constants that it is fitted to: a generation's, or cuDNN's.
    group: str
    grad_accum: int
    # What a step takes in, in the unit of its row's speed.
    amount: int
    figure: str = "tokens_per_s"

    @property
    def model(self) -> str:
        settings = self.row.get("settings", {})
        return self.row.get("model_config") or settings.get("model") or settings["method"]

    def log_speeds(self, constants: Floats) -> Floats:
        """The logarithm of the speed, for each row of logarithms of the constants."""
        field, kind = ("cudnn", Cudnn) if self.group == "cudnn" else ("efficiency", Efficiency)
        hardware = replace(self.hardware, **{field: kind(*np.exp(constants).T)})
        return np.log(
            self.amount / step_seconds(self.trace, hardware, self.grad_accum, None, np.ones(len(constants)))
        )

    def scored(self, constants: Floats) -> Pair:
        return self.row, {
            "run": self.row["run"],
            self.figure: float(np.exp(self.log_speeds(constants[None])[0])),
        }


def fit(runs: list[Timed], prior: Efficiency | Cudnn) -> Floats:
    """Gauss-Newton with Huber weights. A source's runs share their errors, so many count for less each."""
    constants = centre = np.log(astuple(prior))
    spreads, ceiling = np.array(astuple(SPREADS[type(prior)])), np.log(astuple(CEILINGS[type(prior)]))
    if not runs:
        return constants
    sizes = Counter(run.row.get("source_name") for run in runs)
    trust = np.array(
        [
            QUALITY_WEIGHTS.get(run.row.get("quality"), 0.25) / sizes[run.row.get("source_name")] ** 0.25
            for run in runs
        ]
    )
    wanted = np.log([measured(run.row, run.figure) for run in runs])
    for _ in range(ITERATIONS):
        nudged = constants + np.vstack([np.zeros_like(centre), DELTA * np.eye(len(centre))])
        speeds = np.array([run.log_speeds(nudged) for run in runs])
        slopes, residuals = (speeds[:, 1:] - speeds[:, :1]) / DELTA, wanted - speeds[:, 0]
        weighted = slopes.T * trust / (NOISE * np.maximum(NOISE, abs(residuals)))
        step = np.linalg.solve(
            weighted @ slopes + np.diag(spreads**-2),
            weighted @ residuals + (centre - constants) / spreads**2,
        )
        constants = np.minimum(constants + DAMPING * step, ceiling)
    return constants


def summary(title: str, pairs: list[Pair]) -> str:
    ranked = [is_right for is_right, _ in rankings(pairs)]
    lines = [f"\n{title}: rows, median error, 90th percentile"]
    for quality in QUALITY_WEIGHTS:
        lines.append(f"  quality {quality} {spread(errors(of_quality(pairs, quality), 'tokens_per_s'))}")
    for kind in ("convolutional", "diffusion"):
        some = [pair for pair in pairs if "settings" in pair[0] and kind_of(pair[0]) == kind]
        found = errors(some, "samples_per_s")
        lines += (
            [f"  {kind} {spread(found)}; the worst is {found[0][0]:+.1%}, {found[0][1]}"] if found else []
        )
    return "\n".join([*lines, f"  ranking   {sum(ranked)} of {len(ranked)}"])


def timed_run(row: Row, models: Path, cache: Path | None) -> Timed:
    run = PublishedRun(row, models)
    hardware, name = Hardware.of(run.budget, run.setup), generation(run.budget.card.capability)
    tokens = run.budget.ranks.effective_batch(*run.setup.batch) * row["seq_len"]
    return Timed(row, Trace(spans=run.trace(cache).spans), hardware, name, run.setup.grad_accum, tokens)


def timed_runs(options: Namespace) -> Iterator[Timed]:
    def rows_of(name: str) -> list[Row]:
        return chosen_rows(Namespace(runs=options.runs.with_stem(name), only=options.only))

    # A dry run cannot see compiled code.
    hopper = [row for row in rows_of("sharded") if row["gpu"] == "H200" and as_a_dry_run_sees_it(row) == row]
    for row in (*chosen_rows(options), *hopper):
        if measured(row, "tokens_per_s") and row.get("gpu"):
            yield timed_run(row, options.models, options.cache)
    for row in rows_of("programs"):
        if measured(row, "samples_per_s") and row["run"] not in DOUBTED and kind_of(row) != "transformer":
            with suppress(Unsupported):
                run = PublishedProgram(row)
                group = "cudnn" if kind_of(row) == "convolutional" else generation(run.budget.card.capability)
                spans, hardware = run.trace(options.cache).spans, Hardware.of(run.budget, run.setup)
                yield Timed(
                    row, Trace(spans=spans), hardware, group, 1, run.setup.batch_size, "samples_per_s"
                )


def main() -> Iterator[Check]:
    options = row_parser(__doc__).parse_args()
    need_libraries()
    with own_stdout():
        timed = list(timed_runs(options))
    fitted, held_out, drift = [], [], 0.0
    for name, prior in PRIORS.items():
        if not (runs := [run for run in timed if run.group == name]):
            continue
        constants = fit(runs, prior)
        named = zip(fields(prior), np.exp(constants), strict=True)
        print(f"{name}, {len(runs)} runs:", ", ".join(f"{field.name}={value:.3g}" for field, value in named))
        drift = max(drift, abs(np.exp(constants) / astuple(EFFICIENCY.get(name, CUDNN)) - 1).max())
        fitted += [run.scored(constants) for run in runs]
        for model in {run.model for run in runs}:
            constants = fit([run for run in runs if run.model != model], prior)
            held_out += [run.scored(constants) for run in runs if run.model == model]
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
