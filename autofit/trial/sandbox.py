"""Where a trial of a command may write: its scratch folder, autofit's kernel caches and the download caches."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from autofit.cache_folder import cache_folder
from autofit.errors import BadInput
from autofit.hardware.machine import probe
from autofit.hardware.resolve import Target
from autofit.inject.sandbox.confine import confine, landlock_version
from autofit.inject.sandbox.mounted import can_mount, mount_over, unlock
from autofit.process import children
from autofit.trial import downloads

# Compilers and Rust libraries move and delete files past Python, so they get caches of autofit's.
_COMPILED_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "PYTORCH_KERNEL_CACHE_PATH": "jiterator",
    "CUDA_CACHE_PATH": "cuda",
    "CUPY_CACHE_DIR": "cupy",
    "TILELANG_CACHE_DIR": "tilelang",
    "VLLM_CACHE_ROOT": "vllm",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "HF_MODULES_CACHE": "modules",
    "HF_XET_CACHE": "xet",
    "UV_CACHE_DIR": "uv",
}
# NVIDIA's MPS and HAMi keep these in /tmp, whatever TMPDIR says.
_GPU_SHARING = ("/tmp/nvidia-mps", "/tmp/vgpulock")
# These have a daemon or another machine start the program, or need privileges that the sandbox withholds.
_ESCAPING = (
    "srun",
    "sbatch",
    "salloc",
    "apptainer",
    "singularity",
    "enroot",
    "docker",
    "podman",
    "ssh",
    "pdsh",
)


def refuse_to_escape(program: str) -> None:
    if (name := Path(program).name) in _ESCAPING:
        raise BadInput(
            f"a trial cannot watch what {name} starts, or keep it from your files; "
            f"start autofit inside, as in `{name} … autofit -- python train.py`"
        )


@lru_cache
def _start_cuda_once() -> None:
    """The first use of CUDA since a boot may run nvidia-modprobe, which is setuid, and the sandbox forbids that."""
    code = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
    with suppress(subprocess.TimeoutExpired):
        subprocess.run([sys.executable, "-IS", "-c", code], capture_output=True, timeout=60, check=False)


class Sandbox:
    def __init__(self, target: Target, search_folder: Path, folder: Path, is_python: bool = True) -> None:
        """`folder` is this trial's, inside the search's. Python's own writes need no overlay of the kernel's."""
        self._on_card = bool(target.gpus)
        self.is_confined = bool(landlock_version())
        # The virtual GPU's library is built in its cache. The kernels that are tuned on it are worth nothing later.
        own = cache_folder("virtual-gpu" if target.virtual else "kernels").resolve()
        compiled = search_folder / "kernels" if target.virtual else own
        self.variables = {name: str(compiled / part) for name, part in _COMPILED_CACHES.items()}
        self.variables["TMPDIR"] = str(search_folder)
        self._writable = ["/dev", "/proc", "/sys", str(search_folder), str(own)]
        self._caches = downloads.open_caches()
        self.downloads = tuple(
            f"{cache.root}{os.sep}{entry}" for cache in self._caches for entry in cache.entries
        )
        # Nothing in these is an input of the command.
        self.scratch = [*self._writable, *(str(cache.staging) for cache in self._caches)]
        self.redirects = {
            **dict.fromkeys(["", "/dev/shm"], str(folder / "files")),
            **dict.fromkeys(self._writable, ""),
            # Data that a trial prepares may come from its worthless model. The next trial may use it, and no real run.
            str(downloads.datasets_cache()): str(search_folder / "datasets"),
            **{str(cache.root): cache.copies for cache in self._caches},
        }
        self._mounts, here = folder / "mounts", Path.cwd()
        shared = [*self.scratch, *(str(cache.root) for cache in self._caches)]
        self._overlaid = (
            here if self.is_confined and not is_python and can_mount(here, self._mounts, shared) else None
        )
        if self._overlaid:
            self.redirects[str(here)] = ""

    def execute(self, command: Sequence[str], env: dict[str, str | None], log: str) -> int:
        """Inside the ForkServer, which also closes the sandbox if the caller is killed."""
        children.AT_END[:] = [self.close]
        if not self.is_confined:
            return children.execute(list(command), env, log)
        if self._on_card:
            _start_cuda_once()
        writable = [*self.scratch, *_files_of_the_driver()] if self._on_card else self.scratch
        growing = [str(cache.root) for cache in self._caches if not Path.cwd().is_relative_to(cache.root)]
        return children.execute(list(command), env, log, partial(self._enter, writable, growing))

    def _enter(self, writable: Sequence[str], growing: Sequence[str]) -> None:
        if self._overlaid:
            mount_over(self._overlaid, self._mounts / "used")
            writable = [*writable, str(self._overlaid)]
        confine(writable, growing)

    def close(self) -> None:
        with suppress(OSError):
            unlock(self._mounts)
        for cache in self._caches:
            cache.close()
        # A trial that is ended while torch compiles leaves a lock, which the next would wait on for ever.
        for lock in Path(self.variables["TORCH_EXTENSIONS_DIR"]).glob("*/lock"):
            with suppress(OSError):
                lock.unlink()


def _files_of_the_driver() -> list[str]:
    """A tool that shares out a card keeps its books in a file, which every process that asks the driver maps."""
    probe()
    mappings = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    mapped = [Path(fields[5]) for fields in mappings if fields[1] == "rw-s" and len(fields) == 6]
    # It may make more beside it, where it has a temporary folder of its own.
    shared = (Path("/tmp"), Path(tempfile.gettempdir()).parent)
    paths = [path.parent if path.parent.parent in shared else path for path in mapped]
    return [*map(str, paths), *_GPU_SHARING, os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "")]
