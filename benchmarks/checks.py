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
    """Raised where a benchmark cannot run here, and yielded where one of its cases cannot."""

    def __str__(self) -> str:
        return f"skipped: {self.args[0]}"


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


def holds(name: str, is_true: bool) -> Check:
    return Check(name, "yes" if is_true else "no", "must hold", is_true)


def parser_for(description: str) -> argparse.ArgumentParser:
    """With `--only`, which is parsed to a pattern: a case runs if `options.only.search(name)`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="run the cases whose names have it"
    )
    return parser


def conclude(checks: Iterable[Check | Skipped]) -> NoReturn:
    """Print each check as it comes, and exit with 0 if all passed. To check nothing, for no reason, is to fail."""
    ended: list[Check | Skipped] = []
    try:
        for check in checks:
            print(check, flush=True)
            ended.append(check)
    except Skipped as skipped:
        print(skipped)
        ended.append(skipped)
    if not ended:
        sys.exit("nothing was checked; does --only match a case?")
    passed = [check.passed for check in ended if isinstance(check, Check)]
    if not passed:
        sys.exit(SKIPPED)
    sys.exit(0 if all(passed) else 1)
