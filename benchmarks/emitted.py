"""Each file that --emit writes, trained by its own framework on the virtual card, beside the figure stated for it.

    python benchmarks/emitted.py FOLDER MODELS [WORD…]

FOLDER is that of frameworks.py. MODELS has a folder with a config.json for each model below. Only cases whose
name has all the words run. DeepSpeed is left out, since the frameworks do not install it.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import frameworks
import yaml
from huggingface_hub import snapshot_download

import autofit
from autofit.devices.virtual import card
from autofit.hooks import startup
from autofit.result import FOLDER

GIB = 2**30
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "lora": ("Qwen2.5-1.5B", {"method": "lora", "seq_len": 2048, "vram": "12GB"}),
    "full": ("Llama-3.2-1B", {"method": "full", "seq_len": 1024}),
    "qlora": ("Llama-3.2-3B", {"method": "qlora", "seq_len": 2048, "vram": "12GB"}),
}
# It runs as each of the framework's processes starts. Axolotl resets torch's peaks whenever it logs.
METER = """
import atexit, os
from autofit.hooks.startup import when_imported

def install():
    when_imported("torch", watch)

def watch(torch):
    def write():
        if torch.cuda.is_initialized():
            with open(os.environ["PEAKS"], "a") as file:
                print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), file=file)

    reset = torch._C._cuda_resetPeakMemoryStats
    torch._C._cuda_resetPeakMemoryStats = lambda device: (write(), reset(device))[1]
    atexit.register(write)
"""


def with_tokenizer(config: Path, folder: Path) -> Path:
    """Any tokenizer does, since the virtual card computes nothing."""
    shutil.copytree(
        snapshot_download(TOKENIZER, allow_patterns=["token*.json"]),
        folder,
        ignore=lambda _, names: [name for name in names if not name.startswith("token")],
    )
    shutil.copy(config, folder / "config.json")
    (folder / "model.safetensors").touch()
    return folder


def data_keys(framework: str, folder: Path, seq_len: int, samples: int) -> dict[str, Any]:
    """Samples a few tokens short of the length, and unequal, so that batches are padded."""
    file = folder / "train.jsonl"
    rows = [{"prompt_text": " a", "text": " a" * (seq_len - 4 - index % 2)} for index in range(samples)]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    columns = {"prompt": "prompt_text", "response": "text", "query": None}
    (folder / "dataset_info.json").write_text(
        json.dumps({"own": {"file_name": file.name, "columns": columns}})
    )
    return {
        "trl": {"dataset_name": None, "datasets": [{"path": "json", "data_files": str(file)}]},
        "axolotl": {"datasets": [{"path": str(file), "type": "completion"}], "dataset_num_proc": 1},
        "llamafactory": {"dataset": "own", "dataset_dir": str(folder), "template": "empty"},
    }[framework]


def train(command: list[str], programs: Path, folder: Path, budget: Any) -> tuple[int, int]:
    """The peaks of allocated and reserved memory."""
    (folder / "peak_meter.py").write_text(METER)
    (folder / "card").mkdir()
    env = os.environ | card.startup_environment() | card.card_environment(budget, folder / "card")
    env |= startup.environment("peak_meter:install", base=env)
    env |= {
        "PYTHONPATH": env["PYTHONPATH"] + os.pathsep + str(folder),
        "PATH": str(programs) + os.pathsep + env["PATH"],
        "PEAKS": str(folder / "peaks"),
        "HF_DATASETS_CACHE": str(folder / "datasets"),
        **{"USE_HUB_KERNELS": "0", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"},
    }
    ended = subprocess.run(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if ended.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{ended.stdout[-3000:]}")
    peaks = [list(map(int, line.split())) for line in (folder / "peaks").read_text().splitlines()]
    return max(allocated for allocated, _ in peaks), max(reserved for _, reserved in peaks)


def check(framework: str, programs: Path, config: Path, options: dict[str, Any]) -> str:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = with_tokenizer(config, folder / "model")
        result = autofit.find(
            model, gpu="4090", effective_batch=8, zero=0, emit=framework, out=folder / "out", **options
        )
        best, (emitted,) = result.best, result.configs
        file = folder / "out" / emitted.files[0]
        keys = data_keys(framework, folder, result.workload.seq_len, 24) | {"max_steps": 2}
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | keys))
        allocated, reserved = train(
            emitted.command.replace(FOLDER, "out").split(), programs, folder, result.budget
        )
    real = reserved + best.context_bytes
    return (
        f"{best.label}, batch {best.recipe['batch_size']}: stated {best.vram_bytes / GIB:.2f} GB, took {real / GIB:.2f} "
        f"({best.vram_bytes / real - 1:+.1%}; allocated {best.allocated_bytes / allocated - 1:+.1%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_args()
    for case, (model, options) in CASES.items():
        for framework in ("trl", "axolotl", "llamafactory"):
            if set(arguments.words) <= {case, framework}:
                programs = frameworks.environment(arguments.folder, framework)
                print(
                    f"{framework}, {model}, {check(framework, programs, arguments.models / model / 'config.json', options)}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
