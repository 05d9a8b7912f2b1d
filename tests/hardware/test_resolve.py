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


def target(*gpus, trials=True, dropped=(), **options):
    ram = {"ram_total_bytes": int(23.5 * GIB), "ram_free_bytes": 20 * GIB, "shm_bytes": None}
    machine = Machine(
        gpus=gpus,
        cores=2,
        cpu_name="cpu",
        cpu_bf16=False,
        system="linux",
        compiler=True,
        dropped_gpus=dropped,
        **ram,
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


def test_a_dropped_card_is_named_wherever_a_card_was_wanted():
    dropped = ("GPU 0 is not used.",)
    assert target(dropped=dropped).notes == target(t4(), dropped=dropped).notes == dropped
    assert target(dropped=dropped, gpu="t4").notes == dropped
    assert target(dropped=dropped, device="cpu").notes == ()
    with pytest.raises(AutofitError, match="GPU 0 is not used"):
        target(dropped=dropped, device="cuda")


def test_unified_memory_here_is_one_budget_of_what_is_free():
    orin = t4(
        name="Orin (nvgpu)",
        capability=(8, 7),
        total_bytes=int(23.5 * GIB),
        free_bytes=20 * GIB,
        unified_memory=True,
    )
    found = target(orin)
    assert (found.budget.here, found.budget.describe()) == (True, "Orin (nvgpu), 20.0 GB unified memory")
    assert "VRAM and RAM must fit together" in found.notes[-1]
    assert target(orin, ram="8GB").budget.vram_bytes == 8 * GIB


@pytest.mark.parametrize(
    ("options", "vram_gb", "ram_gb"),
    [
        ({}, 113, 113),
        ({"vram": "128GB", "ram": "1TB"}, 113, 113),
        ({"ram": "64GB"}, 64, 64),
        ({"ram": "50%"}, 56.5, 56.5),
        ({"vram": "64GB"}, 64, 113),
        ({"nodes": 2}, 113, 113),
    ],
)
def test_a_named_gb10_has_one_budget(options, vram_gb, ram_gb):
    budget = target(gpu="GB10", **options).budget
    assert (budget.unified_memory, budget.vram_bytes, budget.ram_bytes) == (True, vram_gb * GIB, ram_gb * GIB)


def test_a_machine_has_one_gb10():
    with pytest.raises(BadInput, match="use --nodes 2"):
        target(gpu="GB10", gpus=2)


def test_the_notes_say_where_the_link_comes_from():
    pair = [t4(uuid, pcie=(3, 8)) for uuid in ("GPU-a", "GPU-b")]
    for found, gbs, words in [
        (target(*pair, gpus=2), 7.9, "is PCIe 3.0 x8 at 7.9 GB/s, as read from NVML"),
        (target(*pair, gpus=2, link="5GB/s"), 5, "a measured all-reduce at 5 GB/s, as --link says"),
        (target(t4(), t4("GPU-b"), gpus=2), 15.8, "assumed to be PCIe at 15.8 GB/s"),
        (target(gpu="h100", gpus=8), 450, "assumed to be NVLink at 450 GB/s; name another with --link"),
    ]:
        assert found.budget.link.gbs == gbs
        assert words in found.notes[-1]
    assert "network" in target(gpu="h100", nodes=2).notes[-1]


def test_a_link_needs_several_cards():
    assert target(t4()).budget.link is None
    assert "no effect" in target(gpu="t4", link="pcie").notes[-1]
    with pytest.raises(BadInput, match="is not a link"):
        target(gpu="t4", link="fast")
    with pytest.raises(BadInput, match="this run is on the CPU"):
        target(gpus=2, link="pcie")
