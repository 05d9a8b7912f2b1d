"""Runs users' unmodified commands under `autofit estimate --` and `autofit --`, on virtual RTX 4090s.

    python benchmarks/commands.py ENVIRONMENTS [estimate search curve] [--only NAME...]

estimate: each command's verdict, and the time that it took over the command's own time to its third step.
search:   commands that run out of memory are searched. `autofit run` then trains to the end, under a meter of its own.
curve:    on the CPU, a TRL script's losses alone and under `autofit run` with a smaller micro-batch.

ENVIRONMENTS is the folder of frameworks.py. It downloads one tokenizer and two small models.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import large_models
import psutil
import yaml
from frameworks import environment

from autofit.devices.virtual import card
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.hooks import loopback, startup
from autofit.process import tree
from autofit.sizes import format_size

SCRIPTS = Path(__file__).with_name("scripts").absolute()
AUTOFIT = [sys.executable, "-m", "autofit"]
CARD, SMALL = "4090", "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = large_models.CONFIGS["Llama-3.2-1B"] | {
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Each process of a metered command runs this. It knows nothing of how autofit watches a trial.
METER = """
import atexit, os, sys
from autofit.hooks.startup import when_imported

def install():
    when_imported("torch", watch)

def watch(torch):
    from torch.optim.optimizer import register_optimizer_step_post_hook
    steps, peak = [], [0]
    def report():
        if steps:
            peak[0] = max(peak[0], torch.cuda.max_memory_reserved())
            print("meter", len(steps), peak[0], flush=True)
    def stepped(*_):
        steps.append(1)
        report()
    register_optimizer_step_post_hook(stepped)
    atexit.register(report)
