"""Checkpoint the repeated blocks of a model that has no switch for it, and keep saved activations in RAM.

A block's class gets a new `forward`, and the block only a mark. So its weights keep their names, and it can be copied
and pickled as before.
"""

import copy
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from autofit.plugin import live_models, repeated_blocks

_MARK = "is_recomputed"
# Running statistics are below this many numbers. Masks and tables are above it, and do not change.
_MOST_COPIED = 2**16
# A smaller activation is not worth a trip over the bus.
_LEAST_MOVED_BYTES = 2**16
# A cache of keys and values is an object with a list of objects.
_DEPTH = 4


def recompute_blocks(every: int) -> None:
    """The models are looked for as each optimizer is made, and else at the first forward pass."""
    known: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
    initialise = torch.optim.Optimizer.__init__

    def mark_all() -> None:
        first_pass.remove()
        for model in live_models():
            known.update({id(weight): weight for weight in model.parameters()})
            for block in repeated_blocks(model)[::every]:
                _wrap_forward(type(block))
                vars(block)[_MARK] = True

    @wraps(initialise)
    def made(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        initialise(optimizer, *args, **kwargs)
        if any(id(weight) not in known for group in optimizer.param_groups for weight in group["params"]):
            mark_all()

    def called(module: torch.nn.Module, _: object) -> None:
        may_train = not torch.compiler.is_compiling() and torch.is_grad_enabled()
        if may_train and any(weight.requires_grad for weight in module.parameters()):
            mark_all()

    first_pass = torch.nn.modules.module.register_module_forward_pre_hook(called)
    torch.optim.Optimizer.__init__ = made  # type: ignore[method-assign, assignment]


def _wrap_forward(kind: Any) -> None:
    own = kind.forward
    if getattr(own, _MARK, None) is kind:
        return

    @wraps(own)
    def forward(block: Any, *args: Any, **kwargs: Any) -> Any:
        if type(block) is not kind or not (getattr(block, _MARK, False) and torch.is_grad_enabled()):
            return own(block, *args, **kwargs)
        if torch.compiler.is_compiling():  # The compiler itself changes each buffer once.
            return checkpoint(lambda *given: own(block, *given, **kwargs), *args, use_reentrant=False)
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        tensors = {key: value for key, value in given.items() if isinstance(value, torch.Tensor)}
        call = _Call(
            own, block, {key: None if key in tensors else given[key] for key in given}, list(tensors)
        )
        return checkpoint(call, *tensors.values(), use_reentrant=False)

    setattr(forward, _MARK, kind)
    kind.forward = forward


class _Call:
    """One call of a block. When it is made again, it finds all as it was the first time, and changes nothing."""

    def __init__(
        self, forward: Callable[..., Any], block: Any, given: dict[Any, Any], keys: list[Any]
    ) -> None:
        """`keys` are those of `given` whose tensors come with each call."""
        self._forward, self._block, self._keys = forward, block, keys
        self._first: dict[Any, Any] | None = given
        self._held: list[torch.Tensor] = []
        self._given = _snapshot(given, self._held, _DEPTH)
        self._buffers = []
        for module in block.modules():
            for name, buffer in module._buffers.items():
                if buffer is not None and buffer.numel() <= _MOST_COPIED:
                    self._buffers.append((module._buffers, name, buffer.clone()))
                elif buffer is not None:
                    self._held.append(buffer)
        self._versions = _versions(self._held)
        self._draws = [(source, source[0]()) for source in _random_sources()]

    def __call__(self, *tensors: torch.Tensor) -> Any:
        if self._first is not None:
            given, self._first = self._first, None
            before = _versions(tensors)
            result = self._with(given, tensors)
            self._require(before == _versions(tensors))
            return result
        self._require(self._versions == _versions(self._held))
        with self._as_it_was():
            return self._with(_snapshot(self._given, [], _DEPTH), tensors)

    def _with(self, given: dict[Any, Any], tensors: tuple[torch.Tensor, ...]) -> Any:
        given = given | dict(zip(self._keys, tensors, strict=True))
        args = [given.pop(key) for key in list(given) if isinstance(key, int)]
        return self._forward(self._block, *args, **given)

    def _require(self, is_unchanged: bool) -> None:
        if not is_unchanged:
            name = type(self._block).__name__
            raise RuntimeError(f"{name} cannot be computed again, since what it reads is changed in place")

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        """torch sees to its own random draws."""
        with ExitStack() as stack:
            for buffers, name, before in self._buffers:
                stack.callback(buffers.__setitem__, name, buffers[name])
                buffers[name] = before.clone()
            for (get, put), before in self._draws:
                stack.callback(put, get())
                put(before)
            yield


def _versions(tensors: Any) -> list[int]:
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _random_sources() -> list[tuple[Any, Any]]:
    sources: list[tuple[Any, Any]] = [(random.getstate, random.setstate)]
    if drawing := sys.modules.get("numpy.random"):
        sources.append((drawing.get_state, drawing.set_state))
    return sources


def _snapshot(value: Any, tensors: list[torch.Tensor], depth: int) -> Any:
    """New containers around the same tensors, which are added to `tensors`. A caller may append to a list later."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
    elif depth and type(value) in (list, tuple):
        return type(value)(_snapshot(item, tensors, depth - 1) for item in value)
    elif depth and type(value) is dict:
        return {key: _snapshot(item, tensors, depth - 1) for key, item in value.items()}
    elif depth and type(getattr(value, "__dict__", None)) is dict and not callable(value):
        if (twin := copy.copy(value)) is not value:
            vars(twin).update(_snapshot(vars(value), tensors, depth))
        return twin
    return value


def keep_activations_in_ram() -> None:
    """Whatever a forward pass saves for its backward pass, but for the weights."""

    def pack(tensor: torch.Tensor) -> Any:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_cuda
        base = tensor if tensor._base is None else tensor._base
        if not is_plain or isinstance(base, torch.nn.Parameter) or tensor.nbytes < _LEAST_MOVED_BYTES:
            return tensor.detach()
        # All that it spans goes, so that it comes back with its strides, on which kernels depend.
        shape, strides = tensor.shape, tensor.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return tensor.device, shape, strides, tensor.detach().as_strided((span,), (1,)).cpu()

    def unpack(packed: Any) -> Any:
        if isinstance(packed, torch.Tensor):
            return packed
        device, shape, strides, values = packed
        return values.to(device).as_strided(shape, strides)

    torch.autograd.graph.saved_tensors_hooks(pack, unpack).__enter__()
