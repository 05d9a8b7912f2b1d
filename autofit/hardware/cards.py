"""NVIDIA cards by name or by size: what a prediction needs to know about one that is not here."""

import difflib
import re
import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from autofit.errors import BadInput
from autofit.frozen import Frozen
from autofit.hardware.machine import Gpu
from autofit.sizes import GIB, MIB


class Measured(Frozen):
    """What `autofit doctor --test` found of a card. None where it could not tell."""

    # What a training process holds outside torch's allocator.
    context_bytes: int | None = None
    # Of large matrix products, and of large copies on the card and over the bus.
    half_tflops: float | None = None
    fp32_tflops: float | None = None
    tf32_tflops: float | None = None
    memory_gbs: float | None = None
    pinned_gbs: float | None = None
    pageable_gbs: float | None = None
    # cuDNN's workspace, as a share of the one that trace/convolutions.py expects.
    workspace_share: float | None = None


class Card(Frozen):
    """One model of GPU. Rates are nominal, dense peaks; cards.toml says where each figure comes from."""

    name: str
    box_gb: int
    # The total that torch reports: the box's size less ECC and the driver's share.
    memory_bytes: int
    capability: tuple[int, int]
    fp32_tflops: float
    tf32_tflops: float
    # 16-bit inputs with fp32 accumulation.
    half_tflops: float
    bandwidth_gbs: float
    # Host to card, and card to card. Each in one direction.
    pcie_gbs: float
    link_gbs: float
    # What a training process holds outside torch's allocator.
    context_bytes: int
    # None for a card that is not in the table.
    multiprocessors: int | None = None
    # One direction of NVLink, on the card's board or over an optional bridge. None where it has neither.
    nvlink_gbs: float | None = None
    # Whether it has no memory of its own, and takes the machine's RAM.
    unified_memory: bool = False
    measured: Measured = Measured()

    @property
    def workspace_share(self) -> float:
        return 1.0 if self.measured.workspace_share is None else self.measured.workspace_share

    @property
    def multiprocessor_count(self) -> int:
        """A V100's where it is not known. It only sizes the scratch memory of a few kernels."""
        return self.multiprocessors or 80

    @property
    def on_nvlink_board(self) -> bool:
        """Whether several of it are always joined by NVLink, as SXM cards are."""
        return self.link_gbs > self.pcie_gbs or self.link_gbs == self.nvlink_gbs

    @property
    def has_tensor_cores(self) -> bool:
        """From Volta on. DeepSpeed takes fp16 on an older card only when told to (cuda_accelerator.py)."""
        return self.capability >= (7, 0)

    @property
    def runs_triton(self) -> bool:
        """As torch.utils._triton.has_triton asks of a card. Triton also needs Linux."""
        return self.capability >= (7, 0)

    @property
    def has_bf16(self) -> bool:
        """In hardware. torch.cuda.is_bf16_supported says yes for older cards too, where it is emulated and slow."""
        return self.capability >= (8, 0)

    @property
    def has_tf32(self) -> bool:
        """As transformers' is_torch_tf32_available."""
        return self.capability >= (8, 0)

    @property
    def has_flash_attention(self) -> bool:
        """FlashAttention 2, and torch's own flash kernel (sdp_utils.cpp)."""
        return self.capability >= (8, 0)

    @property
    def has_cudnn_attention(self) -> bool:
        """Whether torch prefers it to its own kernels, as on an H100 and a B200 (sdp_utils.cpp)."""
        return self.capability[0] in (9, 10)

    @property
    def has_fp8(self) -> bool:
        """On an older card, transformers dequantises fp8 weights unasked (quantizer_finegrained_fp8.py)."""
        return self.capability >= (8, 9)


# Above the table's largest card, the share of the box that counts. A B200 has 178.3 of 192 GB, a B300 267.7 of 288.
USABLE_SHARE = 0.928

_RATES = ("fp32_tflops", "half_tflops", "tf32_tflops", "bandwidth_gbs", "pcie_gbs")
_OF_THE_CHIP = ("capability", "multiprocessors", "context", *_RATES)

