"""What the dry-run process is asked to do. The caller names these functions and never imports them."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from autofit.builtin.base import Batch, Trainable, trainable_of
from autofit.description import SampleLengths
from autofit.devices.fake.device import Fake
from autofit.facts import ModelFacts
from autofit.hardware.budget import Budget
from autofit.inject.facts import PROBE_FAILED, refusals
from autofit.job import Job
from autofit.predict import coarse
from autofit.predict.dry_run import kept_dry_run
from autofit.registry import probing
from autofit.setup import Setup, Workload
from autofit.trace.epoch import Epoch, traced_seconds
from autofit.trace.replay import predict
from autofit.trace.timing import Hardware

_PROBE_LENGTH = 16
# Where the first rank needs this many times the budget, a fuller rank changes nothing.
_FAR_OVER = 1.5


def describe(job: Job, workload: Workload, data: Any) -> dict[str, Any]:
    description = trainable_of(workload).describe(job, data)
    facts, workload = description.facts, description.workload
    if facts.dry_run_error is None:
        short = trainable_of(workload.replace(seq_len=min(workload.seq_len, _PROBE_LENGTH)))
        shallow = [coarse.at_depth(short, facts, depth) for depth in facts.coarse_depths[:1]]
        description = description.replace(facts=facts.replace(refusals=_probed(*shallow, short)))
    return description.model_dump(mode="json")


def exact(
    workload: Workload, setup: Setup, budget: Budget, lengths: SampleLengths | None = None
) -> dict[str, Any]:
    """The figures of the fullest card."""
    trainable = trainable_of(workload)
    epoch = lengths and Epoch(lengths, setup, budget.ranks)
    shorter = epoch.usual_shapes() if epoch else []
    first = kept_dry_run(trainable, setup, budget, 0, shorter=shorter)
    by_rank = {0: predict(first, setup, budget)}
    if (by_rank[0].figures.vram_bytes or 0) < _FAR_OVER * (budget.vram_bytes or math.inf):
        for rank in first.other_ranks:
            by_rank[rank] = predict(kept_dry_run(trainable, setup, budget, rank), setup, budget)
    fullest = max(by_rank, key=lambda rank: by_rank[rank].figures.allocated_bytes or 0)
    figures = by_rank[fullest].figures.with_peaks_of([prediction.figures for prediction in by_rank.values()])
    if epoch:
        seconds = traced_seconds(first, Hardware.of(budget, setup), list(map(epoch.share, shorter)))
        figures = figures.replace(data_samples_per_s=figures.speed * epoch.speedup(seconds))
    return by_rank[fullest].replace(figures=figures.replace(fullest_rank=fullest)).model_dump(mode="json")


def coarse_estimate(
    workload: Workload,
    setup: Setup,
    budget: Budget,
    facts: ModelFacts,
    batches: Sequence[tuple[int, int]],
    lengths: SampleLengths | None = None,
) -> list[list[float]]:
    """The shortcuts are given up one by one, so that it fails only where an exact run of one sample would."""
    trainable, whole = trainable_of(workload), facts.replace(coarse_depths=())
    if facts.coarse_depths:
        with suppress(Exception):
            return coarse.estimate(trainable, setup, budget, facts, batches, lengths)
    with suppress(Exception):
        return coarse.estimate(trainable, setup, budget, whole, batches, lengths)
    return coarse.estimate(trainable, setup, budget, whole, batches, one_sample=True)


def _probed(*trainables: Trainable) -> dict[str, str]:
    """Each strategy's reason why it cannot work on this model. The first trainable that its probe runs on answers."""
    found, asked = dict[str, str](), probing()
    for trainable in trainables:
        with Fake(Budget()) as device:
            answers = refusals(asked, partial(_loaded, trainable, device))
        found = {name: reason for name, reason in found.items() if name not in asked} | answers
        asked = {name: asked[name] for name, reason in answers.items() if reason.startswith(PROBE_FAILED)}
    return found


def _loaded(trainable: Trainable, device: Fake) -> tuple[Any, Batch]:
    model = trainable.load(device.enter(Setup()), device)
    return trainable.for_trainer(model, device), trainable.worst_batch(1)
