"""Step time from a trace's operations and the hardware's peak rates."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autofit.hardware.budget import Budget
from autofit.hardware.cards import Card, Measured
from autofit.setup import Setup
from autofit.trace.base import Trace, Work, steady_and_rest

Floats = NDArray[np.float64]
_ATTENTION = ("flash", "attention")


@dataclass(frozen=True)
class Efficiency:
    """The share of its peak that a class of kernels reaches, and what each call costs besides."""

    half_matmul: float
    fp32_matmul: float
    # The most 16-bit arithmetic that each byte of bandwidth feeds. It holds back cards like the T4 and L4.
    flops_per_byte: float
    # The two 16-bit attention kernels, as shares of what a 16-bit product reaches.
    flash: float
    attention: float
    fp32_attention: float
    memory: float
    # The least time that a kernel takes on the device, and the time that the host takes to issue one.
    kernel_s: float
    launch_s: float


@dataclass(frozen=True)
class Cudnn:
    """What the kernels of convolutional nets reach, on any card. Planar is torch's default layout, NCHW."""

    # As a share of what a matrix product reaches.
    convolution: float
    # As shares of what other kernels get of the memory's rate.
    reorder: float
    depthwise: float
    planar_depthwise: float
    grouped: float
    planar_grouped: float
    norm: float
    planar_norm: float
    # A planar batch norm gives each channel to one block of threads, so a larger card does not get through more.
    planar_norm_numbers_per_s: float
    # As a share of the fp32 peak. No tensor core can take them.
    depthwise_flops: float


# benchmarks/fit_timing.py fits these too.
CUDNN = Cudnn(1.2, 1.39, 0.612, 0.562, 0.0685, 0.169, 1.31, 1.42, 6.3e11, 0.209)
# By GPU generation. benchmarks/fit_timing.py fits them to published runs; docs/accuracy.md has the fit.
EFFICIENCY = {
    "volta": Efficiency(0.665, 0.8, 120, 0.5, 0.3, 0.4, 0.692, 6.85e-6, 16.4e-6),
    "turing": Efficiency(0.949, 0.635, 76.3, 0.5, 0.325, 0.261, 0.66, 10.1e-6, 15e-6),
    "ampere": Efficiency(0.803, 0.737, 200, 0.724, 0.35, 0.4, 0.665, 6.79e-6, 12.5e-6),
    "ada": Efficiency(0.779, 0.56, 400, 0.747, 0.35, 0.4, 0.795, 7.78e-6, 15.8e-6),
    "hopper": Efficiency(0.695, 0.7, 300, 0.52, 0.3, 0.4, 0.73, 5.7e-6, 15e-6),
}
# A CPU's figures only have to order the first trials, which then correct them.
CPU_EFFICIENCY = Efficiency(1, 1, math.inf, 0.6, 0.6, 0.6, 1, 15e-6, 0)
CPU_CORE_FLOPS = 60e9
CPU_CORE_BYTES_PER_S = 4e9
# Assumed: the host of a GPU, an NVMe drive, a 100 Gbit/s network, and what a transfer gets of its link.
HOST_BYTES_PER_S = 25e9
NVME_BYTES_PER_S = 2e9
NETWORK_BYTES_PER_S = 12.5e9
PINNED_SHARE, PAGEABLE_SHARE, COLLECTIVE_SHARE = 0.75, 0.35, 0.7
# Assumed: what one large copy on the card gets of its memory's nominal rate.
COPY_SHARE = 0.85
COLLECTIVE_LATENCY_S = 30e-6
# Assumed: releasing the allocator's cache waits for the card, and the memory has to be mapped again.
RETRY_S = 0.05


def generation(capability: tuple[int, int]) -> str:
    """Blackwell is timed as its nearest kin: the data centres' as Hopper, and the others as Ada."""
    if capability == (8, 9) or capability >= (11, 0):
        return "ada"
    firsts = {"hopper": (9, 0), "ampere": (8, 0), "turing": (7, 5)}
    return next((name for name, first in firsts.items() if capability >= first), "volta")


def is_fitted(card: Card) -> bool:
    """Whether any of the published runs was on its generation."""
    return (7, 0) <= card.capability < (10, 0)


