"""Once a trial has cut training short its weights are worthless, and nothing may carry them off.

The kernel then refuses new network sockets and new programs, and the connections that are open are cut. Each other
process of the trial does the same to itself or is stopped, so a wrapper does not come to its later lines.
"""

import os
import shutil
import signal
import socket
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from autofit.inject.plan import VARIABLE, Plan
from autofit.inject.sandbox.confine import landlock_version, only_execute, refuse_sockets

# By default it does nothing, so any process may be sent it.
_SIGNAL = getattr(signal, "SIGURG", None)
_ANSWER_S = 2.0
# torch.compile and Triton start these for a shape that they have not seen.
_COMPILERS = ("cc", "c++", "gcc", "g++", "as", "ld", "ldconfig")
_TRAINS, _SEALED = "trains", "sealed"


class Seal:
    def __init__(self, plan: Plan) -> None:
        """In each Python of the trial, as it starts."""
        self._plan, self.is_on = plan, False
        # What the script has tried since, if anything.
        self.refused: str | None = None
        if _SIGNAL is not None:
            signal.signal(_SIGNAL, lambda *_: self._seal_this_process())

    def note_training(self) -> None:
        """A rank seals itself at its own step, and must not be stopped."""
        self._mark(_TRAINS, os.getpid()).touch()

    def _mark(self, name: str, pid: int) -> Path:
        return self._plan.folder / f"{name}-{pid}"

    def close(self) -> bool:
        """Whether it holds. NCCL opens sockets whenever two cards first talk."""
        has_peers = self._plan.device == "cuda" and len(self._plan.ranks) > 1
        if self.is_on or has_peers or not landlock_version() or not refuse_sockets():
            return self.is_on
        # The others come first, since a sealed process can no longer see them.
        others = {pid: parent for pid, parent in self._processes() if not self._mark(_TRAINS, pid).exists()}
        above, pid = set(), os.getppid()
        while pid in others:
            above.add(pid)
            pid = others[pid]
        hooked = [
            pid for pid in others if pid not in above and _link(pid, "exe") == _link(os.getpid(), "exe")
        ]
        for pid in hooked:
            _send(pid, _SIGNAL)
        end = time.monotonic() + _ANSWER_S
        while time.monotonic() < end and not all(map(self._has_answered, hooked)):
            time.sleep(0.01)
        for pid in others:
            if pid in above or not (self._has_answered(pid) or _serves_training(pid)):
                _send(pid, signal.SIGSTOP)
        return self._seal_this_process()

    def _has_answered(self, pid: int) -> bool:
        return self._mark(_SEALED, pid).exists() or not _link(pid, "exe")

    def _processes(self) -> Iterator[tuple[int, int]]:
        """Each of the trial's, with its parent."""
        wanted = os.fsencode(f"{VARIABLE}={self._plan.folder}")
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if wanted in (folder / "environ").read_bytes().split(b"\0"):
                    yield int(folder.name), int((folder / "stat").read_text().rpartition(")")[2].split()[1])

    def _seal_this_process(self) -> bool:
        if not self.is_on and refuse_sockets():
            self.is_on = True
            self._cut_connections()
            only_execute(self._allowed_programs())
            sys.addaudithook(self._audit)
            os.environ["HF_HUB_OFFLINE"] = "1"  # What is cached then loads with no question to the Hub.
            with suppress(KeyError):
                sys.modules["huggingface_hub.constants"].HF_HUB_OFFLINE = True  # type: ignore[attr-defined]
        if self.is_on:
            self._mark(_SEALED, os.getpid()).touch()
        return self.is_on

    def _cut_connections(self) -> None:
        """All but those between the trial's own processes, as its ranks have."""
        ours = {inode for pid, _ in self._processes() for inode in _sockets(pid).values()}
        rows = [row for name in ("tcp", "tcp6", "udp", "udp6") for row in _table(name)]
        own_ends = {(local, remote) for local, remote, inode in rows if inode in ours}
        inner = {inode for local, remote, inode in rows if (remote, local) in own_ends}
        for descriptor, inode in _sockets(os.getpid()).items():
            with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as twin:
                is_outward = twin.family in (socket.AF_INET, socket.AF_INET6) and inode not in inner
                if is_outward and not twin.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    with socket.socket(socket.AF_UNIX) as dead:
                        os.dup2(dead.fileno(), descriptor)

    def _allowed_programs(self) -> list[str]:
        """Python for a DataLoader's workers, the compilers, and the programs that come inside libraries."""
        libraries = [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
        loaders = [f"/{name}" for name in ("lib", "lib64", "usr/lib", "usr/libexec")]
        compilers = [*_COMPILERS, *(os.environ.get(name, "cc") for name in ("CC", "CXX"))]
        tools = filter(
            None, (shutil.which(name, path=f"{os.environ.get('PATH')}:/sbin") for name in compilers)
        )
        return [sys.executable, *libraries, *loaders, *tools, sysconfig.get_path("stdlib")]

    def _audit(self, event: str, args: Any) -> None:
        """A daemon behind a Unix socket, such as Docker's, would upload for it."""
        if event == "socket.__new__" and args[1] in (socket.AF_INET, socket.AF_INET6):
            self.refused = "open a connection"
        elif event == "socket.connect" and isinstance(args[1], str | bytes):
            address = os.fsdecode(args[1])
            if not address.startswith(("\0", str(self._plan.folder.parent))):
                self.refused = "open a connection"
                raise PermissionError("autofit has cut this training short, so it may open no connection")
        elif event == "os.system":
            self.refused = "start a program"


def _send(pid: int, number: Any) -> None:
    with suppress(OSError):
        os.kill(pid, number)


def _link(pid: int, name: str) -> str:
    try:
        return str(Path("/proc", str(pid), name).readlink())
    except OSError:
        return ""


def _serves_training(pid: int) -> bool:
    """These only pass on the log, or keep the books of shared memory."""
    return Path(_link(pid, "exe")).name in ("tee", "cat", "torch_shm_manager")


def _sockets(pid: int) -> dict[int, str]:
    """The inode of each, by its descriptor."""
    links = {int(entry.name): _link(pid, f"fd/{entry.name}") for entry in Path(f"/proc/{pid}/fd").glob("*")}
    return {
        number: link[len("socket:[") : -1] for number, link in links.items() if link.startswith("socket:")
    }


def _table(name: str) -> list[tuple[str, str, str]]:
    """Each socket's two addresses and its inode. An IPv6 address counts by its last four bytes."""
    with suppress(OSError):
        rows = [line.split() for line in Path("/proc/net", name).read_text().splitlines()[1:]]
        return [(row[1][-13:], row[2][-13:], row[9]) for row in rows]
    return []
