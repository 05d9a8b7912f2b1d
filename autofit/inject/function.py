"""The command that stands for a function which returns a Trainer. It runs in autofit's own environment."""

import sys
from pathlib import Path

from autofit.inject.plan import Plan
from autofit.process.payload import unpack

if __name__ == "__main__":
    trainer = unpack(Path(sys.argv[1]).read_bytes())()
    if not hasattr(trainer, "training_step") or not hasattr(trainer, "args"):
        Plan.read().stop(returned=type(trainer).__name__)
    trainer.train()
