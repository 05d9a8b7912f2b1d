import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest

from autofit.hardware import machine
from autofit.sizes import GIB, MIB

V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """Writes files under a fake root, on a host with 64 GB, 50 of them free, and 8 cores."""
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    memory = SimpleNamespace(total=64 * GIB, available=50 * GIB)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    return write


def test_without_cgroups_the_host_counts(tree):
    found = machine.probe()
    assert (found.ram_total_bytes, found.ram_free_bytes, found.cores) == (64 * GIB, 50 * GIB, 8)
    assert (found.shm_bytes, found.cpu_bf16, machine.cgroup_oom_kills()) == (None, False, 0)


def test_a_version_2_parent_limits_its_child(tree):
    tree(
        {
            "proc/self/cgroup": "0::/pod/job\n",
            "proc/self/mountinfo": V2_MOUNT,
            "sys/fs/cgroup/pod/job/memory.max": "max",
            "sys/fs/cgroup/pod/job/memory.events": "oom 5\noom_kill 3\n",
            "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/memory.max": 16 * GIB,
            "sys/fs/cgroup/pod/memory.current": 10 * GIB,
            "sys/fs/cgroup/pod/memory.stat": f"shmem {GIB}\nactive_file {GIB}\ninactive_file {3 * GIB}\n",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
        }
    )
    found = machine.probe()
    assert (found.ram_total_bytes, found.ram_free_bytes, found.cores) == (16 * GIB, 10 * GIB, 2)
    assert (machine.free_ram_bytes(), machine.cgroup_oom_kills()) == (10 * GIB, 3)


def test_a_version_1_container_sees_only_its_own_cgroup(tree):
    tree(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n",
            "proc/self/mountinfo": (
                "40 36 0:36 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
                "41 36 0:37 /docker/abc /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
            ),
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 5 * GIB,
            "sys/fs/cgroup/memory/memory.stat": (
                f"inactive_file 0\nhierarchical_memory_limit {8 * GIB}\ntotal_inactive_file {2 * GIB}\n"
            ),
            "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\noom_kill 1\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        }
    )
    found = machine.probe()
    assert (found.ram_total_bytes, found.ram_free_bytes, found.cores) == (8 * GIB, 5 * GIB, 8)
    assert machine.cgroup_oom_kills() == 1


