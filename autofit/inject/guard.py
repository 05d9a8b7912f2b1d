"""Let training survive a batch that would not fit, by moving its oldest saved activations to RAM.

They come back unchanged in the backward pass, so the result is the same. No rank has to agree with another.
"""

import atexit
import os
import sys
import threading
import weakref
from collections import OrderedDict
from contextlib import suppress
from typing import Any

import torch

from autofit.hooks.upstream import lookup, wrap
from autofit.inject.out_of_memory import what_holds_memory
from autofit.nested import tensors_in
from autofit.sizes import MIB, format_size

# A smaller tensor is not worth moving.
_LEAST_BYTES = MIB
# Asking the allocator takes as long as several operators, so it is asked after each such share of the card is saved.
_ASKED_EVERY = 1 / 64
# The room to leave: this many of the largest saved tensor, as a loss needs for its logits, and a share for gaps.
_LARGEST_TIMES, _GAPS = 4, 0.03
# Passes that begin with live bytes within this factor are alike, and this many that have fitted are remembered.
_SAME_LEVEL, _MOST_REMEMBERED = 1.005, 16


class _Storage:
    """One that saved tensors are views of: on the card, or in RAM."""

    def __init__(self, storage: Any) -> None:
        self.storage, self.device, self.size_bytes = storage, storage.device, storage.nbytes()
        self.saved: list[weakref.ref[_Saved]] = []


class _Saved:
    __slots__ = ("__weakref__", "home", "tensor", "version", "view")

    def __init__(self, tensor: torch.Tensor, home: _Storage) -> None:
        self.tensor: torch.Tensor | None = tensor.detach()
        self.home, self.version = home, tensor._version
        self.view: tuple[Any, ...] = ()


class Guard:
    def __init__(self, device: str = "cuda") -> None:
        self._device = device
        # Those on the card, the oldest first.
        self._resident: OrderedDict[int, weakref.ref[_Storage]] = OrderedDict()
        self.moved_bytes = self._moved_in_pass = self._unasked_bytes = self.largest_bytes = 0
        # How large this pass's largest tensor may be, which logits show only when it is too late.
        self.expected_bytes = 0
        # The most that was live at a check: in this pass, and in any that came through with nothing moved.
        self._level_bytes = self._safe_bytes = 0
        self._capacity_bytes = 0
        self._is_in_backward = self._has_said = False
        self._failure: str | None = None

    def hooks(self) -> Any:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def capacity_bytes(self) -> int:
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda: 1)()
        return min(free_bytes + torch.cuda.memory_reserved(), int(fraction * total_bytes))

    def live_bytes(self) -> int:
        stats = torch._C._cuda_memoryStats(torch.cuda.current_device())
        return int(stats["allocated_bytes"]["all"]["current"])

    def _pack(self, tensor: torch.Tensor) -> Any:
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.nbytes < _LEAST_BYTES:
            return tensor.detach() if tensor.grad_fn else tensor, tensor._version
        if tensor.device.type != self._device or isinstance(tensor._base, torch.nn.Parameter):
            return tensor.detach(), tensor._version
        if self._is_in_backward or not self._capacity_bytes:
            self._begin_pass()
        storage = tensor.untyped_storage()
        known = self._resident.get(storage._cdata)
        if (home := known() if known else None) is None:
            home = _Storage(storage)
            self._resident[storage._cdata] = weakref.ref(home)
            self.largest_bytes = max(self.largest_bytes, home.size_bytes)
            self._unasked_bytes += home.size_bytes
        home.saved.append(weakref.ref(saved := _Saved(tensor, home)))
        if self._unasked_bytes > _ASKED_EVERY * self._capacity_bytes:
            self._unasked_bytes, live_bytes = 0, self.live_bytes()
            self._level_bytes = max(self._level_bytes, live_bytes)
            if self._moved_in_pass or live_bytes > self._safe_bytes:
                self._make_room(live_bytes)
        return saved

    def _begin_pass(self) -> None:
        if not self._moved_in_pass:
            self._safe_bytes = max(self._safe_bytes, self._level_bytes)
        self._level_bytes = self._moved_in_pass = self.largest_bytes = self._unasked_bytes = 0
        self._resident = OrderedDict(
            (key, home) for key, home in self._resident.items() if home() is not None
        )
        self._is_in_backward = False
        self._capacity_bytes = self._capacity_bytes or self.capacity_bytes()

    def _make_room(self, live_bytes: int) -> None:
        def excess_bytes() -> float:
            largest_bytes = max(self.largest_bytes, self.expected_bytes)
            return live_bytes + _LARGEST_TIMES * largest_bytes - (1 - _GAPS) * self._capacity_bytes

        if excess_bytes() > 0:  # Other processes may have taken some, or given it back.
            self._capacity_bytes = self.capacity_bytes()
        while self._resident and excess_bytes() + _ASKED_EVERY * self._capacity_bytes > 0:
            if (home := self._resident.popitem(last=False)[1]()) is not None:
                self._move(home)
                live_bytes = self.live_bytes()

    def _move(self, home: _Storage) -> None:
        for saved in filter(None, (one() for one in home.saved)):
            if (tensor := saved.tensor) is not None and tensor._version == saved.version:
                saved.view = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
                saved.tensor = None
        home.storage = torch.UntypedStorage(home.size_bytes, device="cpu").copy_(home.storage)
        self.moved_bytes += home.size_bytes
        self._moved_in_pass += home.size_bytes
        if not self._has_said:
            self._has_said = True
            print(
                "autofit: this batch would not fit, so some of its activations wait in RAM.", file=sys.stderr
            )

    def _unpack(self, saved: Any) -> Any:
        """torch leaves it to the hooks to see that a saved tensor has not changed."""
        self._is_in_backward = True
        tensor, version = saved if type(saved) is tuple else (saved.tensor, saved.version)
        if tensor is not None and tensor._version != version:
            raise RuntimeError(
                "a tensor that is needed for the gradient has been modified by an inplace operation"
            )
        if self._moved_in_pass:
            self._make_room(self.live_bytes())
        if tensor is not None:
            return tensor
        home, (dtype, *place) = saved.home, saved.view
        storage = torch.UntypedStorage(home.size_bytes, device=home.device).copy_(home.storage)
        return torch.empty(0, dtype=dtype, device=home.device).set_(storage, *place)

    def on_out_of_memory(self, device: int, wanted_bytes: int, *_: int) -> None:
        """The script or cuDNN may get by without it, so nothing is said until the process ends."""
        homes = filter(None, (home() for home in self._resident.values()))
        saved = {home.storage._cdata: home.size_bytes for home in homes}
        with suppress(Exception):
            held = what_holds_memory(device, saved, sys._getframe(1))
            self._failure = (
                f"autofit: it ran out of VRAM when it wanted {format_size(wanted_bytes)} more{held}"
            )

    def forgive(self) -> None:
        """Training has gone on, so an allocation that failed did no harm."""
        self._failure = None

    def at_exit(self) -> None:
        if self._failure is None:
            return
        print(self._failure, file=sys.stderr, flush=True)
        has_peers = torch.distributed.is_available() and torch.distributed.is_initialized()
        if has_peers and isinstance(getattr(sys, "last_value", None), torch.cuda.OutOfMemoryError):
            os._exit(1)  # NCCL would wait for the ranks that are waiting for this one.


