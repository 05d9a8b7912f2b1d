"""Ask each strategy's probe, on fake tensors, whether it works on a model."""

from autofit.backends.fake.backend import Fake
from autofit.errors import first_line
from autofit.hardware.budget import Budget
from autofit.plugin import Strategy
from autofit.programs.base import Program
from autofit.registry import registry
from autofit.setup import Setup


def refusals(*programs: Program) -> dict[str, str]:
    """Each strategy's reason why it cannot work on this model. The first program that its probe runs on answers."""
    found = {}
    for name, strategy in registry().strategies.items():
        if type(strategy).probe is Strategy.probe:
            continue
        for program in programs:
            try:
                with Fake(Budget()) as backend:
                    backend.enter(Setup())
                    reason = strategy.probe(program.load(Setup(), backend), program.worst_batch(1))
                break
            except Exception as error:
                reason = f"it does not work on this model ({first_line(error)})"
        if reason is not None:
            found[name] = reason
    return found
