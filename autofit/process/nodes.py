"""The machines that torchrun has started a command on, and the store on which they meet."""

import ipaddress
import os
import socket
import threading
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

from autofit.errors import first_line

# In a rank's environment: the prefix of its run's keys, and the store's address.
MEETING_VARIABLE = "AUTOFIT_MEETING"
_FAILED = "failed"
_PATIENCE = timedelta(hours=6)


@dataclass(frozen=True)
class Node:
    index: int
    count: int
    address: str
    port: int
    # torchrun either has a store at that address, or leaves it to the first process to open one.
    opens_store: bool
    # torchrun's store outlives a restart.
    prefix: str

    def meeting(self, name: str) -> str:
        return f"{self.prefix}/{name} {self.address} {self.port}"


def is_spare_process() -> bool:
    """torchrun may start one process for each card. The first of a machine acts for them all."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0"


def this_node() -> Node | None:
    env = os.environ
    if "TORCHELASTIC_RUN_ID" not in env:
        return None
    index, has_store = int(env["GROUP_RANK"]), env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    prefix = f"autofit/{env.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    address, port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
    return Node(index, int(env["GROUP_WORLD_SIZE"]), address, port, index == 0 and not has_store, prefix)


@cache
def _opened(address: str, port: int) -> Any:
    """On that address alone. torch would listen on every interface."""
    from torch._C._distributed_c10d import TCPStore

    family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
    listener = socket.create_server((address, port), family=family)
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _store(meeting: str, timeout: timedelta) -> Any:
    from torch._C._distributed_c10d import PrefixStore, TCPStore

    prefix, address, port = meeting.split()
    return PrefixStore(prefix, TCPStore(address, int(port), is_master=False, timeout=timeout))


def exchange(node: Node, name: str, text: str, has_failed: bool, timeout_s: float) -> list[str] | str:
    """Every machine's text, in their order but with that of the first to fail in front. Else the error."""
    try:
        if node.opens_store:
            _opened(node.address, node.port)
        store, others = _store(node.meeting(name), timedelta(seconds=timeout_s)), range(node.count)
        if has_failed:
            store.compare_set(_FAILED, "", str(node.index))
        store.set(f"text/{node.index}", text)
        texts = [store.get(f"text/{index}").decode() for index in others]
        first = int(store.get(_FAILED)) if store.check([_FAILED]) else 0
        store.set(f"read/{node.index}", "")
        if node.index == 0:  # The store ends with this machine's command.
            store.wait([f"read/{index}" for index in others])
    except (RuntimeError, OSError) as error:
        return first_line(error)
    return [texts.pop(first), *texts]


def rank_store(meeting: str) -> Any:
    """For a rank's process group. The rank ends when another machine fails, since it would wait for it."""

    def end_with_the_others() -> None:
        try:
            _store(meeting, _PATIENCE).wait([_FAILED])
        finally:
            os._exit(1)

    threading.Thread(target=end_with_the_others, daemon=True).start()
    return _store(meeting, _PATIENCE)


def is_on_loopback(meeting: str) -> bool:
    return ipaddress.ip_address(socket.getaddrinfo(meeting.split()[1], None)[0][4][0]).is_loopback
