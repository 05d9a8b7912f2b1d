"""Ask each strategy's probe, on fake tensors, whether it works on a model."""

from autofit.builtin.base import Trainable
from autofit.devices.fake.device import Fake
from autofit.errors import first_line
from autofit.hardware.budget import Budget
from autofit.plugin import Strategy
from autofit.registry import registry
from autofit.setup import Setup


def refusals(*trainables: Trainable) -> dict[str, str]:
    """Each strategy's reason why it cannot work on this model. The first trainable that its probe runs on answers."""
    found = {}
    for name, strategy in registry().strategies.items():
        if type(strategy).probe is Strategy.probe:
            continue
        for trainable in trainables:
            try:
                with Fake(Budget()) as device:
                    device.enter(Setup())
                    reason = strategy.probe(trainable.load(Setup(), device), trainable.worst_batch(1))
                break
            except Exception as error:
                reason = f"it does not work on this model ({first_line(error)})"
        if reason is not None:
            found[name] = reason
    return found
