"""Let the ranks of a launcher that is not ours meet on files: torch's TCP store listens on every interface."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autofit.hooks.startup import when_imported, wrap_when_imported
from autofit.hooks.upstream import attribute

VARIABLE = "AUTOFIT_LOOPBACK"


def install() -> None:
    """For training on one machine. The variable has the number of ranks and a folder."""
    ranks, _, folder = os.environ[VARIABLE].partition(" ")
    meet_on_files(folder, lambda _, nodes: nodes == 1, lambda _, world_size: world_size <= int(ranks))


def only_loopback() -> None:
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)


def meet_on_files(
    folder: str, launches: Callable[[int, int], bool], joins: Callable[[int, int], bool]
) -> None:
    """`launches(ranks per machine, machines)` and `joins(rank, world size)` say whether all is on this machine."""

    def launch(original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        if launches(config.nproc_per_node, config.min_nodes):
            os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
            config.min_nodes = config.max_nodes = 1
            config.rdzv_backend, config.rdzv_configs = "c10d", {"store_type": "file"}
            config.local_addr, config.rdzv_endpoint = "127.0.0.1", str(Path(folder, f"agent-{os.getpid()}"))
        return original(config, *args, **kwargs)

    def replace_store(module: Any) -> None:
        original = attribute(module, "_create_c10d_store")

        def store(host: str, port: int, rank: int, world_size: int, *args: Any, **kwargs: Any) -> Any:
            if not joins(rank, world_size):
                return original(host, port, rank, world_size, *args, **kwargs)
            only_loopback()
            name = f"store-{port}-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            return sys.modules["torch.distributed"].FileStore(str(Path(folder, name)), -1)

        module._create_c10d_store = store

    when_imported("torch.distributed.rendezvous", replace_store)
    wrap_when_imported("torch.distributed.launcher.api:launch_agent", launch)