# Words that never tell two cards apart.
_FILLER = re.compile(
    r"nvidia|geforce|tesla|quadro|[gr]tx|gpu|generation|workstation|edition|superchip|grace|hopper"
    r"|with max-q design|hbm\de?"
)
# The "10g" of an A10G is no size.
_SIZE = re.compile(r"(?<!\d)(?<!\ba)(\d{1,3})\s*g(?:i?b)?(?![a-z])")
_FORM = re.compile(r"(sxm)(?:[2-6](?!\dg))?|(pci)-?e")
# Where a space is missing, as in "a10080gb".
_MODEL_THEN_SIZE = re.compile(r"([abhpv][1238]00|h20(?=96|141)|[1-5][06][5-9]0|[2-6][05]00)(?=\d{1,3}g)")
# "RTX PRO 6000 Blackwell" is also written with only one of its two words, or with PRO last.
_PRO = re.compile(r"^(?:pro(\d{4})|(\d[05]00)(?:pro|(?=blackwell)))")


@dataclass(frozen=True)
class _Name:
    """A card's name taken apart: `A100-SXM4-80GB` is model `a100`, form `sxm`, 80 GB."""

    model: str
    form: str | None
    box_gb: int | None

    @classmethod
    def parse(cls, written: str) -> "_Name":
        text = _FILLER.sub(" ", written.lower())
        text, laptops = re.subn("laptop|mobile|notebook", " ", text)
        form = _FORM.search(text)
        text = _MODEL_THEN_SIZE.sub(r"\1 ", _FORM.sub(" ", text))
        size = _SIZE.search(text)
        model = re.sub(r"[\W_]", "", _SIZE.sub("", text, count=1))
        model = _PRO.sub(r"pro\1\2", model).replace("blackwell", "") + ("laptop" if laptops else "")
        return cls(model, form and (form[1] or form[2]), int(size[1]) if size else None)


@dataclass(frozen=True)
class _Listed:
    card: Card
    names: tuple[_Name, ...]
    # "typical" stands for its size, and is also "common".
    role: str | None
    rare: bool

    def answers_to(self, asked: _Name) -> bool:
        form = "sxm" if self.card.on_nvlink_board else "pci"
        sizes = [name.box_gb for name in self.names if name.model == asked.model]
        return bool(sizes) and asked.form in (None, form) and asked.box_gb in (None, self.card.box_gb, *sizes)


@cache
def _entries() -> tuple[_Listed, ...]:
    table = tomllib.loads(files("autofit.hardware").joinpath("cards.toml").read_text(encoding="utf-8"))
    rows: dict[str, dict[str, Any]] = {}
    for row in table["card"]:
        chip = rows[row["same_chip_as"]] if "same_chip_as" in row else {}
        rows[row["name"]] = {key: chip[key] for key in _OF_THE_CHIP if key in chip} | row
    entries = []
    for row in rows.values():
        card = _card(row, table["context_mib"][row["context"]] * MIB)
        names = tuple(_Name.parse(name) for name in [row["name"], *row.get("aliases", [])])
        entries.append(_Listed(card, names, row.get("role"), row.get("rare", False)))
    return tuple(entries)


def _card(row: dict[str, Any], context_bytes: int) -> Card:
    """A row has Card's own names. The head of cards.toml gives the rules for what it leaves out."""
    after_ecc_gb = row["box_gb"] * (15 / 16 if row.get("inline_ecc") else 1)
    by_rule = {
        "memory_bytes": row.get("memory_mib", int((0.99 * after_ecc_gb - 0.4) * 1024)) * MIB,
        "half_tflops": row["fp32_tflops"],
        "tf32_tflops": row["half_tflops"] / 2 if row["capability"] >= [8, 0] else row["fp32_tflops"],
        "link_gbs": row.get("nvlink_gbs", row["pcie_gbs"]),
        "nvlink_gbs": row.get("bridge_gbs"),
        "context_bytes": context_bytes,
    }
    return Card.model_validate(by_rule | row)


