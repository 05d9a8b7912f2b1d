"""Virtual cards on which something goes wrong in one phase, on one rank."""

import os
import signal

import torch

from autofit.devices.virtual.device import Virtual


def failing(phase, rank=0, kills=False):
    class Failing(Virtual):
        def loaded(self, model):
            self.mark("load", 0, 0)

        def mark(self, now, step, micro_step):
            if (now, int(os.environ.get("RANK", 0))) == (phase, rank):
                if kills:
                    os.kill(os.getpid(), signal.SIGKILL)
                torch.empty(self.cap_bytes, dtype=torch.uint8, device=self.name)

    return Failing


load, backward, optimizer, evaluation, save = map(
    failing, ("load", "backward", "optimizer", "evaluation", "save")
)
last_rank = failing("backward", rank=7)
killed = failing("backward", kills=True)
