"""Makes one virtual environment for each training framework, since they pin other versions than autofit.

    python benchmarks/frameworks.py FOLDER [trl axolotl llamafactory]

It needs uv, which takes the CUDA build of torch that the virtual card runs. The environments share torch's files.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from checks import Skipped

# Axolotl pins this torch, and the others take it too so that it is downloaded once.
TORCH = "torch==2.13.0"
REQUIREMENTS = {
    "llamafactory": ["llamafactory==0.9.5", "bitsandbytes"],
    "axolotl": ["axolotl==0.19.*"],
    "trl": ["trl", "peft", "bitsandbytes"],
    "transformers4": ["transformers==4.51.3", "accelerate==1.6.0", "datasets==3.6.0"],
    # The libraries of early 2025, with a CUDA 12 build of torch.
    "cuda12": ["torch==2.4.1", "transformers==4.48.1", "accelerate==1.0.1", "datasets==3.6.0", "setuptools"],
    "lightning": ["lightning", "transformers"],
    "sentence-transformers": ["sentence-transformers[train]"],
    "unsloth": ["unsloth"],
}


def variables(folder: Path, name: str | None) -> dict[str, str]:
    """What a command needs to run in a framework's environment, or with None in this one."""
    programs = Path(sys.executable).parent
    if name is not None:
        if not (folder / name / "ready").exists():
            raise Skipped(f"{name} has no environment; run `python benchmarks/frameworks.py {folder} {name}`")
        programs = folder.absolute() / name / "bin"
    return {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "AXOLOTL_DO_NOT_TRACK": "1",
        "DO_NOT_TRACK": "1",
    }


def make(home: Path, requirements: list[str]) -> None:
    uv = shutil.which("uv") or sys.exit("uv is not installed; run `pip install uv`")
    subprocess.run([uv, "venv", "-q", "--allow-existing", "--python", sys.executable, home], check=True)
    pinned = [] if requirements[0].startswith("torch==") else [TORCH]
    install = [uv, "pip", "install", "-q", "--compile-bytecode", *pinned, *requirements]
    subprocess.run(install, env=os.environ | {"VIRTUAL_ENV": str(home)}, check=True)
    (home / "ready").touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(REQUIREMENTS), metavar="FRAMEWORK")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(REQUIREMENTS):
        parser.error(f"{unknown.pop()} is not one of {', '.join(REQUIREMENTS)}")
    for name in arguments.names:
        if not ((home := arguments.folder.absolute() / name) / "ready").exists():
            make(home, REQUIREMENTS[name])
        print(name, home, flush=True)


if __name__ == "__main__":
    main()
