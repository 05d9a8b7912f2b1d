"""Estimates of scripts that peak late, and of steady ones, against their whole runs on the virtual GPU.

python benchmarks/late_peaks.py [--only REGEX]
"""

import io
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, redirect_stderr
from pathlib import Path

import needs
import on_card
from checks import Check, at_most, conclude, holds, parser_for
from late_scripts import LATE, STEADY

import autofit
from autofit.sizes import format_size

TOLERANCE = 0.05


def main() -> Iterator[Check]:
    only, command = parser_for(__doc__).parse_args().only, [sys.executable, "script.py"]
    needs.virtual_gpu()
    missed, alarms, unnamed, costs = [], [], [], []
    for name, text in (LATE | STEADY).items():
        if not only.search(name):
            continue
        with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stderr(io.StringIO()):
            Path("script.py").write_text(text)
            start = time.perf_counter()
            found = autofit.estimate(command=command, gpu="a100", device="virtual")
            seconds, left = time.perf_counter() - start, sorted(path.name for path in Path().iterdir())
            whole = on_card.train(command, Path(folder), {}, found.budget)
        true_bytes = whole.reserved_bytes + found.context_bytes
        error = found.vram_bytes / true_bytes - 1
        costs.append(seconds / whole.third_step_s)
        print(
            f"{error:+7.1%} {format_size(true_bytes):>8} {costs[-1]:4.1f}× {name}: {found.reach}; {found.growth}"
        )
        missed += [name] if error < -TOLERANCE else []
        alarms += [name] if error > TOLERANCE else []
        marked = {number for number, line in enumerate(text.splitlines(), 1) if line.endswith("# grows")}
        if name in LATE and found.growth and not marked & {one.line for one in found.holders[:2]}:
            unnamed.append(name)
        if name in STEADY and found.growth:
            yield holds(f"{name} is not said to grow", False)
        if left != ["script.py"]:
            yield holds(f"{name} leaves no file", False)
    if costs:
        yield at_most(f"stated peaks over 5% too low {missed}", len(missed), 0)
        yield at_most(f"stated peaks over 5% too high {alarms}", len(alarms), 1)
        yield at_most(f"leaks whose line is not among the first two holders {unnamed}", len(unnamed), 0)
        print(
            f"An estimate takes a median of {statistics.median(costs):.1f} times the time to the third step."
        )
        yield at_most(
            "an estimate's time over the command's to its third step, the most", max(costs), 4.5, ".1f"
        )


if __name__ == "__main__":
    conclude(main())
