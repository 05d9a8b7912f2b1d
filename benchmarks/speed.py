"""How long autofit takes, as ratios to the time of importing torch, PEFT and Trainer.

python benchmarks/speed.py [--repeats 3] [--only REGEX] [--show]
"""

import argparse
import random
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import large_models
import real_data
from meter import Metered, metered

FLOOR = "import torch, peft; from transformers import Trainer"
# One training step of the same model under torch's own tracker, as its documentation uses it.
MEMTRACKER = """
import sys, torch
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from transformers import AutoConfig, AutoModelForCausalLM
config = AutoConfig.from_pretrained(sys.argv[1], use_cache=False)
with FakeTensorMode(allow_non_fake_inputs=True):
    model = AutoModelForCausalLM.from_config(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    ids = torch.zeros(1, 1024, dtype=torch.long)
    tracker = MemTracker()
    tracker.track_external(model, optimizer)
    with tracker:
        for _ in range(2):
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            tracker.reset_mod_stats()
print(tracker.get_tracker_snapshot("peak"))
"""


class Row(NamedTuple):
    command: list[object]
    # The most that it may take, as a ratio to the row named in `base`.
    target: float | None
    base: str = "floor"
    # Whether it starts from an empty cache, or from that of the row before.
    is_cold: bool = True


def rows_in(folder: Path) -> dict[str, Row]:
    small, _, medium, large, experts = (large_models.save(name, folder) for name in large_models.CONFIGS)
    real_data.with_tokenizer(medium)
    chat = real_data.chat(folder, random.Random(0), 200)
    python, autofit = [sys.executable, "-c"], [sys.executable, "-m", "autofit"]
    find, verify = [*autofit, "find", "--predict"], [*autofit, "verify", "--device", "virtual"]
    search = [*find, small, "--vram", "11GB", "--ram", "24GB"]
    eight = [*find, large, "--gpu", "A100-80GB", "--gpus", 8, "--ram", "1024GB"]
    grid = ["--vary", "batch-size=1,2,3,4,6,8,12,16,24,32", "--vary", "seq-len=64,128,256,512,1024"]
    return {
        "floor": Row([*python, FLOOR], None),
        "gpt2-large": Row(search, 3),
        "gpt2-large again": Row(search, 0.25, is_cold=False),
        "70B, 8 A100s": Row(eight, 5),
        "70B, a T4": Row([*find, large, "--gpu", "t4", "--ram", "24GB"], 5),
        "30B experts": Row([*find, experts, "--gpu", "A100-80GB"], 5),
        "8B, chat rows": Row([*find, medium, "--gpu", "4090", "--data", chat], 5),
        "8B LoRA: search": Row([*find, medium, "--gpu", "4090", "--method", "lora", "--out", "lora"], None),
        "8B LoRA: verify": Row([*verify, "lora"], 5, is_cold=False),
        "70B ZeRO-3: search": Row([*eight, "--zero", 3, "--method", "lora", "--out", "zero"], None),
        "70B ZeRO-3: verify": Row([*verify, "zero"], 15, is_cold=False),
        "estimate": Row([*autofit, "estimate", small, "--vram", "11GB"], None),
        "MemTracker": Row([*python, MEMTRACKER, small], None, "estimate"),
        "50-point sweep": Row([*autofit, "sweep", small, "--vram", "11GB", *grid], None),
        "--help": Row([*autofit, "--help"], 0.1),
        "import autofit": Row([*python, "import autofit"], 0.1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="a regular expression, searched for in each row's name")
    parser.add_argument("--show", action="store_true", help="print each command's output")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, cache = Path(temporary), Path(temporary, "cache")
        rows = {name: row for name, row in rows_in(folder).items() if re.search(f"floor|{args.only}", name)}
        runs: dict[str, list[Metered]] = {name: [] for name in rows}
        for _ in range(args.repeats):  # In turns, so that a busy minute hits all alike.
            for name, row in rows.items():
                if row.is_cold:
                    shutil.rmtree(cache, ignore_errors=True)
                run = metered(row.command, {"AUTOFIT_CACHE": str(cache)}, folder, poll_s=0.1)
                if run.status not in (0, 1) or "Traceback" in run.output:
                    sys.exit(f"{name} failed:\n{run.output}")
                if args.show:
                    print(f"{name}, {run.seconds:.1f} s:\n{run.output}", flush=True)
                runs[name].append(run)
    seconds = {name: statistics.median(run.seconds for run in runs[name]) for name in rows}
    for name, (_, target, base, _) in rows.items():
        base = base if base in rows else "floor"
        ratio, ram = seconds[name] / seconds[base], max(run.ram_bytes for run in runs[name]) / 2**30
        verdict = "" if target is None else f"target {target}: {'met' if ratio <= target else 'MISSED'}"
        print(f"{name:<20}{seconds[name]:7.2f} s {ratio:6.2f} × {base:<9}{ram:5.2f} GB  {verdict}")


if __name__ == "__main__":
    main()
