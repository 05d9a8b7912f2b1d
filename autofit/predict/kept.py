"""Keep the latest traces for all the workers. A trace does not depend on the allocator or on TF32."""

import pickle
from contextlib import suppress
from pathlib import Path
from typing import cast

from autofit.builtin.base import Trainable
from autofit.cache import key_of
from autofit.hardware.budget import Budget
from autofit.predict.dry_run import STEPS, dry_run
from autofit.process.fork_server import private_folder
from autofit.setup import Setup
from autofit.trace.base import Trace

_KEPT_TRACES = 64


def kept_dry_run(
    trainable: Trainable, setup: Setup, budget: Budget, rank: int = 0, steps: int = STEPS
) -> Trace:
    folder, workload = private_folder(), trainable.workload
    if folder is None or workload.builder is not None:
        return dry_run(trainable, setup, budget, rank, steps=steps)
    env = {name: value for name, value in setup.env.items() if name != "PYTORCH_CUDA_ALLOC_CONF"}
    asks_for_room = setup.deepspeed is not None
    hardware = budget if asks_for_room else budget.replace(vram_bytes=None)
    traced = setup.replace(env=env).merge(training={"tf32": False})
    file = Path(folder, "traces", key_of(workload, trainable.config, traced, hardware, rank, steps))
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        return cast(Trace, pickle.loads(file.read_bytes()))
    trace = dry_run(trainable, setup, budget, rank, steps=steps)
    with suppress(OSError):
        file.parent.mkdir(exist_ok=True)
        for old in sorted(file.parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-_KEPT_TRACES]:
            old.unlink()
        file.write_bytes(pickle.dumps(trace))
    return trace
