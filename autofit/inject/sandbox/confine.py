"""Have the kernel keep a process, and all that it starts, from changing the user's files.

files.py redirects what Python writes. This stops what a shell or a compiled library would write past it, where
the kernel has Landlock (docs.kernel.org/userspace-api/landlock.html).
"""

import ctypes
import errno
import os
import platform
import socket
import stat
import struct
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

# From linux/landlock.h, linux/prctl.h and the system call table, which for these is the same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_VERSION = _PATH_BENEATH = 1
_IO_URING_SETUP, _NO_NEW_PRIVS = 425, 38
_EXECUTE, _MOVE = 1, 1 << 13
# Writing a file; then removing, making and moving entries; then truncating, from version 3.
_WRITE_FILE, _WRITES, _TRUNCATE = 0b10, 0b11_1111_1111_0010, 1 << 14
# Making a folder or a symbolic link. A file could be made and not written, and would then pass for a download.
_ADD = 1 << 7 | 1 << 12

# Landlock does not cover a file's mode, owner, times and attributes. For each architecture: its AUDIT_ARCH, the
# calls that change those by path (chmod, chown, utimes, setxattr and their kin), and utimensat, whose path is optional.
_METADATA_CALLS = {
    "x86_64": (0xC000003E, (90, 92, 94, 132, 188, 189, 197, 198, 235, 260, 261, 268, 452), 280),
    "aarch64": (0xC00000B7, (5, 6, 14, 15, 53, 54, 452), 88),
}
# The calls socket and seccomp.
_SOCKET_CALLS = {"x86_64": (41, 317), "aarch64": (198, 277)}
_SET_FILTER = _ALL_THREADS = 1
# From linux/filter.h and linux/seccomp.h. The last is an error number of 0: the call does nothing, and succeeds.
_LOAD, _JUMP_IF_EQUAL, _RETURN, _ALLOW, _SKIP = 0x20, 0x15, 0x06, 0x7FFF0000, 0x00050000
_NUMBER_AT, _ARCHITECTURE_AT, _FIRST_ARGUMENT_AT, _SECOND_ARGUMENT_AT = 0, 4, 16, 24


def landlock_version() -> int:
    """0 where it is of no use: version 1 forbids every move between folders."""
    version = ctypes.CDLL(None).syscall(_CREATE_RULESET, None, 0, _VERSION) if sys.platform == "linux" else 0
    return int(version) if version >= 2 else 0


def confine(writable: Sequence[str], growing: Sequence[str]) -> None:
    """Below `growing`, folders and links may be added, and nothing removed or written."""
    access = _WRITES
    if landlock_version() >= 3:
        access |= _TRUNCATE
    _restrict(access, dict.fromkeys(growing, _ADD) | dict.fromkeys(writable, access))
    if calls := _METADATA_CALLS.get(platform.machine()):
        _filter(_skipping(*calls))


def only_execute(programs: Sequence[str]) -> None:
    """These files, and those below these folders. It holds for this thread, and for all that it starts."""
    # Any further ruleset forbids moves between folders, unless it allows them itself.
    _restrict(_EXECUTE | _MOVE, {"/": _MOVE} | dict.fromkeys(programs, _EXECUTE))


def refuse_sockets() -> bool:
    """Any but a Unix socket, in every thread and in all that they start. Returns whether that holds."""
    if platform.machine() not in _SOCKET_CALLS:
        return False
    architecture, (socket_call, _) = _METADATA_CALLS[platform.machine()][0], _SOCKET_CALLS[platform.machine()]
    return _filter(
        [
            (_LOAD, 0, 0, _ARCHITECTURE_AT),
            (_JUMP_IF_EQUAL, 0, 6, architecture),
            (_LOAD, 0, 0, _NUMBER_AT),
            (_JUMP_IF_EQUAL, 4, 0, _IO_URING_SETUP),
            (_JUMP_IF_EQUAL, 0, 2, socket_call),
            (_LOAD, 0, 0, _FIRST_ARGUMENT_AT),
            (_JUMP_IF_EQUAL, 0, 1, socket.AF_UNIX),
            (_RETURN, 0, 0, _ALLOW),
            (_RETURN, 0, 0, _SKIP | errno.EACCES),
        ]
    )


def _filter(steps: Sequence[tuple[int, int, int, int]]) -> bool:
    libc = ctypes.CDLL(None)
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    libc.prctl(_NO_NEW_PRIVS, 1, 0, 0, 0)
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    return bool(libc.syscall(_SOCKET_CALLS[platform.machine()][1], _SET_FILTER, _ALL_THREADS, program) == 0)


def _restrict(access: int, allowed_by_path: Mapping[str, int]) -> None:
    libc = ctypes.CDLL(None)
    rules = libc.syscall(_CREATE_RULESET, struct.pack("=Q", access), 8, 0)
    for path, allowed in allowed_by_path.items():
        with suppress(OSError):
            opened = os.open(path, os.O_PATH)
            if not stat.S_ISDIR(os.fstat(opened).st_mode):
                allowed &= _EXECUTE | _WRITE_FILE | _TRUNCATE
            libc.syscall(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", allowed, opened), 0)
            os.close(opened)
    libc.prctl(_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc.syscall(_RESTRICT_SELF, rules, 0)
    os.close(rules)


def _skipping(architecture: int, by_path: Sequence[int], utimensat: int) -> list[tuple[int, int, int, int]]:
    """A seccomp filter. A step has its code, how many steps it jumps over if true and if false, and its value."""
    count = len(by_path)
    return [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),
        (_JUMP_IF_EQUAL, 0, count + 6, architecture),
        (_LOAD, 0, 0, _NUMBER_AT),
        *((_JUMP_IF_EQUAL, count - index + 5, 0, number) for index, number in enumerate(by_path)),
        (_JUMP_IF_EQUAL, 0, 4, utimensat),
        (_LOAD, 0, 0, _SECOND_ARGUMENT_AT),
        (_JUMP_IF_EQUAL, 0, 3, 0),
        (_LOAD, 0, 0, _SECOND_ARGUMENT_AT + 4),
        (_JUMP_IF_EQUAL, 0, 1, 0),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _SKIP),
    ]
