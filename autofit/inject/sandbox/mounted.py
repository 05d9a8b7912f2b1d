"""Give a command the kernel's own overlay of its folder, which also takes the writes of a shell and of compiled code.

It needs a mount namespace, which Docker's default profile and Ubuntu 24.04 refuse to users.
"""

import ctypes
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path

# From linux/sched.h and linux/mount.h.
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_PRIVATE_BELOW = 0x4000 | 0x40000


def can_mount(folder: Path, scratch: Path, shared: Iterable[str]) -> bool:
    """`shared` are the paths whose writes autofit has to see. An overlay would hide those, and other mounts."""
    if sys.platform != "linux" or re.search(r"[,:\\\s]", f"{folder}{scratch}"):
        return False
    mounts = [
        line.split()[4] for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    ]
    inside = [*shared, *(mount for mount in mounts if mount != str(folder))]
    if any(Path(path).is_relative_to(folder) for path in inside):
        return False
    try:
        subprocess.run(["true"], preexec_fn=partial(mount_over, folder, scratch / "tried"), check=True)
    except (subprocess.SubprocessError, OSError):
        return False
    return True


def mount_over(folder: Path, scratch: Path) -> None:
    """For this process and all that it starts, which then work in the overlay."""
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.getuid(), os.getgid()

    def checked(status: int) -> None:
        if status:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    for name in ("upper", "work"):
        (scratch / name).mkdir(parents=True)
    options = f"lowerdir={folder},upperdir={scratch}/upper,workdir={scratch}/work"
    if libc.unshare(_NEW_MOUNTS):
        checked(libc.unshare(_NEW_USER | _NEW_MOUNTS))
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
        options += ",userxattr"
    checked(libc.mount(None, b"/", None, _PRIVATE_BELOW, None))
    checked(libc.mount(b"overlay", os.fsencode(folder), b"overlay", 0, os.fsencode(options)))
    os.chdir(folder)


def unlock(scratch: Path) -> None:
    """The kernel leaves a folder that even its owner may not enter, and so could not remove."""
    for folder in scratch.glob("*/work/work"):
        folder.chmod(0o700)
