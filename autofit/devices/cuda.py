"""Training on an NVIDIA card."""

import os
import warnings

import torch

from autofit.devices.base import Device
from autofit.devices.meter import CardMeter, uuid_of
from autofit.errors import first_line
from autofit.hardware import torch_builds
from autofit.hardware.budget import Budget
from autofit.hardware.machine import probe
from autofit.hardware.resolve import freest
from autofit.setup import Setup


class Cuda(Device):
    collectives = "nccl"

    def __init__(self, budget: Budget, cap_bytes: int | None = None) -> None:
        super().__init__(budget, cap_bytes)
        self.index = int(os.environ.get("LOCAL_RANK", 0))
        self.name = f"cuda:{self.index}"

    def enter(self, setup: Setup) -> Setup:
        machine, meant, used_bytes = probe(), None, {}
        if "LOCAL_RANK" not in os.environ and len(machine.gpus) > 1:
            meant = freest(machine, 1, self.budget.gpu)[0].uuid
        if not torch.cuda.is_initialized():
            used_bytes = {gpu.uuid: gpu.total_bytes - gpu.free_bytes for gpu in machine.gpus}
            if meant is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = meant
        if settings := setup.env.get("PYTORCH_CUDA_ALLOC_CONF"):
            # The variable is read once, which may have happened already.
            torch._C._accelerator_setAllocatorSettings(settings)
        torch.cuda.set_device(self.index)
        if meant is not None and meant.startswith("GPU-") and meant != uuid_of(self.index):
            advice = f"set CUDA_VISIBLE_DEVICES={meant} before Python starts"
            warnings.warn(f"CUDA was already started, and not on the freest card; {advice}", stacklevel=2)
        self.meter = CardMeter(self.cap_bytes, self.budget.context_bytes(setup) or 0, used_bytes)
        self.meter.hold(self.index)
        return setup


def why_unusable() -> str | None:
    """Why the installed torch cannot train on the visible cards. Initialises CUDA."""
    machine = probe()
    cards, driver = {gpu.name: gpu.capability for gpu in machine.gpus}, machine.driver_version
    if torch.version.cuda is None:
        advice = torch_builds.advice(list(cards.values()), driver)
        return f"torch {torch.__version__} is a CPU build; {advice}"
    try:
        torch.cuda.init()  # is_available() only counts cards, where it is told to ask NVML.
    except RuntimeError as error:
        build = torch_builds.Build(torch.version.cuda)
        return torch_builds.why_no_start(build, first_line(error), list(cards.values()), driver)
    cards[torch.cuda.get_device_name(0)] = torch.cuda.get_device_capability(0)
    build = torch_builds.Build(torch.version.cuda, torch.cuda.get_arch_list())
    return torch_builds.why_no_kernels(build, cards, driver)
