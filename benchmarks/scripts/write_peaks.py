"""Each process of a metered command starts with this. It knows nothing of how autofit watches a trial.

It adds lines of three numbers to the file $PEAKS: its steps so far, and its peaks of allocated and reserved bytes.
"""

import atexit
import os
from pathlib import Path

from autofit.hooks.startup import when_imported


def install():
    when_imported("torch", watch)


def watch(torch):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps, reset = 0, torch._C._cuda_resetPeakMemoryStats

    def write():
        if torch.cuda.is_initialized():
            with Path(os.environ["PEAKS"]).open("a") as file:
                file.write(
                    f"{steps} {torch.cuda.max_memory_allocated()} {torch.cuda.max_memory_reserved()}\n"
                )

    def stepped(*_):
        nonlocal steps
        steps += 1
        write()

    def write_and_reset(device):
        """Axolotl resets the peaks whenever it logs."""
        write()
        reset(device)

    torch._C._cuda_resetPeakMemoryStats = write_and_reset
    register_optimizer_step_post_hook(stepped)
    atexit.register(write)
