from unittest import mock

import pytest

from autofit.errors import AutofitError, BadInput
from autofit.hardware.machine import Gpu, Machine
from autofit.hardware.resolve import freest, resolve
from autofit.job import make_job
from autofit.sizes import GIB

T4_BYTES = 15636365312


def t4(uuid="GPU-a", free_bytes=T4_BYTES, **more):
    return Gpu(
        **{
            "uuid": uuid,
            "name": "Tesla T4",
            "capability": (7, 5),
            "total_bytes": T4_BYTES,
            "free_bytes": free_bytes,
            "other_users": (),
        }
        | more
    )


def target(*gpus, trials=True, **options):
    ram = {"ram_total_bytes": int(23.5 * GIB), "ram_free_bytes": 20 * GIB, "shm_bytes": None}
    machine = Machine(
        gpus=gpus, cores=2, cpu_name="cpu", cpu_bf16=False, system="linux", compiler=True, **ram
    )
    return resolve(make_job("m", options), machine, runs_trials=trials)


def test_with_no_gpu_and_no_vram_trials_run_on_the_cpu_under_what_is_free():
    budget = target().budget
    assert (budget.device, budget.here, budget.ram_bytes, budget.vram_bytes) == ("cpu", True, 20 * GIB, None)


def test_another_machine_does_not_depend_on_this_one():
    assert target(vram="11GB", ram="64GB").budget.ram_bytes == 64 * GIB
    budget = target(gpu="t4").budget
    assert (budget.here, budget.vram_bytes, budget.ram_bytes) == (False, T4_BYTES, None)


def test_the_size_on_the_box_is_lowered_with_a_note():
    found = target(t4(), trials=False, vram="16GB", ram="24GB")
    assert (found.budget.here, found.budget.vram_bytes, found.budget.ram_bytes) == (
        True,
        T4_BYTES,
        int(23.5 * GIB),
    )
    assert len(found.notes) == 2


def test_a_smaller_budget_caps_the_card_here_and_a_larger_one_is_predicted():
    assert target(t4(), vram="8GB").budget.here
    assert not target(t4(), vram="24GB").budget.here
    assert not target(t4(), gpu="3060").budget.here
    assert not target(t4(), gpus=2).budget.here
    assert not target(t4(), nodes=2).budget.here


def test_trials_take_the_freest_card_and_name_other_users():
    busy = t4("GPU-b", 4 * GIB, other_users=("python (pid 7, 10.0 GB)",))
    assert [gpu.uuid for gpu in target(busy, t4()).gpus] == ["GPU-a"]
    found = target(busy, vram="8GB")
    assert found.budget.vram_bytes == 4 * GIB
    assert "python (pid 7" in " ".join(found.notes)


def test_contradictions():
    with pytest.raises(BadInput, match="--device cpu has no VRAM"):
        target(device="cpu", vram="8GB")
    with pytest.raises(BadInput, match="more than T4 has"):
        target(gpu="t4", vram="24GB")
    with pytest.raises(AutofitError, match="no NVIDIA GPU"):
        target(device="cuda")


def test_an_export_goes_back_to_the_model_of_card_that_it_was_fitted_for():
    larger = t4("GPU-b", 70 * GIB, name="NVIDIA A100-SXM4-80GB", capability=(8, 0), total_bytes=79 * GIB)
    machine, fitted = mock.Mock(gpus=(larger, t4())), target(larger, t4(), gpu="t4").budget
    assert [freest(machine, 1, model)[0].uuid for model in (None, fitted.gpu)] == ["GPU-b", "GPU-a"]


@pytest.mark.parametrize(("size", "usable_gb"), [("96GB", 94.5), ("192GB", 178.35), ("1TB", 950.3)])
def test_a_large_size_is_not_wholly_usable(size, usable_gb):
    found = target(vram=size)
    assert found.budget.vram_bytes / GIB == pytest.approx(usable_gb, abs=0.05)
    assert "--vram is lowered" in found.notes[-1]


def test_a_share_is_of_the_card_and_the_ram_here():
    budget = target(t4(), vram="50%", ram="50%").budget
    assert (budget.here, budget.vram_bytes, budget.ram_bytes) == (True, T4_BYTES // 2, int(11.75 * GIB))
    assert target(t4(free_bytes=GIB), vram="50%").budget.vram_bytes == GIB
    assert target(t4(), vram="50%", gpus=2).budget.vram_bytes == T4_BYTES // 2


def test_a_share_for_another_machine_says_whose_ram_it_is():
    found = target(gpu="t4", vram="50%", ram="50%")
    assert (found.budget.vram_bytes, found.budget.ram_bytes) == (T4_BYTES // 2, int(11.75 * GIB))
    assert found.notes == ("--ram is a share of this machine's 23.5 GB.",)


def test_a_share_of_no_card_is_refused():
    with pytest.raises(BadInput, match="no card here to take it of; name one with --gpu"):
        target(vram="80%")
    with pytest.raises(BadInput, match="--device cpu has no VRAM"):
        target(t4(), vram="80%", device="cpu")
