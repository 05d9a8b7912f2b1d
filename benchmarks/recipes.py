"""Seeded exports, each trained by a plain Trainer script on the virtual GPU, with plain `python` and no autofit.

Each budget is a little above what its recipe needs. Most go through recipe.py. Those with `--stock` use the
config files and the printed lines alone. The last two are the LoRA and ZeRO rows of the README's search.
"""

import io
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import large_models
import needs
from cases import ARCHITECTURES, Case
from checks import Check, at_least, at_most, conclude, parser_for
from on_card import SCRIPTS, card_variables
from processes import shared_helpers

import autofit
from autofit.export.folder import read_export
from autofit.registry import registry
from autofit.report.script import own_script
from autofit.sizes import MIB

# The budget, as a multiple of the dry run's figure. A search leaves 5% of it free.
ROOM = 1.12
_ZERO, _MIXED = {"method": "full", "offload": "optimizer"}, {"precision": "bf16"}
# What each case pins. Between them they have every strategy, and the rest of each case is drawn.
PINS: list[dict[str, Any]] = [
    {"method": "full"},
    {"method": "lora", **_MIXED},
    {"method": "lora", "lora_cast": "always", **_MIXED},
    {"method": "qlora"},
    {"method": "qlora", "loss": "chunked", "checkpointing": "full"},
    {"method": "prompt"},
    {"method": "head", "checkpointing": "off"},
    {"method": "full", "precision": "pure-bf16"},
    {"method": "full", "precision": "fp32", "tf32": "on", "gpu": "a100"},
    {"method": "full", "optimizer": "adamw-8bit", "checkpointing": "partial"},
    {"method": "full", "optimizer": "paged-adamw-8bit"},
    {"method": "full", "optimizer": "adafactor", "checkpointing": "offload"},
    {"method": "full", "checkpointing": "full", "autocast_cache": "off", **_MIXED},
    {"method": "lora", "attention": "eager", "eval_batch_size": 1},
    {"method": "lora", "repeat_kv": "on", "model": "llama", "gpu": "t4"},
    {"method": "full", "allocator": "expandable", "loss": "chunked"},
    {"method": "lora", "packing": "on", "model": "qwen2"},
    {"method": "lora", "kernels": "liger", "model": "llama", **_MIXED},
    {"method": "lora", "compile": "on", "model": "llama", **_MIXED},
    {"zero": 2, **_ZERO},
    {"zero": 2, "pin_memory": "on", "loss": "chunked", **_ZERO},
    {"zero": 3, "sub_group": "large", **_ZERO},
    {"zero": 3, "offload_percent": 50, **_ZERO},
    {"zero": 3, "method": "lora", "offload": "all"},
    {"method": "full", "gpus": 2},
    {"method": "qlora", "gpus": 2},
    {"method": "full", "zero": 1, "gpus": 2},
    {"method": "full", "zero": 2, "gpus": 2},
    {"method": "full", "zero": 3, "gpus": 2},
    {"method": "full", "fsdp": "shard", "gpus": 2},
    {"method": "qlora", "fsdp": "offload", "gpus": 2},
    {"method": "full", "task": "masked-lm"},
    {"method": "lora", "task": "sequence-classification"},
    {"method": "qlora", "task": "sequence-classification", "gpu": "t4"},
    {"method": "full", "task": "token-classification", "gpus": 2},
    {"method": "lora", "task": "seq2seq"},
    {"method": "full", "task": "image-classification", "model": "vit"},
    {"method": "full", "stock": True, "gpu": "t4"},
    {"method": "lora", "stock": True, **_MIXED},
    {"method": "qlora", "stock": True, "checkpointing": "full"},
    {"method": "full", "stock": True, "task": "sequence-classification"},
    {"method": "lora", "stock": True, "task": "seq2seq"},
    {"method": "full", "offload": "optimizer"},
    {"method": "full", "offload": "optimizer", "pin_memory": "on", "gpus": 2, "gpu": "t4"},
]
# No stock collator makes a vision-language batch, so tests/export/test_recipe.py has this one.
NOT_HERE = {"vision_tower"}
_DECODERS = ("llama", "qwen2", "qwen3", "phi3", "olmo2", "mistral", "gpt2", "gpt_neox", "opt")


class Outcome(NamedTuple):
    # The script's peak over the stated one, less one, and its share of the budget.
    error: float
    load: float
    has_same_batch: bool
    recipe: dict[str, Any]


