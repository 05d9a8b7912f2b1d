"""Hold a strategy's change to a model's forward pass to the passes of which Trainer wants only the loss.

The chunked loss returns no logits, and the script may read them in `predict()`, in a callback or after training.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import update_wrapper
from typing import Any

_SWITCH = "autofit_switch"


class _Switch:
    def __init__(self, plain: Any, changed: Any) -> None:
        update_wrapper(self, plain, updated=())
        self.plain, self.changed, self.is_on = plain, changed, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.changed if self.is_on else self.plain)(*args, **kwargs)


def base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_prepared(model: Any) -> bool:
    return _SWITCH in vars(base_of(model))


@contextmanager
def preparing(model: Any) -> Iterator[None]:
    """Whatever replaces the model's `forward` meanwhile is then called only under `loss_only`."""
    base = base_of(model)
    plain = base.forward
    yield
    vars(base)[_SWITCH] = switch = _Switch(plain, base.forward)
    if base.forward != plain:
        base.forward = switch


@contextmanager
def loss_only(model: Any) -> Iterator[None]:
    switch = vars(base_of(model)).get(_SWITCH) or _Switch(None, None)
    was_on, switch.is_on = switch.is_on, True
    try:
        yield
    finally:
        switch.is_on = was_on


def attach(trainer: Any) -> None:
    train, predict = trainer.training_step, trainer.prediction_step

    def training_step(*args: Any, **kwargs: Any) -> Any:
        with loss_only(trainer.model):
            return train(*args, **kwargs)

    def prediction_step(model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **more: Any) -> Any:
        with loss_only(trainer.model) if prediction_loss_only else nullcontext():
            return predict(model, inputs, prediction_loss_only, *args, **more)

    trainer.training_step, trainer.prediction_step = training_step, prediction_step
