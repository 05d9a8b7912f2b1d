"""One recipe's memory and speed at every combination of some values."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autofit.errors import BadInput
from autofit.job import OPTIONS, Job, key_name, literal, make_job
from autofit.registry import registry
from autofit.result import Candidate, Point, SweepTable
from autofit.search.program import Program, ResolvedJob
from autofit.trial.runner import Runner

MOST_POINTS = 1000
# The options that may be varied besides the pins. The budget stays put, since it is the line in the plot.
_WORKLOAD = ("seq_len", "target_len", "max_pixels", "effective_batch", "lora_rank", "gpus", "nodes")


def parse_values(vary: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Names as they are in JSON, each with its values."""
    known = {*_WORKLOAD, *(strategy.key for strategy in registry().strategies.values())}
    varied = {}
    for name, given in vary.items():
        words = (
            [word.strip() for word in given.split(",") if word.strip()] if isinstance(given, str) else given
        )
        if not hasattr(words, "__len__") or not len(words):
            raise BadInput(f"--vary {name} needs a list of values, as in {name}=1,2,4")
        if key_name(name) in set(OPTIONS) - known:
            raise BadInput(
                f"--vary {name}: only pins, {', '.join(_WORKLOAD)} and the model's own keys can vary"
            )
        varied[key_name(name) if key_name(name) in known else name] = words
    count = math.prod(map(len, varied.values()))
    if not varied or count > MOST_POINTS:
        raise BadInput(
            f"a sweep takes 1 to {MOST_POINTS} points, as in --vary batch-size=1,8,32; this has {count if varied else 0}"
        )
    return {name: [literal(word) for word in words] for name, words in varied.items()}


def _job_at(program: Program, job: Job, values: Mapping[str, Any]) -> tuple[Program, Job]:
    pins = {strategy.key for strategy in registry().strategies.values()}
    settings = {
        name: value for name, value in values.items() if name in _WORKLOAD and name not in program.decides
    }
    parsed = make_job(job.model, settings)
    job = job.replace(**{name: getattr(parsed, name) for name in settings})
    job = job.pinned(**{name: value for name, value in values.items() if name in pins})
    return program.varied(
        job, {name: value for name, value in values.items() if name not in {*pins, *settings}}
    )


def sweep(
    program: Program,
    job: Job,
    varied: Mapping[str, Sequence[Any]],
    settle: Callable[[Program, Job], tuple[ResolvedJob, Runner | None]],
    judged: Callable[[ResolvedJob, Runner | None], Candidate],
) -> SweepTable:
    grid = [dict(zip(varied, values, strict=True)) for values in itertools.product(*varied.values())]
    cases: list[tuple[ResolvedJob, Runner | None] | BadInput] = []
    for values in grid:
        try:
            case = settle(*_job_at(program, job, values))
            case[0].space.plain()
            cases.append(case)
        except BadInput as error:  # Other points may still make sense, as when only this length is too long.
            cases.append(error)
    good = [case[0] for case in cases if isinstance(case, tuple)]
    if not good:
        raise next(error for error in cases if isinstance(error, BadInput))
    good[0].estimator.prepare([(resolved, resolved.space.plain()) for resolved in good])
    points = [
        Point(recipe={}, outcome="unsupported", reason=str(case), values=values)
        if isinstance(case, BadInput)
        else Point(**vars(judged(*case)), values=values)
        for values, case in zip(grid, cases, strict=True)
    ]
    has_budget = good[0].budget.vram_bytes or good[0].budget.ram_bytes
    return SweepTable(
        **good[0].document(), points=points, largest=_largest(points, varied) if has_budget else []
    )


def _largest(points: list[Point], varied: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Along each numeric name, for each setting of the others."""
    found: list[dict[str, Any]] = []
    for name, values in varied.items():
        if len(values) > 1 and all(type(value) in (int, float) for value in values):
            lines: dict[str, dict[str, Any]] = {}
            for point in sorted(points, key=lambda point: point.values[name]):
                at = {other: value for other, value in point.values.items() if other != name}
                line = lines.setdefault(repr(at), {"name": name, "at": at, "value": None})
                if point.fits:
                    line["value"] = point.values[name]
            found += lines.values()
    return found
