"""Training on an NVIDIA card. Every CUDA and NVML call of a training process is here."""

import os
import warnings
from contextlib import suppress

import torch

from autofit.devices.base import Device, Peaks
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
        self._used_before: dict[str, int] = {}
        self._room_bytes: int | None = None

    def enter(self, setup: Setup) -> Setup:
        machine, meant = probe(), None
        if "LOCAL_RANK" not in os.environ and len(machine.gpus) > 1:
            meant = freest(machine, 1, self.budget.gpu)[0].uuid
        if not torch.cuda.is_initialized():
            self._used_before = {gpu.uuid: gpu.total_bytes - gpu.free_bytes for gpu in machine.gpus}
            if meant is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = meant
        if settings := setup.env.get("PYTORCH_CUDA_ALLOC_CONF"):
            # The variable is read once, which may have happened already.
            torch._C._accelerator_setAllocatorSettings(settings)
        torch.cuda.set_device(self.index)
        if meant is not None and meant.startswith("GPU-") and meant != self._uuid():
            advice = f"set CUDA_VISIBLE_DEVICES={meant} before Python starts"
            warnings.warn(f"CUDA was already started, and not on the freest card; {advice}", stacklevel=2)
        self._expected_bytes = self.budget.context_bytes(setup) or 0
        self._cap(self._context_bytes())
        return setup

    def available_bytes(self) -> int | None:
        return self._room_bytes and self._room_bytes - torch.cuda.memory_allocated(self.index)

    def _cap(self, context_bytes: int) -> None:
        """The fraction is of the whole card, and caps the allocator alone.

        The context comes on top and grows as kernels load, so it counts at no less than is expected.
        """
        if self.cap_bytes is not None:
            self._room_bytes = self.cap_bytes - max(context_bytes, self._expected_bytes)
            fraction = self._room_bytes / torch.cuda.mem_get_info(self.index)[1]
            torch.cuda.set_per_process_memory_fraction(min(max(fraction, 1e-6), 1.0), self.index)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.index)

    def read(self) -> Peaks:
        stats = torch.cuda.memory_stats(self.index)
        torch.cuda.reset_peak_memory_stats(self.index)
        self._cap(context_bytes := self._context_bytes())
        return Peaks(
            allocated_bytes=stats.get("allocated_bytes.all.peak", 0),
            reserved_bytes=stats.get("reserved_bytes.all.peak", 0),
            context_bytes=context_bytes,
            retries=stats.get("num_alloc_retries", 0),
        )

    def _uuid(self) -> str:
        """As NVML spells it."""
        return f"GPU-{torch.cuda.get_device_properties(self.index).uuid}"

    def _context_bytes(self) -> int:
        """What this process holds on the card outside the allocator."""
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.index)
        uuid = self._uuid()
        held_bytes = _held_by_this_process(uuid)
        if held_bytes is None and uuid in self._used_before:
            held_bytes = total_bytes - free_bytes - self._used_before[uuid]
        if held_bytes is None:
            return self._expected_bytes
        return max(held_bytes - torch.cuda.memory_reserved(self.index), 0)


def _held_by_this_process(uuid: str) -> int | None:
    """NVML's figure. It has none in a container with its own process ids, under MIG, or on Windows."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(
                pynvml.nvmlDeviceGetHandleByUUID(uuid)
            ):
                if process.pid == os.getpid() and process.usedGpuMemory:
                    return int(process.usedGpuMemory)
        finally:
            pynvml.nvmlShutdown()
    return None


def why_unusable() -> str | None:
    """Why the installed torch cannot train on the visible cards. Initialises CUDA."""
    machine = probe()
    cards, driver = {gpu.name: gpu.capability for gpu in machine.gpus}, machine.driver_version
    if torch.version.cuda is None:
        return (
            f"torch {torch.__version__} is a CPU build; {torch_builds.advice(list(cards.values()), driver)}"
        )
    try:
        torch.cuda.init()  # is_available() only counts cards, where it is told to ask NVML.
    except RuntimeError as error:
        build = torch_builds.Build(torch.version.cuda)
        return torch_builds.why_no_start(build, first_line(error), list(cards.values()), driver)
    cards[torch.cuda.get_device_name(0)] = torch.cuda.get_device_capability(0)
    build = torch_builds.Build(torch.version.cuda, torch.cuda.get_arch_list())
    return torch_builds.why_no_kernels(build, cards, driver)
