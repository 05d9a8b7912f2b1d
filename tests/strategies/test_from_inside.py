"""What is changed inside a loop of the user's own leaves its losses and its weights as they were."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from virtual_card import on_card

from autofit.blocks import repeated_blocks
from autofit.registry import registry
from autofit.sizes import MIB


class Block(nn.Module):
    """It has all that a second forward pass could get wrong: statistics, a power iteration and two kinds of draws."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.norm, self.drop = nn.BatchNorm1d(8), nn.Dropout(0.3)
        self.calls = 0

    def forward(self, earlier, scale=None):
        self.calls += 1
        return self.drop(self.norm(self.layer(sum(earlier)))).relu() * scale * random.uniform(0.5, 1)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, values):
        outputs = [values]
        for block in self.blocks:
            outputs.append(block(outputs, scale=values.abs() + 1))
        return outputs[-1]


@pytest.fixture
def install(monkeypatch):
    """A strategy changes classes for good, as it may in the user's process."""
    for owner, name in ((torch.optim.Optimizer, "__init__"), (nn.Module, "__call__"), (Block, "forward")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    return lambda name, value: registry().strategies[name].install(value)


def trained(optimizer=torch.optim.AdamW):
    torch.manual_seed(0)
    random.seed(0)
    model, losses = Dense(), []
    optimizer = optimizer(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for step in range(8):
        losses.append(model(torch.randn(6, 8)).square().mean())
        losses[-1].backward()
        if step % 2:
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return model, optimizer, torch.stack(losses).detach()


@pytest.mark.parametrize(("value", "calls"), [("full", [16] * 4), ("partial", [16, 8] * 2)])
def test_checkpointing_gives_the_same_losses_weights_and_statistics(install, value, calls):
    alone, _, own_losses = trained()
    install("checkpointing", value)
    model, _, losses = trained()
    assert [block.calls for block in model.blocks] == calls
    torch.testing.assert_close((losses, model.state_dict()), (own_losses, alone.state_dict()))


def test_a_copy_of_a_checkpointed_model_has_weights_of_its_own(install):
    install("checkpointing", "full")
    model, _, _ = trained()
    twin = copy.deepcopy(model)
    twin(torch.randn(6, 8)).sum().backward()
    assert all(weight.grad is None for weight in model.parameters())
    assert all(weight.grad is not None for weight in twin.parameters())
    assert pickle.loads(pickle.dumps(model.blocks[0].norm)).num_batches_tracked == 8


def test_a_block_that_changes_its_input_is_refused_and_not_trained_wrongly(install):
    class Adding(nn.Sequential):
        def forward(self, values):
            values += super().forward(values.clone())
            return values

    install("checkpointing", "full")
    model = nn.Sequential(nn.Linear(4, 4), Adding(nn.Linear(4, 4)), Adding(nn.Linear(4, 4)))
    torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="Adding cannot be computed again"):
        model(torch.ones(2, 4))


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.RMSprop])
def test_the_optimizers_state_in_ram_gives_the_same_weights(install, optimizer):
    alone, _, own_losses = trained(optimizer)
    install("offload", "pageable")
    model, made, losses = trained(optimizer)
    assert made._optimizer_step_pre_hooks
    torch.testing.assert_close((losses, model.state_dict()), (own_losses, alone.state_dict()))


def test_autocast_multiplies_in_bf16_and_returns_fp32(install):
    install("precision", "autocast")
    model, seen = nn.Sequential(nn.Linear(4, 4)), []
    model[0].register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    assert (model(torch.ones(2, 4)).dtype, seen) == (torch.float32, [torch.bfloat16])


def test_the_blocks_of_a_stage_are_taken_and_not_the_stage_or_a_plain_layer():
    def block():
        return nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))

    stages = nn.Sequential(*(nn.Sequential(block(), block(), block()) for _ in range(2)))
    assert repeated_blocks(stages) == [part for stage in stages for part in stage]
    assert repeated_blocks(block()) == []


def test_activations_in_ram_leave_the_card_and_come_back_as_they_were():
    def passes():
        def held_and_gradient():
            torch.manual_seed(0)
            weight = nn.Parameter(torch.rand(128, 128).cuda())
            values = torch.ones(2**13, 128, device="cuda")
            before = torch.cuda.memory_allocated()
            loss = sum((values * step).sin().mul(weight[0]).sum() for step in range(8))
            held = torch.cuda.memory_allocated() - before
            loss.backward()
            # The virtual GPU computes this product, whose saved factor is large enough to move and has odd strides.
            factor, leaf = torch.rand(200, 150).cuda().t()[1:], torch.rand(149, 200).cuda().requires_grad_()
            saved = (leaf * factor).grad_fn._saved_other
            return held, saved.stride() == factor.stride() and torch.equal(saved.cpu(), factor.cpu())

        alone = held_and_gradient()
        registry().strategies["checkpointing"].install("in-ram")
        return alone, held_and_gradient()

    (own_bytes, _), (held_bytes, is_same) = on_card(passes)
    assert (own_bytes >= 32 * MIB, held_bytes < MIB, is_same) == (True, True, True)


def test_8_bit_adamw_takes_the_place_of_torchs_with_its_groups():
    def made():
        registry().strategies["optimizer"].install("adamw-8bit")
        weights = [nn.Parameter(torch.ones(4, device="cuda")) for _ in range(2)]
        groups = [{"params": weights[:1], "weight_decay": 0}, {"params": weights[1:]}]
        optimizer = torch.optim.AdamW(groups, 0.5, fused=True)
        return type(optimizer).__name__, [(one["lr"], one["weight_decay"]) for one in optimizer.param_groups]

    assert on_card(made) == ("AdamW8bit", [(0.5, 0), (0.5, 0.01)])
