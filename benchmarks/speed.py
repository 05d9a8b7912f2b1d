"""How long autofit takes, as ratios to the time of importing torch, PEFT and Trainer.

python benchmarks/speed.py [--repeats 3] [--only REGEX] [--show]
"""

import random
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import large_models
import needs
import real_data
from checks import Check, at_least, at_most, conclude, parser_for
from meter import Metered, metered

FLOOR = "import torch, peft; from transformers import Trainer"
CARDS = "t4,l4,4090,a6000,A100-80GB,H100"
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
    # The most that it may take, as a ratio to the import time: 1.5 times its figure in docs/benchmarks.md.
    limit: float | None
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
        "gpt2-large": Row(search, 3.3),
        "gpt2-large again": Row(search, 0.4, is_cold=False),
        "70B, 8 A100s": Row(eight, 8.4),
        "70B, a T4": Row([*find, large, "--gpu", "t4", "--ram", "24GB"], 11.5),
        "30B experts": Row([*find, experts, "--gpu", "A100-80GB"], 8.4),
        "8B, chat rows": Row([*find, medium, "--gpu", "4090", "--data", chat], 7.9),
        "8B, six cards": Row([*autofit, "compare", medium, "--gpu", CARDS], 10),
        "8B LoRA: search": Row([*find, medium, "--gpu", "4090", "--method", "lora", "--out", "lora"], None),
        "8B LoRA: verify": Row([*verify, "lora"], 4, is_cold=False),
        "70B ZeRO-3: search": Row([*eight, "--zero", 3, "--method", "lora", "--out", "zero"], None),
        "70B ZeRO-3: verify": Row([*verify, "zero"], 19, is_cold=False),
        "estimate": Row([*autofit, "estimate", small, "--vram", "11GB"], 2.3),
        "MemTracker": Row([*python, MEMTRACKER, small], None),
        "50-point sweep": Row([*autofit, "sweep", small, "--vram", "11GB", *grid], 4.8),
        "--help": Row([*autofit, "--help"], 0.1),
        "import autofit": Row([*python, "import autofit"], 0.1),
    }


def main() -> Iterator[Check]:
    parser = parser_for(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--show", action="store_true", help="print each command's output")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, cache = Path(temporary), Path(temporary, "cache")
        rows = {
            name: row for name, row in rows_in(folder).items() if name == "floor" or args.only.search(name)
        }
        if any("virtual" in row.command for row in rows.values()):
            needs.virtual_gpu()
        runs: dict[str, list[Metered]] = {name: [] for name in rows}
        for _ in range(args.repeats):  # In turns, so that a busy minute hits all alike.
            for name, row in rows.items():
                if row.is_cold:
                    shutil.rmtree(cache, ignore_errors=True)
                run = metered(row.command, {"AUTOFIT_CACHE": str(cache)}, folder, poll_s=0.1)
                if run.status not in (0, 1) or "Traceback" in run.errors:
                    sys.exit(f"{name} failed:\n{run.output}{run.errors}")
                if args.show:
                    print(f"{name}, {run.seconds:.1f} s:\n{run.output}{run.errors}", flush=True)
                runs[name].append(run)
    seconds = {name: statistics.median(run.seconds for run in runs[name]) for name in rows}
    for name in rows:
        ram = max(run.ram_bytes for run in runs[name]) / 2**30
        print(
            f"{name:<20}{seconds[name]:7.2f} s {seconds[name] / seconds['floor']:6.2f} × the floor {ram:5.2f} GB"
        )
    for name, row in rows.items():
        if row.limit is not None:
            yield at_most(f"{name}, over the import time", seconds[name] / seconds["floor"], row.limit, ".2f")
    if {"MemTracker", "estimate"} <= rows.keys():
        yield at_least(
            "MemTracker's time over an estimate's", seconds["MemTracker"] / seconds["estimate"], 3, ".2f"
        )


if __name__ == "__main__":
    conclude(main())
