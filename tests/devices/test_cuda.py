"""The CUDA device and the choice of a card, on virtual cards that they take for real ones."""

import os
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from virtual_card import on_card

from autofit.devices import cuda
from autofit.devices.meter import CardMeter
from autofit.hardware.cards import find_card
from autofit.hardware.machine import probe
from autofit.hardware.resolve import resolve
from autofit.job import make_job
from autofit.setup import Setup
from autofit.sizes import GIB, MIB


def take(size_bytes, device="cuda"):
    return torch.empty(size_bytes, dtype=torch.uint8, device=device)


def neighbour(size_bytes, index=0):
    """Another process that holds this much of a card, for as long as this one lives."""
    reading, writing = os.pipe()
    if os.fork() == 0:
        from autofit.process.children import die_with_parent

        die_with_parent()
        held = take(size_bytes, f"cuda:{index}")
        os.write(writing, b"1")
        time.sleep(60 + 0 * held.numel())
        os._exit(0)
    os.read(reading, 1)


def target(**flags):
    return resolve(make_job("m", flags), probe(), runs_trials=True)


@pytest.mark.parametrize("hides_pids", ["0", "1"])
def test_the_cap_covers_the_context_and_leaves_out_what_others_hold(hides_pids):
    def run():
        neighbour(3 * GIB)
        budget = target().budget
        device = cuda.Cuda(budget, 4 * GIB)
        device.enter(Setup())
        room_bytes = 4 * GIB - budget.card.context_bytes
        take(room_bytes - 4 * MIB)
        torch.cuda.empty_cache()
        with pytest.raises(torch.OutOfMemoryError):
            take(room_bytes + 4 * MIB)
        return device.meter.read().context_bytes, budget.card.context_bytes

    found, expected = on_card(run, AUTOFIT_VIRTUAL_HIDES_PIDS=hides_pids)
    assert found == expected


def test_nvml_tells_a_process_its_own_memory_where_nothing_else_does():
    def run():
        neighbour(3 * GIB)
        held = take(GIB)
        return CardMeter(None, 0, {}).read().context_bytes, held.numel()

    assert on_card(run)[0] == find_card("t4").context_bytes


def test_a_busy_card_lowers_the_budget_and_its_user_is_named():
    def run():
        neighbour(10 * GIB)
        return target(vram="14GB")

    found = on_card(run)
    assert 4 * GIB < found.budget.vram_bytes < 5 * GIB
    assert any("is also used by" in note for note in found.notes)
    assert any("--vram is lowered" in note for note in found.notes)


def test_training_goes_to_the_freest_card():
    def run():
        neighbour(8 * GIB, 0), neighbour(2 * GIB, 2)
        cuda.Cuda(target().budget).enter(Setup())
        held = take(5 * GIB)
        return [(gpu.total_bytes - gpu.free_bytes) // GIB for gpu in probe().gpus], held.device.index

    assert on_card(run, gpus=3) == ([5], 0)


def test_a_library_whose_kernels_fail_is_not_offered():
    def run():
        import bitsandbytes

        from autofit.devices.libraries import broken

        working = broken(["bitsandbytes"], "cuda")
        with mock.patch.object(
            bitsandbytes.functional, "quantize_4bit", side_effect=RuntimeError("no library")
        ):
            return working, broken(["bitsandbytes"], "cuda")

    working, failing = on_card(run)
    assert working == {}
    assert "cannot quantise" in failing["bitsandbytes"]


@pytest.mark.parametrize(
    ("capability", "advice"), [((6, 1), True), ((7, 0), True), ((7, 5), False), ((12, 0), False)]
)
def test_a_card_that_is_too_old_for_this_torch_names_the_older_build(monkeypatch, capability, advice):
    calls = mock.create_autospec(torch.cuda, _name="torch.cuda")
    calls.get_arch_list.return_value = ["sm_75", "sm_80", "sm_90", "sm_120", "compute_120"]
    calls.get_device_capability.return_value = capability
    monkeypatch.setattr(cuda, "torch", SimpleNamespace(cuda=calls, version=SimpleNamespace(cuda="13.0")))
    assert ("CUDA 12.6" in (cuda.why_unusable() or "")) == advice
