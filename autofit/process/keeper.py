"""Stands between `autofit run` and its command, so that nothing of the command outlives autofit, however that ends."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from autofit.errors import AutofitError, BadInput
from autofit.hooks import lookout
from autofit.process import tree
from autofit.secrets import without_secrets

# In the run's folder. Each Python with the hooks holds the first open, and one that has imported Trainer the second.
HOOKED_FILE, TRAINER_FILE = "hooked", "trainer"
_POLL_S = 0.25
# What the command leaves behind is at work if in this time it takes this share of a core.
_IDLE_S, _IDLE_SHARE = 3.0, 0.02
# The time to save after SIGTERM, which is what SLURM and Kubernetes give.
_GRACE_S = 30.0


def call(command: Sequence[str], env: Mapping[str, str], folder: Path, needs_hooks: bool) -> int:
    """Ctrl-C reaches the command by itself, and SIGTERM is passed on, so that it can save before it ends."""
    if shutil.which(command[0]) is None:
        raise BadInput(f"{without_secrets(command)[0]} cannot be started: it is not a program here")
    settings = json.dumps([os.getpid(), dict(env), str(folder), needs_hooks])
    keeper = subprocess.Popen([sys.executable, "-P", "-m", __name__, settings, *command])

    def pass_on(number: int, _: object) -> None:
        if os.name == "posix" or number == signal.SIGTERM:
            keeper.send_signal(number)

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        return _as_a_shell_gives(keeper.wait())


def _as_a_shell_gives(status: int) -> int:
    return status if status >= 0 else 128 - status


class _Keeper:
    def __init__(self, caller: int, folder: Path, command: "subprocess.Popen[bytes]") -> None:
        self._caller, self._folder, self._command = caller, folder, command
        self._is_stopping = False

    def on_signal(self, number: int, _: object) -> None:
        self._is_stopping = True
        if number == signal.SIGTERM:
            self._command.terminate()

    def follow(self, needs_hooks: bool) -> int:
        watcher = lookout.Lookout(self._folder / HOOKED_FILE)

        def check_hooks() -> None:
            # Once training has begun, a helper without the hooks is no reason to lose it.
            is_starting = needs_hooks and not (self._folder / TRAINER_FILE).exists()
            if is_starting and (reason := watcher.why_unhooked(tree.below(os.getpid()))):
                raise AutofitError(f"the command was stopped, since the changes cannot be applied: {reason}.")

        while self._command.poll() is None:
            self._pause(check_hooks)
        # A wrapper may have put the training or an upload in the background.
        while not self._is_stopping and self._are_at_work(check_hooks):
            pass
        for process in tree.below(os.getpid()):
            with suppress(psutil.Error):
                name = f"{process.name()} (pid {process.pid})"
                print(f"Ending {name}, which the command left.", file=sys.stderr)
                process.terminate()
        end = time.monotonic() + _GRACE_S
        while tree.below(os.getpid()) and time.monotonic() < end:
            self._pause(lambda: None)
        return _as_a_shell_gives(self._command.returncode)

    def _pause(self, check: Callable[[], None]) -> None:
        if not tree.is_running(self._caller):
            raise SystemExit
        check()
        with suppress(ChildProcessError):
            while sys.platform == "linux" and (
                ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            ):
                if ended.si_pid == self._command.pid:
                    self._command.wait()
                else:  # An orphan that this process has adopted.
                    os.waitpid(ended.si_pid, 0)
        time.sleep(_POLL_S)

    def _are_at_work(self, check: Callable[[], None]) -> bool:
        before, end = tree.cpu_seconds(tree.below(os.getpid())), time.monotonic() + _IDLE_S
        while (left := tree.below(os.getpid())) and time.monotonic() < end and not self._is_stopping:
            self._pause(check)
        for process in left:
            with suppress(psutil.Error):
                if lookout.holds(process, self._folder / TRAINER_FILE):
                    return True
        return sum(tree.growth(before, tree.cpu_seconds(left)).values()) > _IDLE_S * _IDLE_SHARE


def main() -> int:
    caller, env, folder, needs_hooks = json.loads(sys.argv[1])
    tree.adopt_orphans()
    try:
        try:
            command = subprocess.Popen(sys.argv[2:], env={**os.environ, **env})
        except OSError as error:
            raise BadInput(f"{sys.argv[2]} cannot be started: {error.strerror}") from None
        keeper = _Keeper(caller, Path(folder), command)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, keeper.on_signal)
        if os.name == "posix":  # What kills autofit's whole group must leave this process to end the rest.
            os.setpgid(0, 0)
        return keeper.follow(needs_hooks)
    except AutofitError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    finally:
        tree.kill_below(os.getpid())
        if not tree.is_running(caller):
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main())
