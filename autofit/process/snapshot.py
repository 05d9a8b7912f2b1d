"""A loaded model or a built Trainer on its way to child processes.

It is pickled once, without its large tensors. Those go to a file each, and the weights only if a trial needs their
values. A dry run and a virtual GPU take their sizes alone. torch is imported late, since a caller may not have it.
"""

import io
import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofit.errors import AutofitError
from autofit.process import payload

# A torch.UntypedStorage, and those of a process by their address in torch.
Storage = Any
Storages = dict[int, Storage]
# Up to this size the CUDA allocator keeps tensors apart from the large ones, and a virtual GPU holds their values.
SMALL_BYTES = 2**20
# The RAM that writing a tensor takes.
_CHUNK_BYTES = 2**26
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
# While a Snapshot loads: the device that stands for the caller's card, and whether weights get their values.
_loading: ContextVar[tuple[str, bool]] = ContextVar("loading")


def bytes_of(storage: Storage) -> Any:
    import torch

    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _mapped(file: Path) -> Any:
    """Its bytes as a tensor that takes no RAM of its own, and outlives the file."""
    import torch

    return torch.from_file(str(file), shared=False, size=file.stat().st_size, dtype=torch.uint8)


def store(storage: Storage, folder: Path) -> Any:
    """Write it unless it is there, and return the file's bytes."""
    file = folder / str(storage._cdata)
    try:
        if not file.exists():
            with file.open("wb") as opened:
                for chunk in bytes_of(storage).split(_CHUNK_BYTES):
                    # A copy, since a storage that NumPy has seen can no longer be resized.
                    opened.write(chunk.to("cpu", copy=True).numpy())
    except OSError as error:
        raise AutofitError(
            f"the tensors of this process cannot be written to {folder.parent}: {error.strerror}; "
            "point TMPDIR to another disk"
        ) from None
    return _mapped(file)


@dataclass(frozen=True)
class _Block:
    """One storage, however many tensors share it."""

    content: bytes | Path
    size_bytes: int
    on_card: bool
    is_weight: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_block, tuple(vars(self).values())


def _load_block(content: bytes | Path, size_bytes: int, on_card: bool, is_weight: bool) -> Any:
    import torch

    card, computes = _loading.get()
    block = torch.empty(size_bytes, dtype=torch.uint8, device=card if on_card else "cpu")
    if isinstance(content, bytes):
        return block.copy_(torch.frombuffer(bytearray(content), dtype=torch.uint8))
    return block.copy_(_mapped(content)) if computes or not is_weight else block


def _load_tensor(kind: Any, block: Any, dtype: Any, layout: tuple[Any, ...], requires_grad: bool) -> Any:
    import torch

    whole = block[: len(block) - len(block) % dtype.itemsize].view(dtype)
    return torch.Tensor._make_subclass(kind, whole.as_strided(*layout).detach(), requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


class Parcel:
    """Pickles a value, and notes the storages that it has."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.storages = folder, Storages()
        self._blocks: dict[int, _Block] = {}

    def write(self, value: object, file: Path) -> None:
        with file.open("wb") as opened:
            payload.dump(value, opened, self._reduce)

    def store(self, *, weights: bool) -> None:
        """Write the large tensors: the weights, or the others."""
        for key, block in self._blocks.items():
            if isinstance(block.content, Path) and block.is_weight == weights:
                store(self.storages[key], self.folder)

    def _reduce(self, value: Any) -> Any:
        import torch

        kind = type(value)
        if issubclass(kind, torch.Tensor):
            is_plain = kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not value.is_meta
            if is_plain and value.layout == torch.strided and value.numel():
                layout = tuple(value.shape), value.stride(), value.storage_offset()
                parts = kind, self._block(value), value.dtype, layout, value.requires_grad
                return _load_tensor, parts, vars(value) or None, None, None, _set_attributes
        elif kind in _LOCKS:
            return _LOCKS[kind], ()
        elif issubclass(kind, io.IOBase) and not issubclass(kind, io.StringIO | io.BytesIO):
            if value.closed or value.writable():  # A callback's log, which a trial must not add to.
                return open, (os.devnull, "w" if issubclass(kind, io.TextIOBase) else "wb")
        elif kind.__module__.startswith("accelerate."):
            if kind.__name__ == "Accelerator":  # It belongs to its process, so a child makes its own.
                return object.__new__, (kind,)
            if kind.__name__ == "ConvertOutputsToFp32":  # It refuses to be pickled.
                return kind, (value.model_forward,)
        return NotImplemented

    def _block(self, tensor: Any) -> _Block:
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self._blocks:
            is_small = storage.nbytes() <= SMALL_BYTES
            content = (
                bytes_of(storage).to("cpu", copy=True).numpy().tobytes()
                if is_small
                else self.folder / str(key)
            )
            # Quantised weights are bytes. Wider whole numbers are ids and labels, which code branches on.
            is_weight = tensor.is_floating_point() or str(tensor.dtype).endswith("int8")
            self._blocks[key] = _Block(content, storage.nbytes(), tensor.is_cuda, is_weight)
            self.storages[key] = storage
        return self._blocks[key]


@dataclass(frozen=True)
class Snapshot:
    """What a child gets in the place of an InMemory."""

    file: Path

    def __call__(self, card: str, computes: bool) -> Any:
        _loading.set((card, computes))
        with self.file.open("rb") as opened:
            return payload.load(opened)


class InMemory:
    """The user's own object. Calling this gives it: in the caller the object itself, and in a child a copy."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.for_child: Callable[..., Any] | None = None

    def __call__(self, *_: object) -> Any:
        return self.value

    def pack(self, parcel: Parcel, file: Path) -> None:
        parcel.write(self.value, file)
        self.for_child = Snapshot(file)

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self.for_child,)


def _itself(value: object) -> object:
    return value
