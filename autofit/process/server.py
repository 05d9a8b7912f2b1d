"""The other end of a ForkServer. It ends, with all that it started, when the caller does, however that dies."""

import gc
import os
import pickle
import pkgutil
import shutil
import sys
import threading
import time
import traceback
from contextlib import suppress
from importlib import import_module

from autofit.errors import first_line
from autofit.process import children, tree

_ENDING = threading.Lock()


def import_all(modules: list[str]) -> dict[str, str]:
    """Import these here, for the children to share. Returns the reason for each that fails.

    A `module:function` is called in place of an import, and returns such a reason or None.
    """
    failures = {}
    # Collecting while importing is wasted time, and collecting in a fork would copy every shared page.
    gc.disable()
    for module in modules:
        try:
            imported = pkgutil.resolve_name(module) if ":" in module else import_module(module)
            if callable(imported) and (reason := imported()):
                failures[module] = reason
        except Exception as error:
            failures[module] = f"{module} does not import: {first_line(error)}"
    gc.freeze()
    gc.enable()
    return failures


def _outlive_nobody(caller: int, folder: str) -> None:
    while tree.is_running(caller):
        time.sleep(0.1)
    _end(folder)


def _end(folder: str) -> None:
    _ENDING.acquire()  # Both threads come here when the caller dies.
    # The main thread may be in the middle of starting a child, so one sweep is not enough.
    for _ in range(3):
        tree.kill_below(os.getpid())
        for function in children.AT_END:
            function()
        shutil.rmtree(folder, ignore_errors=True)
        time.sleep(0.05)
    os._exit(0)


def main() -> None:
    caller, folder, *preload = sys.argv[1:]
    tree.adopt_orphans()
    threading.Thread(target=_outlive_nobody, args=(int(caller), folder), daemon=True).start()
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print goes to the log.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    import_all(preload)
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, args = pickle.load(requests)
            try:
                reply = True, pkgutil.resolve_name(function)(*args)
            except Exception as error:
                traceback.print_exc()
                reply = False, f"a library failed: {first_line(error)}"
            pickle.dump(reply, replies)
            replies.flush()
    _end(folder)


if __name__ == "__main__":
    main()
