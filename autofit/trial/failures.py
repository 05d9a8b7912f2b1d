"""Tell the ways in which a run can die apart. Anything not recognised is a crash, never an OOM."""

import re
import signal
from dataclasses import dataclass

from autofit.errors import AutofitError, BadInput
from autofit.inject.events import Raised
from autofit.result import Outcome

# As the libraries word it. The first that matches decides.
_RAM_IS_FULL = {
    r"DefaultCPUAllocator: (can't allocate|not enough) memory": "the system refused more RAM",
    r"std::bad_alloc|Cannot allocate memory|^MemoryError": "the system refused more RAM",
    r"DataLoader worker \(pid \d+\) is killed by signal: Killed": "the kernel killed a DataLoader's worker, as it does when RAM runs out",
}
_CARD_IS_FULL = {
    # The last is cudaMallocAsync's.
    r"CUDA out of memory|OutOfMemoryError|Allocation on device": "the allocator ran out of VRAM",
    r"CUBLAS_STATUS_ALLOC_FAILED": "cuBLAS ran out of VRAM",
    r"CUDNN_STATUS_(INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED|ALLOC_FAILED)": "cuDNN ran out of VRAM",
    r"(FIND|GET) was unable to find an engine|Unable to find a valid cuDNN algorithm": "cuDNN found no plan that fits in VRAM",
    r"(?s:NCCL.*(out of memory|Failed to CUDA (c|m)?alloc))": "NCCL ran out of VRAM",
    r"Triton Error \[CUDA\]: out of memory": "Triton ran out of VRAM",
    r"CUDA (driver )?error: out of memory|cudaErrorMemoryAllocation": "CUDA ran out of VRAM outside the allocator",
    # To word its error the allocator asks NVML for the card's processes, which MIG and Jetson refuse
    # (github.com/pytorch/pytorch/issues/112377 and 185240).
    r"NVML_SUCCESS == r INTERNAL ASSERT FAILED": "the allocator ran out of VRAM, which MIG and Jetson report as an NVML assertion",
    # Windows could not make the memory resident (github.com/microsoft/WSL/issues/41176).
    r"CUDA (driver )?error: device not ready": "the driver ran out of VRAM, which WSL reports as 'device not ready'",
    r"Error out of memory at line \d+": "bitsandbytes ran out of VRAM",
}
# What in a log or a traceback tells why a process ended, unlike a warning or a line of source code: a library's
# exception in Python or in C++, and what bitsandbytes prints before it calls exit(1). NCCL names its cause on a later line.
_FATAL = re.compile(
    r"\b(?:Runtime|OutOfMemory|Accelerator|OS)Error: (?!NCCL).*|^MemoryError\b.*|Error out of memory at line \d+.*"
    r"|\b(?:DistBackendError: |RuntimeError: NCCL).*(?:\n.*){0,4}|\bwhat\(\): .*(?:\n.*){0,4}",
    re.MULTILINE,
)
# transformers catches what goes wrong while it loads weights, logs that, and then raises this.
_SEE_THE_LOG = "issues during automatic conversion"
_DISK_IS_FULL = (
    r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing|unexpected pos \d+ vs"
)
_PINNING = r"pin_memory|_pinned|cudaHostAlloc|cudaHostRegister"


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    reason: str | None = None


def from_error(error: Raised, folder: str, log: str = "") -> Ending:
    """Raises where no other recipe would fare better."""
    text, from_library = error.text, bool({"RuntimeError", "OSError"} & set(error.classes))
    if "BadInput" in error.classes:
        raise BadInput(text)
    is_shared = re.search(r"/dev/shm|shared memory|</torch_\d", text)
    if is_shared and re.search(r"No space left|[Bb]us error|insufficient", text):
        return Ending("crashed", _SHARED_MEMORY)
    if (from_library or "SafetensorError" in error.classes) and re.search(_DISK_IS_FULL, text):
        raise AutofitError(f"the disk that holds {folder} is full; make room, or point TMPDIR to another")
    was_pinning = re.search(_PINNING, error.traceback.rpartition('\n  File "')[2])
    if from_library and was_pinning and re.search(r"CUDA.* (out of memory|invalid argument|OS call)", text):
        return Ending("host_oom", "host memory could not be pinned")
    kinds = {"MemoryError", "OutOfMemoryError"}.intersection(error.classes)
    told = [
        *kinds,
        text if from_library else "",
        _fatal_in(error.traceback),
        log if _SEE_THE_LOG in text else "",
    ]
    if ending := memory_failure("\n".join(told)):
        return ending
    line = text.strip().partition("\n")[0][:300]
    return Ending("crashed", f"{error.classes[0]}: {line}")


def memory_failure(text: str) -> Ending | None:
    """The one classifier: whether a library's words say that VRAM or RAM ran out."""
    tables: dict[Outcome, dict[str, str]] = {"host_oom": _RAM_IS_FULL, "gpu_oom": _CARD_IS_FULL}
    for outcome, wordings in tables.items():
        for pattern, reason in wordings.items():
            if re.search(pattern, text, re.MULTILINE):
                return Ending(outcome, reason)
    return None


def _fatal_in(log: str) -> str:
    return log if _SEE_THE_LOG in log else "\n".join(_FATAL.findall(log))


_SHARED_MEMORY = "shared memory ran out: /dev/shm is too small (docker run --shm-size)"


def from_exit(status: int, log: str, cgroup_killed: bool) -> Ending:
    """For a process that ended without a word."""
    # A launcher names its ranks' statuses. torchrun ends the survivors with SIGTERM itself.
    ranks = [int(code) for code in re.findall(r"exitcode\s*: (-\d+)", log) if int(code) != -signal.SIGTERM]
    # A shell gives 128 and the number of the signal that ended its command.
    number = -ranks[0] if ranks and status > 0 else status - 128 if status > 128 else -status
    if number == getattr(signal, "SIGKILL", None):
        if cgroup_killed:
            return Ending("host_oom", "the kernel killed it at its cgroup's memory limit")
        return Ending("host_oom", "it got SIGKILL, which is how the kernel ends a process when RAM runs out")
    if number == getattr(signal, "SIGBUS", None):
        return Ending("crashed", f"SIGBUS: most likely {_SHARED_MEMORY}")
    if status != 0 and (ending := memory_failure(_fatal_in(log))):
        return ending
    if number in set(signal.Signals):
        return Ending("crashed", f"it ended on {signal.Signals(number).name}")
    return Ending("crashed", f"it ended with status {status} before it had finished")