def all_cards() -> tuple[Card, ...]:
    return tuple(entry.card for entry in _entries())


def find_card(name: str, vram_bytes: int | None = None) -> Card:
    """The card that people call `name`; of several sizes, the smallest that holds `vram_bytes`."""
    entries = _named(name)
    if not entries:
        raise BadInput(_unknown(name))
    cards = [entry.card for entry in entries if not entry.rare] or [entry.card for entry in entries]
    holding = [card for card in cards if card.box_gb * GIB >= (vram_bytes or 0)]
    return min(holding or cards, key=lambda card: card.box_gb)


def typical_card(vram_bytes: int) -> Card:
    """A usual card of this size, lowered so that what fits on it fits on every common card of the size."""
    typical = [entry.card for entry in _entries() if entry.role == "typical"]
    typical.sort(key=lambda card: card.box_gb)
    card = next((card for card in typical if card.box_gb * GIB >= vram_bytes), typical[-1])
    if vram_bytes > card.box_gb * GIB:
        memory_bytes = max(int(USABLE_SHARE * vram_bytes), card.memory_bytes)
        return card.replace(box_gb=-(-vram_bytes // GIB), memory_bytes=memory_bytes)
    peers = [entry.card for entry in _entries() if entry.role and entry.card.box_gb == card.box_gb]
    if vram_bytes < card.box_gb * GIB:
        # A size between two typical ones may still be the size on some card's box.
        sized = [other for other in all_cards() if other.box_gb * GIB == vram_bytes]
        peers += [card.replace(memory_bytes=other.memory_bytes) for other in sized]
    capability = min(peer.capability for peer in peers)
    return card.replace(capability=capability, memory_bytes=min(peer.memory_bytes for peer in peers))


def card_for(gpu: Gpu) -> tuple[Card, bool]:
    """The card for a GPU in this machine, and whether its rates are its own rather than a similar card's."""
    named, nearest = _named(gpu.name), _nearest(gpu)
    box_gb = nearest.box_gb
    if not 0.85 * box_gb * GIB <= gpu.total_bytes <= box_gb * GIB:
        box_gb = -(-gpu.total_bytes // GIB)
    card = nearest.replace(
        name=gpu.name,
        box_gb=box_gb,
        capability=gpu.capability,
        memory_bytes=gpu.total_bytes,
        multiprocessors=nearest.multiprocessors if named else None,
        unified_memory=gpu.unified_memory,
    )
    return card, bool(named)


def is_model(gpu: Gpu, card: Card) -> bool:
    """Whether a GPU in this machine is what someone who names this card of the table means."""
    if not _named(gpu.name):
        return False
    return card.name in (_nearest(gpu).name, find_card(gpu.name, gpu.total_bytes).name)


def _nearest(gpu: Gpu) -> Card:
    """In capability and then in size, among the cards of its name where the table has any."""

    def distance(card: Card) -> tuple[int, int, int]:
        major, minor = (abs(card.capability[part] - gpu.capability[part]) for part in (0, 1))
        return major, minor, abs(card.memory_bytes - gpu.total_bytes)

    return min([entry.card for entry in _named(gpu.name)] or all_cards(), key=distance)


def _named(name: str) -> list[_Listed]:
    asked = _Name.parse(name)
    return [entry for entry in _entries() if entry.answers_to(asked)]


def _unknown(name: str) -> str:
    asked = _Name.parse(name).model
    models = sorted({entry.names[0].model for entry in _entries()})
    close = [asked] if asked in models else difflib.get_close_matches(asked, models)
    near = [entry.card for model in close for entry in _entries() if entry.names[0].model == model]
    listed = ", ".join(one.name if "GB" in one.name else f"{one.name} {one.box_gb}GB" for one in near[:5])
    hint = f"the nearest are {listed}. Name one of those" if near else "name one such as T4, RTX 3090 or A100"
    return f"--gpu {name!r} is not a card that autofit knows; {hint}, or for `find` and `estimate` give only its size with --vram"
