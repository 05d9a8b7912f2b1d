"""Users' unmodified commands under `autofit estimate --` and `autofit --`, on virtual RTX 4090s.

    python benchmarks/commands.py ENVIRONMENTS [estimate search curve] [--only REGEX]

estimate: each command's verdict, and the time that it took over the command's own time to its third step.
search:   commands that run out of memory are searched. `autofit run` then trains to the end, under a meter of its own.
curve:    on the CPU, a TRL script's losses alone and under `autofit run` with a smaller micro-batch.

ENVIRONMENTS is the folder of frameworks.py. It downloads one tokenizer and two small models.
"""

import json
import random
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import frameworks
import large_models
import needs
import on_card
import yaml
from checks import Check, Skipped, at_most, conclude, holds, parser_for
from meter import metered

from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.sizes import format_size

AUTOFIT = [sys.executable, "-m", "autofit"]
CARD = "4090"
PARTS = ("estimate", "search", "curve")
# The most CPU time that each may take, as a ratio to the command's own time to its third step.
MOST_COST = {"estimate": 3, "search": 6}
LLAMA = large_models.CONFIGS["Llama-3.2-1B"] | {
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def prepare(folder: Path) -> None:
    """A model's config, and data of mixed lengths whose longest sample comes last."""
    needs.hub_tokenizer(folder / "model")
    (folder / "model/config.json").write_text(json.dumps(LLAMA))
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
    return ["python", str(on_card.SCRIPTS / name), *(arguments or ("model", "data", "out"))]


def trl(kind: str, *settings: str) -> list[str]:
    common = ["gradient_checkpointing=False", "num_train_epochs=1", "model_init_kwargs={'dtype':'bfloat16'}"]
    return script("trl_script.py", kind, "model", "data", "out", *common, *settings)


class Case(NamedTuple):
    command: list[str]
    # The name in frameworks.py, or None for this environment.
    environment: str | None = None
    gpus: int = 1
    # Whether it runs out of memory as it is, and is then searched.
    is_searched: bool = False
    # Whether it runs alone on the virtual B200, which gives its own time.
    is_timed: bool = True


_GRPO = trl("grpo", "per_device_train_batch_size=24", "max_completion_length=64", "max_steps=4")
_TORCHRUN = ["python", "-m", "torch.distributed.run", "--nproc-per-node=8"]
_EMBEDDINGS = script("embeddings.py", "sentence-transformers/all-MiniLM-L6-v2", "data", "out")
CASES = {
    "trl-sft": Case(trl("sft", "per_device_train_batch_size=16"), is_searched=True),
    "trl-dpo": Case(trl("dpo", "per_device_train_batch_size=8"), is_searched=True),
    "trl-grpo": Case(_GRPO, is_searched=True),
    "axolotl": Case(
        ["axolotl", "train", "axolotl.yaml", "--launcher", "python"], "axolotl", is_searched=True
    ),
    "llamafactory": Case(
        ["llamafactory-cli", "train", "llamafactory.yaml"], "llamafactory", is_searched=True
    ),
    "sentence-transformers": Case(_EMBEDDINGS, "sentence-transformers"),
    "transformers4": Case(script("trainer_script.py"), "transformers4"),
    "cuda12": Case(script("trainer_script.py"), "cuda12"),
    "plain-loop": Case(script("plain_loop.py")),
    "lightning": Case(script("lightning_module.py"), "lightning"),
    "fsdp2": Case([*_TORCHRUN, *script("plain_loop.py")[1:]], gpus=8),
    "unsloth": Case(script("unsloth_script.py"), "unsloth", is_timed=False),
}


def autofit(folder: Path, env: dict[str, str], verb: str, *arguments: str) -> tuple[dict[str, Any], float]:
    """Its JSON, and its CPU time."""
    run = metered([*AUTOFIT, verb, "--json", "--trial-timeout", "1h", *arguments], env, folder, poll_s=0.2)
    if not run.output:
        raise ChildProcessError(run.errors)
    return json.loads(run.output), run.cpu_s


def listing(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if "__pycache__" not in path.parts}


def measure(name: str, case: Case, folder: Path, env: dict[str, str], parts: list[str]) -> Iterator[Check]:
    costs, flags = {}, ["--gpu", CARD, "--gpus", str(case.gpus)]
    if "estimate" in parts:
        before = listing(folder)
        result, costs["estimate"] = autofit(folder, env, "estimate", *flags, "--", *case.command)
        print(f"{name}: {result['outcome']} at {format_size(result['vram_bytes'] or 0)}")
        verdicts = ("gpu_oom",) if case.is_searched else ("fits", "gpu_oom")
        yield holds(f"{name}: the verdict is {' or '.join(verdicts)}", result["outcome"] in verdicts)
        yield holds(f"{name}: the estimate changed no file", listing(folder) == before)
    if "search" in parts and case.is_searched:
        result, costs["search"] = autofit(folder, env, "find", *flags, "--out", "fitted", "--", *case.command)
        for trial in result["trials"]:
            size = format_size(trial["vram_bytes"] or 0)
            print(
                f"{name}: {trial['label']}, batch {trial['recipe']['batch_size']}: {trial['outcome']} at {size}"
            )
        if not (best := result["best"]):
            raise ChildProcessError(" ".join(result["advice"]))
        run = on_card.train(
            [*AUTOFIT, "run", "fitted"], folder, env, Budget(card=find_card(CARD), gpus=case.gpus)
        )
        error = (run.reserved_bytes + best["context_bytes"]) / best["vram_bytes"] - 1
        print(
            f"{name}: all {run.steps} steps took {error:+.1%} of the stated {format_size(best['vram_bytes'])}"
        )
        yield at_most(f"{name}: the run differs from the stated figure by", abs(error), 0.02, ".1%")
    if costs and case.is_timed:
        # On a card that is large enough for it to reach its third step.
        own = on_card.train(
            case.command, folder, env, Budget(card=find_card("B200"), gpus=case.gpus), steps=3
        )
        for part, cpu_s in costs.items():
            yield at_most(
                f"{name}: cost of the {part}, over its own {own.cpu_s:.0f} s",
                cpu_s / own.cpu_s,
                MOST_COST[part],
                ".2f",
            )


def curve(folder: Path, env: dict[str, str]) -> Iterator[Check]:
    settings = (
        "per_device_train_batch_size=4 max_steps=6 max_length=64 use_cpu=True bf16=False learning_rate=1e-3"
    )
    command = script("trl_script.py", "sft", needs.SMALL_MODEL, "data", "out", *settings.split())
    flags = ["--device", "cpu", "--batch-size", "1", "--max-trials", "2", "--out", "fitted"]
    result, _ = autofit(folder, env, "find", *flags, "--", *command)
    if not result.get("best"):
        raise ChildProcessError(str(result))

    def losses(words: list[str]) -> list[float]:
        run = metered(words, env, folder, poll_s=0.2)
        if not (found := re.search(r"losses (.*)", run.output)):
            raise ChildProcessError(run.errors)
        return json.loads(found[1])

    alone, fitted = losses(command), losses([*AUTOFIT, "run", "fitted"])
    print(
        f"curve: {len(alone)} losses from {alone[0]:.3f} to {alone[-1]:.3f}, with {result['setup']['training']}"
    )
    worst = max(abs(new / old - 1) for old, new in zip(alone, fitted, strict=True))
    yield at_most("curve: the losses differ by", worst, 1e-5, ".1e")


def main() -> Iterator[Check | Skipped]:
    parser = parser_for(__doc__)
    parser.add_argument("environments", type=Path)
    parser.add_argument("parts", nargs="*", default=PARTS)
    options = parser.parse_intermixed_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{unknown.pop()} is not one of {', '.join(PARTS)}")
    needs.virtual_gpu()
    with tempfile.TemporaryDirectory() as temporary:
        prepare(folder := Path(temporary))
        for name in filter(options.only.search, [*CASES, "curve"]):
            try:
                if case := CASES.get(name):
                    env = frameworks.variables(options.environments, case.environment)
                    yield from measure(name, case, folder, env, options.parts)
                elif "curve" in options.parts:
                    yield from curve(
                        folder, frameworks.variables(options.environments, None) | {"OMP_NUM_THREADS": "1"}
                    )
            except Skipped as skipped:
                yield skipped
            except ChildProcessError as error:
                print(error)
                yield holds(f"{name}: it runs", False)


if __name__ == "__main__":
    conclude(main())
