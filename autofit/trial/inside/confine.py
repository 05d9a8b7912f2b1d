"""`python -I confine.py FOLDER... -- COMMAND...` runs a command that can write only below these folders.

files.py redirects what Python writes. This stops what a shell or a compiled library would write past it, where
the kernel has Landlock (docs.kernel.org/userspace-api/landlock.html). Elsewhere it only runs the command.
"""

import ctypes
import os
import stat
import struct
import sys
from contextlib import suppress

# From linux/landlock.h, linux/prctl.h and the system call table, which is the same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVS = 38
# Writing a file; then removing, making and moving entries; then truncating, from version 3.
_WRITE_FILE, _WRITES, _TRUNCATE = 0b10, 0b11_1111_1111_0010, 1 << 14


def landlock_version() -> int:
    """0 where it is of no use: version 1 forbids every move between folders."""
    version = (
        int(ctypes.CDLL(None).syscall(_CREATE_RULESET, None, 0, _VERSION)) if sys.platform == "linux" else 0
    )
    return version if version >= 2 else 0


def confine(folders: list[str]) -> None:
    if not (version := landlock_version()):
        return
    libc, access = ctypes.CDLL(None), _WRITES | _TRUNCATE * (version >= 3)
    rules = libc.syscall(_CREATE_RULESET, struct.pack("=Q", access), 8, 0)
    for folder in folders:
        with suppress(OSError):
            opened = os.open(folder, os.O_PATH)
            allowed = access if stat.S_ISDIR(os.fstat(opened).st_mode) else access & (_WRITE_FILE | _TRUNCATE)
            libc.syscall(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", allowed, opened), 0)
            os.close(opened)
    libc.prctl(_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc.syscall(_RESTRICT_SELF, rules, 0)


if __name__ == "__main__":
    split = sys.argv.index("--")
    confine(sys.argv[1:split])
    try:
        os.execvp(sys.argv[split + 1], sys.argv[split + 1 :])
    except OSError as error:
        sys.exit(f"{sys.argv[split + 1]} cannot be started: {error.strerror}")
