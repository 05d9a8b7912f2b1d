"""FSDP2: real training on two CPU ranks, and its memory by dry runs."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import strategy_lab as lab
from strategy_lab import apart

from autofit.errors import BadInput
from autofit.hardware.budget import Budget
from autofit.process.launch import join_group, rank_environment

WIDE = lab.LLAMA | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6}


def on_two_ranks(function):
    folder = Path(tempfile.mkdtemp())

    def rank(number):
        os.environ.update(rank_environment(number, 2, 1, folder))
        return function()

    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(lambda number: lab.forked(rank, number), range(2))
    return first


@pytest.mark.slow
@pytest.mark.parametrize("method", ["full", "qlora"])
@apart
def test_it_trains_saves_and_resumes_as_without(method):
    from safetensors.torch import load_file

    def train(fsdp, output, resume=None):
        plan = lab.plan("causal-lm", Budget(gpus=2), effective_batch=4, method=method, fsdp=fsdp)

        def run():
            keywords = {
                "output_dir": output,
                "save_strategy": "steps",
                "save_steps": 2,
                "learning_rate": 1e-2,
            }
            trainer = plan.trainer(3, samples=4, **keywords)
            for module in trainer.model.modules():
                if hasattr(module, "p"):
                    module.p = 0.0  # Dropout.
            trainer.train(resume_from_checkpoint=resume)
            trainer.save_model()
            held = sum(
                getattr(weight, "_local_tensor", weight).numel() for weight in trainer.model.parameters()
            )
            return lab.losses(trainer), held / sum(weight.numel() for weight in trainer.model.parameters())

        return (*on_two_ranks(run), load_file(next(Path(output).glob("*.safetensors"))))

    folders = [tempfile.mkdtemp() for _ in range(3)]
    plain, _, plain_weights = train("off", folders[0])
    sharded, share, weights = train("shard", folders[1])
    resumed, _, resumed_weights = train("shard", folders[2], f"{folders[1]}/checkpoint-2")
    assert share == pytest.approx(0.5, abs=0.01)
    assert sharded == pytest.approx(plain, rel=1e-4) and plain[-1] < plain[0]
    assert resumed == pytest.approx(sharded, rel=1e-6)
    assert weights.keys() == plain_weights.keys()
    for name, weight in weights.items():
        assert (weight - plain_weights[name]).abs().mean() < 1e-3, name
        assert resumed_weights[name].allclose(weight, atol=1e-6), name


@pytest.mark.slow
@apart
def test_no_rank_holds_the_model_while_it_loads_or_saves_adapters():
    weights_bytes = 2 * lab.describe(WIDE, 16).facts.parameters
    plain, sharded, offloaded = (
        lab.plan(WIDE, lab.card("4090", gpus=8), method="lora", precision="bf16", fsdp=fsdp).figures()
        for fsdp in ("off", "shard", "offload")
    )
    assert plain.phases["load"].allocated_bytes > weights_bytes > 2 * sharded.phases["load"].allocated_bytes
    assert sharded.ram_bytes <= plain.ram_bytes + weights_bytes / 10
    assert offloaded.breakdown["weights"] < sharded.breakdown["weights"] / 10
    assert offloaded.ram_breakdown["weights"] == pytest.approx(weights_bytes, rel=0.1)


@apart
def test_qlora_is_sharded_by_fsdp_and_not_by_zero():
    with pytest.raises(BadInput, match="ZeRO-3 cannot partition 4-bit weights; --fsdp shard can"):
        lab.plan(WIDE, lab.card("4090", gpus=2), method="qlora", zero=3)


@pytest.mark.slow
@pytest.mark.parametrize("pins", [{"fsdp": "shard"}, {"zero": 3}], ids=["fsdp", "zero-3"])
@apart
def test_a_users_own_trainer_is_sharded_and_its_script_saves_the_same_weights(pins, tmp_path):
    import own_training
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    own, setup = own_training.batch(4, 1), lab.plan(budget=Budget(gpus=2), **pins).setup
    sharding = {
        name: value for name, value in setup.training.items() if name.startswith(("fsdp", "accelerator"))
    }

    def build():
        join_group("gloo", even_alone=False)
        model, rows = AutoModelForCausalLM.from_pretrained(tmp_path), own_training.rows(list, 16)
        return own_training.trainer_of(model, rows, own, tmp_path, optim="adamw_torch", adam_epsilon=0.1)

    def script(make, folder):
        trainer = make()
        trainer.train()
        if trainer.is_world_process_zero():
            trainer.model.save_pretrained(folder)
        shards = (
            getattr(one, "_local_tensor", getattr(one, "ds_tensor", one))
            for one in trainer.model.parameters()
        )
        return sum(shard.numel() for shard in shards)

    def changed():
        return own_training.with_changes(
            build, own, sharding | own_training.batch(2, 2), deepspeed=setup.deepspeed
        )

    own_training.llama().save_pretrained(tmp_path)
    whole = on_two_ranks(lambda: script(build, tmp_path / "alone"))
    assert on_two_ranks(lambda: script(changed, tmp_path / "sharded")) < 0.75 * whole
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("sharded", "alone"))
    )
