"""Skipping alike layers gives the figures of running them all."""

import pytest
import strategy_lab as lab
from strategy_lab import apart

pytestmark = pytest.mark.slow

DEEP = lab.LLAMA | {"num_hidden_layers": 14, "hidden_size": 1024, "intermediate_size": 4096, "head_dim": 128}
DEEP |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 8000}
WIDE = DEEP | {"num_hidden_layers": 9, "hidden_size": 8192, "intermediate_size": 16384}
SLIDING = DEEP | {"model_type": "gemma2", "sliding_window": 64}


@pytest.mark.parametrize(
    ("model", "gpus", "pins"),
    [
        (DEEP, 1, {"precision": "bf16"}),
        (DEEP, 2, {"method": "lora", "checkpointing": "partial"}),
        (SLIDING, 1, {"checkpointing": "offload"}),
        (WIDE, 8, {"precision": "bf16", "zero": 3}),
        (DEEP, 2, {"precision": "bf16", "fsdp": "offload", "checkpointing": "full", "pin_memory": "on"}),
    ],
    ids=["autocast", "partial", "sliding", "zero-3", "fsdp"],
)
@apart
def test_the_figures_are_those_of_every_layer(model, gpus, pins):
    from autofit.builtin.base import trainable_of
    from autofit.predict.dry_run import dry_run
    from autofit.trace.replay import predict

    budget = lab.card("h100", gpus=gpus)
    plan, calls, figures = lab.plan(model, budget, seq_len=512, effective_batch=2 * gpus, **pins), [], []
    for every_layer in (False, True):
        program = trainable_of(plan.workload)
        load, count = program.load, []

        def counting(*arguments, load=load, count=count):
            loaded = load(*arguments)
            for layer in loaded.model.layers:
                layer.mlp.register_forward_pre_hook(lambda *_: count.append(1))
            return loaded

        program.load = counting
        figures.append(
            predict(dry_run(program, plan.setup, budget, every_layer=every_layer), plan.setup, budget).figures
        )
        calls.append(len(count))
    assert calls[0] < 0.75 * calls[1]
    for name in ("allocated_bytes", "reserved_bytes", "ram_bytes", "samples_per_s"):
        assert getattr(figures[0], name) == pytest.approx(getattr(figures[1], name), rel=0.005), name
