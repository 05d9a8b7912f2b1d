"""Ask each strategy's probe, on fake tensors, whether it works on a model."""

from functools import partial
from typing import Any

from autofit.builtin.base import Batch, Trainable
from autofit.devices.fake.device import Fake
from autofit.hardware.budget import Budget
from autofit.inject import facts
from autofit.registry import probing
from autofit.setup import Setup


def refusals(*trainables: Trainable) -> dict[str, str]:
    """Each strategy's reason why it cannot work on this model. The first trainable that its probe runs on answers."""
    found, asked = dict[str, str](), probing()
    for trainable in trainables:
        with Fake(Budget()) as device:
            answers = facts.refusals(asked, partial(_loaded, trainable, device))
        found = {name: reason for name, reason in found.items() if name not in asked} | answers
        asked = {
            name: asked[name] for name, reason in answers.items() if reason.startswith(facts.PROBE_FAILED)
        }
    return found


def _loaded(trainable: Trainable, device: Fake) -> tuple[Any, Batch]:
    model = trainable.load(device.enter(Setup()), device)
    return trainable.for_trainer(model, device), trainable.worst_batch(1)
