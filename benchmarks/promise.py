"""What it says fits, fits: search seeded jobs, then train each export under an independent meter.

Each job's RAM budget lies between what the smallest and the largest micro-batch are predicted to need.
"""

import argparse
import os
import random
import sys
import tempfile
from functools import cache
from pathlib import Path

import small_models
from meter import metered

import autofit

MIB = 2**20
EFFECTIVE_BATCH = 16
LENGTHS = [64, 96, 128, 192]
# Ten steps of the export on full-length samples, with evaluation and checkpoints on the way.
TRAIN = """
import sys
import autofit
from autofit.programs.model_config import load_config
from autofit.programs.tasks import get_task

result = autofit.load(sys.argv[1])
best, workload = result.best, result.workload
best.training_arguments()
config, task = load_config(workload), get_task(workload.task)
rows = [task.sample(config, workload, index) for index in range(48)]
trainer = best.trainer(
    train_dataset=rows, eval_dataset=rows, output_dir="trained", max_steps=10,
    eval_strategy="steps", eval_steps=5, save_strategy="steps", save_steps=5,
)
assert trainer.train().global_step == 10
trainer.save_model()
"""


@cache
def needs(model: Path) -> dict[int, tuple[int, int]]:
    """By length: the least RAM that the smallest micro-batch is predicted to need, and the largest."""
    vary = {"seq_len": LENGTHS, "batch_size": [1, EFFECTIVE_BATCH], "method": ["full", "lora"]}
    points = autofit.sweep(model, vary, device="cpu", effective_batch=EFFECTIVE_BATCH).points
    ram = [min(full.ram_bytes, lora.ram_bytes) for full, lora in zip(points[::2], points[1::2], strict=True)]
    return dict(zip(LENGTHS, zip(ram[::2], ram[1::2], strict=True), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exports", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    draw, shares, nothing = random.Random(args.seed), [], 0
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["AUTOFIT_CACHE"] = str(folder / "cache")
        models = {name: small_models.save(name, folder) for name in small_models.MODELS}
        while len(shares) < args.exports:
            name, length = draw.choice(list(models)), draw.choice(LENGTHS)
            job = {"device": "cpu", "seq_len": length, "effective_batch": EFFECTIVE_BATCH}
            least, most = needs(models[name])[length]
            budget = int(draw.uniform(least, most) / 0.95 / MIB)
            result = autofit.find(models[name], ram=f"{budget}MiB", out=folder / "export", **job)
            if result.to_dict()["best"] is None:
                nothing += 1
                print(f"{name:<15}{length:>4} tokens {budget:>5} MB  nothing fits", flush=True)
                continue
            run = metered([sys.executable, "-c", TRAIN, folder / "export"], cwd=folder)
            if run.status != 0:
                sys.exit(f"the export of {name} did not train:\n{run.output}")
            shares.append(run.ram_bytes / MIB / budget)
            recipe = f"{result.best.label}, batch {result.best.recipe['batch_size']}"
            print(
                f"{name:<15}{length:>4} tokens {budget:>5} MB  took {shares[-1]:6.1%}  {recipe}", flush=True
            )
    over = sum(share > 1 for share in shares)
    print(
        f"{over} of {len(shares)} exports exceeded their budget; the fullest took {max(shares):.1%}. {nothing} jobs found nothing."
    )
    sys.exit(over > 0)


if __name__ == "__main__":
    main()
