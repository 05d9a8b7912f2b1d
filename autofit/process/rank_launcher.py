"""python rank_launcher.py COUNT FOLDER COMMAND...: run a command once for each rank, and end them all together.

It stays for the whole run and counts against its RAM, so it imports only the standard library. torchrun imports torch.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from types import FrameType

_PR_SET_PDEATHSIG = 1
# Once a rank has failed, the others may wait for it for ever.
_GRACE_S = 5.0


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def main(count: int, folder: str, command: list[str]) -> int:
    """`folder` holds the file that the ranks meet on, and is removed."""
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int, frame: FrameType | None) -> None:
        for rank in ranks:
            # Ctrl-C has reached the ranks already, and a second one would not wait for their checkpoint.
            rank.send_signal(number if signal.Signals(number).name == "SIGUSR1" else signal.SIGTERM)

    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"):
        if hasattr(signal, name) and (
            name == "SIGTERM" or signal.getsignal(getattr(signal, name)) != signal.SIG_IGN
        ):
            signal.signal(getattr(signal, name), forward)
    try:
        for index in range(count):
            numbers = {"RANK": index, "LOCAL_RANK": index, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
            env = {**os.environ, **{name: str(number) for name, number in numbers.items()}}
            prepare = _die_with_parent if sys.platform == "linux" else None
            ranks.append(subprocess.Popen(command, env=env, preexec_fn=prepare))
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.05)
        status = next(filter(None, statuses), 0)
        if status < 0:
            print(f"rank {statuses.index(status)} ended on a signal; exitcode: {status}", file=sys.stderr)
        end = time.monotonic() + _GRACE_S
        while time.monotonic() < end and any(rank.poll() is None for rank in ranks):
            time.sleep(0.05)
        return status if status >= 0 else 128 - status
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
