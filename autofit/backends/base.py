"""What differs between a GPU and a CPU, behind one interface."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import import_module

from autofit.hardware.budget import Budget
from autofit.setup import Setup

# By name, so that the caller's process can choose one without importing torch.
DEVICE_CLASSES = {"cuda": "autofit.backends.cuda:Cuda", "cpu": "autofit.backends.cpu:Cpu"}
# Huge pages make up for the page faults of mapping each large tensor afresh (see cpu.py). Threads that
# spin while they wait make training many times slower as soon as anything else needs a core.
CPU_ENV = {"THP_MEM_ALLOC_ENABLE": "1", "OMP_WAIT_POLICY": "PASSIVE"}
# glibc's own starting value. See cpu.py.
MMAP_THRESHOLD_BYTES = 128 * 1024


@dataclass(frozen=True)
class Reading:
    """A device's peaks since the last reading. None where it has no such figure."""

    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    context_bytes: int | None = None
    retries: int = 0


class Device(ABC):
    # torch's name for it, and for its collectives.
    name: str
    backend: str

    def __init__(self, budget: Budget) -> None:
        self.budget = budget

    @abstractmethod
    def enter(self, setup: Setup, cap_bytes: int | None) -> None:
        """Set up the allocator, and hold the device's own memory to the cap."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def read(self) -> Reading: ...


def open_device(budget: Budget, class_path: str | None = None) -> Device:
    module, _, name = (class_path or DEVICE_CLASSES[budget.device]).partition(":")
    device: Device = getattr(import_module(module), name)(budget)
    return device
