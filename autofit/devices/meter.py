"""Read a device's peaks from inside a training process, and hold a card to its limit.

It also runs in a user's command. torch is imported late, since the caller reads `Peak` too.
"""

import ctypes
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from autofit.process.status import status_bytes
from autofit.setup import Plain

# NVML refuses a list that is too short for all the processes of a card.
_MOST_PROCESSES = 1024


@dataclass(frozen=True, kw_only=True)
class Peak(Plain):
    """Since the reading before. None where the device has no such figure."""

    phase: str = ""
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    context_bytes: int | None = None
    retries: int = 0
    resident_bytes: int = 0
    # On a virtual card, the large host tensors, which take no RAM there.
    untouched_bytes: int = 0
    # A paged optimizer's state, which neither the allocator nor the driver counts.
    paged_bytes: int = 0


class Meter:
    """That of the CPU."""

    def synchronize(self) -> None:
        """Wait until the device has finished its work."""

    def read(self) -> Peak:
        peak = Peak(resident_bytes=status_bytes(os.getpid(), "VmHWM"))
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        return peak


@dataclass
class CardMeter(Meter):
    limit_bytes: int | None
    # What is expected outside the allocator. None where the caller adds that, and nothing is capped.
    expected_bytes: int | None
    # What others held before CUDA started, by each card's UUID.
    used_bytes: Mapping[str, int]

    def synchronize(self) -> None:
        import torch

        torch.cuda.synchronize()

    def read(self) -> Peak:
        """One process may spread a model over several cards, and the fullest counts."""
        from torch import cuda

        peak = Peak(resident_bytes=status_bytes(os.getpid(), "RssAnon"))
        if not cuda.is_initialized():
            return peak
        used = [index for index in range(cuda.device_count()) if cuda.max_memory_reserved(index)]
        fullest = max(used, key=cuda.max_memory_reserved, default=cuda.current_device())
        stats = cuda.memory_stats(fullest)
        for index in used:
            cuda.reset_peak_memory_stats(index)
        return peak.replace(
            allocated_bytes=stats.get("allocated_bytes.all.peak", 0),
            reserved_bytes=stats.get("reserved_bytes.all.peak", 0),
            retries=stats.get("num_alloc_retries", 0),
            context_bytes=self.hold(fullest),
            paged_bytes=_paged_bytes(),
        )

    def hold(self, index: int) -> int | None:
        """Cap the allocator, and return what this process holds on the card outside it."""
        from torch import cuda

        if self.expected_bytes is None:
            return None
        free_bytes, total_bytes = cuda.mem_get_info(index)
        held_bytes = _held_by_this_process(uuid := uuid_of(index))
        if held_bytes is None and uuid in self.used_bytes:
            held_bytes = total_bytes - free_bytes - self.used_bytes[uuid]
        context_bytes = self.expected_bytes
        if held_bytes is not None:
            context_bytes = max(held_bytes - cuda.memory_reserved(index), 0)
        if self.limit_bytes is not None:
            # The context grows as kernels load, so it counts at no less than is expected.
            cap(self.limit_bytes, max(context_bytes, self.expected_bytes))
        return context_bytes


class VirtualMeter(CardMeter):
    def read(self) -> Peak:
        host_peak = ctypes.CDLL(None).virtual_host_peak
        host_peak.restype = ctypes.c_size_t
        return super().read().replace(untouched_bytes=host_peak())


def _paged_bytes() -> int:
    if (functional := sys.modules.get("bitsandbytes.functional")) is None:
        return 0
    return sum(tensor.nbytes for tensor in functional.GlobalPageManager.get_instance().paged_tensors)


def cap(limit_bytes: int | None, context_bytes: int) -> None:
    """Hold the allocator of this process's card to the limit less the context."""
    from torch import cuda

    total_bytes = cuda.get_device_properties(cuda.current_device()).total_memory
    fraction = 1.0 if limit_bytes is None else (limit_bytes - context_bytes) / total_bytes
    cuda.set_per_process_memory_fraction(min(max(fraction, 1e-6), 1.0))


def bytes_under_cap() -> int | None:
    """What the allocator's cap leaves beside the live tensors. None without one, or where an old torch does not tell."""
    from torch import cuda

    if not (cuda.is_initialized() and hasattr(cuda, "get_per_process_memory_fraction")):
        return None
    if (fraction := cuda.get_per_process_memory_fraction()) == 1:
        return None
    return int(fraction * cuda.mem_get_info()[1]) - cuda.memory_allocated()


def uuid_of(index: int) -> str:
    """As NVML spells it. torch 2.4 does not tell it, and there it is the card's entry in CUDA_VISIBLE_DEVICES."""
    from torch import cuda

    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if not hasattr(card := cuda.get_device_properties(index), "uuid") or visible[0].startswith("MIG-"):
        return visible[index % len(visible)]
    return f"GPU-{card.uuid}"


class _NvmlProcess(ctypes.Structure):
    """nvmlProcessInfo_t of nvml.h. A command's environment may have no pynvml."""

    _fields_ = (("pid", ctypes.c_uint), ("used_bytes", ctypes.c_longlong), ("instances", ctypes.c_uint * 2))


def _held_by_this_process(uuid: str) -> int | None:
    """NVML's figure. It has none in a container with its own process ids, under MIG, or on Windows."""
    card, count = ctypes.c_void_p(), ctypes.c_uint(_MOST_PROCESSES)
    processes = (_NvmlProcess * _MOST_PROCESSES)()
    with suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            is_index = uuid.isdecimal()
            find = nvml.nvmlDeviceGetHandleByIndex_v2 if is_index else nvml.nvmlDeviceGetHandleByUUID
            if find(int(uuid) if is_index else uuid.encode(), ctypes.byref(card)) == 0:
                nvml.nvmlDeviceGetComputeRunningProcesses_v3(card, ctypes.byref(count), processes)
            nvml.nvmlShutdown()
    return next((one.used_bytes for one in processes if one.pid == os.getpid() and one.used_bytes > 0), None)
