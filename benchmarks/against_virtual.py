"""The dry run against the virtual GPU, on seeded cases.

python benchmarks/against_virtual.py [--count 200] [--seed 0] [--only REGEX]
"""

import io
import json
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import NamedTuple

import fixed_cases
import needs
from cases import Case, draw, draw_offloaded
from checks import Check, at_least, at_most, conclude, parser_for
from processes import shared_helpers

import autofit

OFFLOAD_CASES = 42
# What a search leaves free.
HEADROOM = 0.05
# With ZeRO-3, two runs of one small model on the virtual GPU differ by up to 9%.
STAGE_3_LIMIT = 0.1


class Errors(NamedTuple):
    """The dry run's peaks over the virtual GPU's, less one."""

    case: Case
    allocated: float
    reserved: float

    @property
    def is_stage_3(self) -> bool:
        return (self.case.options | self.case.options.get("pin", {})).get("zero") == 3


def compare(case: Case, folder: Path) -> Errors | str:
    """Where there are not two figures, what happened instead."""
    (model := folder / case.name).mkdir()
    (model / "config.json").write_text(json.dumps(case.config))
    options = dict(case.options)
    # A sweep of one point is an estimate without the dry runs that explain it.
    point = {"effective_batch": [options.pop("effective_batch")]}
    try:
        with redirect_stderr(io.StringIO()):  # Its lines of progress.
            table = autofit.sweep(model, point, device="virtual", **options)
    except autofit.BadInput as error:
        print(f"{'':16}{case.name:16} refused: {error}", flush=True)
        return "refused"
    (virtual,), budget = table.points, table.budget
    predicted, title = virtual.predicted, f"{case.name:16} {budget.gpus} × {budget.gpu}, {virtual.label}"
    has_prediction = bool(predicted and predicted.allocated_bytes)
    if has_prediction and virtual.fits:
        allocated = predicted.allocated_bytes / virtual.allocated_bytes - 1
        reserved = predicted.reserved_bytes / virtual.reserved_bytes - 1
        print(f"{allocated:+7.2%} {reserved:+7.2%} {title}", flush=True)
        return Errors(case, allocated, reserved)
    dry_run_fits = has_prediction and predicted.vram_bytes <= budget.vram_limit_bytes
    outcome = "neither fits" if dry_run_fits == virtual.fits else "one fits"
    print(f"{'':16}{title}: {outcome}; on the virtual GPU: {virtual.reason or 'it fits'}", flush=True)
    return outcome


def checks(compared: list[Errors]) -> Iterator[Check]:
    cases, allocated, reserved = zip(*compared, strict=True)
    print(f"{len(cases)} cases of {len({case.config['model_type'] for case in cases})} architectures")
    for name, errors in (("allocated", allocated), ("reserved", reserved)):
        median = statistics.median(map(abs, errors))
        print(f"{name}: median {median:.2%}, from {min(errors):+.1%} to {max(errors):+.1%}")
    close = statistics.mean(abs(error) <= 0.01 for error in allocated)
    yield at_least("allocated bytes, cases within 1%", close, 0.93, ".1%")
    yield at_least("allocated bytes, the most too low", min(allocated), -0.02, ".1%")
    close = statistics.mean(error >= -0.03 for error in reserved)
    yield at_least("reserved bytes, cases at most 3% too low", close, 0.95, ".1%")
    yield at_most("reserved bytes, the most too high", max(reserved), 0.2, ".1%")
    yield at_most("allocated bytes, the most too high", max(allocated), 0.02, ".1%")
    for is_stage_3, limit in ((False, HEADROOM), (True, STAGE_3_LIMIT)):
        if some := [one.reserved for one in compared if one.is_stage_3 == is_stage_3]:
            name = f"reserved bytes {'with' if is_stage_3 else 'without'} ZeRO-3, the most too low"
            yield at_least(name, min(some), -limit, ".1%")


def main() -> Iterator[Check]:
    parser = parser_for(__doc__)
    parser.add_argument("--count", type=int, default=200, help="cases to draw, beside the fixed ones")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    needs.virtual_gpu()
    cases = [
        case
        for case in (
            *fixed_cases.CASES,
            *draw(options.count, options.seed),
            *draw_offloaded(OFFLOAD_CASES, options.seed),
        )
        if options.only.search(case.name)
    ]
    with tempfile.TemporaryDirectory() as folder, shared_helpers():
        outcomes = [compare(case, Path(folder)) for case in cases]
    if compared := [outcome for outcome in outcomes if isinstance(outcome, Errors)]:
        yield from checks(compared)
    if cases:
        yield at_most("cases that fit on one side only", outcomes.count("one fits"), 0)
        yield at_least("cases with both figures", len(compared) / len(cases), 0.95, ".1%")


if __name__ == "__main__":
    conclude(main())
