"""Measure a card's rates and cuDNN's workspace. It runs in a process of its own, on the first card in sight."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from autofit.hardware.cards import Measured
from autofit.sizes import MIB
from autofit.trace.convolutions import Convolution

# Large enough to reach a card's peak and to outgrow its cache, and small enough for any card.
_SIDE, _COPY_BYTES = 4096, 256 * MIB
# A card's clock settles under load within about this time.
_TIMED_S = 1.0


def measure() -> Measured:
    found = {}
    tests: dict[str, Callable[[], float | None]] = {
        "half_tflops": partial(_product_tflops, torch.float16, "highest"),
        "fp32_tflops": partial(_product_tflops, torch.float32, "highest"),
        "tf32_tflops": partial(_product_tflops, torch.float32, "high"),
        "memory_gbs": partial(_copy_gbs, "cuda", False),
        "pinned_gbs": partial(_copy_gbs, "cpu", True),
        "pageable_gbs": partial(_copy_gbs, "cpu", False),
        "workspace_share": _workspace_share,
    }
    for name, test in tests.items():
        with suppress(RuntimeError):  # Such as pinning under WSL.
            found[name] = test()
    return Measured.model_validate(found)


def _calls_per_s(call: Callable[[], object]) -> float:
    """Over ever more calls, so that the earlier rounds are the warm-up."""
    count = 1
    while True:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        if (seconds := time.perf_counter() - start) > _TIMED_S / 2 and count > 1:
            return count / seconds
        count *= 2


def _product_tflops(dtype: torch.dtype, precision: str) -> float | None:
    major = torch.cuda.get_device_capability()[0]
    if precision == "high" and major < 8:
        return None
    torch.set_float32_matmul_precision(precision)
    # Zeros would draw less power, and so run at a higher clock.
    left, right = (torch.randn(_SIDE, _SIDE, dtype=dtype, device="cuda") for _ in range(2))
    return 2 * _SIDE**3 * _calls_per_s(lambda: left @ right) / 1e12


def _copy_gbs(device: str, pins: bool) -> float:
    """There and back. On the card itself, each copy both reads and writes."""
    on_card = torch.zeros(_COPY_BYTES, dtype=torch.uint8, device="cuda")
    other = torch.zeros(_COPY_BYTES, dtype=torch.uint8, device=device)
    other = other.pin_memory() if pins else other
    rounds = _calls_per_s(lambda: on_card.copy_(other.copy_(on_card)))
    return (4 if device == "cuda" else 2) * _COPY_BYTES * rounds / 1e9


def _workspace_share() -> float | None:
    """Of a 3×3 layer in the middle of a ResNet, in fp16 and the default layout."""
    if not (torch.backends.cudnn.enabled and torch.backends.cudnn.is_available()):
        return None
    values, weight = (
        torch.zeros(shape, dtype=torch.float16, device="cuda")
        for shape in ((64, 128, 56, 56), (128, 128, 3, 3))
    )
    arguments = values, weight, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    torch.cuda.reset_peak_memory_stats()
    output = torch.ops.aten.convolution(*arguments)
    taken_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    expected_bytes = Convolution.of(arguments).workspace_bytes(output, torch.cuda.get_device_capability())
    return taken_bytes / expected_bytes if expected_bytes else None
