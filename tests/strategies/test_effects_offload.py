"""Offload computes what training without it does, and takes no more memory than it needs."""

import copy
import random

import pytest
import strategy_lab as lab
from strategy_lab import apart

from autofit.errors import BadInput

WIDE = lab.LLAMA | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "head_dim": 256}


def odd_weights(seed):
    """A scalar, a vector, a transposed matrix, a kernel with channels last, and one that never gets a gradient."""
    import torch

    torch.manual_seed(seed)
    kernel = torch.randn(6, 5, 3, 3).contiguous(memory_format=torch.channels_last)
    tensors = torch.randn(()), torch.randn(100), torch.randn(7, 30).T, kernel, torch.randn(3)
    return [torch.nn.Parameter(tensor) for tensor in tensors]


def take_steps(optimizer, weights, seeds):
    import torch

    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for seed in seeds:
        optimizer.zero_grad()
        for micro_step in range(2):
            scale = float("inf") if seed % 7 == 0 else random.Random(seed + micro_step).uniform(0.5, 2)
            scaler.scale(sum((weight * scale - 1).square().sum() for weight in weights[:-1])).backward()
        if seed % 2:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"fused": True}),
        ("AdamW", {"amsgrad": True}),
        ("Adam", {"foreach": True}),
        ("SGD", {"momentum": 0.9}),
    ],
)
@apart
def test_pieces_give_the_optimizers_own_weights_through_overflows_and_a_resume(name, options):
    import torch
    from autofit.strategies import state_in_ram

    state_in_ram.PIECE_WEIGHTS = 40

    def made(weights, offloads):
        groups = [{"params": weights[:2], "lr": 0.02}, {"params": weights[2:], "weight_decay": 0.1}]
        optimizer = getattr(torch.optim, name)(groups, lr=0.01, **options)
        return (offloads and state_in_ram.StateInRam(optimizer, pins=False), optimizer)[1]

    def trained(before, after):
        take_steps(first := made(weights := odd_weights(0), before), weights, range(20))
        (second := made(weights, after)).load_state_dict(copy.deepcopy(first.state_dict()))
        take_steps(second, weights, range(20, 25))
        return weights

    plain = trained(False, False)
    assert not torch.equal(plain[1], odd_weights(0)[1])
    for offloads in ((True, True), (True, False), (False, True)):
        torch.testing.assert_close(trained(*offloads), plain, rtol=1e-6, atol=1e-6)


@apart
def test_a_closure_runs_once_and_an_optimizer_that_looks_across_weights_is_refused():
    import torch
    from autofit.strategies.state_in_ram import StateInRam

    weight, calls = torch.nn.Parameter(torch.ones(4)), []
    StateInRam(optimizer := torch.optim.SGD([weight], lr=0.5), pins=False)
    assert optimizer.step(lambda: (calls.append(1), weight.sum().backward(), 7)[2]) == 7
    assert (calls, weight.tolist()) == ([1], [0.5] * 4)
    with pytest.raises(BadInput, match="LBFGS"):
        StateInRam(torch.optim.LBFGS([weight]), pins=False)


def weights_after(plan, folder, resumes=False, disturbs=False):
    import torch
    from transformers import TrainerCallback

    class Unused(TrainerCallback):
        """A weight that only some micro-batches reach, as an expert's."""

        passes = 0

        def on_train_begin(self, args, state, *_, model, **__):
            self.passes = state.global_step * args.gradient_accumulation_steps
            layer = model.transformer.h[0].mlp
            self.forward, layer.forward = layer.forward, self.sometimes

        def sometimes(self, hidden):
            self.passes += 1
            return self.forward(hidden) if self.passes % 5 < 2 else hidden * 0

    keywords = {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 10, "learning_rate": 1e-3}
    trainer = plan.trainer(20, callbacks=[Unused()] if disturbs else [], **keywords)
    trainer.train(str(folder / "checkpoint-10") if resumes else None)
    return torch.cat([weight.detach().float().flatten() for weight in trainer.model.parameters()]).tolist()


@pytest.mark.slow
def test_a_trainer_gets_adamws_weights_after_20_steps_and_after_a_resume(tmp_path):
    @apart
    def check():
        plain, offloaded = (
            lab.plan("causal-lm", batch_size=2, effective_batch=6, offload=one)
            for one in ("none", "optimizer")
        )
        assert offloaded.setup.deepspeed is None
        wanted = pytest.approx(lab.forked(weights_after, plain, tmp_path / "plain"), abs=1e-6)
        assert lab.forked(weights_after, offloaded, tmp_path / "offloaded") == wanted
        assert lab.forked(weights_after, offloaded, tmp_path / "offloaded", resumes=True) == wanted

    check()


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "precision"), [(2, "fp32"), (2, "bf16"), (1, "bf16"), (3, "bf16")])
@apart
def test_lean_zero_computes_what_deepspeed_does(stage, precision, tmp_path):
    from dataclasses import replace

    from safetensors.torch import load_file

    lean = lab.plan(
        "causal-lm", batch_size=1, effective_batch=3, zero=stage, offload="optimizer", precision=precision
    )
    stock = replace(lean, setup=lean.setup.replace(hooks={}))
    assert lean.setup.hooks == {"offload": "lean-zero"}
    saved = []
    for plan, name, resumes in ((stock, "stock", False), (lean, "lean", False), (lean, "lean", True)):
        lab.forked(weights_after, plan, tmp_path / name, resumes, disturbs=stage < 3)
        saved.append(load_file(tmp_path / name / "checkpoint-20/model.safetensors"))
    for other in saved[1:]:
        assert other.keys() == saved[0].keys() and all(other[name].equal(saved[0][name]) for name in other)


@pytest.mark.parametrize(
    ("zero", "precision", "bytes_a_weight"), [(0, "bf16", 8), (2, "bf16", 16), (2, "fp32", 16)]
)
@apart
def test_ram_holds_only_what_the_step_needs_and_the_card_holds_the_weights_once(
    zero, precision, bytes_a_weight
):
    pins = {
        "zero": zero,
        "offload": "optimizer",
        "precision": precision,
        "batch_size": 1,
        "effective_batch": 4,
    }
    figures, count = (
        lab.plan(WIDE, lab.card("a100"), **pins).figures(),
        lab.describe(WIDE, 16).facts.parameters,
    )
    tensors = {
        name: usage.ram_bytes - figures.ram_breakdown["libraries"] for name, usage in figures.phases.items()
    }
    assert tensors["training"] == pytest.approx(bytes_a_weight * count, rel=0.01)
    assert max(tensors.values()) < 1.01 * count * (16 if zero else 12)
    width = 2 if zero and precision == "bf16" else 4
    assert figures.phases["load"].allocated_bytes < 1.1 * width * count


@apart
def test_a_step_under_zero_offload_is_timed_by_its_steady_micro_steps():
    from autofit.trace.timing import Hardware, step_seconds

    plan = lab.plan(WIDE, lab.card("a100"), zero=2, offload="optimizer", batch_size=1, effective_batch=8)
    trace, hardware = plan.trace(), Hardware.of(plan.budget, plan.setup)
    there_and_back = 2 * 4 * lab.describe(WIDE, 16).facts.parameters / hardware.transfer_bytes_per_s["copy"]
    assert step_seconds(trace, hardware, 9) - step_seconds(trace, hardware, 8) > there_and_back
