"""Paged 8-bit AdamW: its state is in CUDA's managed memory, which the driver moves to RAM when the card is full."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When


class PagedOptimizer(Strategy):
    key = "optimizer"
    order = 41
    code = "resuming with paged state"
    changes_training = True

    def options(self, context: Context) -> list[Option]:
        pages = context.budget.on_gpu and context.budget.system == "linux"
        return [
            Option(
                "paged-adamw-8bit",
                When.ON_REQUEST,
                "Adam's state is rounded to 8 bits, and may be paged to RAM",
                cost=11,
                needs=("bitsandbytes",),
                unavailable=None if pages else "only CUDA on Linux pages memory out of a card",
                label="paged 8-bit AdamW",
            )
        ]

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        return "paged-adamw-8bit" if recipe.get(self.key) == "paged_adamw_8bit" else None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        return setup.merge(training={"optim": "paged_adamw_8bit"}, hooks={self.name: value})

    def attach(self, value: Value, trainer: Any) -> None:
        trainer._load_optimizer_and_scheduler = partial(_resume, trainer._load_optimizer_and_scheduler)


def _resume(resume: Callable[[Any], None], checkpoint: Any) -> None:
    """Trainer and bitsandbytes would put the saved state on the card, where it is no longer paged."""
    from bitsandbytes.optim.optimizer import Optimizer8bit

    from .state_in_ram import loading_to_ram

    restore = Optimizer8bit.load_state_dict

    def paged(optimizer: Any, saved: Any) -> None:
        restore(optimizer, saved, move_to_device=False)
        for weight, state in optimizer.state.items():
            for name in state.keys() & optimizer.non_castable_tensor_keys:
                if name in ("state1", "state2"):
                    state[name] = optimizer.get_state_buffer(weight, state[name].dtype).copy_(state[name])
                else:
                    state[name] = state[name].to(weight.device)

    with loading_to_ram(mmap=True), mock.patch.object(Optimizer8bit, "load_state_dict", paged):
        resume(checkpoint)
