"""Memory that is in no tensor. docs/prediction.md says where each figure comes from."""

import torch

from autofit.devices.base import CUDA_HOST_BYTES
from autofit.hardware.budget import Budget
from autofit.setup import Setup
from autofit.sizes import MIB

# Measured on a CPU with a tiny model: the resident size of a training process and of torchrun, and what
# bitsandbytes and the CUDA build of torch add to a process.
PROCESS_BYTES = 500 * MIB
# train.py starts its ranks with far less, but an export may also be started with torchrun or accelerate.
LAUNCHER_BYTES = 220 * MIB
BITSANDBYTES_BYTES = 50 * MIB
CUDA_BUILD_BYTES = 360 * MIB


def fixed_ram(setup: Setup, budget: Budget) -> dict[str, int]:
    build = CUDA_BUILD_BYTES if budget.on_gpu or torch.version.cuda is not None else 0
    # Each of a DataLoader's workers is a fork, which counts its parent's pages again.
    per_rank = (PROCESS_BYTES + build) * (1 + setup.training.get("dataloader_num_workers", 0))
    if "quantization_config" in setup.model or "8bit" in setup.training.get("optim", ""):
        per_rank += BITSANDBYTES_BYTES
    if budget.on_gpu:
        per_rank += CUDA_HOST_BYTES
    launcher = LAUNCHER_BYTES + build if budget.world_size > 1 else 0
    return {"libraries": per_rank * budget.gpus + launcher}
