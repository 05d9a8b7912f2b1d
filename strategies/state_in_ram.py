"""Keep an optimizer's state in RAM. It comes to the card a piece at a time, where the optimizer's own step updates it.

So the weights are those that the optimizer alone would give, its checkpoints are the same, and accumulation,
clipping and loss scaling need not know. RAM holds the state and nothing else.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any
from unittest import mock

import torch

from autofit.plugin import BadInput

# A piece of Adam's state then takes 256 MB of the card, and its copies take far longer than the calls around them.
PIECE_WEIGHTS = 2**25
# These of torch.optim update each weight from its own gradient and state, so pieces make no difference.
_ELEMENTWISE = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD")


def offload_state(trainer: Any, pins: bool) -> None:
    def create(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        if not hasattr(optimizer, "autofit_state_in_ram"):
            optimizer.autofit_state_in_ram = StateInRam(optimizer, pins)
        return result

    def resume(original: Callable[[Any], None], checkpoint: Any) -> None:
        with loading_to_ram():
            original(checkpoint)

    trainer.create_optimizer = partial(create, trainer.create_optimizer)
    trainer._load_optimizer_and_scheduler = partial(resume, trainer._load_optimizer_and_scheduler)


def offload_every_optimizer(pins: bool) -> None:
    """Those that are made from now on. One that cannot be stepped in pieces keeps its state where it is."""
    initialise = torch.optim.Optimizer.__init__

    @wraps(initialise)
    def made(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        initialise(optimizer, *args, **kwargs)
        if _is_elementwise(optimizer):
            StateInRam(optimizer, pins)

    torch.optim.Optimizer.__init__ = made  # type: ignore[method-assign, assignment]


def _is_elementwise(optimizer: Any) -> bool:
    return type(optimizer) in [getattr(torch.optim, name) for name in _ELEMENTWISE]


@contextmanager
def loading_to_ram(**keywords: Any) -> Iterator[None]:
    """With several ranks, Trainer would read a saved optimizer onto the card."""
    load = torch.load
    keywords["map_location"] = "cpu"
    with mock.patch.object(torch, "load", lambda path, **given: load(path, **given | keywords)):
        yield


class StateInRam:
    """It works through the optimizer's hooks, since schedulers and accelerate keep their own copies of `step`."""

    def __init__(self, optimizer: Any, pins: bool) -> None:
        if not _is_elementwise(optimizer):
            raise BadInput(
                f"--offload optimizer steps a piece of a weight at a time, which would change what "
                f"{type(optimizer).__name__} does; use AdamW, or pass --offload none"
            )
        self._pins = pins
        # The weights whose state is in tensors of ours, and what is kept from torch during a step or a load.
        self._placed: set[torch.Tensor] = set()
        self._groups: list[dict[str, Any]] = []
        self._loaded: dict[torch.Tensor, dict[str, torch.Tensor]] = {}
        optimizer.register_step_pre_hook(self._step)
        optimizer.register_step_post_hook(self._after_step)
        optimizer.register_load_state_dict_pre_hook(self._load)
        optimizer.register_load_state_dict_post_hook(self._after_load)

    def _step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """It leaves no weights for the step that follows."""
        if closure := kwargs.get("closure", args[1] if len(args) > 1 else None):
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], {"closure": lambda: loss}
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(optimizer, group, weight)
        self._groups, optimizer.param_groups = optimizer.param_groups, []
        return args, kwargs

    def _after_step(self, optimizer: Any, *_: object) -> None:
        optimizer.param_groups = self._groups

    def _update(self, optimizer: Any, group: dict[str, Any], weight: torch.Tensor) -> None:
        assert weight.grad is not None
        before = dict(optimizer.state[weight])
        moments, cut = _moments(before), partial(_pieces, weight)
        after: dict[str, Any] = dict(moments) if weight in self._placed else {}
        counters = {name: value for name, value in before.items() if name not in moments}
        for at, (piece, gradient) in enumerate(zip(cut(weight.detach()), cut(weight.grad), strict=True)):
            piece.grad, state = gradient, {name: _own_copy(value) for name, value in counters.items()}
            for name, moment in moments.items():
                state[name] = cut(moment)[at].to(weight.device, weight.dtype, copy=True)
            _step_alone(optimizer, {**group, "params": [piece]}, state)
            for name in _moments(state):
                if name not in after:
                    pins = self._pins and weight.device != torch.device("cpu")
                    after[name] = torch.empty_like(weight, device="cpu", pin_memory=pins)
                cut(after[name])[at].copy_(state.pop(name))
            after |= state
        optimizer.state[weight] = after
        self._placed.add(weight)

    def _load(self, optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
        """torch would move the moments to their weights' device."""
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        states = {number: dict(state) for number, state in saved["state"].items()}
        self._loaded = {
            weight: {name: states[number].pop(name).cpu() for name in _moments(states[number])}
            for number, weight in zip(numbers, weights, strict=False)
            if number in states
        }
        return {**saved, "state": states}

    def _after_load(self, optimizer: Any) -> None:
        self._placed.clear()
        while self._loaded:
            weight, moments = self._loaded.popitem()
            optimizer.state[weight].update(moments)


def _moments(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The rest, such as the count of steps, are single numbers, which stay where they are."""
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor) and value.dim()}


def _own_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _pieces(weight: torch.Tensor, like_it: torch.Tensor) -> Sequence[torch.Tensor]:
    """Cut along the weight's outermost axis in memory, so that each piece is dense, as fused kernels need."""
    if weight.numel() <= PIECE_WEIGHTS:
        return [like_it]
    axis = max(range(weight.dim()), key=weight.stride)
    return torch.split(like_it, max(PIECE_WEIGHTS * weight.shape[axis] // weight.numel(), 1), axis)


def _step_alone(optimizer: Any, group: dict[str, Any], state: dict[str, Any]) -> None:
    """The optimizer's step for this group's one weight, with none of its hooks."""
    whole = optimizer.param_groups, optimizer.state
    optimizer.param_groups, optimizer.state = [group], defaultdict(dict, {group["params"][0]: state})
    try:
        type(optimizer).step.__wrapped__(optimizer)
    finally:
        optimizer.param_groups, optimizer.state = whole
