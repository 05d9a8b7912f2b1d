from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from autofit.devices import cuda
from autofit.hardware.torch_builds import PUBLISHED, Build, advice

CUDA_13, CUDA_12_6 = PUBLISHED[:2]


@pytest.mark.parametrize(
    ("arch", "runs_on", "not_on"),
    [
        ("sm_86", [(8, 6), (8, 9)], [(8, 0), (8, 7), (9, 0), (12, 0)]),
        ("sm_87", [(8, 7)], [(8, 6)]),
        ("sm_100", [(10, 0), (10, 3)], [(9, 0), (12, 0)]),
        ("sm_120", [(12, 0), (12, 1)], [(10, 0)]),
        ("compute_90", [(9, 0), (10, 0), (12, 0)], [(8, 9)]),
        ("sm_100a", [(10, 0)], [(10, 3)]),
        ("compute_90a", [(9, 0)], [(10, 0)]),
        ("sm_100f", [(10, 0), (10, 3)], [(12, 0)]),
        ("compute_100f", [(10, 3)], [(12, 0)]),
    ],
)
def test_which_code_runs_on_which_card(arch, runs_on, not_on):
    assert list(filter(Build("13.0", [arch]).has_kernels, runs_on + not_on)) == runs_on


def test_a_jetson_runs_other_cards_cubins_from_cuda_13_2():
    assert Build("13.2", ["sm_80"]).has_kernels((8, 7))


@pytest.mark.parametrize(
    ("capabilities", "driver", "words"),
    [
        ([(6, 1)], "580.65.06", "whl/cu126"),
        ([(8, 9)], "550.54", "whl/cu126"),
        ([(8, 9)], "580.65.06", "whl/cu130"),
        ([(12, 0)], "570.86.15", "whl/cu128"),
        ([(12, 0)], None, "whl/cu130"),
        ([(10, 3)], "590.44", "whl/cu130"),
        ([(7, 0)], "470.82", "update the driver to 525 or later, and use the CUDA 12.6 build"),
        ([(8, 0)], "470.82", "update the driver to 580 or later, and use the CUDA 13.0 build"),
        ([(8, 7)], "540.4.0", "JetPack"),
        ([(3, 7)], "470.82", "knows no build"),
        ([(6, 1), (12, 0)], "580.65.06", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_the_advice_suits_the_card_and_the_driver(capabilities, driver, words):
    assert words in advice(capabilities, driver)


@pytest.fixture
def why_unusable(monkeypatch):
    def ask(build, capabilities, driver, error=None):
        gpus = [
            SimpleNamespace(name=f"card {index}", capability=each) for index, each in enumerate(capabilities)
        ]
        calls = mock.create_autospec(torch.cuda, _name="torch.cuda")
        calls.init.side_effect = error
        calls.get_arch_list.return_value = build and build.archs
        calls.get_device_name.return_value = gpus[0].name
        calls.get_device_capability.return_value = gpus[0].capability
        version = SimpleNamespace(cuda=build and build.cuda)
        monkeypatch.setattr(cuda, "torch", SimpleNamespace(cuda=calls, version=version, __version__="2.14.1"))
        monkeypatch.setattr(cuda, "probe", lambda: SimpleNamespace(gpus=gpus, driver_version=driver))
        return cuda.why_unusable()

    return ask


def test_a_card_that_is_too_new_for_the_build(why_unusable):
    assert why_unusable(CUDA_12_6, [(12, 0)], "580.65.06").endswith("whl/cu130")
    assert why_unusable(CUDA_13, [(12, 0)], "580.65.06") is None
    assert why_unusable(None, [(12, 0)], "580.65.06").endswith("whl/cu130")


def test_every_visible_card_is_checked(why_unusable):
    assert "no kernels for card 1 (compute capability 6.1)" in why_unusable(
        CUDA_13, [(8, 6), (6, 1)], "580.65.06"
    )


def test_only_a_driver_that_is_too_old_gets_another_build(why_unusable):
    reason = why_unusable(CUDA_13, [(8, 9)], "550.54", RuntimeError("The NVIDIA driver is too old"))
    assert "needs driver 580 or later, and this is 550.54; install the CUDA 12.6 build" in reason
    reason = why_unusable(
        CUDA_13, [(9, 0)], "580.65.06", RuntimeError("Error 802: system not yet initialized")
    )
    assert "Error 802" in reason
    assert "pip install" not in reason
