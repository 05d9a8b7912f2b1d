"""The words that explanations and reports both use."""

import os
import shlex

from autofit.sizes import MIB, format_size

# A breakdown's kinds, where the key is not the name.
KIND_NAMES = {
    "optimizer": "optimizer state",
    "weight_copies": "cast weights",
    "gathered_weights": "gathered weights",
    "first_rank_weights": "the first rank's weights",
    "zero_buffers": "ZeRO buffers",
    "growth": "memory that grows",
    "vllm": "vLLM",
    "libraries and data": "libraries, data",
    "pinning": "pinning overhead",
}


def signed(size_bytes: int) -> str:
    if abs(size_bytes) < MIB:
        return "no change"
    return ("−" if size_bytes < 0 else "+") + format_size(abs(size_bytes))


def pace(speed_ratio: float) -> str:
    if abs(speed_ratio - 1) < 0.03:
        return "as fast"
    return f"{speed_ratio - 1:.0%} faster" if speed_ratio > 1 else f"{1 - speed_ratio:.0%} slower"


def shell_word(text: str) -> str:
    """The text as one word of a command. What a terminal cannot show is spelled by its bytes, as in $'\\x0a'."""
    if text.isprintable():
        return shlex.quote(text)
    spelled = (
        letter
        if letter.isprintable() and letter not in "'\\"
        else "".join(f"\\x{byte:02x}" for byte in os.fsencode(letter))
        for letter in text
    )
    return f"$'{''.join(spelled)}'"


def shell_path(path: str) -> str:
    """A path as one word of a command, which no program takes for an option."""
    return shell_word(f"./{path}" if path.startswith("-") else path)
