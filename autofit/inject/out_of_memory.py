"""Say what holds a card's memory at the moment that it runs out. Nothing was recorded, so the live objects tell."""

import gc
from collections import Counter
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

import torch

from autofit.inject.batching.own_code import callers, is_own_frame, variables_of
from autofit.nested import plain_tensors
from autofit.sizes import format_size

_MOST_NAMED = 6


def what_holds_memory(device: int, saved: Mapping[int, int], frame: FrameType | None) -> str:
    """The end of a sentence, and a line for each holder. `saved` has the activations' sizes, by their storages."""
    sizes, counted = Counter[str](), set[int]()

    def count(name: str, values: Iterable[Any]) -> None:
        for tensor in plain_tensors(list(values)):
            storage = tensor.untyped_storage()
            if storage.device == torch.device("cuda", device) and storage._cdata not in counted:
                counted.add(storage._cdata)
                sizes[name] += storage.nbytes()

    found = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor | torch.optim.Optimizer)]
    weights = [one for one in found if isinstance(one, torch.nn.Parameter)]
    count("weights", weights)
    count("gradients", (weight.grad for weight in weights))
    count(
        "optimizer state", (getattr(one, "state", {}) for one in found if not isinstance(one, torch.Tensor))
    )
    own = [one for one in callers(frame, set()) if is_own_frame(one)]
    for caller in own:
        for name, value in variables_of(caller).items():
            if isinstance(value, torch.Tensor | list | tuple | dict) and not name.startswith("__"):
                count(f"the variable {name} in {caller.f_code.co_filename}", [value])
    sizes["activations"] += sum(size for key, size in saved.items() if key not in counted)
    counted.update(saved)
    for tensor in (one for one in found if isinstance(one, torch.Tensor)):
        count(f"tensors of shape {list(tensor.shape)}", [tensor])
    sizes["what only torch holds"] += max(torch.cuda.memory_allocated(device) - sizes.total(), 0)
    where = f", at {own[0].f_code.co_filename}:{own[0].f_lineno}" if own else ""
    lines = [f"{format_size(size):>10}  {name}" for name, size in sizes.most_common(_MOST_NAMED) if size]
    return "\n".join([f"{where}. This held the memory:", *lines])
