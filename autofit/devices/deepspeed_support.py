"""Let DeepSpeed run with no launcher, no compiler and no manual set-up, and keep a broken one from others."""

import os
import sys
import sysconfig
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from autofit.errors import AutofitError, first_line
from autofit.hooks.upstream import replace, wrap
from autofit.setup import Setup


@cache
def import_or_hide() -> str | None:
    """Import DeepSpeed; if it is installed and broken, hide it and say why.

    accelerate imports DeepSpeed whenever it is installed, so a broken one would fail every recipe.
    """
    if find_spec("deepspeed") is None:
        return "deepspeed is not installed"
    try:
        import_module("deepspeed")
    except Exception as error:
        for name in [name for name in sys.modules if name.partition(".")[0] == "deepspeed"]:
            del sys.modules[name]
        sys.modules["deepspeed"] = None  # type: ignore[assignment]  # find_spec now reports it missing.
        return f"deepspeed does not import: {first_line(error)}"
    return None


def activate(setup: Setup, available_bytes: Callable[[], int | None] = lambda: None) -> None:
    # An earlier Trainer in this process leaves this behind, and it would switch DeepSpeed on for all.
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    reason = import_or_hide()
    if setup.deepspeed is not None:
        if reason is not None:
            raise AutofitError(f"this recipe uses DeepSpeed, but {reason}")
        _ease_compiling()
        if not setup.stock:
            _save_memory(available_bytes)


def _save_memory(available_bytes: Callable[[], int | None]) -> None:
    _map_checkpoints()
    # Stages 1 and 2 flatten the weights on the card if this says there is room. It knows nothing of a cap.
    accelerator = import_module("deepspeed.accelerator").get_accelerator()
    free_bytes = partial(type(accelerator).available_memory, accelerator)
    accelerator.available_memory = lambda *args: (
        free_bytes(*args) if (room := available_bytes()) is None else room
    )


def _ease_compiling() -> None:
    skip_shared_memory_op()
    # DeepSpeed looks for ninja on PATH, which lacks it in an environment that was not activated.
    scripts = sysconfig.get_path("scripts")
    if scripts not in os.environ.get("PATH", "").split(os.pathsep):
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), scripts])


def skip_shared_memory_op() -> None:
    """On a CPU, DeepSpeed compiles a faster all-reduce for minutes. gloo's does the same work."""
    replace("deepspeed.comm.torch:build_shm_op", lambda: None)


@cache
def _map_checkpoints() -> None:
    """On resuming, DeepSpeed would read a whole checkpoint into RAM beside the state that it replaces."""
    try:
        from torch.utils.serialization import config
    except ImportError:  # A command may have a torch before 2.6, which has no such switch.
        return

    def mapped(load: Callable[..., object], *args: object, **kwargs: object) -> object:
        with config.patch("load.mmap", True):  # type: ignore[attr-defined]
            return load(*args, **kwargs)

    wrap("deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine:TorchCheckpointEngine.load", mapped)


def needed_ops(setup: Setup) -> list[str]:
    """The builders of the compiled ops that this Setup uses."""
    if setup.deepspeed is None:
        return []
    devices = {setup.zero.get(name, {}).get("device") for name in ("offload_optimizer", "offload_param")}
    own_adam = setup.deepspeed.get("zero_force_ds_cpu_optimizer", True) and devices & {"cpu", "nvme"}
    needed = {"CPUAdamBuilder": own_adam, "AsyncIOBuilder": "nvme" in devices}
    return [name for name, is_needed in needed.items() if is_needed]


def compile_ops(setup: Setup) -> str | None:
    """Build the Setup's ops, or say why not. A trial killed while compiling would leave a lock behind."""
    from filelock import FileLock
    from torch.utils.cpp_extension import get_default_build_root

    activate(setup)
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    root.mkdir(parents=True, exist_ok=True)
    for name in needed_ops(setup):
        builder = getattr(import_module("deepspeed.ops.op_builder"), name)()
        # The system releases this lock when its holder dies, unlike torch's. So one of torch's that is
        # found beside the mark of an unfinished build of ours is stale.
        with FileLock(root / f"autofit-{builder.name}.lock"):
            unfinished = root / f"autofit-{builder.name}.building"
            if unfinished.exists():
                for stale in root.glob(f"**/{builder.name}/lock"):
                    stale.unlink()
            unfinished.touch()
            try:
                builder.load(verbose=False)
            except Exception as error:
                return f"DeepSpeed's {builder.name} op does not build here: {first_line(error)}"
            finally:
                unfinished.unlink()
    return None
