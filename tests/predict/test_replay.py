"""What decides where a block lies, and so the reserved bytes."""

import random

import pytest
import torch
from virtual_card import on_card

from autofit.devices.fake.recorder import FakeRecorder
from autofit.devices.fake.tensors import CARD
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.setup import Setup
from autofit.sizes import MIB
from autofit.trace.base import Place, Trace, Work
from autofit.trace.replay import predict

BUDGET = Budget(card=find_card("t4"))


def reserved_bytes(trace):
    trace.spans[-1].work[Work("pointwise", 4, 0, (MIB,))] += 1
    return predict(trace, Setup(), BUDGET).figures.reserved_bytes


def churn(seed, allocate):
    """Few sizes, so that equal free blocks are common. Yields each block that is to be freed."""
    draw, live = random.Random(seed), []
    for _ in range(400):
        live.append(allocate(draw.choice((3, 3, 7, 14, 14, 50)) * MIB))
        while live and draw.random() < 0.47:
            yield live.pop(draw.randrange(len(live)))


@pytest.mark.slow
def test_the_replica_reserves_no_less_than_torchs_allocator_whichever_equal_block_that_takes():
    def real():
        peaks = []
        for seed in range(10):
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            for block in churn(seed, lambda size: torch.empty(size, dtype=torch.uint8, device="cuda")):
                del block
            peaks.append(torch.cuda.max_memory_reserved())
        return peaks

    def replica(seed):
        trace = Trace()
        trace.begin("load")
        for block in churn(seed, lambda size: trace.allocate(size, Place.DEVICE, "weights")):
            trace.free(block)
        trace.begin("forward")
        trace.free(trace.allocate(3 * MIB, Place.DEVICE, "activations"))
        return reserved_bytes(trace)

    ratios = sorted(replica(seed) / peak for seed, peak in enumerate(on_card(real)))
    assert ratios[0] == ratios[5] == 1
    assert ratios[-1] < 1.1


def test_the_step_after_evaluation_fetches_its_batch_while_it_holds_the_last():
    trace, batch = Trace(), None
    trace.begin("forward")
    for step in range(2):
        last, batch = batch, trace.allocate(30 * MIB, Place.DEVICE, "activations")
        if last is not None:
            trace.free(last)
        trace.begin("forward", step)
        trace.free(trace.allocate(512, Place.DEVICE, "gradients"))
    trace.begin("evaluation", 2).work[Work("pointwise", 4, 0, (MIB,))] += 1
    trace.allocate(30 * MIB, Place.DEVICE, "logits")  # It keeps the room of the first batch.
    trace.free(batch)
    trace.spans[-2].work[Work("pointwise", 4, 0, (MIB,))] += 1
    assert reserved_bytes(trace) == 3 * 30 * MIB + 2 * MIB


@pytest.mark.parametrize(("is_permuted", "copies"), [(False, 1), (True, 2)])
def test_a_permuted_tensor_is_laid_out_on_the_card_before_it_leaves(is_permuted, copies):
    recorder = FakeRecorder(BUDGET.card)
    with recorder.recording():
        values = torch.empty(1024, 1024, device=CARD)
        torch.empty(1024, 1024).copy_(values.T if is_permuted else values)
    assert recorder.trace.places.count(Place.DEVICE) == copies