"""


def prepare(folder: Path) -> None:
    """A model's config, and data of mixed lengths whose longest sample comes last."""
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder / "model")
    config = json.loads((folder / "model/tokenizer_config.json").read_text())
    config.pop("extra_special_tokens", None)  # transformers 4 reads it otherwise.
    (folder / "model/tokenizer_config.json").write_text(
        json.dumps(config | {"tokenizer_class": "GPT2Tokenizer"})
    )
    (folder / "model/config.json").write_text(json.dumps(LLAMA))
    (folder / "step_meter.py").write_text(METER)
    chance = random.Random(0)
    lengths = [*(chance.randint(50, 600) for _ in range(63)), 1100]

    def text(words: int) -> str:
        return " ".join(chance.choices(["the", "cat", "sat", "on", "a", "warm", "red", "door"], k=words))

    sets = {
        "sft": [{"text": text(words)} for words in lengths],
        "dpo": [
            {"prompt": text(40), "chosen": f" {text(words)}", "rejected": f" {text(words // 2)}"}
            for words in lengths
        ],
        "grpo": [{"prompt": text(words // 2)} for words in lengths[-4:]],
        "alpaca": [{"instruction": text(20), "input": "", "output": text(words)} for words in lengths],
    }
    (folder / "data").mkdir(exist_ok=True)
    for name, rows in sets.items():
        (folder / f"data/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "data/dataset_info.json").write_text(json.dumps({"own": {"file_name": "alpaca.jsonl"}}))
    lora = {"learning_rate": 1e-4, "gradient_accumulation_steps": 1, "bf16": True, "output_dir": "out"}
    axolotl = {
        "base_model": "./model",
        "datasets": [{"path": "data/alpaca.jsonl", "type": "alpaca", "ds_type": "json"}],
        "dataset_num_proc": 1,
        "sequence_len": 1280,
        "micro_batch_size": 16,
        "num_epochs": 1,
        "adapter": "lora",
        "lora_r": 16,
        "lora_alpha": 32,
        "lora_target_linear": True,
    }
    llamafactory = {
        "model_name_or_path": "./model",
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "dataset": "own",
        "dataset_dir": "data",
        "template": "default",
        "cutoff_len": 1024,
        "per_device_train_batch_size": 16,
        "num_train_epochs": 1,
        "overwrite_output_dir": True,
        "report_to": "none",
    }
    for name, keys in (("axolotl", axolotl), ("llamafactory", llamafactory)):
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(keys | lora))


def script(name: str, *arguments: str) -> list[str]:
    return ["python", str(SCRIPTS / name), *(arguments or ("model", "data", "out"))]


def trl(kind: str, *settings: str) -> list[str]:
    common = ["gradient_checkpointing=False", "num_train_epochs=1", "model_init_kwargs={'dtype':'bfloat16'}"]
    return script("trl_script.py", kind, "model", "data", "out", *common, *settings)


# Name, environment (None for this one), cards and command. The first five run out of memory as they are.
CASES = [
    ("trl-sft", None, 1, trl("sft", "per_device_train_batch_size=16")),
    ("trl-dpo", None, 1, trl("dpo", "per_device_train_batch_size=8")),
    (
        "trl-grpo",
        None,
        1,
        trl("grpo", "per_device_train_batch_size=24", "max_completion_length=64", "max_steps=4"),
    ),
    ("axolotl", "axolotl", 1, ["axolotl", "train", "axolotl.yaml", "--launcher", "python"]),
    ("llamafactory", "llamafactory", 1, ["llamafactory-cli", "train", "llamafactory.yaml"]),
    (
        "sentence-transformers",
        "sentence-transformers",
        1,
        script("embeddings.py", "sentence-transformers/all-MiniLM-L6-v2", "data", "out"),
    ),
    ("transformers4", "transformers4", 1, script("trainer_script.py")),
    ("cuda12", "cuda12", 1, script("trainer_script.py")),
    ("plain-loop", None, 1, script("plain_loop.py")),
    ("lightning", "lightning", 1, script("lightning_module.py")),
    (
        "fsdp2",
        None,
        8,
        ["python", "-m", "torch.distributed.run", "--nproc-per-node=8", *script("plain_loop.py")[1:]],
    ),
    ("unsloth", "unsloth", 1, script("unsloth_script.py")),
]


def variables(environments: Path, name: str | None) -> dict[str, str]:
    programs = Path(sys.executable).parent if name is None else environment(environments, name)
    return os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "AXOLOTL_DO_NOT_TRACK": "1"}


class Stopwatch(threading.Thread):
    """Wall time, and the CPU time of a process with its descendants, which other work here does not change."""

    def __init__(self, process: subprocess.Popen) -> None:
        super().__init__(daemon=True)
        self.root, self.begun, self.spent = psutil.Process(process.pid), time.monotonic(), {}
        self.start()

    def run(self) -> None:
        while self.root.is_running():
            self.read()
            time.sleep(1)

    def read(self) -> tuple[float, float]:
        with suppress(psutil.Error):
            for one in (self.root, *self.root.children(recursive=True)):
                self.spent[one.pid] = sum(one.cpu_times()[:2])
        return time.monotonic() - self.begun, sum(list(self.spent.values()))


def autofit(
    folder: Path, env: dict[str, str], name: str, *arguments: str
) -> tuple[dict, tuple[float, float]]:
    words, pipe = [*AUTOFIT, name, "--json", "--trial-timeout", "1h", *arguments], subprocess.PIPE
    with subprocess.Popen(words, cwd=folder, env=env, stdout=pipe, stderr=pipe, text=True) as process:
        watch = Stopwatch(process)
        out, errors = process.communicate()
    if not out:
        raise RuntimeError(errors)
    return json.loads(out), watch.read()


def metered(folder: Path, env: dict[str, str], command: list[str], gpus: int, name: str, steps: int | None):
    """Its steps, its reserved peak and its times on a virtual card, to its end or to that many steps."""
    with tempfile.TemporaryDirectory() as scratch:
        budget = Budget(card=find_card(name, None), gpus=gpus)
        env = env | card.startup_environment() | card.card_environment(budget, Path(scratch))
        env |= startup.environment("step_meter:install", "autofit.hooks.loopback:install", base=env)
        env |= {loopback.VARIABLE: f"{gpus} {scratch}", "OMP_NUM_THREADS": "1", "HF_DATASETS_CACHE": scratch}
        env |= {"USE_HUB_KERNELS": "0", "PYTHONPATH": f"{env['PYTHONPATH']}{os.pathsep}{folder}"}
        taken, peak, lines = 0, 0, []
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=folder, env=env, text=True, **pipes) as process:
            watch = Stopwatch(process)
            for line in process.stdout:
                lines.append(line)
                if found := re.search(r"meter (\d+) (\d+)", line):
                    taken, peak = int(found[1]), max(peak, int(found[2]))
                if taken == steps:
                    seconds = watch.read()
                    tree.kill(tree.family(process.pid))
                    return taken, peak, seconds
    if process.returncode:
        raise RuntimeError(f"status {process.returncode} after {taken} steps: {''.join(lines[-12:])}")
    return taken, peak, watch.read()


def listing(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if "__pycache__" not in path.parts}


def measure(
    folder: Path, env: dict[str, str], gpus: int, command: list[str], parts: set[str]
) -> Iterator[str]:
    costs = {}
    if "estimate" in parts:
        before = listing(folder)
        budget = ["--gpu", CARD, "--gpus", str(gpus)]
        result, costs["estimate"] = autofit(folder, env, "estimate", *budget, "--", *command)
        files = "no file changed" if listing(folder) == before else "FILES CHANGED"
        yield f"estimate: {result['outcome']} at {format_size(result['vram_bytes'])}, {files}"
    if "search" in parts:
        result, costs["search"] = autofit(
            folder, env, "find", "--gpu", CARD, "--out", "fitted", "--", *command
        )
        for trial in result["trials"]:
            size = format_size(trial["vram_bytes"] or 0)
            yield f"search: {trial['label']}, batch {trial['recipe']['batch_size']}: {trial['outcome']} at {size}"
        if not (best := result["best"]):
            raise RuntimeError(" ".join(result["advice"]))
        steps, reserved, _ = metered(folder, env, [*AUTOFIT, "run", "fitted"], gpus, CARD, None)
        error = (reserved + best["context_bytes"]) / best["vram_bytes"] - 1
        yield f"run: all {steps} steps took {error:+.1%} of the stated {format_size(best['vram_bytes'])}"
    # On a card that is large enough for it to reach its third step.
    own_s, own_cpu_s = metered(folder, env, command, gpus, "B200", 3)[2]
    for name, (wall_s, cpu_s) in costs.items():
        yield f"{name} cost: {cpu_s / own_cpu_s:.2f} × its own {own_cpu_s:.0f} s of CPU, {wall_s / own_s:.2f} × by the clock"


def curve(folder: Path, env: dict[str, str]) -> str:
    settings = [
        "per_device_train_batch_size=4",
        "max_steps=6",
        "max_length=64",
        "use_cpu=True",
        "bf16=False",
        "learning_rate=1e-3",
    ]
    command = script("trl_script.py", "sft", SMALL, "data", "out", *settings)
    result, _ = autofit(
        folder,
        env,
        "find",
        "--device",
        "cpu",
        "--batch-size",
        "1",
        "--max-trials",
        "2",
        "--out",
        "fitted",
        "--",
        *command,
    )
    if not result.get("best"):
        return str(result)
    alone, fitted = (
        json.loads(
            re.search(
                r"losses (.*)",
                subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, check=True).stdout,
            )[1]
        )
        for words in (command, [*AUTOFIT, "run", "fitted"])
    )
    worst = max(abs(new / old - 1) for old, new in zip(alone, fitted, strict=True))
    return (
        f"{len(alone)} losses from {alone[0]:.3f} to {alone[-1]:.3f}; "
        f"with {result['setup']['training']} they differ by at most {worst:.1e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("environments", type=Path)
    parser.add_argument("parts", nargs="*", default=["estimate", "search", "curve"])
    parser.add_argument("--only", nargs="+", default=[case[0] for case in CASES])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name))
        for position, (case, home, gpus, command) in enumerate(CASES):
            parts = set(arguments.parts) & {"estimate", *["search"] * (position < 5)}
            if parts and case in arguments.only:
                try:
                    for line in measure(
                        folder, variables(arguments.environments, home), gpus, command, parts
                    ):
                        print(case, line, flush=True)
                except RuntimeError as error:
                    print(case, "failed:", error, flush=True)
        if "curve" in arguments.parts:
            print("curve:", curve(folder, variables(arguments.environments, None) | {"OMP_NUM_THREADS": "1"}))


if __name__ == "__main__":
    main()
