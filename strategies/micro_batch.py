"""The micro-batch, with as much gradient accumulation as keeps the effective batch."""

import inspect
from collections.abc import Mapping
from typing import Any

from autofit.plugin import Candidate, Context, Option, Recipe, Setup, Strategy, Value, When

LARGEST_FREE_BATCH = 1024
LARGEST_PINNED_BATCH = 65536


class MicroBatch(Strategy):
    key = "batch_size"
    order = 20

    def options(self, context: Context) -> list[Option]:
        pinned = [int(word) for word in context.job.pins.get(self.key, ()) if word.isdecimal()]
        pinned = [size for size in pinned if 0 < size <= LARGEST_PINNED_BATCH]
        total, devices = context.job.effective_batch, context.budget.ranks.data_parallel
        own = context.own.batch_size if context.model.has_own_loop else 1
        largest = max(own, LARGEST_FREE_BATCH)
        if not isinstance(total, int):
            sizes = [2**power for power in range(largest.bit_length())]
            return [Option(size) for size in sorted({*sizes, own, *pinned})]
        sizes = [size for size in range(1, min(total, largest) + 1) if total % (size * devices) == 0]
        return [
            Option(
                size,
                When.ON_REQUEST if context.model.keeps_batch and size * devices < total else When.ALWAYS,
                unavailable=_misfit(size, devices, total),
            )
            for size in sorted({1, *sizes, *pinned})
        ]

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        return setup.batch_size

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        total = context.job.effective_batch
        steps = context.budget.ranks.grad_accum(total, int(value)) if isinstance(total, int) else 1
        return setup.merge(
            training={"per_device_train_batch_size": value, "gradient_accumulation_steps": steps}
        )

    def suggest(self, candidate: Candidate, context: Context) -> str | None:
        if candidate.fits or not context.model.keeps_batch or context.job.effective_batch == "any":
            return None
        return (
            f"The batch is not split, since {context.model.keeps_batch}: "
            "add --effective-batch any for a smaller one, or --batch-size to accumulate."
        )

    def probe(self, model: Any, inputs: Mapping[str, Any]) -> str | None:
        """Trainer passes the count of a step's labels to a model that takes keywords, and many ignore it."""
        import torch

        parameters = inspect.signature(model.forward).parameters.values()
        if getattr(model, "accepts_loss_kwargs", any(one.kind == one.VAR_KEYWORD for one in parameters)):
            count = torch.ones((), requires_grad=True)
            loss = model(**inputs, num_items_in_batch=count)["loss"]
            if torch.autograd.grad(loss, count, allow_unused=True)[0] is not None:
                return None
        return "this model does not divide its loss by the labels of the whole step"


def _misfit(size: int, devices: int, total: int) -> str | None:
    step = size * devices
    if total % step == 0:
        return None
    on = f" on each of {devices} devices" if devices > 1 else ""
    nearest = max(round(total / step), 1) * step
    return f"{size}{on} does not divide the effective batch of {total}; pass --effective-batch {nearest}"
