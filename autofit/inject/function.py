"""The command that stands for a function which returns a Trainer. It runs in autofit's own environment."""

from autofit.inject.events import Observations
from autofit.inject.plan import Plan
from autofit.process.payload import unpack

if __name__ == "__main__":
    plan = Plan.read()
    trainer = unpack((plan.folder / "function").read_bytes())()
    if not hasattr(trainer, "training_step") or not hasattr(trainer, "args"):
        plan.stop(Observations(returned=type(trainer).__name__))
    trainer.train()
