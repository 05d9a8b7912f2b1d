"""DeepSpeed's engine on fake tensors holds the bytes that its source says, and leaves nothing behind."""

import cProfile
import gc
import pstats

import pytest
import strategy_lab as lab
import torch
from strategy_lab import apart

from autofit.trace.base import Place

MODEL = lab.LLAMA | {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 1,
    "vocab_size": 4096,
}
# Bytes on the card, on the host, and pinned, between steps of 16-bit training. Each is a multiple of
# (all the weights, one rank's share of them, the largest tensor).
NONE = (0, 0, 0)
TABLE = {
    (1, "none"): ((2, 12, 0), NONE, NONE),
    (2, "none"): ((2, 12, 0), NONE, NONE),
    (2, "optimizer"): ((2, 0, 2), (0, 16, 0), (0, 4, 0)),
    (3, "none"): ((0, 16, 0), NONE, NONE),
    (3, "optimizer"): ((0, 2, 0), (0, 18, 0), (0, 10, 0)),
    (3, "all"): (NONE, (0, 20, 0), (0, 12, 0)),
}


def between_steps(trace):
    """Live bytes on the card, on the host and pinned, without the buckets and cuBLAS's workspace."""
    live = dict.fromkeys(Place, 0)
    for event in trace.events[: trace.extent(trace.last_step()[-1]).stop]:
        block = max(event, ~event)
        if trace.kinds[block] not in ("buckets", "workspace"):
            live[trace.places[block]] += trace.sizes[block] if event >= 0 else -trace.sizes[block]
    return live[Place.DEVICE], live[Place.HOST] + live[Place.PINNED], live[Place.PINNED]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 8])
@apart
def test_resident_bytes_by_stage_and_offload(ranks):
    facts, found, wanted = lab.describe(MODEL, 16).facts, {}, {}
    units = (facts.parameters, facts.parameters / ranks, facts.largest_tensor)
    for (stage, offload), row in TABLE.items():
        pins = {"zero": stage, "offload": offload, "pin_memory": "off" if offload == "none" else "on"}
        trace = lab.plan(MODEL, lab.card("t4", gpus=ranks), precision="fp16", **pins).trace()
        found[stage, offload] = [round(size / facts.parameters, 2) for size in between_steps(trace)]
        sizes = [sum(count * unit for count, unit in zip(counts, units, strict=True)) for counts in row]
        wanted[stage, offload] = pytest.approx([size / facts.parameters for size in sizes], abs=0.05)
    assert found == wanted, [(key, found[key], wanted[key]) for key in found if found[key] != wanted[key]]


@apart
def test_stage_3_takes_adapters_that_are_not_partitioned_yet():
    plan = lab.plan(budget=lab.card("t4", gpus=4), zero=3, method="lora", precision="fp16")
    assert plan.figures().breakdown["optimizer"] > 0


@pytest.mark.slow
@apart
def test_dry_runs_at_different_world_sizes_leave_nothing_to_the_next():
    def run(ranks):
        with cProfile.Profile() as profile:
            trace = lab.plan(MODEL, lab.card("t4", gpus=ranks), zero=3, precision="fp16").trace()
        gc.collect()
        modules = sum(issubclass(type(thing), torch.nn.Module) for thing in gc.get_objects())
        return sorted(trace.sizes), pstats.Stats(profile).total_calls, modules

    linear = torch.nn.functional.linear
    first, wide, second, _, third = (run(ranks) for ranks in (1, 8, 1, 8, 1))
    assert first[0] == second[0] == third[0] != wide[0]
    assert third[1] <= 1.01 * second[1], (second[1], third[1])
    assert third[2] <= second[2], (second[2], third[2])
    assert torch.nn.functional.linear is linear and not torch.distributed.is_initialized()
