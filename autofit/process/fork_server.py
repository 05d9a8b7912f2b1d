"""A helper process that imports the heavy libraries once, and calls functions for the caller.

It is started with `-m`, not by multiprocessing, so the caller's script needs no `__main__` guard.
"""

import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from autofit.errors import AutofitError
from autofit.process import tree
from autofit.process.deadline import Deadline

QUIET = {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}
# What a launcher or an earlier Trainer left in the caller's environment is not meant for our children.
_OF_A_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "AUTOFIT_STORE")
_LEFT_OVER = (*_OF_A_LAUNCHER, "ACCELERATE_")
_FOLDER = "AUTOFIT_SERVER_FOLDER"


def private_folder() -> Path | None:
    """Inside a ForkServer or its children: its folder, which only this user can write and which ends with it."""
    return Path(os.environ[_FOLDER]) if _FOLDER in os.environ else None


class ForkServer:
    def __init__(self, env: dict[str, str], preload: list[str], deadline: Deadline) -> None:
        self.deadline = deadline
        self.folder = Path(tempfile.mkdtemp(prefix="autofit-", dir=on_disk())).resolve()
        self._log = self.folder / "server.log"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_LEFT_OVER)}
        # -P keeps the user's folder from shadowing a library. A session of its own keeps Ctrl-C from it.
        server = [sys.executable, "-P", "-m", "autofit.process.server"]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*server, str(os.getpid()), str(self.folder), *preload],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**inherited, **QUIET, **env, "TMPDIR": str(self.folder), _FOLDER: str(self.folder)},
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._replies: queue.Queue[tuple[bool, Any] | None] = queue.Queue()
        threading.Thread(target=self._read, daemon=True).start()

    def call(self, function: str, *args: Any) -> Any:
        """Call `module:function` there."""
        assert self._process.stdin is not None
        with suppress(OSError):  # If it died, the reader says so.
            pickle.dump((function, args), self._process.stdin)
            self._process.stdin.flush()
        while True:
            self.deadline.check()
            try:
                reply = self._replies.get(timeout=0.1)
            except queue.Empty:
                continue
            if reply is None:
                self._replies.put(None)
                last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
                status = self._process.wait()
                raise AutofitError(f"autofit's helper process ended with status {status}: {last[:300]}")
            if not reply[0]:
                raise AutofitError(reply[1])
            return reply[1]

    def close(self) -> None:
        if self._process.poll() is None:
            tree.kill_below(self.pid)  # While it is there to adopt what they leave.
            tree.kill(tree.family(self.pid))
        self._process.wait()
        with suppress(OSError):
            assert self._process.stdin is not None
            self._process.stdin.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as replies, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._replies.put(pickle.load(replies))
        self._replies.put(None)


def on_disk() -> str | None:
    """Checkpoints can be larger than RAM, which is where many systems keep /tmp."""
    return "/var/tmp" if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK) else None
