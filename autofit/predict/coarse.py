"""A rough dry run of one recipe at every batch size, for a fraction of the cost of one exact run.

Three shortcuts. The batch is a prime that divides none of the model's dimensions, so the tensors that grow with
the batch are those whose size it divides. And the model is traced at two small depths and extrapolated.
And it takes one step, to which it adds what later ones also hold: the optimizer's state and prefetched weights.
A coarse estimate only orders and prunes candidates: whatever is said to fit has had an exact run.
"""

import copy
from collections.abc import Sequence
from functools import partial
from heapq import nlargest
from typing import Any, cast

import numpy as np

from autofit.builtin.base import Trainable
from autofit.description import SampleLengths
from autofit.devices.fake import triton_kernels
from autofit.facts import ModelFacts
from autofit.hardware.budget import Budget
from autofit.hardware.cards import Card, Measured
from autofit.models.config import config_at_depth
from autofit.predict.dry_run import fixed_ram, kept_dry_run
from autofit.setup import BATCH_ARGUMENTS, Setup, Workload
from autofit.sizes import GIB
from autofit.trace import padding
from autofit.trace.base import WINDOWS, Place, Trace
from autofit.trace.epoch import SHARES, Epoch, MicroSteps
from autofit.trace.replay import host_copies
from autofit.trace.timing import Floats, Hardware, micro_step_seconds, step_seconds

_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
# DeepSpeed's flat buffers grow with the depth. Smaller blocks are more in number instead.
_MOST_PINNED = 3
# DeepSpeed's default, in weights.
_USUAL_PREFETCH = 50_000_000
_PASSES = [index for index, (phase, _) in enumerate(WINDOWS) if phase in ("forward", "backward")]
_OF_A_STEP = [index for index, (phase, _) in enumerate(WINDOWS) if phase not in ("load", "save")]

Peaks = dict[tuple[int, int], Floats]


def at_depth(trainable: Trainable, facts: ModelFacts, depth: int) -> Trainable:
    shallow = copy.copy(trainable)
    shallow.config = config_at_depth(trainable.config, facts.layers or depth, depth)
    return shallow


def estimate(
    trainable: Trainable,
    setup: Setup,
    budget: Budget,
    facts: ModelFacts,
    batches: Sequence[tuple[int, int]],
    lengths: SampleLengths | None = None,
    one_sample: bool = False,
    *,
    adds_masks: bool = False,
) -> list[list[float]]:
    """One column for each (batch size, accumulation). Rows: VRAM by window, RAM by window, and step time.

    With `lengths` the step is a mean one over the data, as if all that grows with the batch grew with its tokens.
    With `one_sample` the traced batch is 1. A larger one is then given more memory and no more speed.
    """
    if (share := setup.zero.get("offload_optimizer", {}).get("ratio", 1)) < 1:
        # A partial offload is cut at whole sub-groups, too coarsely to extrapolate. It lies between all and none.
        ends = (_offloading_to(device, setup) for device in ("cpu", "none"))
        whole, none = (
            np.array(estimate(trainable, end, budget, facts, batches, lengths, one_sample)) for end in ends
        )
        return cast(list[list[float]], (share * whole + (1 - share) * none).tolist())
    if padding.spares_one_row(setup, facts):  # One trace with no padding serves both kinds of batch.
        unpadded = partial(
            estimate, trainable, setup.replace(pads=False), budget, facts, batches, lengths, one_sample
        )
        is_one = [size == 1 for size, _ in batches]
        return cast(list[list[float]], np.where(is_one, unpadded(), unpadded(adds_masks=True)).tolist())
    sizes, accums = (np.array(column, dtype=float) for column in zip(*batches, strict=True))
    prime = 1 if one_sample else _prime(facts, trainable.workload, setup)
    batch = {"per_device_train_batch_size": prime, "per_device_eval_batch_size": prime}
    setup = setup.merge(training={**batch, "gradient_accumulation_steps": setup.telling_micro_steps})
    hardware, factors = Hardware.of(budget, setup), sizes / prime
    at_batches = (setup.merge(training=dict(zip(BATCH_ARGUMENTS, one, strict=True))) for one in batches)
    epochs = [Epoch(lengths, one, budget.ranks) for one in at_batches] if lengths else []

    pinned: list[Floats] = []

    def run(trainable: Trainable, share: float = 1) -> tuple[Peaks, Peaks, Floats]:
        shrunk = setup
        if weights := setup.zero.get("sub_group_size"):  # It has to shrink with the model, to extrapolate.
            shrunk = setup.merge(
                deepspeed={"zero_optimization": {"sub_group_size": max(int(weights * share), 1)}}
            )
        with triton_kernels.chunks_in_multiples_of(prime, setup):
            trace = kept_dry_run(trainable, shrunk, _of_its_generation(budget, facts), steps=1)
        trace = padding.padded(trace) if adds_masks else trace
        pinned.append(_pinned_sizes(trace))
        device, host = (_peaks(trace, on_card, prime, factors, budget.gpus) for on_card in (True, False))
        if one_sample:
            return device, host, step_seconds(trace, hardware, accums * sizes, None, np.ones_like(sizes))
        seconds = step_seconds(trace, hardware, accums, prime, factors)
        return device, host, seconds / _speedups(trace, hardware, prime, epochs) if epochs else seconds

    if facts.coarse_depths and facts.layers:
        (low, high), layers = facts.coarse_depths, facts.layers
        near, far = (run(at_depth(trainable, facts, depth), depth / layers) for depth in (low, high))
        reach = (layers - high) / (high - low)
    else:
        near = far = run(trainable)
        reach = 0
    rounding = budget.gpus * _pinning_overhead(pinned[0], pinned[-1], reach)
    fixed = (budget.context_bytes(setup) or 0, sum(fixed_ram(setup, budget).values()) + rounding)
    rows = []
    for side, depths in enumerate(zip(near[:2], far[:2], strict=True)):
        peaks = _extrapolated(*depths, reach)
        peaks[-2:, accums == 1] = peaks[1:3, accums == 1]
        if side == 0 and budget.on_gpu:
            peaks[_PASSES] += _prefetched_bytes(setup, facts)
        if adds_masks and side == (0 if budget.on_gpu else 1):  # Each layer's bias is made from one of these.
            peaks[_PASSES] += sizes * trainable.workload.seq_len**2
        rows += (peaks + fixed[side]).tolist()
    return [*rows, np.maximum(far[2] + reach * (far[2] - near[2]), far[2]).tolist()]


