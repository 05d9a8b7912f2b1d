"""The arithmetic around the CUDA calls, on a mock of them. tests/trial/test_gpu.py runs the calls themselves."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from autofit.backends import cuda
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.setup import Setup
from autofit.sizes import GIB


@pytest.fixture
def card(monkeypatch):
    calls = mock.create_autospec(torch.cuda, _name="torch.cuda")
    calls.mem_get_info.return_value = (70 * GIB, 80 * GIB)
    calls.memory_reserved.return_value = 0
    calls.memory_stats.return_value = {}
    calls.get_device_properties.return_value = SimpleNamespace(uuid="a")
    monkeypatch.setattr(cuda, "torch", SimpleNamespace(cuda=calls, version=SimpleNamespace(cuda="13.0")))
    return calls


def test_the_cap_leaves_room_for_the_context_as_it_grows(card, monkeypatch):
    budget, held = Budget(card=find_card("A100-80GB")), [1]
    monkeypatch.setattr(cuda, "_held_by_this_process", lambda uuid: held[0])
    device = cuda.Cuda(budget)
    device.enter(Setup(), 10 * GIB)
    card.set_per_process_memory_fraction.assert_called_with(
        (10 * GIB - budget.card.context_bytes) / (80 * GIB), 0
    )
    held[0] = 2 * GIB
    assert device.read().context_bytes == 2 * GIB
    card.set_per_process_memory_fraction.assert_called_with(0.1, 0)


@pytest.mark.parametrize(
    ("capability", "advice"), [((6, 1), True), ((7, 0), True), ((7, 5), False), ((12, 0), False)]
)
def test_a_card_that_is_too_old_for_this_torch_names_the_older_build(card, capability, advice):
    card.get_arch_list.return_value = ["sm_75", "sm_80", "sm_90", "sm_120", "compute_120"]
    card.get_device_capability.return_value = capability
    assert ("CUDA 12.6" in (cuda.why_unusable() or "")) == advice
