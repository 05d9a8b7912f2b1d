"""The words that explanations and reports both use."""

from autofit.sizes import format_size

# A breakdown's kinds, where the key is not the name.
KIND_NAMES = {
    "optimizer": "optimizer state",
    "weight_copies": "cast weights",
    "gathered_weights": "gathered weights",
    "first_rank_weights": "the first rank's weights",
    "zero_buffers": "ZeRO buffers",
    "vllm": "vLLM",
    "libraries and data": "libraries, data",
    "pinning": "pinning overhead",
}


def signed(size_bytes: int) -> str:
    return ("−" if size_bytes < 0 else "+") + format_size(abs(size_bytes))


def pace(speed_ratio: float) -> str:
    if abs(speed_ratio - 1) < 0.03:
        return "no faster"
    return f"{speed_ratio - 1:.0%} faster" if speed_ratio > 1 else f"{1 - speed_ratio:.0%} slower"
