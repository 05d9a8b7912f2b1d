"""Start several ranks on one machine, and join them. Nothing listens beyond loopback."""

import atexit
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from autofit.hooks.loopback import only_loopback
from autofit.hooks.upstream import lookup
from autofit.process import nodes

_STORE_VARIABLE = "AUTOFIT_STORE"


def launcher(ranks: int, folder: Path) -> tuple[list[str], dict[str, str]]:
    """What takes the place of `python` in a command, and its environment. The ranks meet on a file under `folder`."""
    meeting = tempfile.mkdtemp(prefix="autofit-", dir=folder)
    script = str(Path(__file__).with_name("rank_launcher.py"))
    command = [sys.executable, "-I", "-S", script, str(ranks), meeting, sys.executable]
    return command, {_STORE_VARIABLE: str(Path(meeting, "store"))}


def rank_environment(rank: int, gpus: int, nodes: int, folder: Path) -> dict[str, str]:
    """What a launcher would give this rank."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank % gpus, "WORLD_SIZE": gpus * nodes, "LOCAL_WORLD_SIZE": gpus}
    return {_STORE_VARIABLE: str(folder / "store"), **{name: str(number) for name, number in numbers.items()}}


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def join_group(backend: str, *, even_alone: bool) -> None:
    """Make the process group. Under a launcher of the user's own, accelerate makes it."""
    import torch.distributed as distributed

    if "nccl" in backend:
        from accelerate.utils import check_cuda_p2p_ib_support

        # accelerate refuses a machine with several RTX 40 cards without these.
        if not check_cuda_p2p_ib_support():
            os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
    if distributed.is_initialized():
        return
    store = os.environ.get(_STORE_VARIABLE)
    if store is None:
        if "MASTER_ADDR" in os.environ and "," in backend:  # accelerate would choose only one.
            distributed.init_process_group(backend)
        if launched_ranks() > 1 or {"MASTER_ADDR", "RANK"} <= os.environ.keys() or not even_alone:
            return
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    meeting, rank = os.environ.get(nodes.MEETING_VARIABLE), int(os.environ["RANK"])
    if meeting is None or nodes.is_on_loopback(meeting):
        only_loopback()
    where: dict[str, Any] = {"init_method": f"file://{store}"}
    if meeting or store is None:
        where = {"store": nodes.rank_store(meeting) if meeting else lookup("torch.distributed:HashStore")()}
    distributed.init_process_group(backend, rank=rank, world_size=launched_ranks(), **where)
    atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)
