"""What a benchmark reports: figures, each beside its limit.

A benchmark is a script whose `main` yields its checks, and which ends with `conclude(main())`.
"""

import argparse
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

# The exit status of a skipped test in Automake and Meson.
SKIPPED = 77


class Skipped(Exception):
    """The benchmark cannot run here, for this reason."""


@dataclass(frozen=True)
class Check:
    name: str
    figure: str
    limit: str
    passed: bool

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'FAILED':8}{self.name}: {self.figure} ({self.limit})"


def at_most(name: str, figure: float, limit: float, spec: str = "g") -> Check:
    """`spec` formats both numbers, such as ".1%"."""
    return Check(name, format(figure, spec), f"at most {limit:{spec}}", bool(figure <= limit))


def at_least(name: str, figure: float, limit: float, spec: str = "g") -> Check:
    return Check(name, format(figure, spec), f"at least {limit:{spec}}", bool(figure >= limit))


def parser_for(description: str) -> argparse.ArgumentParser:
    """With `--only`, which is parsed to a pattern: a case runs if `options.only.search(name)`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="run the cases whose names have it"
    )
    return parser


def conclude(checks: Iterable[Check]) -> NoReturn:
    """Print each check as it comes, and exit with 0 if all passed. A run that checked nothing has failed."""
    passed = []
    try:
        for check in checks:
            print(check, flush=True)
            passed.append(check.passed)
    except Skipped as reason:
        print(f"skipped: {reason}")
        if all(passed):
            sys.exit(SKIPPED)
    if not passed:
        sys.exit("nothing was checked; does --only match a case?")
    sys.exit(0 if all(passed) else 1)
