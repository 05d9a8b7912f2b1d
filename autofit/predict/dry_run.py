"""A dry run: the trainable's real Trainer on fake tensors, through two steps, evaluation and saving."""

import gc
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from autofit.builtin.assembly import Assembly
from autofit.builtin.base import Trainable
from autofit.builtin.shorter import shorten_steps
from autofit.builtin.worst_case import for_steps, trainer_of
from autofit.cache import key_of
from autofit.devices.base import CUDA_HOST_BYTES
from autofit.devices.fake.device import Fake
from autofit.hardware.budget import Budget
from autofit.inject.phases import Callback
from autofit.process.fork_server import private_folder
from autofit.setup import Setup
from autofit.sizes import MIB
from autofit.trace.base import Trace
from autofit.trace.epoch import Shape

# The first step allocates the optimizer's state. The second stands for all later ones.
STEPS = 2
_KEPT_TRACES = 192
# Measured on a CPU with a tiny model: the resident size of a training process and of torchrun, and what
# bitsandbytes and the CUDA build of torch add to a process.
PROCESS_BYTES = 500 * MIB
# train.py starts its ranks with far less, but an export may also be started with torchrun or accelerate.
LAUNCHER_BYTES = 220 * MIB
BITSANDBYTES_BYTES = 50 * MIB
CUDA_BUILD_BYTES = 360 * MIB


@dataclass
class _SavesOnce(Callback):
    step: int

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step > self.step:
            control.should_evaluate = control.should_save = False


def dry_run(
    trainable: Trainable,
    setup: Setup,
    budget: Budget,
    rank: int = 0,
    *,
    every_layer: bool = False,
    steps: int = STEPS,
    shorter: Sequence[Shape] = (),
) -> Trace:
    """After all that counts for memory, it takes one step at each `shorter` shape."""

    def train(device: Fake) -> None:
        keywords = {
            "most_micro_steps": setup.telling_micro_steps,
            "evaluation_batches": 1,
            **for_steps(steps, saves=True),
        }
        assembly, keywords["max_steps"] = Assembly(trainable, setup, device), steps + len(shorter)

        def next_shape() -> Shape | None:
            if (step := int(trainer.state.global_step)) < steps:
                return None
            device.mark("forward", step, 0)
            return shorter[step - steps]

        with tempfile.TemporaryDirectory() as output:
            trainer = trainer_of(assembly, output, [_SavesOnce(steps)], device.mark, **keywords)
            if shorter:
                shorten_steps(trainer, assembly, next_shape)
            trainer.train()

    trace = traced(train, budget, rank, every_layer=every_layer)
    if shorter:
        trace.set_aside(steps)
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
    trainable: Trainable,
    setup: Setup,
    budget: Budget,
    rank: int = 0,
    steps: int = STEPS,
    shorter: Sequence[Shape] = (),
) -> Trace:
    """The latest traces are kept for all the workers. A trace does not depend on the allocator or on TF32."""
    folder, workload = private_folder(), trainable.workload
    if folder is None:
        return dry_run(trainable, setup, budget, rank, steps=steps, shorter=shorter)
    run = _leaving_garbage()(partial(dry_run, trainable, setup, budget, rank, steps=steps, shorter=shorter))
    if workload.builder is not None:
        return run()
    env = {name: value for name, value in setup.env.items() if name != "PYTORCH_CUDA_ALLOC_CONF"}
    asks_for_room = setup.deepspeed is not None
    hardware = budget if asks_for_room else budget.replace(vram_bytes=None)
    keyed = setup.replace(env=env).merge(training={"tf32": False})
    file = Path(folder, "traces", key_of(workload, trainable.config, keyed, hardware, rank, steps, shorter))
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        return cast(Trace, pickle.loads(file.read_bytes()))
    trace = run()
    with suppress(OSError):
        file.parent.mkdir(exist_ok=True)
        for old in sorted(file.parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-_KEPT_TRACES]:
            old.unlink()
        file.write_bytes(pickle.dumps(trace))
    return trace


@contextmanager
def _leaving_garbage() -> Iterator[None]:
    """For a worker, whose pool replaces it once that has piled up."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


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
