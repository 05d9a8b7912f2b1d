"""A dry run: the trainable's real Trainer on fake tensors, through two steps, evaluation and saving."""

import pickle
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

import torch

from autofit.builtin.assembly import Assembly
from autofit.builtin.base import Trainable
from autofit.builtin.worst_case import for_steps, trainer_of
from autofit.cache import key_of
from autofit.devices.base import CUDA_HOST_BYTES
from autofit.devices.fake.device import Fake
from autofit.hardware.budget import Budget
from autofit.process.fork_server import private_folder
from autofit.setup import Setup
from autofit.sizes import MIB
from autofit.trace.base import Trace

# The first step allocates the optimizer's state. The second stands for all later ones.
STEPS = 2
_KEPT_TRACES = 64
# Measured on a CPU with a tiny model: the resident size of a training process and of torchrun, and what
# bitsandbytes and the CUDA build of torch add to a process.
PROCESS_BYTES = 500 * MIB
# train.py starts its ranks with far less, but an export may also be started with torchrun or accelerate.
LAUNCHER_BYTES = 220 * MIB
BITSANDBYTES_BYTES = 50 * MIB
CUDA_BUILD_BYTES = 360 * MIB


def dry_run(
    trainable: Trainable,
    setup: Setup,
    budget: Budget,
    rank: int = 0,
    *,
    every_layer: bool = False,
    steps: int = STEPS,
) -> Trace:
    def train(device: Fake) -> None:
        keywords = {"most_micro_steps": 2, "evaluation_batches": 1, **for_steps(steps, saves=True)}
        with tempfile.TemporaryDirectory() as output:
            trainer_of(Assembly(trainable, setup, device), output, [], device.mark, **keywords).train()

    trace = traced(train, budget, rank, every_layer=every_layer)
    trace.fixed_ram = fixed_ram(setup, budget)
    return trace


def traced(train: Callable[[Fake], None], budget: Budget, rank: int, *, every_layer: bool = False) -> Trace:
    """Alike layers are skipped. Where that fails, all are run."""
    device = Fake(budget, rank, skips_layers=not every_layer)
    try:
        with device:
            train(device)
        return device.whole_trace()
    except Exception:
        if device.alike is None:
            raise
        return traced(train, budget, rank, every_layer=True)


def kept_dry_run(
    trainable: Trainable, setup: Setup, budget: Budget, rank: int = 0, steps: int = STEPS
) -> Trace:
    """The latest traces are kept for all the workers. A trace does not depend on the allocator or on TF32."""
    folder, workload = private_folder(), trainable.workload
    if folder is None or workload.builder is not None:
        return dry_run(trainable, setup, budget, rank, steps=steps)
    env = {name: value for name, value in setup.env.items() if name != "PYTORCH_CUDA_ALLOC_CONF"}
    asks_for_room = setup.deepspeed is not None
    hardware = budget if asks_for_room else budget.replace(vram_bytes=None)
    keyed = setup.replace(env=env).merge(training={"tf32": False})
    file = Path(folder, "traces", key_of(workload, trainable.config, keyed, hardware, rank, steps))
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        return cast(Trace, pickle.loads(file.read_bytes()))
    trace = dry_run(trainable, setup, budget, rank, steps=steps)
    with suppress(OSError):
        file.parent.mkdir(exist_ok=True)
        for old in sorted(file.parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-_KEPT_TRACES]:
            old.unlink()
        file.write_bytes(pickle.dumps(trace))
    return trace


def fixed_ram(setup: Setup, budget: Budget) -> dict[str, int]:
    """Memory that is in no tensor. docs/prediction.md says where each figure comes from."""
    build = CUDA_BUILD_BYTES if budget.on_gpu or torch.version.cuda is not None else 0
    # Each of a DataLoader's workers is a fork, which counts its parent's pages again.
    per_rank = (PROCESS_BYTES + build) * (1 + setup.training.get("dataloader_num_workers", 0))
    # PEFT imports bitsandbytes for any adapter.
    if setup.peft or "quantization_config" in setup.model or "8bit" in setup.training.get("optim", ""):
        per_rank += BITSANDBYTES_BYTES
    if budget.on_gpu:
        per_rank += CUDA_HOST_BYTES
    is_sharded = setup.deepspeed is not None or setup.fsdp is not None  # A stock script then needs torchrun.
    launcher = LAUNCHER_BYTES + build if budget.world_size > 1 or (setup.stock and is_sharded) else 0
    return {"libraries": per_rank * budget.gpus + launcher}
