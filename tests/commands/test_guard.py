"""Under the guard a batch that would not fit trains all the same, and an ordinary one is left alone."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from virtual_card import on_card

from autofit.inject.guard import Guard, guard_training
from autofit.sizes import GIB, MIB


def steps(device, width, lengths):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)) for _ in range(32)]
    model = nn.Sequential(*layers, nn.LayerNorm(width)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for length in lengths:
        loss = model(torch.ones(length, width, device=device)).t()[1:].sin().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), model[0][0].weight.sum().item()


def test_a_batch_whose_activations_are_twice_the_card_trains_and_the_others_move_nothing():
    def guarded():
        guard = guard_training()
        return [guard.moved_bytes for _ in steps("cuda", 1024, [2**15, 2**15, 2**17, 2**15])]

    def alone():
        with pytest.raises(torch.OutOfMemoryError):
            list(steps("cuda", 1024, [2**17]))

    on_card(alone)
    first, second, long, last = on_card(guarded)
    assert (first, second, long > 15 * GIB, last) == (0, 0, True, long)


class Short(Guard):
    """For the CPU, where it is told that little room is left."""

    def capacity_bytes(self):
        return 24 * MIB

    def live_bytes(self):
        return sum(home().size_bytes for home in self._resident.values() if home() is not None)


def test_it_gives_the_losses_and_the_weights_of_the_run_alone():
    alone, guard = list(steps("cpu", 64, [64, 4096, 64])), Short("cpu")
    with guard.hooks():
        assert list(steps("cpu", 64, [64, 4096, 64])) == alone
    assert guard.moved_bytes > 32 * MIB


def test_a_saved_tensor_that_was_changed_is_still_an_error():
    with Short("cpu").hooks():
        result = torch.ones(4, requires_grad=True).exp()
        result.add_(1)
        with pytest.raises(RuntimeError, match="inplace"):
            result.sum().backward()


@pytest.mark.slow
def test_where_it_still_runs_out_it_says_what_held_the_memory(command, capfd, monkeypatch):
    import virtual_card

    from autofit.devices.virtual import card
    from autofit.hardware.budget import Budget
    from autofit.hardware.cards import find_card

    virtual_card.require()
    for name, value in (
        card.startup_environment() | card.card_environment(Budget(card=find_card("t4")), Path.cwd())
    ).items():
        monkeypatch.setenv(name, value)
    Path("leak.py").write_text(
        "import torch\nkept = []\nwhile True: kept.append(torch.empty(2**28, device='cuda'))"
    )
    assert command("run", "--guard", "--", sys.executable, "leak.py").status == 1
    said = " ".join(capfd.readouterr().err.split())
    assert "wanted 1.0 GB more, at" in said and "leak.py:3" in said and "14.0 GB the variable kept" in said
