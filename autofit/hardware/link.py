"""The link between the cards of one machine: named by the user, read from NVML, or assumed."""

import re
from collections.abc import Sequence
from typing import Literal

from autofit.errors import BadInput
from autofit.frozen import Frozen
from autofit.hardware.cards import Card
from autofit.hardware.nvml import SWITCH, Gpu

# One direction of sixteen lanes, by generation: the signalling rate less its encoding.
PCIE_X16_GBS = {1: 4.0, 2: 8.0, 3: 15.8, 4: 31.5, 5: 63.0, 6: 121.0}
# Without peer-to-peer access, data goes through RAM. All-reduces then ran at 3.9 GB/s over PCIe 3.0 and 12 over
# 4.0 (github.com/MehranKeivanimehr/multi-gpu-systems-lab): 0.35 and 0.54 of what is predicted with it.
NO_P2P_SHARE = 0.45

_NUMBER = r"(\d{1,6}(?:\.\d+)?)"
_RATE = re.compile(rf"(?<![\w.-])(?<!\d,)(?:{_NUMBER}\s*(?:to|-)\s*)?{_NUMBER}\s*gb/s$")
_NO_P2P = r"[\s,-]*(?:without|no)[\s-]*p2p"
_PCIE = re.compile(
    rf"pci-?e[\s-]*(?:(?:gen\s*)?([1-6])(?:\.0)?)?[\s-]*(?:x(16|8|4|2|1))?(?: with p2p|({_NO_P2P}))?"
)


class Link(Frozen):
    name: str
    # One direction at the nominal rate. If `measured`, an all-reduce's bus bandwidth, as nccl-tests gives it.
    gbs: float
    measured: bool = False
    source: Literal["named", "read", "assumed"] = "named"

    def note(self) -> str:
        link = f"{self.name} at {round(self.gbs, 1):g} GB/s"
        return {
            "named": f"The link between the cards is {link}, as --link says.",
            "read": f"The link between the cards is {link}, as read from NVML.",
            "assumed": f"The link between the cards is assumed to be {link}; name another with --link.",
        }[self.source]


def parse_link(text: str, card: Card) -> Link:
    """From `nvlink`, `pcie`, `pcie4`, `PCIe 4.0 x8 without P2P`, or any words that end in a rate in GB/s."""
    words = text.strip().lower()
    if re.search(r"Gb(/s|ps|it)", text):
        raise BadInput(f"--link {text!r} is in bits; divide it by 8, and write it like 25GB/s")
    if rate := _RATE.search(words):
        # Of a range, the middle.
        gbs = (float(rate[1] or rate[2]) + float(rate[2])) / 2
        if gbs > 0:
            return Link(name="a measured all-reduce", gbs=gbs, measured=True)
    if re.fullmatch(r"nvlink([\s-]*bridge)?|nvswitch", words):
        if card.nvlink_gbs is None:
            raise BadInput(
                f"--link {text}, but {card.name} has no NVLink; use --link pcie, or name another card with --gpu"
            )
        return Link(name="NVLink", gbs=card.nvlink_gbs)
    if pcie := _PCIE.fullmatch(words):
        return _pcie(card, int(pcie[1]) if pcie[1] else None, int(pcie[2] or 16), p2p=not pcie[3])
    raise BadInput(
        f"--link {text!r} is not a link; write nvlink, pcie, pcie3, pcie4, pcie5, "
        "or a measured all-reduce rate above zero such as 300GB/s"
    )


def assumed_link(card: Card) -> Link:
    return Link(name="NVLink" if card.on_nvlink_board else "PCIe", gbs=card.link_gbs, source="assumed")


def read_link(gpus: Sequence[Gpu]) -> Link | None:
    """The slowest link that a ring through these cards has to take. None where NVML does not tell."""
    if _joined_by_nvlink(gpus):
        ends = {SWITCH, *(gpu.uuid for gpu in gpus)}
        gbs = min(sum(end in ends for end in gpu.nvlinks) * _nvlink_gbs(gpu.capability) for gpu in gpus)
        return Link(name="NVLink", gbs=gbs, source="read")
    slots = [gpu.pcie for gpu in gpus if gpu.pcie is not None and gpu.pcie[0] in PCIE_X16_GBS]
    if len(slots) < len(gpus):
        return None
    generation, lanes = min(slots, key=lambda slot: PCIE_X16_GBS[slot[0]] * slot[1])
    p2p = not any(other.uuid in gpu.no_p2p_with for gpu in gpus for other in gpus)
    link = _pcie_link(f"PCIe {generation}.0 x{lanes}", PCIE_X16_GBS[generation] * lanes / 16, p2p)
    return link.replace(source="read")


def _pcie(card: Card, generation: int | None, lanes: int, p2p: bool) -> Link:
    """A card goes no faster in a slot that is newer or wider than itself."""
    # A card whose own figure is higher has NVLink to its CPU, and PCIe 5.0 beside that.
    own_gbs = min(card.pcie_gbs, PCIE_X16_GBS[5])
    slot_gbs = (own_gbs if generation is None else PCIE_X16_GBS[generation]) * lanes / 16
    if slot_gbs > own_gbs:
        return _pcie_link("the card's own, slower PCIe", own_gbs, p2p)
    name = "PCIe" + (f" {generation}.0" if generation else "") + (f" x{lanes}" if lanes < 16 else "")
    return _pcie_link(name, slot_gbs, p2p)


def _pcie_link(name: str, gbs: float, p2p: bool) -> Link:
    return Link(name=name, gbs=gbs) if p2p else Link(name=f"{name} without P2P", gbs=gbs * NO_P2P_SHARE)


def _joined_by_nvlink(gpus: Sequence[Gpu]) -> bool:
    """Whether each card reaches each other. Two bridged pairs do not."""
    reached = {gpus[0].uuid}
    for _ in gpus:
        ends = {end for gpu in gpus if gpu.uuid in reached for end in gpu.nvlinks}
        reached |= {gpu.uuid for gpu in gpus if gpu.uuid in ends or SWITCH in ends.intersection(gpu.nvlinks)}
    return len(reached) == len(gpus)


def _nvlink_gbs(capability: tuple[int, int]) -> float:
    """One direction of one link: a card's nominal rate over its number of links.

    As in NCCL (src/graph/topo.h) the chip tells the version of NVLink, since NVML's number for it is an enumeration
    in which 5 means 3.1.
    """
    if capability == (8, 6):
        return 14.06
    return 50 if capability >= (10, 0) else 25 if capability >= (7, 0) else 20
