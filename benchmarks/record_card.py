"""Measure jobs on this machine's card, and append a line for each to a file that `against_card.py` reads.

python benchmarks/record_card.py FILE [--only REGEX]
"""

import io
import json
import tempfile
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import card_cases
from cases import Case
from checks import parser_for
from processes import shared_helpers

import autofit

_KEPT = ("outcome", "reason", "allocated_bytes", "reserved_bytes", "context_bytes", "ram_bytes")
_KEPT += ("samples_per_s", "timing_noise")


def run(case: Case, **where: Any) -> Any:
    """The table of a sweep of one point, which is an estimate without the dry runs that explain it."""
    options = case.options | where
    point = {"effective_batch": [options.pop("effective_batch")]}
    with tempfile.TemporaryDirectory() as model, redirect_stderr(io.StringIO()):  # Its lines of progress.
        Path(model, "config.json").write_text(json.dumps(case.config))
        return autofit.sweep(model, point, **options)


def row_of(case: Case, table: Any) -> dict[str, Any]:
    (point,) = table.points
    measured = {name: getattr(point, name) for name in _KEPT}
    return case._asdict() | {"gpu": table.budget.gpu, "versions": table.versions, "measured": measured}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    with shared_helpers(), options.file.open("a") as file:
        for case in (*card_cases.small(), *card_cases.timed()):
            if options.only.search(case.name):
                row = row_of(case, run(case, device="cuda", measure=True))
                print(json.dumps(row), file=file, flush=True)
                print(case.name, row["measured"], flush=True)


if __name__ == "__main__":
    main()
