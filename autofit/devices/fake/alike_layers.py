"""Run only a few of a model's alike layers. periodic.py then writes the others into the trace.

The model keeps its full depth, so loading, the optimizer and saving are run as they are.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch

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
        self, layers: Sequence[Any], start: int, period: int, copies: int, recorder: FakeRecorder
    ) -> None:
        self.copies, self._recorder = copies, recorder
        self.boundaries: list[Boundary] = []
        self._output: Any = None
        end = start + (1 + copies) * period
        self._skipped = layers[start + period : end]
        _route(layers[start + period - 1], self._keeping_the_output)
        for layer in self._skipped:
            _route(layer, lambda *_, **__: self._output)
        for number in range(WATCHED + 1):
            _route(layers[end + number * period], partial(self._watched, number))

    @classmethod
    def of(
        cls, model: torch.nn.Module, recorder: FakeRecorder, reach: int, first: int = 0
    ) -> "AlikeLayers | None":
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
        kinds = next(
            (
                config.layer_types
                for config in configs
                if len(getattr(config, "layer_types", None) or ()) == len(layers)
            ),
            None,
        )
        names = [(kinds and kinds[index], _signature(layer)) for index, layer in enumerate(layers)]
        weights = sum(
            getattr(weight, "ds_numel", weight.numel()) for weight in layers[len(layers) // 2].parameters()
        )
        shortest = max(math.ceil(reach / max(weights, 1)), 1)
        choices = [
            (_copies(names, start, period) * period, -period, -start)
            for period in range(shortest, shortest + _LONGEST_PERIOD)
            for start in range(first, len(layers) // 2)
        ]
        skipped, period, start = map(abs, max(choices, key=lambda choice: (max(choice[0], 0), *choice[1:])))
        copies = _copies(names, start, period)
        return (
            cls(layers, start, period, copies, recorder)
            if copies > 0 and skipped >= _FEWEST_SKIPPED
            else None
        )

    def _keeping_the_output(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        self._output = None if self._recorder.span.phase == "backward" else output
        return output

    def _watched(self, number: int, call: Any, *args: Any, **kwargs: Any) -> Any:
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


def _route(layer: Any, through: Any) -> None:
    """A module calls this attribute, where it is set, in place of its hooks and its forward."""
    attribute(layer, "_compiled_call_impl")
    layer._compiled_call_impl = partial(through, attribute(layer, "_call_impl"))


def _is_of_transformers(layers: Any) -> bool:
    """Only their layers are known to be called once each, in order. A list of experts, for one, is not."""
    return all(
        any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(layer).__mro__) for layer in layers
    )


def _signature(layer: torch.nn.Module) -> Hashable:
    """Its classes, its weights' shapes, and the plain settings that could choose another path."""
    settings = [
        (
            type(module).__name__,
            *(
                (name, value)
                for name, value in vars(module).items()
                if isinstance(value, bool | str | None) or ("window" in name and isinstance(value, int))
            ),
        )
        for module in layer.modules()
    ]
    return hash(
        (
            *settings,
            *(
                (getattr(weight, "ds_shape", weight.shape), weight.dtype, weight.requires_grad)
                for weight in layer.parameters()
            ),
        )
    )


def _copies(names: Sequence[Hashable], start: int, period: int) -> int:
    """How many periods can be skipped in the run of alike layers from `start`."""
    end = next(
        (index for index in range(start + period, len(names)) if names[index] != names[index - period]),
        len(names),
    )
    return (end - start) // period - WATCHED - 2
