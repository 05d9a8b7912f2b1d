"""Memory that is in no tensor. docs/prediction.md says where each figure comes from."""

from autofit.budget import Budget
from autofit.setup import Setup
from autofit.sizes import KIB, MIB

# Resident size of a training process whose model is tiny; benchmarks/host.py measures both.
PROCESS_BYTES = 640 * MIB
LAUNCHER_BYTES = 240 * MIB
# Assumed, on the safe side: the driver's and the CUDA libraries' RAM, and NCCL's buffers on the card.
CUDA_HOST_BYTES = 1024 * MIB
NCCL_BYTES = 400 * MIB


def blas_workspace_bytes(budget: Budget) -> int:
    """CublasHandlePool.cpp, parseChosenWorkspaceSize."""
    if budget.card is None:
        return 0
    return 32 * MIB if budget.card.capability[0] >= 9 else 2 * 4096 * KIB + 8 * 16 * KIB


def context_bytes(setup: Setup, budget: Budget) -> int | None:
    if budget.card is None:
        return None
    uses_nccl = budget.world_size > 1 or setup.deepspeed is not None
    return budget.card.context_bytes + NCCL_BYTES * uses_nccl


def fixed_ram(setup: Setup, budget: Budget) -> dict[str, int]:
    per_rank = PROCESS_BYTES + CUDA_HOST_BYTES * (budget.card is not None)
    return {"libraries": per_rank * budget.gpus + LAUNCHER_BYTES * (budget.world_size > 1)}
