"""The memory that a run may take, and the hardware that it is for."""

from typing import Literal

from autofit.frozen import Frozen
from autofit.hardware.cards import Card
from autofit.hardware.link import Link
from autofit.hardware.nccl import nccl_bytes
from autofit.ranks import Ranks
from autofit.setup import Setup
from autofit.sizes import format_size


class Budget(Frozen):
    # Per card and per machine. None is no limit. With unified memory, VRAM counts against the RAM too.
    vram_bytes: int | None = None
    ram_bytes: int | None = None
    gpu: str | None = None
    card: Card | None = None
    gpus: int = 1
    nodes: int = 1
    # Between the cards of one machine. None is the card's usual link.
    link: Link | None = None
    headroom: float = 0.05
    # Whether the hardware is this machine's, so that trials can run.
    here: bool = False
    cores: int = 8
    cpu_bf16: bool = False
    system: str = "linux"

    @property
    def on_gpu(self) -> bool:
        return self.card is not None

    @property
    def device(self) -> Literal["cuda", "cpu"]:
        return "cuda" if self.on_gpu else "cpu"

    @property
    def unified_memory(self) -> bool:
        return self.card is not None and self.card.unified_memory

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.gpus, self.nodes)

    @property
    def world_size(self) -> int:
        return self.ranks.world_size

    @property
    def vram_limit_bytes(self) -> int | None:
        """The budget less the headroom: what a recipe must stay under to fit."""
        return None if self.vram_bytes is None else int(self.vram_bytes * (1 - self.headroom))

    @property
    def ram_limit_bytes(self) -> int | None:
        return None if self.ram_bytes is None else int(self.ram_bytes * (1 - self.headroom))

    def context_bytes(self, setup: Setup) -> int | None:
        """What a process is expected to hold on its card outside the allocator."""
        if self.card is None:
            return None
        return self.card.context_bytes + nccl_bytes(self.card, self.gpus, self.nodes, setup)

    def describe(self) -> str:
        if self.card is None:
            hardware = "CPU" if self.gpus == 1 else f"CPU, {self.gpus} processes"
        else:
            hardware = self.card.name if self.gpus == 1 else f"{self.gpus} × {self.card.name}"
        parts = [hardware if self.nodes == 1 else f"{self.nodes} machines of {hardware}"]
        sizes = {"VRAM": self.vram_bytes, "RAM": self.ram_bytes}
        if self.unified_memory:
            capped = self.vram_bytes != self.ram_bytes
            sizes = {"VRAM": self.vram_bytes if capped else None, "unified memory": self.ram_bytes}
        parts += [f"{format_size(size)} {name}" for name, size in sizes.items() if size is not None]
        return ", ".join(parts)