def draw(seed: int) -> Iterator[Case]:
    chance = random.Random(seed)
    for number, pins in enumerate(map(dict, PINS)):
        task, gpus, is_stock = pins.pop("task", "causal-lm"), pins.pop("gpus", 1), pins.pop("stock", False)
        kind = pins.pop(
            "model", chance.choice(_DECODERS if task == "causal-lm" else list(ARCHITECTURES[task]))
        )
        needs_bf16 = "bf16" in pins.get("precision", "")
        card = pins.pop("gpu", chance.choice(("4090", "a100") if needs_bf16 else ("t4", "4090", "a100")))
        drawn = {
            "precision": "fp16" if card == "t4" else chance.choice(("bf16", "bf16", "fp32")),
            "checkpointing": chance.choice(("off", "off", "full")),
            "batch_size": (size := chance.choice((1, 2, 4))),
            "optimizer": "adamw",
            "zero": 0,
            "fsdp": "off",
            "loss": "standard",
        }
        options = {
            "task": task,
            "gpu": card,
            "gpus": gpus,
            "seq_len": None if "image" in task else chance.choice((256, 384, 500)),
            "effective_batch": size * gpus * chance.choice((1, 2)),
            "stock": is_stock,
            "pin": drawn | pins,
        }
        yield Case(f"{number}-{kind}", {"model_type": kind, **ARCHITECTURES[task][kind]}, options)
    for method, row in (("lora", "LoRA"), ("zero", "ZeRO")):
        options = {
            "task": "causal-lm",
            "vram": "11GB",
            "ram": "24GB",
            "gpus": 1,
            "effective_batch": 32,
            "row": row,
        }
        yield Case(f"readme-{method}", large_models.CONFIGS["gpt2-large"], options)


def export(case: Case, folder: Path) -> Path:
    """By dry run. What that cannot see, compiled code, has a trial on the virtual GPU."""
    (folder / "config.json").write_text(json.dumps(case.config))
    options = dict(case.options)
    pins, row = options.get("pin", {}), options.pop("row", None)
    with redirect_stderr(io.StringIO()):
        if row is not None:
            result = autofit.find(folder, predict=True, **options)
            number = next(at for at, one in enumerate(result.candidates, 1) if row in one.label)
            return result.export(folder / "export", row=number)
        seen = case.options | {"pin": {key: value for key, value in pins.items() if key != "compile"}}
        need = autofit.find(folder, predict=True, **seen).best.vram_bytes
        how = {"device": "virtual"} if "compile" in pins else {"predict": True}
        result = autofit.find(folder, vram=f"{need * ROOM / MIB:.0f}MiB", **how, **case.options)
    return result.export(folder / "export")


def train(case: Case, folder: Path, libraries: str | None) -> Outcome:
    result = read_export(exported := export(case, folder))
    best, budget = result.best, result.budget
    command = [sys.executable, str(SCRIPTS / "with_recipe.py"), str(exported), case.options["task"]]
    if result.setup.stock:
        (exported / "recipe.py").unlink()
        (folder / "lines.py").write_text("\n".join(own_script(result, str(exported))))
        command.append("lines.py")
    # A card more than the recipe is for, as on Kaggle.
    env = os.environ | card_variables(budget.replace(gpus=2), folder) | {"OMP_NUM_THREADS": "1"}
    if libraries:
        env["PYTHONPATH"] += f"{os.pathsep}{Path(libraries).absolute()}"
    ran = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    if ran.returncode:
        raise ChildProcessError(ran.stderr[-1500:])
    ranks = [json.loads(file.read_text()) for file in folder.glob("seen-*.json")]
    allocated, reserved = (max(rank[name] for rank in ranks) for name in ("allocated", "reserved"))
    is_same = len(ranks) == budget.gpus and ranks[0]["effective_batch"] == case.options["effective_batch"]
    load = (reserved + best.context_bytes) / budget.vram_bytes
    return Outcome(allocated / best.allocated_bytes - 1, load, is_same, best.recipe)


def main() -> Iterator[Check]:
    parser = parser_for(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--libraries", metavar="FOLDER", help="other versions to train with, from pip's --target"
    )
    options, outcomes = parser.parse_args(), []
    needs.virtual_gpu()
    cases = [case for case in draw(options.seed) if options.only.search(case.name)]
    with shared_helpers():
        for case in cases:
            pins = " ".join(f"{key}={value}" for key, value in case.options.get("pin", {}).items())
            title = f"{case.name} on {case.options['gpus']} × {case.options.get('gpu', '11 GB')}: {pins}"
            with tempfile.TemporaryDirectory() as folder:
                try:
                    outcomes.append(outcome := train(case, Path(folder), options.libraries))
                    print(f"{outcome.error:+7.2%} {outcome.load:6.1%} {title}", flush=True)
                except (autofit.AutofitError, ChildProcessError) as error:
                    print(f"{'failed':14} {title}: {error}", flush=True)
    yield at_most("exports that did not train", len(cases) - len(outcomes), 0)
    if outcomes:
        errors = [abs(outcome.error) for outcome in outcomes]
        print(f"{len(outcomes)} exports; allocated bytes are a median of {statistics.median(errors):.2%} off")
        yield at_most("allocated bytes against the stated figure, the worst", max(errors), 0.02, ".1%")
        yield at_most("the fullest budget", max(outcome.load for outcome in outcomes), 1, ".1%")
        yield at_most("other effective batches", sum(not outcome.has_same_batch for outcome in outcomes), 0)
    if len(cases) > len(PINS):
        keys = {strategy.key for strategy in registry().strategies.values()} - NOT_HERE
        varied = {key for key in keys if len({outcome.recipe[key] for outcome in outcomes}) > 1}
        yield at_least(
            f"strategy keys that vary (not: {', '.join(keys - varied) or 'none'})", len(varied), len(keys)
        )


if __name__ == "__main__":
    conclude(main())
