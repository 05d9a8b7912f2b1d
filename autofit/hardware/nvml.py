"""This machine's NVIDIA cards, as NVML describes them. Asking it never initialises CUDA."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import psutil
import pynvml

from autofit.frozen import Frozen
from autofit.sizes import format_size

T = TypeVar("T")
# NVML's pointer to a card or a MIG slice.
Handle = object

# The GPUs that are part of a CPU's chip and take its RAM: the Jetsons from TX1 to Thor, and GB10. Most of their
# drivers have no answer about memory, and some answer with the RAM (github.com/XuehaiPan/nvitop/pull/208).
_UNIFIED_CAPABILITIES = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0), (12, 1)}
_UNIFIED_NAME = re.compile(r"\b(GB10|Jetson|Tegra|Orin|Thor|nvgpu)\b", re.IGNORECASE)
# The far end of an NVLink that reaches every card.
SWITCH = "switch"
# NVML_P2P_CAPS_INDEX_READ, which nvidia-ml-py defines as a tuple by mistake.
_P2P_READ = 0


class Gpu(Frozen):
    """A card, or a MIG slice of one, that CUDA would show to this process."""

    uuid: str
    # Its place on the PCI bus. None where CUDA may count otherwise, as with MIG or beside a card that has failed.
    index: int | None = None
    name: str
    capability: tuple[int, int]
    # What CUDA can use: the card's memory less what the driver reserves, or with unified memory the RAM.
    total_bytes: int
    free_bytes: int
    # Such as "python (pid 123, 2.1 GB)", the largest first.
    other_users: tuple[str, ...] = ()
    unified_memory: bool = False
    # The generation and the lanes of its PCIe connection.
    pcie: tuple[int, int] | None = None
    # For each active NVLink, the UUID of the card at its far end, or SWITCH.
    nvlinks: tuple[str, ...] = ()
    # The UUIDs of the cards whose memory it cannot read directly.
    no_p2p_with: tuple[str, ...] = ()
    # From trial/caller.py: whether the caller has started CUDA on it, and so will train on it; what it holds that
    # is not counted as free; the part of `free_bytes` that it holds even while a trial runs; and notes on these.
    is_callers: bool = False
    callers_bytes: int = 0
    kept_bytes: int = 0
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class NvidiaDriver:
    """All that NVML tells."""

    version: str | None = None
    gpus: tuple[Gpu, ...] = ()
    # A sentence for each card that cannot be used, unless the user has hidden it.
    dropped: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Slot:
    """One of nvidia-smi's indexes: a card, its MIG slices, or the reason why there is neither."""

    uuid: str
    gpus: tuple[Gpu, ...] = ()
    problem: str | None = None
    # NVML's handle, of a card that is used whole.
    card: Handle = None


@dataclass(frozen=True)
class Use:
    """Who holds a card's memory now."""

    free_bytes: int
    bytes_by_pid: dict[int, int]


def visible(gpus: Sequence[Gpu]) -> dict[str, str]:
    """The variables that show a process these cards alone.

    DeepSpeed's launcher and vLLM take only indexes. Windows drops an empty variable, so no card is -1.
    """
    names = [gpu.uuid if gpu.index is None else str(gpu.index) for gpu in gpus]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names) or "-1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def read_use(uuids: Sequence[str]) -> list[Use]:
    """Nothing where NVML has no answer."""
    if uuids:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            try:
                handles = map(pynvml.nvmlDeviceGetHandleByUUID, uuids)
                return [Use(_memory_bytes(handle)[1], _bytes_by_pid(handle)) for handle in handles]
            finally:
                pynvml.nvmlShutdown()
    return []


