"""Start several ranks on one machine, and join them. Nothing listens beyond loopback."""

import atexit
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from autofit.errors import BadInput
from autofit.hooks.loopback import only_loopback
from autofit.hooks.upstream import lookup
from autofit.process import nodes
from autofit.process.children import die_with_parent

_STORE_VARIABLE = "AUTOFIT_STORE"


def launcher(ranks: int, folder: Path) -> tuple[list[str], dict[str, str]]:
    """What takes the place of `python` in a command, and its environment. The ranks meet on a file under `folder`."""
    return _launcher(ranks, folder, launcher_source())


def launcher_source() -> str:
    return Path(__file__).with_name("rank_launcher.py").read_text("utf-8")


def _launcher(ranks: int, folder: Path, source: str) -> tuple[list[str], dict[str, str]]:
    meeting = Path(tempfile.mkdtemp(prefix="autofit-", dir=folder))
    (script := meeting / "rank_launcher.py").write_text(source, "utf-8")
    command = [sys.executable, "-I", "-S", str(script), str(ranks), str(meeting), sys.executable]
    return command, {_STORE_VARIABLE: str(meeting / "store")}


def is_script() -> bool:
    """Whether this program could be started again."""
    return Path(sys.argv[0]).is_file() and "ipykernel" not in sys.modules


def start_again(ranks: int, cores: int, source: str) -> NoReturn:
    """Run this script once for each rank, and exit with its status. `source` is that of rank_launcher.py."""
    command, env = _launcher(ranks, Path(tempfile.gettempdir()), source)
    env = {"OMP_NUM_THREADS": str(max(cores // ranks, 1)), **os.environ, **env}
    # `python -m` finds the script's package, and a path would not.
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    command += ["-m", spec.name, *sys.argv[1:]] if spec and spec.origin == sys.argv[0] else sys.argv
    # Called from inside another program, as by a test runner, the script must not take that one's place.
    if os.name != "posix" or sys.argv != sys.orig_argv[-len(sys.argv) :]:
        prepare = die_with_parent if os.name == "posix" else None
        sys.exit(subprocess.call(command, env=env, preexec_fn=prepare))
    sys.stdout.flush()
    sys.stderr.flush()
    # In place of this process, so that its memory is freed and a signal reaches the ranks.
    os.execve(command[0], command, env)


def rank_environment(rank: int, gpus: int, nodes: int, folder: Path) -> dict[str, str]:
    """What a launcher would give this rank."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank % gpus, "WORLD_SIZE": gpus * nodes, "LOCAL_WORLD_SIZE": gpus}
    return {_STORE_VARIABLE: str(folder / "store"), **{name: str(number) for name, number in numbers.items()}}


def launched_ranks() -> int:
    """How many processes train. Only RANK tells of a launcher, since job scripts set its other variables too."""
    env = os.environ
    # Under `srun --pty`, only the first task runs.
    if "RANK" not in env and int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in env:
        env.update(
            RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"]
        )
        if env.get("SLURM_STEP_NUM_NODES") == "1":
            step = "-".join(env.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
            env[_STORE_VARIABLE] = str(Path(tempfile.gettempdir(), f"autofit-slurm-{step}"))
        elif not {"MASTER_ADDR", "MASTER_PORT"} <= env.keys():
            raise BadInput(
                "srun has started tasks on several machines; set MASTER_ADDR and MASTER_PORT for them"
            )
    if "RANK" not in env:
        for name in ("WORLD_SIZE", "LOCAL_RANK"):  # accelerate would wait for other ranks.
            env.pop(name, None)
    return int(env.get("WORLD_SIZE", 1))


def join_group(backend: str, *, even_alone: bool) -> None:
    """Make the process group. Under a launcher of the user's own, accelerate makes it."""
    import torch.distributed as distributed

    if "nccl" in backend:
        from accelerate.utils import check_cuda_p2p_ib_support

        # accelerate refuses a machine with several RTX 40 cards without these.
        if not check_cuda_p2p_ib_support():
            os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
    if distributed.is_initialized():
        return
    ranks, store = launched_ranks(), os.environ.get(_STORE_VARIABLE)
    if store is None:
        is_launched = {"MASTER_ADDR", "RANK"} <= os.environ.keys()
        if is_launched and "," in backend:  # accelerate would choose only one.
            distributed.init_process_group(backend)
        if ranks > 1 or is_launched or not (even_alone or "RANK" in os.environ):
            return
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    where: dict[str, Any] = (
        {"init_method": f"file://{store}"} if store else {"store": lookup("torch.distributed:HashStore")()}
    )
    is_one_machine = True
    if nodes.MEETING_VARIABLE in os.environ:
        meeting = os.environ[nodes.MEETING_VARIABLE]
        where, is_one_machine = {"store": nodes.rank_store(meeting)}, nodes.is_on_loopback(meeting)
    if is_one_machine:
        only_loopback()
    distributed.init_process_group(backend, rank=int(os.environ["RANK"]), world_size=ranks, **where)
    atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)
