"""Training on the virtual card. To torch it is a card, so only what it cannot compute differs."""

import os
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

from autofit.devices import stand_ins
from autofit.devices.cuda import Cuda
from autofit.setup import Setup


class Virtual(Cuda):
    computes = False

    def enter(self, setup: Setup) -> Setup:
        setup = stand_ins.without_nvme(super().enter(setup))
        _import_without_compiler(setup)
        return setup if find_spec("flash_attn") else stand_ins.without_flash_attn(setup)


def _import_without_compiler(setup: Setup) -> None:
    """These modules apply torch.compile to code that no trial runs, which takes longer than the trial."""
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"), suppress(ImportError):
        if "quantization_config" in setup.model or "8bit" in setup.training.get("optim", "") or setup.peft:
            import_module("bitsandbytes")
        if setup.deepspeed is not None:
            import_module("deepspeed.runtime.zero.muon.muon_optimizer")
