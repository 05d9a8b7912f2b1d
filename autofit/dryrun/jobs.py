"""What the dry-run process is asked to do. The caller names these functions and never imports them."""

from collections.abc import Sequence
from typing import Any

from autofit.budget import Budget
from autofit.dryrun import describe as describing
from autofit.dryrun import sketch as sketching
from autofit.dryrun.rehearsal import Rehearsal
from autofit.dryrun.replay import predict
from autofit.facts import ModelFacts
from autofit.job import Job
from autofit.setup import Setup, Workload
from autofit.workload.model_config import load_config

_CONFIGS: dict[str, Any] = {}


def _config(workload: Workload) -> Any:
    if workload.own is not None:
        return None
    key = workload.model_dump_json()
    if key not in _CONFIGS:
        _CONFIGS[key] = load_config(workload)
    return _CONFIGS[key]


def describe(job: Job, workload: Workload, data: Any) -> dict[str, Any]:
    return describing.describe(job, workload, data).model_dump(mode="json")


def exact(workload: Workload, setup: Setup, budget: Budget) -> dict[str, Any]:
    trace = Rehearsal(workload, setup, budget, _config(workload)).run()
    return predict(trace, setup, budget).model_dump(mode="json")


def sketch(
    workload: Workload, setup: Setup, budget: Budget, facts: ModelFacts, batches: Sequence[tuple[int, int]]
) -> list[list[float]]:
    return sketching.sketch(workload, setup, budget, _config(workload), facts, batches)
