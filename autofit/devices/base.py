"""Where a program runs. The CPU, a card, a virtual card and fake tensors all have this interface."""

from abc import ABC, abstractmethod
from typing import Any

from autofit.devices.meter import bytes_under_cap
from autofit.hardware.budget import Budget
from autofit.setup import Setup

# By name, so that the caller's process can choose one without importing torch.
DEVICES = {
    "cpu": "autofit.devices.cpu:Cpu",
    "cuda": "autofit.devices.cuda:Cuda",
    "virtual": "autofit.devices.virtual.device:Virtual",
}
# Huge pages make up for the page faults of mapping each large tensor afresh (see cpu.py). Threads that
# spin while they wait make training many times slower as soon as anything else needs a core.
CPU_ENV = {"THP_MEM_ALLOC_ENABLE": "1", "OMP_WAIT_POLICY": "PASSIVE"}
# glibc's own starting value. See cpu.py.
MMAP_THRESHOLD_BYTES = 128 * 1024
# Assumed, on the safe side: the driver's and the CUDA libraries' RAM.
CUDA_HOST_BYTES = 2**30


class Device(ABC):
    # torch's names for the device and for its collectives.
    name: str
    collectives: str
    # Whether tensors hold real numbers, so that the loss and the weights mean something.
    computes = True
    # Whether from_pretrained can run. Where it cannot, the model is built from its config.
    loads_checkpoints = True

    def __init__(self, budget: Budget, cap_bytes: int | None = None) -> None:
        """The device's own memory is held to `cap_bytes`."""
        self.budget, self.cap_bytes = budget, cap_bytes

    @abstractmethod
    def enter(self, setup: Setup) -> Setup:
        """Prepare this process for the Setup. Returns it with stand-ins for what cannot run here."""

    def available_bytes(self) -> int | None:
        """The cap less the live tensors. None where the device has no memory of its own."""
        return bytes_under_cap()

    def loaded(self, model: Any) -> None:  # noqa: B027
        """Called with the model before it gets its adapters."""

    def mark(self, phase: str, step: int, micro_step: int) -> None:  # noqa: B027
        """Called as each phase of the run begins."""

    def watch(self, model: Any, optimizer: Any) -> None:  # noqa: B027
        """Called before the first step, with the model as the training loop calls it."""
