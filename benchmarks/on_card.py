"""Train with a command on the virtual GPU, outside autofit's trials, and read its peaks."""

import math
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from meter import metered

from autofit.devices.virtual import card
from autofit.hardware.budget import Budget
from autofit.hooks import loopback, startup

SCRIPTS = Path(__file__).with_name("scripts").absolute()


class Training(NamedTuple):
    steps: int
    allocated_bytes: int
    reserved_bytes: int
    cpu_s: float
    third_step_s: float


def card_variables(budget: Budget, folder: Path) -> dict[str, str]:
    return card.startup_environment() | card.card_environment(budget, folder)


def train(
    command: Sequence[str], folder: Path, env: dict[str, str], budget: Budget, steps: int | None = None
) -> Training:
    """To its end, or to that many steps."""
    with tempfile.TemporaryDirectory() as scratch:
        (peaks := Path(scratch, "peaks")).write_text("0 0 0\n")
        env = env | card_variables(budget, Path(scratch))
        env |= startup.environment("write_peaks:install", "autofit.hooks.loopback:install", base=env)
        env |= {
            "PYTHONPATH": f"{env['PYTHONPATH']}{os.pathsep}{SCRIPTS}",
            "PEAKS": str(peaks),
            loopback.VARIABLE: f"{budget.gpus} {scratch}",
            "HF_DATASETS_CACHE": scratch,
            "OMP_NUM_THREADS": "1",
            "USE_HUB_KERNELS": "0",
        }

        def highest() -> list[int]:
            lines = (map(int, line.split()) for line in peaks.read_text().splitlines())
            return [max(column) for column in zip(*lines, strict=True)]

        start, third_step_s = time.perf_counter(), math.inf

        def is_far_enough() -> bool:
            nonlocal third_step_s
            if highest()[0] >= 3:
                third_step_s = min(third_step_s, time.perf_counter() - start)
            return steps is not None and highest()[0] >= steps

        run = metered(command, env, folder, poll_s=0.2, until=is_far_enough)
        if run.status and not is_far_enough():
            raise ChildProcessError(f"status {run.status} after {highest()[0]} steps: {run.errors[-3000:]}")
        return Training(*highest(), run.cpu_s, min(third_step_s, run.seconds))
