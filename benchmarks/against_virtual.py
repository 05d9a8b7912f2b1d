"""Compare the dry run with the virtual GPU, on seeded cases.

python benchmarks/against_virtual.py [--count 200] [--seed 0] [--only REGEX] [--keep FILE]
"""

import argparse
import re
import statistics
import sys
import tempfile
from pathlib import Path

import fixed_cases
from cases import Case, draw, resolver, virtual_gpu

from autofit.errors import BadInput

ALLOCATED_WITHIN, ON_SHARE, RESERVED_BELOW = 0.01, 0.95, 0.03


def _spread(errors: tuple[float, ...]) -> str:
    return f"median {statistics.median(map(abs, errors)):.2%}, from {min(errors):+.1%} to {max(errors):+.1%}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--count", type=int, default=200, help="cases to draw; those that cannot be built are left out"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression, searched for in each case's name")
    parser.add_argument(
        "--keep", type=Path, help="a file that keeps the virtual GPU's figures between runs of one seed"
    )
    options = parser.parse_args()
    compared: list[tuple[Case, float, float]] = []
    failures = 0
    with (
        tempfile.TemporaryDirectory() as folder,
        resolver(Path(folder)) as resolve,
        virtual_gpu(options.keep) as run,
    ):
        for case in (*fixed_cases.CASES, *draw(options.count, options.seed)):
            if not re.search(options.only, case["name"]):
                continue
            try:
                resolved = resolve(case)
                (predicted,) = resolved.predict([resolved.space.plain()])
            except BadInput:
                continue
            title = f"{case['name']:16} {resolved.budget.gpus} × {resolved.budget.gpu}, {predicted.label}"
            virtual = run(case, resolved, predicted)
            if "failure" in virtual or not predicted.allocated_bytes:
                failures += predicted.fits != ("failure" not in virtual)
                print(
                    f"{'':16}{title}: dry run: {predicted.reason or 'fits'}; virtual: {virtual.get('failure', 'fits')}",
                    flush=True,
                )
                continue
            errors = (
                predicted.allocated_bytes / virtual["allocated"] - 1,
                predicted.reserved_bytes / virtual["reserved"] - 1,
            )
            compared.append((case, *errors))
            print(f"{errors[0]:+7.2%} {errors[1]:+7.2%} {title}", flush=True)
    cases, allocated, reserved = zip(*compared, strict=True)
    close = sum(abs(error) <= ALLOCATED_WITHIN for error in allocated)
    low = sum(error < -RESERVED_BELOW for error in reserved)
    print(
        f"{len(cases)} cases of {len({case['config']['model_type'] for case in cases})} architectures; in {failures} more only one side ran"
    )
    print(
        f"allocated: {close} ({close / len(cases):.1%}) within {ALLOCATED_WITHIN:.0%}, {_spread(allocated)}"
    )
    print(f"reserved: {low} more than {RESERVED_BELOW:.0%} below, {_spread(reserved)}")
    return int(close < ON_SHARE * len(cases) or low > 0 or failures > 0)


if __name__ == "__main__":
    sys.exit(main())