def _extrapolated(near: Peaks, far: Peaks, reach: float) -> Floats:
    """A row for each window.

    A block of some size may first meet a full moment at the greater depth, as a prefetched weight does. That jump is
    no growth with the depth, so in a pass no place grows faster than the fastest of the step's own peaks.
    """
    growth = {key: far[key] - near[key] for key in near.keys() & far.keys()}
    most = np.max([growth[window, 0] for window in _OF_A_STEP if (window, 0) in growth], axis=0)
    peaks = np.zeros((len(WINDOWS), len(most)))
    for (window, size), grown in growth.items():
        is_in_a_pass = window in _OF_A_STEP and WINDOWS[window][0] != "optimizer"
        peak = far[window, size] + reach * (np.minimum(grown, most) if is_in_a_pass else grown)
        peaks[window] = np.maximum(peaks[window], peak)
    return peaks


def _of_its_generation(budget: Budget, facts: ModelFacts) -> Budget:
    """So that cards share their traces. Within a generation, those differ only in some kernels' scratch memory.

    That is also all that sets Hopper and Blackwell apart from Ampere, but for the way in which experts run.
    """
    if (card := budget.card) is None:
        return budget
    rates: dict[str, Any] = dict.fromkeys(
        ("fp32_tflops", "tf32_tflops", "half_tflops", "bandwidth_gbs", "pcie_gbs", "link_gbs"), 1
    )
    major = card.capability[0] if facts.expert_share else min(card.capability[0], 8)
    typical = Card(
        name=f"sm_{major}",
        capability=(major, 0),
        box_gb=1024,
        memory_bytes=1024 * GIB,
        context_bytes=0,
        measured=Measured(workspace_share=card.measured.workspace_share),
        **rates,
    )
    return budget.replace(card=typical, gpu=typical.name, link=None)


def _speedups(trace: Trace, hardware: Hardware, prime: int, epochs: Sequence[Epoch]) -> Floats:
    factors = np.array([SHARES * epoch.worst[0] / prime for epoch in epochs])
    seconds = micro_step_seconds(
        trace, hardware, prime, factors, np.array([one.key_shares for one in epochs])
    )
    return np.array([epoch.speedup(MicroSteps(*own)) for epoch, *own in zip(epochs, *seconds, strict=True)])