def read_driver(ram_total_bytes: int, ram_free_bytes: int) -> NvidiaDriver:
    """The RAM is what a card with unified memory has."""
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        pynvml.nvmlInit()
        try:
            version = _ask(pynvml.nvmlSystemGetDriverVersion)
            indexes = range(pynvml.nvmlDeviceGetCount())
            slots = [_slot(index, (ram_total_bytes, ram_free_bytes)) for index in indexes]
            cards = {slot.uuid: slot.card for slot in slots if slot.card is not None}
            slots = [_with_links(slot, cards) for slot in slots]
        finally:
            _ask(pynvml.nvmlShutdown)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND or _hides_all(selection):
            return NvidiaDriver()
        problem = f"No GPU is used, since the NVIDIA driver does not answer ({error}); check nvidia-smi."
        return NvidiaDriver(dropped=(problem,))
    if all(slot.card is not None for slot in slots):
        slots = [replace(slot, gpus=(slot.gpus[0].replace(index=at),)) for at, slot in enumerate(slots)]
    slots, dropped = _visible(slots, selection)
    dropped += [slot.problem for slot in slots if slot.problem]
    gpus = [gpu for slot in slots for gpu in slot.gpus]
    if first := next((gpu for gpu in gpus if gpu.uuid.startswith("MIG-")), None):
        why = "CUDA takes only the first MIG slice that it sees; choose with CUDA_VISIBLE_DEVICES"
        dropped += [f"{gpu.name} ({gpu.uuid}) is not used, since {why}." for gpu in gpus if gpu != first]
        gpus = [first]
    return NvidiaDriver(version, tuple(gpus), tuple(dropped))


def _ask(query: Callable[..., T], *arguments: object) -> T | None:
    """NVML's answer, or None where this driver or card has none."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _slot(index: int, ram_bytes: tuple[int, int]) -> _Slot:
    label, uuid = f"GPU {index}", ""
    try:
        card = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = _uuid(card)
        label += f" ({pynvml.nvmlDeviceGetName(card)})"
        capability = pynvml.nvmlDeviceGetCudaComputeCapability(card)
        gpus = tuple(_describe(handle, capability, ram_bytes) for handle in _handles(card))
        if gpus:
            return _Slot(uuid, gpus, card=card if gpus[0].uuid == uuid else None)
        why = "it is in MIG mode and has no slice; create one, or turn MIG off"
    except pynvml.NVMLError as error:
        why = f"NVML cannot read it ({error}); check nvidia-smi"
    return _Slot(uuid, problem=f"{label} is not used, since {why}.")


def _with_links(slot: _Slot, cards: dict[str, Handle]) -> _Slot:
    """`cards` are those that are used whole, by their UUID."""
    if slot.card is None or len(cards) < 2:
        return slot
    places = {uuid: _ask(pynvml.nvmlDeviceGetPciInfo, card) for uuid, card in cards.items()}
    addresses = {pci.busId: uuid for uuid, pci in places.items() if pci}
    # An idle card drops to a lower generation. Its current width is its slot's.
    generation = _ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, slot.card)
    lanes = _ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, slot.card)
    lanes = lanes or _ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, slot.card)
    pcie = (generation, lanes) if generation and lanes else None
    ends = (_far_end(slot.card, link, addresses) for link in range(pynvml.NVML_NVLINK_MAX_LINKS))
    no_p2p = tuple(uuid for uuid in cards if uuid != slot.uuid and _lacks_p2p(slot.card, cards[uuid]))
    gpu = slot.gpus[0].replace(pcie=pcie, nvlinks=tuple(filter(None, ends)), no_p2p_with=no_p2p)
    return _Slot(slot.uuid, (gpu,))


def _far_end(card: Handle, link: int, addresses: dict[str, str]) -> str | None:
    """None for an NVLink that is down, or that leads to a CPU or to a card out of sight."""
    if _ask(pynvml.nvmlDeviceGetNvLinkState, card, link) != pynvml.NVML_FEATURE_ENABLED:
        return None
    if _ask(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, card, link) == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
        return SWITCH
    # A switch that a virtual machine cannot see has no address.
    pci = _ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, card, link)
    return SWITCH if pci is None else addresses.get(pci.busId)


def _lacks_p2p(card: Handle, other: Handle) -> bool:
    status = _ask(pynvml.nvmlDeviceGetP2PStatus, card, other, _P2P_READ)
    return status not in (None, pynvml.NVML_P2P_STATUS_OK, pynvml.NVML_P2P_STATUS_UNKNOWN)


def _handles(card: Handle) -> list[Handle]:
    """The card, or its MIG slices."""
    mig_mode = _ask(pynvml.nvmlDeviceGetMigMode, card)
    if not mig_mode or mig_mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [card]
    indexes = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card))
    handles = [_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, index) for index in indexes]
    return [handle for handle in handles if handle is not None]


def _uuid(handle: Handle) -> str:
    """As CUDA_VISIBLE_DEVICES takes it. A Jetson's comes without the prefix."""
    uuid: str = pynvml.nvmlDeviceGetUUID(handle)
    return uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"


