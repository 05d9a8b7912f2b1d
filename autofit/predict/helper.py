"""Start the process of the dry runs. Its imports take seconds, so this module's own are few."""

import atexit

from autofit.cache import key_of, recall, remember
from autofit.devices.libraries import DEEPSPEED
from autofit.process.deadline import Deadline
from autofit.process.fork_server import ForkServer
from autofit.setup import LOADING_ENV

_ENV = {
    **LOADING_ENV,
    "CUDA_VISIBLE_DEVICES": "-1",
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}
_PRELOADED = [DEEPSPEED, "autofit.predict.jobs", "autofit.builtin.task", "autofit.builtin.trainer", "peft"]
_EARLY: list[ForkServer] = []


def expect(model: str) -> None:
    """For a model that the cache has never seen, start importing while the caller still imports and looks it up."""
    if not recall(key := key_of("seen", model)):
        _EARLY.append(server := started(Deadline()))
        atexit.register(server.close)
        remember(key, True)


def is_early() -> bool:
    return bool(_EARLY)


def started(deadline: Deadline) -> ForkServer:
    server = _EARLY.pop() if _EARLY else ForkServer(_ENV, _PRELOADED, deadline)
    server.deadline = deadline
    return server
