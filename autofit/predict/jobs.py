"""What the dry-run process is asked to do. The caller names these functions and never imports them."""

from collections.abc import Sequence
from typing import Any

from autofit.facts import ModelFacts
from autofit.hardware.budget import Budget
from autofit.job import Job
from autofit.predict import coarse
from autofit.predict import describe as describing
from autofit.predict.dry_run import DryRun
from autofit.predict.replay import predict
from autofit.programs.model_config import load_config
from autofit.setup import Setup, Workload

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
    trace = DryRun(workload, setup, budget, _config(workload)).run()
    return predict(trace, setup, budget).model_dump(mode="json")


def coarse_estimate(
    workload: Workload, setup: Setup, budget: Budget, facts: ModelFacts, batches: Sequence[tuple[int, int]]
) -> list[list[float]]:
    return coarse.estimate(workload, setup, budget, _config(workload), facts, batches)