def expected_rates(card: Card) -> Measured:
    """What `autofit doctor --test` should find, going by the table of cards."""
    card, efficiency = _as_rates(card.replace(measured=Measured()), EFFICIENCY[generation(card.capability)])
    half_tflops = min(
        card.half_tflops * efficiency.half_matmul, card.bandwidth_gbs * efficiency.flops_per_byte / 1e3
    )
    return Measured(
        half_tflops=half_tflops,
        fp32_tflops=card.fp32_tflops * efficiency.fp32_matmul,
        tf32_tflops=half_tflops * card.tf32_tflops / card.half_tflops if card.has_tf32 else None,
        memory_gbs=card.bandwidth_gbs * COPY_SHARE,
        pinned_gbs=card.pcie_gbs * PINNED_SHARE,
        pageable_gbs=card.pcie_gbs * PAGEABLE_SHARE,
    )


def _as_rates(card: Card, efficiency: Efficiency) -> tuple[Card, Efficiency]:
    """The card with the peak rates that, at this efficiency, give what was measured of it."""
    # Without tensor cores, 16-bit products run on the fp32 units.
    scale = 1 if card.has_tensor_cores else efficiency.fp32_matmul / efficiency.half_matmul
    card, measured = card.replace(half_tflops=card.half_tflops * scale), card.measured
    shares = {
        "half_tflops": efficiency.half_matmul,
        "tf32_tflops": efficiency.half_matmul,
        "fp32_tflops": efficiency.fp32_matmul,
    }
    peaks = {name: rate / share for name, share in shares.items() if (rate := getattr(measured, name))}
    if measured.memory_gbs:
        peaks["bandwidth_gbs"] = measured.memory_gbs / COPY_SHARE
    return card.replace(**peaks), replace(
        efficiency, flops_per_byte=math.inf
    ) if measured.half_tflops else efficiency


@dataclass(frozen=True)
class Hardware:
    efficiency: Efficiency
    half_flops: float
    fp32_flops: float
    # By the kernels that use it.
    tf32_flops: dict[str, float]
    memory_bytes_per_s: float
    # For work that the device waits for, by kernel.
    transfer_bytes_per_s: dict[str, float]
    # None on a CPU.
    cudnn: Cudnn | None = None
    has_tensor_cores: bool = False

    @classmethod
    def of(cls, budget: Budget, setup: Setup) -> "Hardware":
        card, ranks = budget.card, budget.world_size
        bus = COLLECTIVE_SHARE * (CPU_CORE_BYTES_PER_S if card is None else card.link_gbs * 1e9)
        if link := budget.link:
            bus = link.gbs * 1e9 * (1 if link.measured else COLLECTIVE_SHARE)
        if budget.nodes > 1:
            bus = min(bus, COLLECTIVE_SHARE * NETWORK_BYTES_PER_S)
        # In a ring, each rank sends all but its own share.
        ring = bus * ranks / max(ranks - 1, 1)
        transfers = {"all_gather": ring, "all_reduce": ring / 2, "nvme": NVME_BYTES_PER_S}
        if card is None:
            cores = max(budget.cores / budget.gpus, 1)
            flops = cores * CPU_CORE_FLOPS
            half = flops * (2 if budget.cpu_bf16 else 0.1)
            return cls(CPU_EFFICIENCY, half, flops, {}, cores * CPU_CORE_BYTES_PER_S, transfers)
        card, efficiency = _as_rates(card, EFFICIENCY[generation(card.capability)])
        transfers |= {
            "host": HOST_BYTES_PER_S / budget.gpus,
            "copy": (card.measured.pageable_gbs or card.pcie_gbs * PAGEABLE_SHARE) * 1e9,
            "pinned-copy": (card.measured.pinned_gbs or card.pcie_gbs * PINNED_SHARE) * 1e9,
        }
        # Left to itself, torch takes TF32 for convolutions and not for matrix products.
        asked = setup.training.get("tf32")
        in_use = {"matmul": asked, "convolution": asked is not False} if card.has_tf32 else {}
        tf32 = {kernel: card.tf32_tflops * 1e12 for kernel, is_used in in_use.items() if is_used}
        rates = card.half_tflops * 1e12, card.fp32_tflops * 1e12, tf32, card.bandwidth_gbs * 1e9
        return cls(efficiency, *rates, transfers, CUDNN, card.has_tensor_cores)

    def memory_seconds(self, work: Work, moved_bytes: Floats) -> Floats:
        seconds: Floats = moved_bytes / (self.memory_bytes_per_s * self.efficiency.memory)
        if work.kernel == "reorder":
            is_needed = self.has_tensor_cores if work.width <= 2 else "convolution" in self.tf32_flops
            return seconds / self.cudnn.reorder if self.cudnn and is_needed else np.zeros_like(seconds)
        if self.cudnn is None or not work.kernel.endswith(("norm", "depthwise", "grouped")):
            return seconds
        seconds /= getattr(self.cudnn, work.kernel.replace("-", "_"))
        if work.kernel == "planar-norm":
            seconds += moved_bytes / work.width / self.cudnn.planar_norm_numbers_per_s
        return seconds

    def flops(self, work: Work) -> float:
        efficiency = self.efficiency
        fed = self.memory_bytes_per_s * efficiency.flops_per_byte
        half: float = np.minimum(self.half_flops * efficiency.half_matmul, fed)
        if work.kernel in _ATTENTION:
            if work.width > 2:
                return self.fp32_flops * efficiency.fp32_attention
            return half * (efficiency.flash if work.kernel == "flash" else efficiency.attention)
        if self.cudnn and work.kernel.endswith("depthwise"):
            return self.fp32_flops * self.cudnn.depthwise_flops
        share = self.cudnn.convolution if self.cudnn and work.kernel == "convolution" else 1
        if work.width <= 2:
            return half * share
        if work.kernel not in self.tf32_flops:
            return self.fp32_flops * efficiency.fp32_matmul * share
        return half * share * self.tf32_flops[work.kernel] / self.half_flops