def _offloading_to(device: str, setup: Setup) -> Setup:
    offload = {key: value for key, value in setup.zero["offload_optimizer"].items() if key != "ratio"}
    zero = {**setup.zero, "offload_optimizer": {**offload, "device": device}}
    return setup.replace(
        deepspeed={**(setup.deepspeed or {}), "zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}
    )


def _prefetched_bytes(setup: Setup, facts: ModelFacts) -> int:
    """Stage 3 learns the order of the layers in its first step, and only then fetches ahead."""
    if setup.zero.get("stage") != 3:
        return 0
    ahead = setup.zero.get("stage3_prefetch_bucket_size")
    count = min(int(ahead) if isinstance(ahead, int | float) else _USUAL_PREFETCH, facts.parameters)
    return count * (2 if setup.mixed_dtype else 4)


def _pinned_sizes(trace: Trace) -> Floats:
    """The largest pinned blocks that are never freed."""
    freed = {~event for event in trace.events if event < 0}
    pinned = {block for block, place in enumerate(trace.places) if place == Place.PINNED}
    return np.array(nlargest(_MOST_PINNED, (trace.sizes[block] for block in pinned - freed)), dtype=float)


def _pinning_overhead(near: Floats, far: Floats, reach: float) -> float:
    """Each is rounded up to a power of two at its full size, which no line through two depths shows."""
    count = min(len(near), len(far))
    sizes = np.maximum(far[:count] + reach * (far[:count] - near[:count]), 1)
    return float((2 ** np.ceil(np.log2(sizes)) - sizes).sum())


def _prime(facts: ModelFacts, workload: Workload, setup: Setup) -> int:
    prompt = (setup.peft or {}).get("num_virtual_tokens", 0)
    given = (workload.seq_len, workload.target_len or 1, *(length for _, length in workload.columns))
    lengths = [length + extra for length in given for extra in (-1, 0, 1, prompt)]
    taken = [size for size in (*facts.dimensions, *lengths, (setup.peft or {}).get("r", 0)) if size]
    return next((prime for prime in _PRIMES if all(size % prime for size in taken)), _PRIMES[-1])


def _peaks(trace: Trace, on_card: bool, prime: int, factors: Floats, ranks: int) -> Peaks:
    """The most live bytes in each window, and in it just after a block of each size was made.

    The peak of a window alone is not linear in the depth, as it may move from the loss to a layer.
    A block's size tells those places apart.
    """
    sizes, kinds = np.array(trace.sizes), np.array(trace.kinds)
    here = (np.array(trace.places) == Place.DEVICE) == on_card
    weights = here * (1 if on_card else np.array([host_copies(kind, ranks) for kind in trace.kinds]))
    scales = (sizes % prime == 0) & np.isin(kinds, ("activations", "logits"))
    events = np.array(trace.events)
    numbers = np.maximum(events, ~events)
    change = np.where(events >= 0, 1, -1) * (sizes * weights)[numbers]
    constant, scaling = np.cumsum(change * ~scales[numbers]), np.cumsum(change * scales[numbers])
    last = trace.last_step()
    step, update = trace.spans[last[0]].step, trace.extent(last[-1])
    made_in_update = np.bincount(numbers[update], change[update], len(sizes))
    state_bytes = made_in_update[made_in_update > 0].sum() if step == 0 else 0
    peaks: Peaks = {}
    for index, span in enumerate(trace.spans):
        extent = trace.extent(index)
        place = span.phase, min(span.micro_step, 1)
        if place not in WINDOWS or (span.step < step and span.phase != "load"):
            continue
        window = WINDOWS.index(place)
        # From the event before, so that a window in which nothing happens has a peak too.
        at = np.arange(max(extent.start - 1, 0), max(extent.stop, 1))
        live = constant[at, None] + scaling[at, None] * factors + (state_bytes if index in last[:-1] else 0)
        peaks[window, 0] = live.max(axis=0)
        made = change[at]
        by_size = np.argsort(made)[np.count_nonzero(made <= 0) :]
        distinct, firsts = np.unique(made[by_size], return_index=True)
        for size, peak in zip(distinct.tolist(), np.maximum.reduceat(live[by_size], firsts), strict=True):
            peaks[window, int(size)] = peak
    return peaks
