"""Training on an NVIDIA card."""

import os
import warnings

import torch

from autofit.devices.base import Device
from autofit.devices.meter import CardMeter, uuid_of
from autofit.errors import AutofitError, first_line
from autofit.hardware import torch_builds
from autofit.hardware.machine import probe
from autofit.hardware.resolve import freest
from autofit.setup import Setup


class Cuda(Device):
    name = "cuda"
    collectives = "nccl"

    def enter(self, setup: Setup) -> Setup:
        machine, meant, used_bytes = probe(), None, {}
        if "LOCAL_RANK" not in os.environ and len(machine.gpus) > 1:
            meant = freest(machine, 1, self.budget.gpu)[0].uuid
        if not torch.cuda.is_initialized():
            used_bytes = {
                gpu.uuid: gpu.total_bytes - gpu.free_bytes for gpu in machine.gpus if not gpu.unified_memory
            }
            if meant is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = meant
        # A virtual card runs no kernel, so torch needs none for it.
        if "AUTOFIT_VIRTUAL_CACHE" not in os.environ and (reason := why_unusable()):
            raise AutofitError(reason)
        index = use_card(setup)
        self.name = f"cuda:{index}"
        if meant is not None and meant.startswith("GPU-") and meant != uuid_of(index):
            advice = f"set CUDA_VISIBLE_DEVICES={meant} before Python starts"
            warnings.warn(f"CUDA was already started, and not on the freest card; {advice}", stacklevel=2)
        self.meter = CardMeter(self.cap_bytes, self.budget.context_bytes(setup) or 0, used_bytes)
        self.meter.hold(index)
        return setup


def use_card(setup: Setup) -> int:
    """Choose this rank's card and the allocator's settings. Returns the card's index."""
    if "SLURM_STEP_ID" in os.environ and "LOCAL_RANK" in os.environ and torch.cuda.device_count() == 1:
        os.environ["LOCAL_RANK"] = "0"  # srun may show each task only its own card.
    index = int(os.environ.get("LOCAL_RANK", 0))
    if settings := setup.env.get("PYTORCH_CUDA_ALLOC_CONF"):
        # The variable is read once, which may have happened already. torch 2.10 renamed the function.
        change = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
        (change or torch.cuda.memory._set_allocator_settings)(settings)
    torch.cuda.set_device(index)
    return index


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
