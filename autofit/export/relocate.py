"""A recipe on a machine that is not the one it was fitted for: say so, and change only what cannot run."""

import os
import warnings

from autofit.errors import AutofitError, BadInput
from autofit.hardware.budget import Budget
from autofit.hardware.cards import card_for
from autofit.hardware.machine import Machine
from autofit.hardware.resolve import freest
from autofit.process import launch
from autofit.result import Candidate
from autofit.setup import BATCH_ARGUMENTS, LOADING_ENV, Setup
from autofit.sizes import format_size


def differences(best: Candidate, budget: Budget, machine: Machine) -> list[str]:
    """What about this machine could keep the recipe from fitting."""
    notes = []
    if best.ram_bytes is not None and best.ram_bytes > machine.ram_total_bytes:
        needed, there = format_size(best.ram_bytes), format_size(machine.ram_total_bytes)
        notes.append(f"it needs {needed} of RAM, and there is {there}")
    if not budget.card:
        return [*notes, "it was fitted for a CPU, and leaves the GPU unused"] if machine.gpus else notes
    for gpu in freest(machine, 1, budget.gpu):
        if gpu.capability != budget.card.capability or gpu.total_bytes < (budget.vram_bytes or 0):
            notes.append(f"it was fitted for {budget.describe()}, and this is {gpu.name}")
        if best.vram_bytes is not None and best.vram_bytes > gpu.free_bytes:
            needed, free = format_size(best.vram_bytes), format_size(gpu.free_bytes)
            notes.append(f"it needs {needed} of VRAM, and {free} is free")
    return notes


def check_precision(setup: Setup, budget: Budget, machine: Machine) -> None:
    uses_bf16 = "bfloat16" in (setup.mixed_dtype, setup.model.get("dtype")) or setup.training.get("tf32")
    for gpu in freest(machine, 1, budget.gpu):
        if uses_bf16 and not card_for(gpu)[0].has_bf16:
            raise AutofitError(
                f"this recipe uses bf16 or TF32, which {gpu.name} lacks; search again on this machine"
            )


def for_cpu(setup: Setup) -> Setup:
    """A GPU's Setup in fp32, with nothing that needs CUDA."""
    training: dict[str, object] = {"use_cpu": True, "fp16": False, "bf16": False, "tf32": False}
    for name, value in setup.training.items():
        if isinstance(value, dict) and value.get("offload"):
            training[name] = {"offload": False}
    setup = setup.merge(training=training, model={"dtype": "float32"}, env={"DS_ACCELERATOR": "cpu"})
    if "flash" in setup.model.get("attn_implementation", ""):
        setup = setup.merge(model={"attn_implementation": "sdpa"})
    if "quantization_config" in setup.model:
        setup = setup.merge(model={"quantization_config": {"bnb_4bit_compute_dtype": "float32"}})
    if setup.deepspeed is not None:
        setup = setup.merge(deepspeed={"fp16": {"enabled": False}, "bf16": {"enabled": False}})
    hooks = {name: value for name, value in setup.hooks.items() if value != "bfloat16"}
    return setup.replace(hooks=hooks, framework={})


def for_ranks(setup: Setup, fitted: int, ranks: int) -> Setup:
    """The same effective batch on another number of devices, in micro-batches that are no larger."""
    total = setup.batch_size * setup.grad_accum * fitted
    if total % ranks:
        raise BadInput(
            f"this recipe's effective batch of {total} does not divide among {ranks} processes; start {fitted}"
        )
    size = max(size for size in range(1, setup.batch_size + 1) if total // ranks % size == 0)
    return setup.merge(training=dict(zip(BATCH_ARGUMENTS, (size, total // ranks // size), strict=True)))


def moved(setup: Setup, fitted: int, notes: list[str], *, lacks_card: bool) -> Setup:
    """The Setup for this machine and its processes, with one warning of these notes and of what differs."""
    if lacks_card:
        notes.append("it was fitted for a GPU, and trains on the CPU in fp32 since torch has no GPU here")
        setup = for_cpu(setup)
    if (ranks := launch.launched_ranks()) != fitted:
        setup = for_ranks(setup, fitted, ranks)
        notes.append(f"its processes are {ranks}, where the fit had {fitted}, with the same effective batch")
    if notes:
        warnings.warn(f"This recipe may not fit here: {'; '.join(notes)}.", stacklevel=5)
    os.environ.update(LOADING_ENV | setup.env)  # Libraries read some of these as they are imported.
    return setup
