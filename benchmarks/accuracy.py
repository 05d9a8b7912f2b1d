"""The dry run against training runs that other people measured on GPUs.

python benchmarks/accuracy.py DATA/measurements/runs.jsonl --models DATA [--predict] [--virtual]

The file may also be sharded.jsonl or programs.jsonl, or any with rows like theirs.
"""

import argparse
import gc
import itertools
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")

import needs
from checks import Check, at_least, at_most, conclude
from scores import (
    Pair,
    Row,
    errors,
    lines_of,
    measured,
    of_quality,
    own_stdout,
    percentiles,
    rankings,
    read_row,
    row_parser,
    spread,
)

FIGURES = ("allocated_bytes", "reserved_bytes", "tokens_per_s")
WORST_SHOWN = 8


class Limits(NamedTuple):
    # By figure and quality: the median error, and the 90th percentile.
    errors: dict[tuple[str, str], tuple[float, float]]
    missed_ooms: int
    false_ooms: int
    # The share of pairs whose speeds are in the right order.
    ranked: float


# A little above the figures in docs/accuracy.md. They have no noise, but move with the libraries' versions.
ONE_GPU = Limits(
    {
        ("allocated_bytes", "A"): (0.001, 0.015),
        ("allocated_bytes", "B"): (0.03, 0.18),
        ("reserved_bytes", "A"): (0.02, 0.06),
        ("reserved_bytes", "B"): (0.002, 0.01),
        ("tokens_per_s", "A"): (0.07, 0.19),
        ("tokens_per_s", "B"): (0.09, 0.23),
    },
    missed_ooms=2,
    false_ooms=0,
    ranked=0.985,
)
SHARDED = Limits(
    {
        ("allocated_bytes", "A"): (0.001, 0.11),
        ("allocated_bytes", "B"): (0.01, 0.10),
        ("reserved_bytes", "A"): (0.001, 0.03),
        ("reserved_bytes", "B"): (0.01, 0.18),
        ("tokens_per_s", "A"): (0.08, 0.23),
    },
    missed_ooms=1,
    false_ooms=2,
    ranked=0.9,
)
# For the DDP and ZeRO runs on A6000s.
VIRTUAL = Limits(
    {("allocated_bytes", "A"): (0.001, 0.001), ("reserved_bytes", "A"): (0.001, 0.005)},
    missed_ooms=1,
    false_ooms=0,
    ranked=0.9,
)


def predict_row(row: Row, models: Path, cache: Path | None = None, virtual: bool = False) -> Row:
    """Memory is the virtual GPU's with `virtual`, and where a dry run cannot see the row. Speed is a dry run's."""
    if "settings" in row:
        from published_programs import PublishedProgram

        return PublishedProgram(row).predicted(cache, virtual)
    from published import PublishedRun, as_a_dry_run_sees_it

    from autofit.trace.replay import predict

    run = PublishedRun(seen := as_a_dry_run_sees_it(row), models)
    first = run.trace(cache)
    traces = [first, *(run.trace(cache, rank) for rank in first.other_ranks)]
    ranks = [predict(trace, run.setup, run.budget).figures for trace in traces]
    predicted = {
        "allocated_bytes": max(figures.allocated_bytes for figures in ranks),
        "reserved_bytes": max(figures.reserved_bytes for figures in ranks),
        "tokens_per_s": round(ranks[0].samples_per_s * row["seq_len"], 1),
        "oom": max(figures.vram_bytes for figures in ranks) > run.budget.vram_bytes,
    }
    if virtual or seen != row:
        from published_virtual import peaks

        predicted |= peaks(PublishedRun(row, models), models, [0, *sorted(first.other_ranks)])
    return predicted


def predictions(options: argparse.Namespace) -> Iterator[Pair]:
    for line in lines_of(options.runs):
        row: Row = {}
        try:
            row = read_row(line)
            if not options.only.search(str(row.get("run"))):
                continue
            predicted = predict_row(row, options.models, options.cache, options.virtual)
        except Exception as error:
            predicted = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}
        gc.collect()
        yield row, {"run": row.get("run"), **({"id": row["id"]} if "id" in row else {}), **predicted}


def grouped(pairs: list[Pair], label: Callable[[Row], str]) -> list[tuple[str, list[Pair]]]:
    names = sorted({label(row) for row, _ in pairs})
    return [(name, [pair for pair in pairs if label(pair[0]) == name]) for name in names]


