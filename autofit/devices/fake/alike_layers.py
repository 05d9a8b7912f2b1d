"""Run only a few of a model's alike layers. periodic.py then writes the others into the trace.

The model keeps its full depth, so loading, the optimizer and saving are run as they are.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.nn import Module

from autofit.devices.fake.periodic import WATCHED, Boundary
from autofit.devices.fake.recorder import FakeRecorder
from autofit.hooks.upstream import attribute

# Layers may alternate, as with sliding windows or checkpointing of every second one.
_LONGEST_PERIOD = 6
# With fewer, the saving is not worth the chance of having to run again.
_FEWEST_SKIPPED = 4
# Models with these gather a tensor from every layer.
_COLLECTING = ("output_router_logits", "output_hidden_states", "output_attentions")


class AlikeLayers:
    """In order: one period that runs, those that are skipped, the watched ones, and one more that runs."""

    def __init__(
        self, layers: Sequence[Module], start: int, period: int, copies: int, recorder: FakeRecorder
    ) -> None:
        self.copies, self._recorder = copies, recorder
        self.boundaries: list[Boundary] = []
        self._output: object = None
        end = start + (1 + copies) * period
        self._skipped = layers[start + period : end]
        _route(layers[start + period - 1], self._keeping_the_output)
        for layer in self._skipped:
            _route(layer, lambda *_, **__: self._output)
        for number in range(WATCHED + 1):
            _route(layers[end + number * period], partial(self._watched, number))

    @classmethod
    def of(cls, model: Module, recorder: FakeRecorder, reach: int, first: int = 0) -> "AlikeLayers | None":
        """`reach` is how many weights ahead a layer may fetch. A period spans at least that many.

        The layers before `first` run too.
        """
        modules = list(model.modules())
        configs: list[Any] = [module.config for module in modules if "config" in vars(module)]
        if any(getattr(config, name, False) for config in configs for name in _COLLECTING):
            return None
        lists = [module for module in modules if isinstance(module, torch.nn.ModuleList)]
        layers = list(max(lists, key=lambda layers: (_is_of_transformers(layers), len(layers)), default=()))
        if len(layers) < WATCHED + 2 + _FEWEST_SKIPPED or not _is_of_transformers(layers):
            return None
        listed = (getattr(config, "layer_types", None) or () for config in configs)
        kinds = next((kinds for kinds in listed if len(kinds) == len(layers)), [None] * len(layers))
        names = [(kind, _signature(layer)) for kind, layer in zip(kinds, layers, strict=True)]
        weights = sum(
            getattr(weight, "ds_numel", weight.numel()) for weight in layers[len(layers) // 2].parameters()
        )
        shortest = max(math.ceil(reach / max(weights, 1)), 1)
        choices = product(range(shortest, shortest + _LONGEST_PERIOD), range(first, len(layers) // 2))
        period, start = max(choices, key=lambda choice: choice[0] * _copies(names, *choice))
        copies = _copies(names, period, start)
        return cls(layers, start, period, copies, recorder) if copies * period >= _FEWEST_SKIPPED else None

    def _keeping_the_output(self, call: Callable[..., object], *args: object, **kwargs: object) -> object:
        output = call(*args, **kwargs)
        self._output = None if self._recorder.span.phase == "backward" else output
        return output

    def _watched(self, number: int, call: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        self._output = None
        if self._recorder.span.phase != "backward":  # Checkpointing may call it again.
            self._note(number)
            if (node := (args[0] if args else kwargs["hidden_states"]).grad_fn) is not None:
                node.register_prehook(lambda _: self._note(number))
        return call(*args, **kwargs)

    def _note(self, number: int) -> None:
        trace = self._recorder.trace
        self.boundaries.append(
            Boundary(number, len(trace.events), len(trace.spans) - 1, Counter(self._recorder.span.work))
        )

    def give_gradients(self) -> None:
        """So that the optimizer treats every weight. The trace gets their memory with the rest of their layers."""
        with self._recorder.unrecorded():
            for layer in self._skipped[::-1]:
                for weight in list(layer.parameters())[::-1]:
                    if weight.requires_grad:
                        weight.grad = torch.empty_like(weight)
                        for hook in list((attribute(weight, "_post_accumulate_grad_hooks") or {}).values()):
                            hook(weight)


def _route(layer: Module, through: Callable[..., object]) -> None:
    """A module calls this attribute, where it is set, in place of its hooks and its forward."""
    attribute(layer, "_compiled_call_impl")
    layer._compiled_call_impl = partial(through, attribute(layer, "_call_impl"))


def _is_of_transformers(layers: Iterable[Module]) -> bool:
    """Only their layers are known to be called once each, in order. A list of experts, for one, is not."""
    return all(
        any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(layer).__mro__) for layer in layers
    )


def _signature(layer: Module) -> Hashable:
    """Its classes, its weights' shapes, and the plain settings that could choose another path."""
    classes = [type(module).__name__ for module in layer.modules()]
    settings = [
        (index, name, value)
        for index, module in enumerate(layer.modules())
        for name, value in vars(module).items()
        if isinstance(value, bool | str | None) or ("window" in name and isinstance(value, int))
    ]
    weights = [
        (getattr(one, "ds_shape", one.shape), one.dtype, one.requires_grad) for one in layer.parameters()
    ]
    return hash((*classes, *settings, *weights))


def _copies(names: Sequence[Hashable], period: int, start: int) -> int:
    """How many periods can be skipped in the run of alike layers from `start`."""
    end = next(
        (index for index in range(start + period, len(names)) if names[index] != names[index - period]),
        len(names),
    )
    return (end - start) // period - WATCHED - 2
