"""The caller's side of the virtual GPU: the environment that puts a child process on it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from autofit.cache_folder import cache_folder
from autofit.devices.virtual import library
from autofit.errors import AutofitError
from autofit.hardware.budget import Budget
from autofit.hooks import startup

_PREFIX = "AUTOFIT_VIRTUAL_"


def why_unavailable() -> str | None:
    """Compiles the library, if this is its first use."""
    if reason := library.why_unavailable():
        return f"the virtual GPU cannot run here: {reason}"
    try:
        library.build(cache_folder("virtual-gpu"))
    except AutofitError as error:
        return str(error)
    return None


def startup_environment() -> dict[str, str]:
    """What a Python needs from its start. The cards may be described later, until it first uses CUDA."""
    # Another stand-in for the driver, as GPU-sharing tools preload, would go before ours.
    preloaded = re.split(r"[:\s]+", os.environ.get("LD_PRELOAD", ""))
    return {
        **startup.environment("autofit.devices.virtual.install:install"),
        f"{_PREFIX}CACHE": str(cache_folder("virtual-gpu")),
        "LD_PRELOAD": ":".join(
            path for path in preloaded if not re.search(r"cuda|nvidia|vgpu", Path(path).name)
        ),
    }


def card_environment(
    budget: Budget,
    folder: Path | None = None,
    nccl_bytes: int = 0,
    ranks: Sequence[int] = (),
    node: int = 0,
    grows_from_bytes: int = 0,
) -> dict[str, str]:
    """The budget's cards. Processes that share `folder` share them. With `ranks`, only those ranks run.

    With `grows_from_bytes` a card has that much, and grows where torch would run out, to tell how much it needs.
    """
    card = budget.card
    assert card is not None
    settings = {
        "FOLDER": folder or "",
        "NAME": card.name,
        "BYTES": card.memory_bytes,
        "GROWS_FROM_BYTES": grows_from_bytes,
        "CAPABILITY": 10 * card.capability[0] + card.capability[1],
        "MULTIPROCESSORS": card.multiprocessor_count,
        "COUNT": budget.gpus,
        "NODE": node,
        "CONTEXT_BYTES": card.context_bytes,
        "WORKSPACE_SHARE": card.workspace_share,
        "NCCL_BYTES": nccl_bytes,
        "WORLD_SIZE": budget.world_size,
        "RANKS": ",".join(map(str, ranks)) if len(ranks) < budget.world_size else "",
    }
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(budget.gpus)))}
    return visible | {_PREFIX + name: str(value) for name, value in settings.items()}