def test_two_threads_of_a_core_count_once(tree, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 8})
    siblings = {0: "0,8", 8: "0,8", 1: "1,9"}
    tree({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": s for n, s in siblings.items()})
    assert machine.probe().cores == 2


@pytest.mark.parametrize(
    ("line", "native"),
    [("flags\t: avx2 amx_bf16", True), ("Features\t: asimd bf16", True), ("flags\t: avx512f", False)],
)
def test_native_bf16(tree, line, native):
    tree({"proc/cpuinfo": f"processor\t: 0\nmodel name\t: Some CPU\n{line}\n\nprocessor\t: 1\n"})
    found = machine.probe()
    assert (found.cpu_name, found.cpu_bf16) == ("Some CPU", native)


def test_wsl_and_a_missing_compiler(tree, monkeypatch):
    tree({"proc/sys/kernel/osrelease": "5.15.153.1-microsoft-standard-WSL2"})
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setenv("CXX", "no-such-compiler -O2")
    found = machine.probe()
    assert (found.system, found.compiler) == ("wsl", False)


def refuse(*arguments):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def device(uuid, slices=None, users=(), name="Tesla T4", capability=(7, 5)):
    return SimpleNamespace(uuid=uuid, slices=slices, users=list(users), name=name, capability=capability)


@pytest.fixture
def cards(monkeypatch):
    """The cards behind a fake NVML. Only functions that pynvml really has can be replaced."""
    found = [device("GPU-aa11"), device("GPU-aa22"), device("GPU-bb33")]

    def memory(card, version=None):
        if version == pynvml.nvmlMemory_v2:
            return pynvml.c_nvmlMemory_v2_t(total=15360 * MIB, reserved=448 * MIB, free=12 * GIB)
        return pynvml.c_nvmlMemory_t(total=15360 * MIB, free=12 * GIB)

    fakes = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(found),
        "nvmlDeviceGetHandleByIndex": lambda index: found[index] or refuse(),
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetName": lambda card: card.name,
        "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
        "nvmlSystemGetDriverVersion": lambda: "580.82.07",
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetMigMode": lambda card: refuse() if card.slices is None else [1, 1],
        "nvmlDeviceGetMaxMigDeviceCount": lambda card: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda card, n: (card.slices[n:] or refuse())[0],
        "nvmlDeviceGetComputeRunningProcesses": lambda card: card.users,
        "nvmlDeviceGetGraphicsRunningProcesses": refuse,
    }
    for name in dir(pynvml):
        if name.startswith("nvmlDeviceGet"):
            monkeypatch.setattr(pynvml, name, refuse)
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return found


def uuids():
    return [gpu.uuid for gpu in machine.probe().gpus]


def test_a_card_with_other_users(cards, monkeypatch):
    def process(pid):
        if pid != 123:
            raise machine.psutil.NoSuchProcess(pid)
        return SimpleNamespace(name=lambda: "python")

    monkeypatch.setattr(machine.psutil, "Process", process)
    used = {456: None, 123: int(2.1 * GIB), os.getpid(): GIB}
    cards[0].users = [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in used.items()]
    gpu = machine.probe().gpus[0]
    assert (gpu.name, gpu.capability) == ("Tesla T4", (7, 5))
    assert (gpu.total_bytes, gpu.free_bytes) == (15636365312, 12 * GIB)
    assert gpu.other_users == ("python (pid 123, 2.1 GB)", "a process (pid 456)")


def test_an_old_driver_gives_the_whole_total(cards, monkeypatch):
    query = pynvml.nvmlDeviceGetMemoryInfo
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetMemoryInfo", lambda card, v=None: refuse() if v else query(card)
    )
    assert machine.probe().gpus[0].total_bytes == 15360 * MIB


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("2, 0", ["GPU-bb33", "GPU-aa11"]),
        ("", []),
        ("-1", []),
        ("0,7,1", ["GPU-aa11"]),
        ("1,x,0", ["GPU-aa22"]),
        ("0,0", []),
        ("GPU-b,GPU-aa2", ["GPU-bb33", "GPU-aa22"]),
        ("GPU-aa", []),
    ],
)
def test_visible_devices(cards, monkeypatch, selection, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
    assert uuids() == expected


def test_cuda_uses_one_mig_slice(cards, monkeypatch):
    cards[1].slices = [device("MIG-c1"), device("MIG-c2")]
    assert uuids() == ["MIG-c1"]
    for selection, expected in [("MIG-c2", "MIG-c2"), ("1", "MIG-c1"), ("0", "GPU-aa11")]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
        assert uuids() == [expected]


def test_a_lost_card_is_skipped_and_no_driver_means_no_gpus(cards, monkeypatch):
    cards[1] = None
    assert uuids() == ["GPU-aa11", "GPU-bb33"]
    monkeypatch.setattr(pynvml, "nvmlInit", refuse)
    assert uuids() == []


@pytest.mark.parametrize("answers", [False, True])
@pytest.mark.parametrize(("name", "capability"), [("NVIDIA GB10", (12, 1)), ("Orin (nvgpu)", (8, 7))])
def test_a_card_with_unified_memory_has_the_ram(cards, tree, monkeypatch, name, capability, answers):
    cards[:] = [device("9f16", name=name, capability=capability)]
    if not answers:
        monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", refuse)
    found = machine.probe()
    (gpu,) = found.gpus
    assert (gpu.uuid, gpu.unified_memory, gpu.total_bytes, gpu.free_bytes) == (
        "GPU-9f16",
        True,
        64 * GIB,
        50 * GIB,
    )
    assert (found.dropped_gpus, found.driver_version) == ((), "580.82.07")


def dropped():
    return " ".join(machine.probe().dropped_gpus)


def test_a_card_with_memory_of_its_own_is_never_given_the_ram(cards, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", refuse)
    assert uuids() == []
    assert "GPU 2 (Tesla T4) is not used, since NVML cannot read it (Not Supported)" in dropped()


def test_every_dropped_card_is_named_unless_it_is_hidden(cards, monkeypatch):
    assert dropped() == ""
    cards[0], cards[1].slices = None, []
    assert "GPU 0 is not used" in dropped()
    assert "GPU 1 (Tesla T4) is not used, since it is in MIG mode and has no slice" in dropped()
    cards[1].slices = [device("MIG-c1"), device("MIG-c2")]
    assert "(MIG-c2) is not used" in dropped()
    assert "(GPU-bb33) is not used" in dropped()
    for selection in ("2", "MIG-c2", "", "-1", "2,"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
        assert dropped() == ""


@pytest.mark.parametrize(("selection", "words"), [("0,7,1", "only up to '7'"), ("0,0", "names one twice")])
def test_a_mistake_in_the_visible_devices_is_named(cards, monkeypatch, selection, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
    assert words in dropped()


@pytest.mark.parametrize(
    ("code", "is_named"),
    [(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, True), (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, False)],
)
def test_a_broken_driver_is_named_and_a_missing_one_is_not(cards, monkeypatch, code, is_named):
    monkeypatch.setattr(pynvml, "nvmlInit", mock.Mock(side_effect=pynvml.NVMLError(code)))
    assert ("driver does not answer" in dropped()) == is_named


def test_the_links_between_cards(cards, monkeypatch):
    """The first two cards share a bridge of two links, and the third has one link to a switch."""
    first, second, third = cards
    ends = {first.uuid: [second, second], second.uuid: [first, first], third.uuid: [None]}
    fakes = {
        "PciInfo": lambda card: SimpleNamespace(busId=card.uuid.lower()),
        "MaxPcieLinkGeneration": lambda card: 4,
        "CurrPcieLinkWidth": lambda card: 8 if card is third else 16,
        "NvLinkState": lambda card, link: int(link < len(ends[card.uuid])) if link < 4 else refuse(),
        "NvLinkRemoteDeviceType": lambda card, link: pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH * (card is third),
        "NvLinkRemotePciInfo": lambda card, link: SimpleNamespace(busId=ends[card.uuid][link].uuid.lower()),
        "P2PStatus": lambda card, other, index: (
            pynvml.NVML_P2P_STATUS_NOT_SUPPORTED * (third in (card, other))
        ),
    }
    assert {(gpu.pcie, gpu.nvlinks, gpu.no_p2p_with) for gpu in machine.probe().gpus} == {(None, (), ())}
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", fake)
    assert [(gpu.pcie, gpu.nvlinks, gpu.no_p2p_with) for gpu in machine.probe().gpus] == [
        ((4, 16), (second.uuid, second.uuid), (third.uuid,)),
        ((4, 16), (first.uuid, first.uuid), (third.uuid,)),
        ((4, 8), ("switch",), (first.uuid, second.uuid)),
    ]


def test_probing_the_real_machine_imports_no_torch():
    code = (
        "import sys; from autofit.hardware.machine import probe; found = probe();"
        "assert 0 < found.ram_free_bytes <= found.ram_total_bytes and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