def _describe(handle: Handle, capability: tuple[int, int], ram_bytes: tuple[int, int]) -> Gpu:
    name = pynvml.nvmlDeviceGetName(handle)
    unified = tuple(capability) in _UNIFIED_CAPABILITIES or bool(_UNIFIED_NAME.search(name))
    total_bytes, free_bytes = ram_bytes if unified else _memory_bytes(handle)
    users = sorted(_bytes_by_pid(handle).items(), key=lambda user: -user[1])
    return Gpu(
        uuid=_uuid(handle),
        name=name,
        capability=capability,
        total_bytes=total_bytes,
        free_bytes=free_bytes,
        other_users=tuple(name_process(pid, used_bytes) for pid, used_bytes in users if pid != os.getpid()),
        unified_memory=unified,
    )


def _memory_bytes(handle: Handle) -> tuple[int, int]:
    """Total and free memory."""
    if memory := _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
        return memory.total - memory.reserved, memory.free
    # Older drivers have only the first version of this query.
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return memory.total, memory.free


def _bytes_by_pid(handle: Handle) -> dict[int, int]:
    queries = (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses)
    # Windows and WSL give None for a process's memory.
    return {user.pid: user.usedGpuMemory or 0 for query in queries for user in _ask(query, handle) or []}


def name_process(pid: int, used_bytes: int) -> str:
    try:
        name = "this process" if pid == os.getpid() else psutil.Process(pid).name()
    except psutil.Error:
        name = "a process"
    return f"{name} (pid {pid}, {format_size(used_bytes)})" if used_bytes else f"{name} (pid {pid})"


def _hides_all(selection: str | None) -> bool:
    return selection is not None and selection.strip() in ("", "-1")


def _visible(slots: list[_Slot], selection: str | None) -> tuple[list[_Slot], list[str]]:
    """What CUDA_VISIBLE_DEVICES selects, in its order, and what a mistake in it leaves out."""
    if selection is None or not slots:
        return slots, []
    chosen: list[_Slot] = []
    written = f"CUDA_VISIBLE_DEVICES={selection}"
    for entry in (entry.strip() for entry in selection.split(",")):
        if _hides_all(entry):
            break
        slot = _selected(slots, entry)
        if slot is None:
            mistake = f"{written} is read only up to {entry!r}, which names no single GPU here; correct it."
            return chosen, [mistake]
        if slot in chosen:
            return [], [f"No GPU is used, since {written} names one twice; correct it."]
        chosen.append(slot)
    return chosen, []


def _selected(slots: list[_Slot], entry: str) -> _Slot | None:
    if entry.isdecimal():
        return slots[int(entry)] if int(entry) < len(slots) else None
    if entry.startswith("MIG-"):
        slots = [_Slot(gpu.uuid, (gpu,)) for slot in slots for gpu in slot.gpus]
    matches = [slot for slot in slots if entry.startswith(("GPU-", "MIG-")) and slot.uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None
