"""Score the dry run against training runs that other people measured on GPUs.

python benchmarks/accuracy.py ../shared/measurements/runs.jsonl --models ../shared [--predict] [--virtual]
"""

import argparse
import gc
import itertools
import json
import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")

import numpy as np

Row = dict[str, Any]
# A row, and what was predicted for it.
Pair = tuple[Row, Row]

FIGURES = ("allocated_bytes", "reserved_bytes", "tokens_per_s")
# Speeds closer than this are a tie.
TIE = 1.12
WORST_SHOWN = 8


def predict_row(row: Row, models: Path, cache: Path | None = None, virtual: bool = False) -> Row:
    """Memory is the virtual GPU's with `virtual`, and where a dry run cannot see the row. Speed is a dry run's."""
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
    for line in filter(str.strip, options.runs.read_text(encoding="utf-8").splitlines()):
        row: Row = {}
        try:
            row = dict(json.loads(line))
            if not re.search(options.only, str(row.get("run"))):
                continue
            predicted = predict_row(row, options.models, options.cache, options.virtual)
        except Exception as error:
            predicted = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}
        gc.collect()
        yield row, {"run": row.get("run"), **predicted}


def measured(row: Row, figure: str) -> Any:
    return (row.get("measured") or {}).get(figure)


def errors(pairs: list[Pair], figure: str) -> list[tuple[float, str]]:
    """Signed relative errors, the worst first. A row that gave no prediction counts as 100% under."""
    found = [
        (predicted.get(figure, 0) / measured(row, figure) - 1, predicted["run"])
        for row, predicted in pairs
        if measured(row, figure)
    ]
    return sorted(found, key=lambda error: -abs(error[0]))


def spread(found: list[tuple[float, str]]) -> str:
    if not found:
        return ""
    median, high = np.percentile([abs(error) for error, _ in found], [50, 90])
    return f"{len(found):3} {median:7.2%} {high:7.2%}"


def rankings(pairs: list[Pair]) -> list[tuple[bool, str]]:
    """For each two runs of a group that are no tie: whether they are predicted in the right order."""
    timed = [pair for pair in pairs if pair[0].get("group") and measured(pair[0], "tokens_per_s")]
    timed.sort(key=lambda pair: measured(pair[0], "tokens_per_s"))
    return [
        (quick.get("tokens_per_s", 0) > slow.get("tokens_per_s", np.inf), f"{quick['run']} > {slow['run']}")
        for (slow_row, slow), (quick_row, quick) in itertools.combinations(timed, 2)
        if slow_row["group"] == quick_row["group"]
        and measured(quick_row, "tokens_per_s") > TIE * measured(slow_row, "tokens_per_s")
    ]


def grouped(pairs: list[Pair], label: Callable[[Row], str]) -> list[tuple[str, list[Pair]]]:
    names = sorted({label(row) for row, _ in pairs})
    return [(name, [pair for pair in pairs if label(pair[0]) == name]) for name in names]


def report(pairs: list[Pair]) -> Iterator[str]:
    unscored = Counter(line["error"] for _, line in pairs if line.get("error", "").startswith("Unsupported"))
    pairs = [pair for pair in pairs if pair[1].get("error") not in unscored]
    yield from (f"{count} rows are {reason.partition(' ')[2]}" for reason, count in unscored.items())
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
        if worst := errors([pair for pair in pairs if pair[0].get("quality") == quality], figure):
            yield f"\nworst {figure}, quality {quality}"
            yield from (f"  {error:+7.1%}  {name}" for error, name in worst[:WORST_SHOWN])
    yield from (f"no prediction: {line['run']}: {line['error']}" for _, line in pairs if "error" in line)


def row_parser(description: str) -> argparse.ArgumentParser:
    """The arguments of every benchmark that reads published runs."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("runs", type=Path, help="published runs, one JSON object a line")
    parser.add_argument("--models", type=Path, required=True, help="what model_config is relative to")
    parser.add_argument("--only", default="", help="a regular expression, searched for in each run's name")
    parser.add_argument("--cache", type=Path, help="a folder to keep traces in; empty it when code changes")
    return parser


def own_stdout() -> TextIO:
    """Standard output for this script alone. Whatever a library prints goes to standard error."""
    warnings.simplefilter("ignore")
    output = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return output


def main() -> None:
    parser = row_parser(__doc__)
    parser.add_argument("--predict", action="store_true", help="print one JSON line a row, and no scores")
    parser.add_argument("--virtual", action="store_true", help="take memory from the virtual GPU")
    options = parser.parse_args()
    if not options.runs.is_file():
        sys.exit(f"{options.runs} is not a file")
    output, pairs = own_stdout(), predictions(options)
    for line in (json.dumps(predicted) for _, predicted in pairs) if options.predict else report(list(pairs)):
        print(line, file=output)


if __name__ == "__main__":
    main()
