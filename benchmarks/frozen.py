"""Compare today's dry runs with predictions that were frozen earlier, as a gate for changes to the dry run.

python benchmarks/frozen.py [--freeze COUNT] [--only REGEX] [--keep FILE]

A figure that has moved is a correction if it is now nearer to the virtual GPU's.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from cases import draw, figures_of, resolver, virtual_gpu

from autofit.errors import BadInput

FROZEN = Path(__file__).with_name("frozen.jsonl")
TOLERANCE = 0.001


def freeze(count: int, resolve: Any) -> None:
    with FROZEN.open("w", buffering=1) as file:
        for case in draw(count):
            try:
                resolved = resolve(case)
                (candidate,) = resolved.predict([resolved.space.plain()])
            except BadInput:
                continue
            if candidate.allocated_bytes:
                print(json.dumps({**case, "figures": figures_of(candidate)}), file=file)


def compare(only: str, resolve: Any, run: Any) -> int:
    """Returns the number of cases that moved away from the virtual GPU."""
    counts = {"agree": 0, "are corrections": 0, "are not confirmed": 0}
    for case in map(json.loads, FROZEN.read_text().splitlines()):
        if not re.search(only, case["name"]):
            continue
        resolved = resolve(case)
        (candidate,) = resolved.predict([resolved.space.plain()])
        old, new = case["figures"], figures_of(candidate)
        moved = [name for name in old if abs((new.get(name) or 0) / old[name] - 1) > TOLERANCE]
        virtual = run(case, resolved, candidate) if moved else {}
        wrong = [
            name
            for name in moved
            if not (name in virtual and new.get(name))
            or abs(new[name] - virtual[name]) > abs(old[name] - virtual[name]) + TOLERANCE * old[name]
        ]
        counts["are not confirmed" if wrong else "are corrections" if moved else "agree"] += 1
        for name in wrong:
            print(
                f"{case['name']} {name}: was {old[name]}, is {new.get(name)}, virtual {virtual.get(name)}",
                flush=True,
            )
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return counts["are not confirmed"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--freeze", type=int, metavar="COUNT", help="store today's predictions instead")
    parser.add_argument("--only", default="", help="a regular expression, searched for in each case's name")
    parser.add_argument("--keep", type=Path, help="a file that keeps the virtual GPU's figures between runs")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        resolver(Path(folder)) as resolve,
        virtual_gpu(options.keep) as run,
    ):
        if options.freeze:
            freeze(options.freeze, resolve)
            return 0
        return int(compare(options.only, resolve, run) > 0)


if __name__ == "__main__":
    sys.exit(main())
