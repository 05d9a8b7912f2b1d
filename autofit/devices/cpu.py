"""Training on the CPU, whose only budget is RAM. The watchdog holds that one."""

import ctypes
import platform

from autofit.devices.base import MMAP_THRESHOLD_BYTES, Device
from autofit.setup import Setup

# glibc's malloc.h. Left alone, glibc raises this threshold to 32 MB and then keeps freed tensors in a heap
# that fragments, so that RAM creeps up over a run and no short trial could vouch for a long one.
_M_MMAP_THRESHOLD = -3


class Cpu(Device):
    name = "cpu"
    collectives = "gloo"

    def enter(self, setup: Setup) -> Setup:
        return_freed_tensors()
        return setup


def return_freed_tensors() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)


def exit_without_destructors() -> None:
    """Once Python has shut down, the libraries of a CUDA build would page in 100 MB more, only to clean up."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
