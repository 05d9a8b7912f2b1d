"""The tensors inside a batch, an output or an operator's arguments. It also runs in a user's command.

torch's pytree does the walk. It takes a container whose class nobody registered, such as a tokenizer's
BatchEncoding, for a leaf, so those are opened here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_iter, tree_map

T = TypeVar("T")
# One overload of an operator, such as aten.add.Tensor, and what a dispatch mode gets with it.
Operator = torch._ops.OpOverload
Args = tuple[Any, ...]
Keywords = dict[str, Any]


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    for leaf in tree_iter(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, Mapping | list | tuple):
            yield from tensors_in(list(leaf.values() if isinstance(leaf, Mapping) else leaf))


def plain_tensors(value: object) -> Iterator[torch.Tensor]:
    """Those that have a storage. A wrapper such as DTensor gives the tensors inside it."""
    for tensor in tensors_in(value):
        if hasattr(tensor, "__tensor_flatten__"):
            yield from plain_tensors([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
        elif tensor.layout == torch.strided:
            yield tensor


def map_nested(kind: type[T], change: Callable[[T], object], value: object) -> Any:
    """`value` in new containers of the same classes, with `change` applied to everything of this kind."""

    def visit(leaf: Any) -> object:
        if isinstance(leaf, kind):
            return change(leaf)
        if isinstance(leaf, Mapping):
            container: Any = type(leaf)
            return container(map_nested(kind, change, dict(leaf)))
        return leaf

    return tree_map(visit, value, is_leaf=lambda node: isinstance(node, kind))


def map_arguments(kind: type[T], change: Callable[[T], object], value: Any) -> Any:
    """`map_nested` for an operator's arguments or results, which are plain lists, tuples and dicts.

    It runs for every operator. pytree takes 20 µs a call and this takes 3, which is a tenth of a dry run's time.
    """
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([map_arguments(kind, change, item) for item in value])
    if type(value) is dict:
        return {name: map_arguments(kind, change, item) for name, item in value.items()}
    return value
