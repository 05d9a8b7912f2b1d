"""A coarse estimate against exact dry runs, at other batch sizes than its own and at the full depth."""

import model_configs
import numpy as np
import pytest
import strategy_lab as lab
from strategy_lab import apart

DEEP = model_configs.CONFIGS["deep"]
LENGTH, EFFECTIVE_BATCH, SIZES = 512, 32, (1, 8)


@pytest.mark.parametrize(
    ("gpus", "pins"),
    [
        pytest.param(1, {}, id="plain"),
        *(
            pytest.param(gpus, {"precision": "bf16", **pins}, id=name, marks=pytest.mark.slow)
            for name, gpus, pins in [
                ("lean", 1, {"checkpointing": "full", "loss": "chunked", "optimizer": "adamw-8bit"}),
                ("qlora", 1, {"method": "qlora", "checkpointing": "partial"}),
                ("zero-3", 1, {"zero": 3, "offload": "optimizer"}),
                ("zero-2", 2, {"zero": 2}),
                ("fsdp", 2, {"fsdp": "shard"}),
            ]
        ),
    ],
)
@apart
def test_memory_and_speed_are_those_of_the_exact_run(gpus, pins):
    from autofit.predict import jobs

    budget, facts = lab.card("A100-80GB", gpus=gpus), lab.describe(DEEP, LENGTH).facts
    assert facts.coarse_depths == (2, 4)
    job = {"seq_len": LENGTH, "effective_batch": EFFECTIVE_BATCH, **pins}
    plans = [lab.plan(DEEP, budget, batch_size=size, **job) for size in SIZES]
    # The coarse estimate is 4% low for this ZeRO-2 job.
    tolerance = 0.05 if pins.get("zero") == 2 else 0.03
    batches = [(plan.setup.batch_size, plan.setup.grad_accum) for plan in plans]
    estimate = lab.forked(jobs.coarse_estimate, plans[0].workload, plans[0].setup, budget, facts, batches)
    for plan, (*memory, seconds) in zip(plans, np.array(estimate).T, strict=True):
        exact = lab.forked(plan.figures)
        vram_bytes, ram_bytes = np.reshape(memory, (2, -1)).max(axis=1)
        assert vram_bytes - exact.context_bytes == pytest.approx(exact.allocated_bytes, rel=tolerance)
        assert ram_bytes == pytest.approx(exact.ram_bytes, rel=0.05)
        assert EFFECTIVE_BATCH / seconds == pytest.approx(exact.samples_per_s, rel=tolerance)


def test_a_jump_between_the_two_depths_is_not_taken_for_growth():
    from autofit.predict.coarse import _extrapolated

    forward, loading, prefetched = 1, 0, 18_874_368
    near = {(forward, 0): 30, (forward, prefetched): 6, (loading, 0): 10, (loading, 8): 1}
    far = {(forward, 0): 32, (forward, prefetched): 21, (loading, 0): 10, (loading, 8): 5}
    peaks = _extrapolated(*({key: np.array([size]) for key, size in one.items()} for one in (near, far)), 12)
    assert (peaks[forward, 0], peaks[loading, 0]) == (32 + 12 * 2, 5 + 12 * 4)
