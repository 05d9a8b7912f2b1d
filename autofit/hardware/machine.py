"""What this machine has. Probing it never initialises CUDA."""

import os
import platform
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

import psutil
import pynvml

from autofit.setup import Frozen
from autofit.sizes import format_size

System = Literal["linux", "wsl", "windows", "macos"]
T = TypeVar("T")

# Where /proc, /sys and /dev are looked for.
_ROOT = Path("/")


class Gpu(Frozen):
    """A card, or a MIG slice of one, that CUDA would show to this process."""

    uuid: str
    name: str
    capability: tuple[int, int]
    # What CUDA can use: the card's memory less what the driver reserves.
    total_bytes: int
    free_bytes: int
    # Such as "python (pid 123, 2.1 GB)", the largest first.
    other_users: tuple[str, ...] = ()


class Machine(Frozen):
    """The hardware that this process may use, within its container's limits."""

    gpus: tuple[Gpu, ...]
    ram_total_bytes: int
    ram_free_bytes: int
    cores: int
    cpu_name: str
    cpu_bf16: bool
    shm_bytes: int | None
    system: System
    compiler: bool


def probe() -> Machine:
    cpu = _cpu_info()
    flags = set(cpu.get("flags", cpu.get("Features", "")).split())
    total_bytes, free_bytes = _ram_bytes()
    return Machine(
        gpus=_gpus(),
        ram_total_bytes=total_bytes,
        ram_free_bytes=free_bytes,
        cores=_cores(),
        cpu_name=cpu.get("model name") or platform.processor() or platform.machine(),
        cpu_bf16=bool(flags & {"avx512_bf16", "amx_bf16", "bf16"}),
        shm_bytes=_shm_bytes(),
        system=_system(),
        compiler=_has_compiler(),
    )


def free_ram_bytes() -> int:
    """What a new process could take before the machine swaps or a cgroup kills it."""
    return _ram_bytes()[1]


def cgroup_oom_kills() -> int:
    """How many processes of this cgroup the kernel has killed for memory. 0 where that is unknown."""
    for folder in _cgroups("memory"):
        counters = _counters(folder / "memory.events") or _counters(folder / "memory.oom_control")
        if "oom_kill" in counters:
            return counters["oom_kill"]
    return 0


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _numbers(*paths: Path) -> list[int]:
    """The counts in these files. "max" and -1, which both mean no limit, are left out."""
    return [int(word) for path in paths for word in _read(path).split() if word.isdecimal()]


def _counters(path: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in _read(path).splitlines())
    return {name: int(count) for name, _, count in pairs if count.isdecimal()}


def _cgroups(controller: str) -> list[Path]:
    """This process's cgroup and then its ancestors, since a limit on any of them applies."""
    memberships = [line.split(":", 2) for line in _read(_ROOT / "proc/self/cgroup").splitlines()]
    paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    # A controller is in its own version 1 hierarchy, or else in version 2's, whose name is empty.
    in_v1 = controller in paths
    own = paths.get(controller if in_v1 else "")
    if own is None:
        return []
    for line in reversed(_read(_ROOT / "proc/self/mountinfo").splitlines()):
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if filesystem[:1] != ["cgroup" if in_v1 else "cgroup2"]:
            continue
        if in_v1 and controller not in filesystem[-1].split(","):
            continue
        # A container mounts only its own part of the hierarchy.
        inside = own.relative_to(mount[3]) if own.is_relative_to(mount[3]) else PurePosixPath()
        return [_ROOT / mount[4].lstrip("/") / level for level in (inside, *inside.parents)]
    return []


def _ram_bytes() -> tuple[int, int]:
    """Total and free RAM."""
    memory = psutil.virtual_memory()
    total_bytes, free_bytes = memory.total, memory.available
    for folder in _cgroups("memory"):
        stat = _counters(folder / "memory.stat")
        # Above memory.high the kernel slows a process to a crawl, so it is a limit too.
        limits = _numbers(folder / "memory.max", folder / "memory.high", folder / "memory.limit_in_bytes")
        # Version 1 also tells the limit of ancestors that a container cannot see.
        limit_bytes = min(stat.get("hierarchical_memory_limit", memory.total), memory.total, *limits)
        if limit_bytes == memory.total:
            continue
        used_bytes = sum(_numbers(folder / "memory.current", folder / "memory.usage_in_bytes"))
        # These two leave out shared memory and tmpfs, which cannot be reclaimed.
        cache_bytes = sum(
            stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file")
        )
        total_bytes = min(total_bytes, limit_bytes)
        free_bytes = min(free_bytes, limit_bytes - max(used_bytes - cache_bytes, 0))
    return total_bytes, max(free_bytes, 0)