class _Sentry:
    """The guard's hooks cost a tenth of the host's time, so a pass does without them if one as large has fitted."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self._hooks = guard, guard.hooks()
        self._hooks.__enter__()
        self._is_armed, self._is_inside = True, False
        # For a pass: the live bytes as it begins, the numbers in its inputs, and their longest side.
        self._pass: tuple[int, int, int] | None = None
        self._fitted: list[tuple[int, int, int]] = []
        self._moved_bytes, self._bytes_per_number = 0, 0.0

    def install(self) -> None:
        own = torch.nn.Module.__call__

        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._is_inside or not torch.is_grad_enabled():
                return own(module, *args, **kwargs)
            if threading.current_thread() is threading.main_thread() and torch.cuda.is_initialized():
                self._before(list(tensors_in((args, kwargs))), module)
            self._is_inside = True
            try:
                return own(module, *args, **kwargs)
            finally:
                self._is_inside = False

        torch.nn.Module.__call__ = call  # type: ignore[method-assign]
        wrap("torch.autograd:backward", self._backward)

    def _before(self, inputs: list[torch.Tensor], module: Any) -> None:
        if next(module.parameters(), None) is None:
            return
        live_bytes, numbers, longest = self._pass or (self._guard.live_bytes(), 0, 0)
        numbers += sum(map(torch.Tensor.numel, inputs))
        self._pass = live_bytes, numbers, max([longest, *(size for one in inputs for size in one.shape)])
        self._guard.expected_bytes = int(self._bytes_per_number * numbers) or _logits_bytes(inputs, module)
        self._arm(not (inputs and any(map(self._covers, self._fitted))))

    def _covers(self, fitted: tuple[int, int, int]) -> bool:
        assert self._pass is not None
        return (
            self._pass[0] <= fitted[0] * _SAME_LEVEL
            and self._pass[1] <= fitted[1]
            and self._pass[2] <= fitted[2]
        )

    def _arm(self, is_wanted: bool) -> None:
        """Only where nobody else's hooks lie on top, as those of checkpointing may."""
        if is_wanted != self._is_armed:
            top = torch._C._autograd._top_saved_tensors_default_hooks(True)
            if top is None and is_wanted:
                self._hooks.__enter__()
            elif top is not None and top[0] == self._hooks.pack_hook:
                self._hooks.__exit__()
            else:
                return
            self._is_armed = is_wanted

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> None:
        was_inside, self._is_inside = self._is_inside, True
        try:
            backward(*args, **kwargs)
        finally:
            self._is_inside = was_inside
        if was_inside or self._pass is None:
            return
        if self._is_armed and self._pass[1]:
            self._bytes_per_number = self._guard.largest_bytes / self._pass[1]
        if self._is_armed and self._guard.moved_bytes == self._moved_bytes:
            self._fitted = [self._pass, *self._fitted[:_MOST_REMEMBERED]]
        self._pass, self._moved_bytes = None, self._guard.moved_bytes
        self._guard.forgive()


def _logits_bytes(inputs: list[torch.Tensor], module: Any) -> int:
    """Before any pass has told: a row of the widest layer for each token."""
    tokens = max((one.numel() for one in inputs if one.dtype == torch.long), default=0)
    return (
        4 * tokens * int(max(getattr(part, "out_features", 0) for part in module.modules())) if tokens else 0
    )


def guard_training() -> Guard:
    """For the rest of this process. Forward passes of other threads are not guarded."""
    sentry = _Sentry(guard := Guard())
    if hasattr(
        torch._C._autograd, "_top_saved_tensors_default_hooks"
    ):  # With an older torch the hooks stay on.
        sentry.install()
    observe = lookup("torch._C:_cuda_attach_out_of_memory_observer")
    torch.cuda._lazy_call(lambda: observe(guard.on_out_of_memory))
    atexit.register(guard.at_exit)
    return guard