class Costs(NamedTuple):
    """The seconds for which the device computes, the host issues kernels, and both wait for transfers."""

    busy: Floats
    issuing: Floats
    waiting: Floats

    @property
    def seconds(self) -> Floats:
        """The host issues kernels while the device runs earlier ones, so the slower of the two sets the pace."""
        seconds: Floats = np.maximum(self.busy, self.issuing) + self.waiting
        return seconds


def span_costs(
    works: Counter[Work], hardware: Hardware, unit: int | None, factors: Floats, keys: Floats | float = 1
) -> Costs:
    """At several batch sizes. Amounts that are multiples of `unit` scale by `factors`.

    Where it is the samples that get shorter, `keys` is the share of the tokens that each still attends to.
    """

    def scaled(work: Work, *amounts: int) -> Floats:
        scaling = sum(amount for amount in amounts if amount % unit == 0) if unit and not work.is_fixed else 0
        return sum(amounts) - scaling + scaling * factors

    efficiency = hardware.efficiency
    busy, waiting, launches = np.zeros_like(factors), np.zeros_like(factors), 0
    for work, count in works.items():
        if rate := hardware.transfer_bytes_per_s.get(work.kernel):
            if work.kernel.startswith("all_"):  # A collective moves weights, whatever the batch.
                waiting += count * (sum(work.moved_bytes) / rate + COLLECTIVE_LATENCY_S)
            else:
                waiting += count * (scaled(work, *work.moved_bytes) / rate)
            continue
        seconds = hardware.memory_seconds(work, scaled(work, *work.moved_bytes))
        if work.flops:
            flops = scaled(work, work.flops) * (keys if work.kernel in _ATTENTION else 1)
            seconds = np.maximum(seconds, flops / hardware.flops(work))
        busy += count * (seconds + efficiency.kernel_s)
        launches += count
    return Costs(busy, np.full_like(busy, launches * efficiency.launch_s), waiting)


def micro_step_seconds(
    trace: Trace, hardware: Hardware, unit: int | None, factors: Floats, keys: Floats | float = 1
) -> tuple[Floats, Floats]:
    """A steady micro-step, and the rest of a step, which has the optimizer's."""
    seconds: dict[int, Floats] = defaultdict(lambda: np.zeros_like(factors))
    for span in (trace.spans[index] for index in trace.last_step()):
        growing = None if span.phase == "optimizer" else unit
        seconds[span.micro_step] += span_costs(span.work, hardware, growing, factors, keys).seconds
    return steady_and_rest(list(seconds.values()))


def step_seconds(
    trace: Trace,
    hardware: Hardware,
    grad_accum: int | Floats,
    unit: int | None = None,
    factors: Floats | None = None,
) -> Floats:
    """One optimizer step."""
    earlier, last = micro_step_seconds(trace, hardware, unit, np.ones(1) if factors is None else factors)
    return earlier * (grad_accum - 1) + last