def _cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cpus = _ROOT / "sys/devices/system/cpu"
        # The threads of one core have the same list of siblings.
        allowed = {
            _read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)
        }
        cores = min(cores, len(allowed))
    for folder in _cgroups("cpu"):
        match _numbers(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            case [quota_us, period_us] if period_us:
                cores = min(cores, max(quota_us // period_us, 1))
    return cores


def _cpu_info() -> dict[str, str]:
    first_cpu = _read(_ROOT / "proc/cpuinfo").partition("\n\n")[0]
    pairs = (line.partition(":") for line in first_cpu.splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


def _shm_bytes() -> int | None:
    try:
        return shutil.disk_usage(_ROOT / "dev/shm").total
    except OSError:
        return None


def _system() -> System:
    systems: dict[str, System] = {"win32": "windows", "darwin": "macos"}
    on_wsl = "microsoft" in _read(_ROOT / "proc/sys/kernel/osrelease").lower()
    return systems.get(sys.platform, "wsl" if on_wsl else "linux")


def _has_compiler() -> bool:
    names = ["c++", "g++", "clang++", "cl"]
    with suppress(ValueError):
        # torch's extension builder runs CXX, where that is set, and no other.
        names = shlex.split(os.environ.get("CXX", ""), posix=os.name == "posix")[:1] or names
    return any(shutil.which(name) for name in names)


def _gpus() -> tuple[Gpu, ...]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return ()
    try:
        count = _ask(pynvml.nvmlDeviceGetCount) or 0
        cards = [_ask(_devices_of_card, index) or [] for index in range(count)]
    finally:
        _ask(pynvml.nvmlShutdown)
    visible = list(_visible(cards, os.environ.get("CUDA_VISIBLE_DEVICES")))
    # Once CUDA sees a MIG slice, it uses that slice alone.
    return tuple([gpu for gpu in visible if gpu.uuid.startswith("MIG-")][:1] or visible)


def _ask(query: Callable[..., T], *arguments: Any) -> T | None:
    """NVML's answer, or None where this driver or card has none."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _devices_of_card(index: int) -> list[tuple[str, Gpu]]:
    """The card, or its MIG slices, each with the card's UUID."""
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    handles = [card]
    mig_mode = _ask(pynvml.nvmlDeviceGetMigMode, card)
    if mig_mode and mig_mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card))
        handles = [_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot) for slot in slots]
    uuid = pynvml.nvmlDeviceGetUUID(card)
    capability = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    return [(uuid, _describe(handle, capability)) for handle in handles if handle is not None]


def _describe(handle: Any, capability: tuple[int, int]) -> Gpu:
    total_bytes, free_bytes = _gpu_memory_bytes(handle)
    return Gpu(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        capability=capability,
        total_bytes=total_bytes,
        free_bytes=free_bytes,
        other_users=_other_users(handle),
    )


def _gpu_memory_bytes(handle: Any) -> tuple[int, int]:
    """Total and free memory."""
    if memory := _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
        return memory.total - memory.reserved, memory.free
    # Older drivers have only the first version of this query.
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return memory.total, memory.free


def _other_users(handle: Any) -> tuple[str, ...]:
    queries = (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses)
    # Windows and WSL give None for a process's memory.
    used = {user.pid: user.usedGpuMemory or 0 for query in queries for user in _ask(query, handle) or []}
    used.pop(os.getpid(), None)
    return tuple(_user(pid, used[pid]) for pid in sorted(used, key=lambda pid: -used[pid]))


def _user(pid: int, used_bytes: int) -> str:
    try:
        name = psutil.Process(pid).name()
    except psutil.Error:
        name = "a process"
    return f"{name} (pid {pid}, {format_size(used_bytes)})" if used_bytes else f"{name} (pid {pid})"


def _visible(cards: list[list[tuple[str, Gpu]]], selection: str | None) -> Iterator[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES selects, in its order. An invalid entry ends the list."""
    if selection is None:
        yield from (gpu for devices in cards for _, gpu in devices)
        return
    chosen: list[Gpu] = []
    for entry in selection.split(","):
        gpu = _selected(cards, entry.strip())
        if gpu is None:
            break
        if gpu in chosen:
            # CUDA shows no device at all when one is named twice.
            return
        chosen.append(gpu)
    yield from chosen


def _selected(cards: list[list[tuple[str, Gpu]]], entry: str) -> Gpu | None:
    matches: list[Gpu] = []
    if entry.isdecimal() and int(entry) < len(cards):
        matches = [gpu for _, gpu in cards[int(entry)][:1]]
    elif entry.startswith("GPU-"):
        matches = [gpu for devices in cards for uuid, gpu in devices[:1] if uuid.startswith(entry)]
    elif entry.startswith("MIG-"):
        matches = [gpu for devices in cards for _, gpu in devices if gpu.uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None
