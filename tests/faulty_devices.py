"""CPU devices that fail, for real, in the ways that training runs do."""

import os
import signal
import time
import weakref
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autofit.devices.cpu import Cpu

CAP_BYTES = 120 * 2**20


class _Cap(TorchDispatchMode):
    """Raises what CUDA's allocator raises once live tensors pass the cap."""

    def __init__(self):
        super().__init__()
        self.live, self.total = {}, 0

    def _forget(self, key):
        self.total -= self.live.pop(key)[1]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if (key := id(storage)) not in self.live:
                    self.live[key] = (
                        weakref.ref(storage, lambda _, key=key: self._forget(key)),
                        storage.nbytes(),
                    )
                    self.total += storage.nbytes()
        if self.total > CAP_BYTES:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB.")
        return result


class Capped(Cpu):
    def enter(self, setup):
        _Cap().__enter__()
        return super().enter(setup)


class _InStep(Cpu):
    def mark(self, *_):
        self.fail()


class Hangs(_InStep):
    def fail(self):
        time.sleep(600)


class Killed(_InStep):
    def fail(self):
        os.kill(os.getpid(), signal.SIGKILL)


class BusError(_InStep):
    """Touches a mapped page that its file no longer has, as happens in a full /dev/shm."""

    def fail(self):
        import mmap
        import tempfile

        with tempfile.TemporaryFile() as file:
            file.truncate(8192)
            pages = mmap.mmap(file.fileno(), 8192)
            file.truncate(0)
            pages[4096] = 1


class Buggy(_InStep):
    def fail(self):
        raise KeyError("out of memory is only the name of this key")


class Greedy(_InStep):
    def fail(self):
        torch.empty(2**60, dtype=torch.uint8)


class FullDisk(_InStep):
    def fail(self):
        Path("/dev/full").write_text("checkpoint")


class SecondRankRunsOut(_InStep):
    def fail(self):
        if os.environ["RANK"] == "1":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB.")


class FullFineTuningCannotSave(Cpu):
    def enter(self, setup):
        if setup.peft is None:
            torch.save = lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)
        return setup
