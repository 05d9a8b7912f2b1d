"""Rows of published measurements, and the errors of what was predicted for them."""

import argparse
import itertools
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from checks import parser_for

Row = dict[str, Any]
# A row, and what was predicted for it.
Pair = tuple[Row, Row]

# Speeds closer than this are a tie.
TIE = 1.12


def row_parser(description: str) -> argparse.ArgumentParser:
    """The arguments of every benchmark that reads published runs."""
    parser = parser_for(description)
    parser.add_argument("runs", type=Path, help="published runs, one JSON object a line")
    parser.add_argument("--models", type=Path, required=True, help="what model_config is relative to")
    parser.add_argument("--cache", type=Path, help="a folder to keep traces in; empty it when code changes")
    return parser


def lines_of(file: Path) -> list[str]:
    if not file.is_file():
        sys.exit(f"{file} is not a file")
    return list(filter(str.strip, file.read_text(encoding="utf-8").splitlines()))


def read_row(line: str) -> Row:
    """A row of programs.jsonl gets the names that the other files have for its fields."""
    row = dict(json.loads(line))
    if "settings" not in row:
        return row
    values = dict(row.get("values") or {})
    if "tokens_per_s" in values and "seq_len" in row["settings"]:
        values["samples_per_s"] = values["tokens_per_s"] / row["settings"]["seq_len"]
    return row | {"run": row["id"], "measured": values, "source_name": row["id"].partition("-")[0]}


def chosen_rows(options: argparse.Namespace) -> list[Row]:
    return [row for row in map(read_row, lines_of(options.runs)) if options.only.search(row["run"])]


@contextmanager
def own_stdout() -> Iterator[TextIO]:
    """Standard output for this script alone. Whatever a library prints meanwhile goes to standard error."""
    warnings.simplefilter("ignore")
    with os.fdopen(os.dup(1), "w", buffering=1) as output:
        os.dup2(2, 1)
        try:
            yield output
        finally:
            sys.stdout.flush()
            os.dup2(output.fileno(), 1)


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


def percentiles(found: list[tuple[float, str]]) -> tuple[float, float]:
    """The median size of these errors, and the 90th percentile."""
    median, high = np.percentile([abs(error) for error, _ in found], [50, 90])
    return float(median), float(high)


def spread(found: list[tuple[float, str]]) -> str:
    if not found:
        return ""
    median, high = percentiles(found)
    return f"{len(found):3} {median:7.2%} {high:7.2%}"


def of_quality(pairs: list[Pair], quality: str) -> list[Pair]:
    return [pair for pair in pairs if pair[0].get("quality") == quality]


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
