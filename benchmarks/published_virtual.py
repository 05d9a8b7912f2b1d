"""A published run's loop on the virtual GPU."""

import atexit
import json
import os
import tempfile
import time
from functools import cache
from pathlib import Path

from published import PublishedRun
from scores import Row

from autofit.devices.libraries import DEEPSPEED
from autofit.devices.virtual import card
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.hardware.nccl import nccl_bytes
from autofit.hooks import startup
from autofit.process.deadline import Deadline
from autofit.process.fork_server import ForkServer
from autofit.process.launch import rank_environment
from autofit.setup import LOADING_ENV


@cache
def _server() -> ForkServer:
    env = card.startup_environment() | card.card_environment(Budget(card=find_card("A100 80GB")))
    env["PYTHONPATH"] = os.pathsep.join([startup.environment()["PYTHONPATH"], str(Path(__file__).parent)])
    env |= {
        "DS_ACCELERATOR": "cuda",
        "TORCHDYNAMO_DISABLE": "0",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        **LOADING_ENV,
    }
    server = ForkServer(env, ["torch", DEEPSPEED, "published_virtual"], Deadline())
    atexit.register(server.close)
    return server


def peaks(run: PublishedRun, models: Path, ranks: list[int]) -> Row:
    """The highest over these ranks."""
    server, budget = _server(), run.budget
    folder, pids = Path(tempfile.mkdtemp(dir=server.folder)), []
    (folder / "row").write_text(json.dumps([run.row, str(models.absolute())]))
    for rank in ranks:
        env = card.card_environment(budget, folder, nccl_bytes(budget.card, budget.gpus, 1, run.setup), ranks)
        env |= rank_environment(rank, budget.gpus, 1, folder) if budget.gpus > 1 else {}
        arguments = "published_virtual:train", str(folder), env, str(folder / "log")
        pids.append(server.call("autofit.process.children:fork", *arguments))
    while (status := server.call("autofit.process.children:exit_status", *pids)) is None:
        time.sleep(0.05)
    if status:
        log = (folder / "log").read_text(errors="replace")
        if "OutOfMemoryError" not in log:
            raise RuntimeError(log.strip().rpartition("\n")[2])
        return {"oom": True}
    readings = [json.loads((folder / f"peaks-{rank}").read_text()) for rank in ranks]
    return {
        name: max(reading[name] for reading in readings) for name in ("allocated_bytes", "reserved_bytes")
    } | {"oom": False}


def train(folder: str) -> None:
    from autofit.devices.virtual.device import Virtual

    row, models = json.loads(Path(folder, "row").read_text())
    run = PublishedRun(row, Path(models))
    run.train(device := Virtual(run.budget, run.budget.vram_bytes))
    Path(folder, f"peaks-{os.environ.get('RANK', 0)}").write_text(json.dumps(vars(device.meter.read())))
