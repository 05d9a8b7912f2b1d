"""Fake tensors: plain CPU tensors of any size that own no memory.

They are not a subclass and not on the meta device, so model code, autocast, PEFT and DeepSpeed take the same
paths as with real tensors, and views of them run at native speed. `cpu:1` stands for the GPU.

Private torch hooks: a storage built on a foreign pointer is the only way to a storage with a size and no
memory, and a wrapper subclass is the only way to a tensor that keeps the index of `cpu:1`.
"""

import ctypes
import itertools
import mmap
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from autofit.trace.base import Place

HOST = torch.device("cpu")
CARD = torch.device("cpu", 1)

# Whatever reads a fake tensor without an operator, such as tolist(), finds these never-touched zeros.
_ZEROS = mmap.mmap(-1, 2**28)
_BASE = ctypes.addressof(ctypes.c_char.from_buffer(_ZEROS))
# Libraries tell tied weights by their address, so each fake tensor gets its own.
_ADDRESSES = (_BASE + 64 * (count % 2**20) for count in itertools.count(1))

_storage_at = torch._C._construct_storage_from_data_pointer


class _OnCard(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


@cache
def _seed(dtype: torch.dtype, on_card: bool) -> torch.Tensor:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        if not on_card:
            return torch.empty(0, dtype=dtype, device=HOST)
        seed: torch.Tensor = torch.ops.aten.alias(
            torch.Tensor._make_wrapper_subclass(_OnCard, (0,), device=CARD, dtype=dtype)
        )
        return seed


def fake_storage(size_bytes: int, on_card: bool, backing: torch.UntypedStorage | None = None) -> Any:
    """A storage of this size. It holds values only where `backing`, a real storage, is given."""
    address = next(_ADDRESSES) if backing is None else backing.data_ptr()
    storage: Any = _storage_at(address, CARD if on_card else HOST, size_bytes)
    storage.backing = backing
    storage.known = backing is not None
    return storage


def view_of(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    shape: Sequence[int],
    stride: Sequence[int],
    offset: int = 0,
) -> torch.Tensor:
    return _seed(dtype, storage.device == CARD).data.set_(storage, offset, shape, stride)


def block_of(tensor: torch.Tensor) -> int | None:
    """Its number in the trace. None for a tensor that is empty, or was not recorded."""
    return getattr(tensor.untyped_storage(), "block", None)


def place_of(tensor: torch.Tensor) -> Place:
    return getattr(tensor.untyped_storage(), "place", Place.HOST)


def is_known(tensor: torch.Tensor) -> bool:
    """Whether the tensor holds real values. One that was made outside the dry run does."""
    return bool(getattr(tensor.untyped_storage(), "known", True))


def is_on_card(tensor: torch.Tensor) -> bool:
    return tensor.device.index == 1


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """A known tensor as one that torch's kernels can compute with. Both share their memory."""
    backing = getattr(tensor.untyped_storage(), "backing", None)
    if backing is None:
        return tensor
    return view_of(backing, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
