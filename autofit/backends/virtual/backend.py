"""Training on the virtual card. To torch it is a card, so only what it cannot compute differs."""

from importlib.util import find_spec

from autofit.backends import stand_ins
from autofit.backends.cuda import Cuda
from autofit.setup import Setup


class Virtual(Cuda):
    computes = False

    def enter(self, setup: Setup) -> Setup:
        setup = stand_ins.without_nvme(super().enter(setup))
        return setup if find_spec("flash_attn") else stand_ins.without_flash_attn(setup)
