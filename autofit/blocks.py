"""Find the models of a program that says nothing of them, and the blocks that they repeat."""

import gc
from collections import Counter
from typing import Any

# With this many blocks, one is small beside the rest, and its own parts need not be told apart.
_MANY = 6


def live_models() -> list[Any]:
    """The modules with weights that are no part of another."""
    import torch

    # Some objects fail when they are asked for their class.
    found = [one for one in gc.get_objects() if issubclass(type(one), torch.nn.Module)]
    modules = [one for one in found if "_modules" in vars(one)]
    parts = {id(child) for module in modules for child in module.children()}
    return [one for one in modules if id(one) not in parts and _weights([one])]


def repeated_blocks(module: Any) -> list[Any]:
    """The parts of its lists that are made of layers, and that share their class with another."""
    import torch

    lists = torch.nn.ModuleList, torch.nn.Sequential, torch.nn.ModuleDict
    children = [child for child in module.children() if not isinstance(child, torch.jit.ScriptModule)]
    counts = Counter(map(type, children) if isinstance(module, lists) else ())
    blocks = []
    for child in children:
        inner, count = repeated_blocks(child), counts[type(child)]
        has_layers = _weights(list(child.children())) and type(child).forward is not torch.nn.Module.forward
        # A stage of a convolutional net is repeated too, and mostly consists of blocks.
        is_stage = count < _MANY and 2 * _weights(inner) > _weights([child])
        blocks += [child] if count > 1 and has_layers and not is_stage else inner
    return list(dict.fromkeys(blocks))


def is_expert_stack(module: Any, weight: Any) -> bool:
    """Whether the module's weight has one matrix for each expert of a mixture."""
    return bool(weight.dim() == 3 and "expert" in type(module).__name__.lower())


def _weights(modules: list[Any]) -> int:
    return sum(getattr(one, "ds_numel", 0) or one.numel() for module in modules for one in _made(module))


def _made(module: Any) -> list[Any]:
    """A lazy layer's weights have no size before its first call."""
    from torch.nn.parameter import is_lazy

    return [weight for weight in module.parameters() if not is_lazy(weight)]
