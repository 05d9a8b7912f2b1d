"""The real DeepSpeed engine on a CPU, with no launcher and no compiler."""

import os
import tempfile

import pytest
import strategy_lab as lab
import torch
from strategy_lab import apart

pytestmark = pytest.mark.slow

STEPS = 2
# With a large epsilon, Adam's update follows the size of the gradient and not just its sign.
SETTINGS = {"learning_rate": 0.1, "adam_epsilon": 1.0, "lr_scheduler_type": "constant"}


def outcome(model="causal-lm", **pins):
    """What a run without dropout logs and saves, and how its engine was set up."""
    from safetensors.torch import load_file

    os.environ.update(PATH=tempfile.mkdtemp(), TORCH_EXTENSIONS_DIR=tempfile.mkdtemp())
    trainer = lab.plan(model, effective_batch=2, **pins).trainer(STEPS, **SETTINGS)
    for module in trainer.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    trainer.train()
    trainer.save_model()
    assert not os.listdir(os.environ["TORCH_EXTENSIONS_DIR"])  # noqa: PTH208
    saved = load_file(f"{trainer.args.output_dir}/{'adapter_' * ('method' in pins)}model.safetensors")
    engine = trainer.model_wrapped
    facts = {}
    if pins.get("zero"):
        zero = engine.optimizer
        facts |= {
            "stage": engine.zero_optimization_stage(),
            "splits_gradients": getattr(zero, "partition_gradients", True),
            "offloads": (
                bool(engine.zero_offload_optimizer() and engine.zero_use_cpu_optimizer()),
                bool(getattr(zero, "offload_param", False)),
            ),
            "groups": len(getattr(zero, "fp32_partitioned_groups_flat", ())),
            "dtypes": {weight.dtype for weight in trainer.model.parameters()},
        }
    return (lab.losses(trainer), saved), facts


def assert_same(run, other):
    (losses, weights), (other_losses, other_weights) = run, other
    assert losses == pytest.approx(other_losses, rel=1e-5)
    torch.testing.assert_close(
        {name: weights[name] for name in other_weights}, other_weights, rtol=1e-4, atol=1e-6
    )


@pytest.mark.parametrize("stage", [1, 2, 3])
@apart
def test_each_stage_and_offload_trains_the_same_weights_as_plain_adamw(stage):
    plain, _ = lab.forked(outcome)
    for offload in ["none", "optimizer", *["all"] * (stage == 3)]:
        run, facts = lab.forked(outcome, zero=stage, offload=offload)
        assert_same(run, plain)
        assert (facts["stage"], facts["splits_gradients"]) == (stage, stage > 1)
        assert facts["offloads"] == (offload != "none", offload == "all")


@apart
def test_stage_3_steps_in_small_sub_groups_or_in_one_for_each_group_of_weights():
    fitted, large = (lab.forked(outcome, zero=3, sub_group=size)[1] for size in ("fitted", "large"))
    assert large["groups"] == 2 < 8 <= fitted["groups"]


@pytest.mark.parametrize("stage", [2, 3])
@apart
def test_the_chunked_loss_trains_the_same_weights(stage):
    assert_same(lab.forked(outcome, zero=stage, loss="chunked", checkpointing="full")[0], outcome()[0])


@pytest.mark.parametrize(("method", "stage"), [("lora", 3), ("qlora", 2), ("prompt", 1)])
@apart
def test_adapters_train_and_are_saved_whole_in_bf16(method, stage):
    pins = {"method": method, "precision": "bf16", "checkpointing": "full"}
    (losses, saved), facts = lab.forked(outcome, zero=stage, offload="optimizer", **pins)
    (plain_losses, plain), _ = outcome(**pins)
    assert torch.bfloat16 in facts["dtypes"]
    assert losses == pytest.approx(plain_losses, rel=0.02)
    assert {name: weight.shape for name, weight in saved.items()} == {n: w.shape for n, w in plain.items()}
    assert all(weight.any() for weight in saved.values())


@apart
def test_stage_3_loads_whisper_whose_initialiser_needs_whole_weights():
    plain, partitioned = (
        lab.forked(lambda stage=stage: lab.losses(lab.plan("speech-seq2seq", zero=stage).trained()))
        for stage in (0, 3)
    )
    assert partitioned == pytest.approx(plain)


@apart
def test_stage_3_trains_a_model_that_has_no_weights():
    plan = lab.plan("sequence-classification", zero=3)
    trainer = lab.Plan(plan.workload.replace(has_weights=False), plan.setup, plan.budget).trained(
        2, learning_rate=1e-3
    )
    assert all(hasattr(weight, "ds_tensor") for weight in trainer.model.parameters())
    assert all(0 < loss < 100 for loss in lab.losses(trainer))
