"""How long autofit takes, as ratios to the time of importing torch, PEFT and Trainer.

python benchmarks/speed.py MODELS    where MODELS holds gpt2-large/ and Llama-2-70b-hf/, each with a config.json
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    small, large = (args.models.resolve() / name for name in ("gpt2-large", "Llama-2-70b-hf"))
    python, autofit = [sys.executable, "-c"], [sys.executable, "-m", "autofit"]
    search = [*autofit, small, "--vram", "11GB", "--ram", "24GB", "--predict"]
    grid = ["--vary", "batch-size=1,2,3,4,6,8,12,16,24,32", "--vary", "seq-len=64,128,256,512,1024"]
    # The command, whether it starts from an empty cache, what it is compared with, and the target ratio.
    rows = {
        "floor": ([*python, FLOOR], True, "floor", 1),
        "search": (search, True, "floor", 4),
        "search again": (search, False, "floor", 0.25),
        "70b search": ([*autofit, large, "--gpu", "A100-80GB", "--gpus", 8, "--predict"], True, "search", 2),
        "estimate": ([*autofit, "estimate", small, "--vram", "11GB"], True, "floor", 1.5),
        "MemTracker": ([*python, MEMTRACKER, small], True, "estimate", None),
        "50-point sweep": ([*autofit, "sweep", small, "--vram", "11GB", *grid], True, "search", 2),
        "--help": ([*autofit, "--help"], True, "floor", 0.1),
        "import autofit": ([*python, "import autofit"], True, "floor", 0.1),
    }
    runs: dict[str, list[Metered]] = {name: [] for name in rows}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(args.repeats):  # In turns, so that a busy minute hits all alike.
            for name, (command, is_cold, _, _) in rows.items():
                if is_cold:
                    cache = tempfile.mkdtemp(dir=folder)
                run = metered(command, {"AUTOFIT_CACHE": cache}, Path(folder), poll_s=0.03)
                if run.status not in (0, 1) or "Traceback" in run.output:
                    sys.exit(f"{name} failed:\n{run.output}")
                runs[name].append(run)
    seconds = {name: statistics.median(run.seconds for run in runs[name]) for name in rows}
    for name, (_, _, base, target) in rows.items():
        ratio, ram = seconds[name] / seconds[base], max(run.ram_bytes for run in runs[name]) / 2**30
        verdict = "" if target is None else f"target {target}: {'met' if ratio <= target else 'MISSED'}"
        print(f"{name:<16}{seconds[name]:7.2f} s {ratio:6.2f} × {base:<9}{ram:5.2f} GB  {verdict}")


if __name__ == "__main__":
    main()
