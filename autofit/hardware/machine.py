"""What this machine has. Probing it never initialises CUDA."""

import os
import platform
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Literal

import psutil

from autofit.frozen import Frozen
from autofit.hardware.nvml import Gpu as Gpu
from autofit.hardware.nvml import read_driver

System = Literal["linux", "wsl", "windows", "macos"]

# Where /proc, /sys and /dev are looked for.
_ROOT = Path("/")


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
    driver_version: str | None = None
    # For each card that is here and is not among `gpus`, a sentence that says why.
    dropped_gpus: tuple[str, ...] = ()
    # The part of `ram_free_bytes` that the caller holds even while a trial runs: trial/caller.py.
    ram_kept_bytes: int = 0


def probe() -> Machine:
    cpu = _fields(_read(_ROOT / "proc/cpuinfo").partition("\n\n")[0], ":")
    flags = set(cpu.get("flags", cpu.get("Features", "")).split())
    total_bytes, free_bytes = _ram_bytes()
    driver = read_driver(total_bytes, free_bytes)
    return Machine(
        gpus=driver.gpus,
        driver_version=driver.version,
        dropped_gpus=driver.dropped,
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


def _fields(text: str, separator: str) -> dict[str, str]:
    pairs = (line.partition(separator) for line in text.splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


def _counters(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count in _fields(_read(path), " ").items() if count.isdecimal()}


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
        caches = ("active_file", "inactive_file")
        cache_bytes = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in caches)
        total_bytes = min(total_bytes, limit_bytes)
        free_bytes = min(free_bytes, limit_bytes - max(used_bytes - cache_bytes, 0))
    return total_bytes, max(free_bytes, 0)


def _cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cpus = _ROOT / "sys/devices/system/cpu"
        # The threads of one core have the same list of siblings.
        lists = {cpu: cpus / f"cpu{cpu}/topology/thread_siblings_list" for cpu in os.sched_getaffinity(0)}
        cores = min(cores, len({_read(path) or cpu for cpu, path in lists.items()}))
    for folder in _cgroups("cpu"):
        match _numbers(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            case [quota_us, period_us] if period_us:
                cores = min(cores, max(quota_us // period_us, 1))
    return cores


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
