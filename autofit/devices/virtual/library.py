"""Compile the C library for the torch that this Python has, and load it before torch is imported."""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from autofit.errors import AutofitError

SOURCES = Path(__file__).with_name("src")
CUDA, NVML = "libcuda.so.1", "libnvidia-ml.so.1"
_LIBRARIES, _CHECKSUM = (CUDA, NVML, "libcuda.so"), "sha256"
_FLAGS = ("-O2", "-std=gnu11", "-shared", "-fPIC", "-pthread")
# The signatures are NVIDIA's, so most parameters are unused.
_WARNINGS = ("-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror")
# Each of these that the sources do not define gets a stub that succeeds.
_STUBBED = re.compile(r"_*cuda[A-Z]|cu[A-Z](?!ile)|cublas|nccl[A-Z]")
# torch and Triton look these up by name, so no library lists them as imports.
_LOOKED_UP = (
    "cuCtxGetLimit cuCtxSetLimit cuLaunchKernelEx cuOccupancyMaxActiveClusters cuTensorMapEncodeIm2col"
)


def why_unavailable() -> str | None:
    if sys.platform != "linux":
        return "it needs Linux"
    if (version := cuda_version()) is None:
        return "it needs a CUDA build of torch, and this is a CPU build (pip install --force-reinstall torch)"
    if version // 1000 not in (12, 13):
        return f"it needs a CUDA 12 or 13 build of torch, and this one is for CUDA {version // 1000}"
    if _compiler() is None or shutil.which("nm") is None:
        return "it needs a C compiler and binutils (apt install gcc)"
    return None


def _torch_folder() -> Path | None:
    spec = find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def cuda_version() -> int | None:
    """As CUDA writes it: 12.6 is 12060. It is read from torch's files, without importing it."""
    torch = _torch_folder()
    text = (torch / "version.py").read_text() if torch else ""
    found = re.search(r"^cuda\b.*= *['\"](\d+)\.(\d+)", text, re.MULTILINE)
    return 1000 * int(found[1]) + 10 * int(found[2]) if found else None


def _compiler() -> list[str] | None:
    commands = [shlex.split(os.environ.get("CC", "")), ["cc"], ["gcc"], ["clang"]]
    return next((command for command in commands if command and shutil.which(command[0])), None)


def build(cache: Path) -> Path:
    """The folder of the compiled libraries. Several processes may build it at once."""
    torch = _torch_folder()
    if (reason := why_unavailable()) or torch is None:
        raise AutofitError(f"the virtual GPU cannot run with {sys.executable}: {reason}")
    inputs = [*sorted(SOURCES.iterdir()), Path(__file__), torch / "version.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs) + os.fsencode(torch))
    folder = cache / digest.hexdigest()[:16]
    if not _is_whole(folder):
        with tempfile.TemporaryDirectory(dir=cache) as staging:
            _compile(torch, Path(staging))
            Path(staging, _CHECKSUM).write_bytes(_checksum(Path(staging)))
            if not folder.is_dir():
                folder.unlink(missing_ok=True)
            folder.mkdir(exist_ok=True)
            for name in (*_LIBRARIES, _CHECKSUM):
                shutil.rmtree(folder / name, ignore_errors=True)  # No file can replace a folder.
                Path(staging, name).replace(folder / name)
    return folder


def _checksum(folder: Path) -> bytes:
    return hashlib.sha256(b"".join((folder / name).read_bytes() for name in _LIBRARIES)).digest()


def _is_whole(folder: Path) -> bool:
    """Loading a damaged library ends the process with SIGBUS, so it is checked first."""
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder)
    except OSError:
        return False


def _compile(torch: Path, folder: Path) -> None:
    stubs = folder / "stubs.c"
    stubs.write_text(
        "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in _stub_names(torch))
    )
    nvml = SOURCES / "nvml.c"
    others = [path for path in sorted(SOURCES.glob("*.c")) if path != nvml]
    flags = [*(_compiler() or ()), *_FLAGS, *_WARNINGS, f"-DCUDA_VERSION={cuda_version()}"]
    for name, sources in ((NVML, [SOURCES / "card.c", nvml]), (CUDA, [*others, stubs])):
        _output([*flags, f"-Wl,-soname,{name}", "-Wl,-Bsymbolic", *sources, "-ldl", "-o", folder / name])
    (folder / "libcuda.so").symlink_to(CUDA)  # Triton links against this name.


def _stub_names(torch: Path) -> list[str]:
    """What torch imports, and all of the runtime and cuBLAS, which other packages' kernels call too."""
    imported = _output(["nm", "--dynamic", "--undefined-only", *sorted(torch.glob("lib/lib*.so"))])
    linked = re.findall(
        r"=> (.*/lib(?:cudart|cublas|cublasLt)\.so\S*) ", _output(["ldd", torch / "lib/libtorch_cuda.so"])
    )
    exported = _output(["nm", "--dynamic", "--defined-only", *linked]) if linked else ""
    header = torch / "include/c10/cuda/driver_api.h"
    names = {*re.findall(r" [UT] (\w+)", imported + exported), *_LOOKED_UP.split()}
    names |= set(re.findall(r"_\((cu\w+)[,)]", header.read_text())) if header.exists() else set()
    return sorted(name for name in names if _STUBBED.match(name))


def _output(command: list[str | Path]) -> str:
    ended = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if ended.returncode:
        raise AutofitError(f"the virtual GPU does not build: {command[0]} says {ended.stderr.strip()[:600]}")
    return ended.stdout


def load(cache: Path) -> Path:
    """Its symbols now go before those of NVIDIA's libraries, and its names answer for the driver's."""
    folder = build(cache)
    ctypes.CDLL(str(folder / CUDA), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(folder / NVML))
    return folder