def report(pairs: list[Pair]) -> Iterator[str]:
    yield f"{'rows, median error, 90th percentile':36}" + "".join(f"{name:>22}" for name in FIGURES)
    for label in (
        lambda row: f"quality {row.get('quality')}",
        lambda row: f"{row.get('source_name')} {row.get('quality')}",
    ):
        for name, some in grouped(pairs, label):
            yield f"{name:36}" + "".join(f"{spread(errors(some, figure)):>22}" for figure in FIGURES)
        yield ""
    yield f"{'verdicts':36}{'OOMs called':>22}{'finished, called OOM':>22}"
    scored = [pair for pair in pairs if pair[0].get("measured")]
    for name, some in grouped(scored, lambda row: str(row.get("source_name"))):
        calls = [
            [bool(predicted.get("oom")) for row, predicted in some if bool(measured(row, "oom")) == failed]
            for failed in (True, False)
        ]
        yield f"{name:36}" + "".join(f"{f'{sum(called)} of {len(called)}':>22}" for called in calls)
    for row, predicted in scored:
        if bool(predicted.get("oom")) != bool(measured(row, "oom")):
            yield f"  wrong: {predicted['run']} {'ran out of memory' if measured(row, 'oom') else 'finished'}"
    if ranked := rankings(pairs):
        right = sum(is_right for is_right, _ in ranked)
        yield f"\nranking: {right} of {len(ranked)} pairs in the right order ({right / len(ranked):.1%})"
        yield from (f"  missed: {text}" for is_right, text in ranked if not is_right)
    for figure, quality in itertools.product(FIGURES, "AB"):
        if worst := errors(of_quality(pairs, quality), figure):
            yield f"\nworst {figure}, quality {quality}"
            yield from (f"  {error:+7.1%}  {name}" for error, name in worst[:WORST_SHOWN])
    yield from (f"no prediction: {line['run']}: {line['error']}" for _, line in pairs if "error" in line)


def checks(pairs: list[Pair], limits: Limits) -> Iterator[Check]:
    for (figure, quality), (most_median, most_high) in limits.errors.items():
        if found := errors(of_quality(pairs, quality), figure):
            median, high = percentiles(found)
            yield at_most(f"{figure}, quality {quality}, median error", median, most_median, ".2%")
            yield at_most(f"{figure}, quality {quality}, 90th percentile", high, most_high, ".2%")
    calls = Counter(
        (bool(measured(row, "oom")), bool(predicted.get("oom")))
        for row, predicted in pairs
        if row.get("measured")
    )
    if calls:
        yield at_most(
            "runs that ran out of memory and are not called so", calls[True, False], limits.missed_ooms
        )
        yield at_most(
            "runs that finished and are called out of memory", calls[False, True], limits.false_ooms
        )
        yield at_most("rows with no prediction", sum("error" in predicted for _, predicted in pairs), 0)
    if ranked := [is_right for is_right, _ in rankings(pairs)]:
        yield at_least("pairs of speeds in the right order", sum(ranked) / len(ranked), limits.ranked, ".1%")


def scored(options: argparse.Namespace) -> Iterator[Check]:
    is_sharded = options.runs.stem == "sharded"
    if options.virtual or is_sharded:
        needs.virtual_gpu()
    if are_programs := any('"settings"' in line for line in lines_of(options.runs)):
        import published_programs
    with own_stdout():
        pairs = list(predictions(options))
    unscored = Counter(
        line["error"] for _, line in pairs if line.get("error", "").startswith("Unsupported: unscored")
    )
    for reason, count in unscored.items():
        print(f"{count} rows are {reason.partition(' ')[2]}")
    pairs = [pair for pair in pairs if pair[1].get("error") not in unscored]
    if are_programs:
        yield from published_programs.checks(pairs)
        return
    print(*report(pairs), "", sep="\n")
    yield from checks(pairs, VIRTUAL if options.virtual else SHARDED if is_sharded else ONE_GPU)


def main() -> None:
    parser = row_parser(__doc__)
    parser.add_argument("--predict", action="store_true", help="print one JSON line a row, and no scores")
    parser.add_argument("--virtual", action="store_true", help="take memory from the virtual GPU")
    options = parser.parse_args()
    if not options.predict:
        conclude(scored(options))
    with own_stdout() as output:
        for _, predicted in predictions(options):
            print(json.dumps(predicted), file=output)


if __name__ == "__main__":
    main()
