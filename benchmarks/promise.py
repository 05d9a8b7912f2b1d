"""What it says fits, fits: search seeded jobs on real-shaped data, then run each train.py under an independent meter.

Each budget lies between what the smallest and the largest micro-batch are predicted to need. On the CPU the budget
and the meter are RAM. On the virtual card they are VRAM, read from the card's own ledger.
"""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import needs
import numpy as np
import real_data
from checks import Check, at_least, at_most, conclude
from meter import metered
from on_card import card_variables
from processes import shared_helpers

import autofit
from autofit.sizes import MIB

BATCH = 8
CARD = "4090"
# card.c's Holder.
LEDGER = np.dtype([("pid", np.int32), ("bytes", np.uint64, 64)], align=True)


@dataclass(frozen=True)
class Case:
    shape: str
    model: str
    device: str
    method: str
    seq_len: int
    # Where the budget lies between the two needs.
    share: float
    gpus: int = 1
    resumes: bool = False
    # Whether it also trains on ten times the data that it was fitted for.
    grows: bool = False


def cases(seed: int) -> list[Case]:
    draw, drawn = random.Random(seed), []
    shapes = [shape for shape in real_data.SHAPES if shape != "rows"]
    for index in range(200):
        shape = "rows" if index in (4, 21) else shapes[index // 2 % len(shapes)]
        drawn.append(
            Case(
                shape,
                draw.choice(real_data.SHAPES[shape][1]),
                device=("cpu", "virtual")[index % 2],
                method=draw.choice(["full", "lora"]),
                seq_len=draw.choice([128, 256]),
                share=draw.uniform(0.25, 1),
                gpus=2 if index in (6, 7, 28, 29) else 1,
                resumes=index % 14 in (0, 1),
                grows=index in (2, 4, 18),
            )
        )
    return drawn


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model = cache(lambda name: real_data.save_model(name, folder))
        self.data = cache(self._data)

    def _data(self, shape: str, scale: float) -> Path:
        (folder := self.folder / f"{shape}-{scale}").mkdir()
        return real_data.SHAPES[shape][0](folder, random.Random(0), scale)

    def run(self, case: Case) -> dict[str, Any]:
        model, data, on_cpu = self.model(case.model), self.data(case.shape, 1), case.device == "cpu"
        job = {"data": data, "method": case.method, "effective_batch": BATCH, "gpus": case.gpus, "zero": 0}
        job |= {"checkpointing": "off", "optimizer": "adamw", "precision": "fp32" if on_cpu else "bf16"}
        job |= {} if case.shape in ("photos", "speech") else {"seq_len": case.seq_len}
        job |= {"device": "cpu"} if on_cpu else {"gpu": CARD}
        points = autofit.sweep(model, {"batch_size": [1, BATCH // case.gpus]}, **job).points
        least, most = (point.ram_bytes if on_cpu else point.vram_bytes for point in points)
        budget = int((least + case.share * (most - least)) / 0.95 / MIB) + 1
        job |= {"ram": f"{budget}MiB"} if on_cpu else {"vram": f"{budget}MiB", "device": "virtual"}
        result = autofit.find(model, out=self.folder / "export", **job, max_trials=2)
        row: dict[str, Any] = {**asdict(case), "budget_mib": budget}
        if result.to_dict()["best"] is None:
            return row
        shutil.rmtree(self.folder / "trained", ignore_errors=True)
        peaks = [self._train(result, data, 4)]
        if (
            case.resumes and on_cpu
        ):  # A virtual card's checkpoint has no values, and train.py does not take it.
            peaks.append(self._train(result, data, 6, "--resume"))
        if case.grows:
            row["tenfold_mib"] = self._train(
                result, self.data(case.shape, 10), 4, "--output-dir", "trained/more"
            )
        return {**row, "batch": result.best.recipe["batch_size"], "peak_mib": max(peaks)}

    def _train(self, result: Any, data: Path, steps: int, *flags: str) -> float:
        command = [
            sys.executable,
            "export/train.py",
            "--data",
            data,
            "--max-steps",
            steps,
            "--eval-split",
            BATCH // 2,
            *flags,
        ]
        env, vram = {}, [0]
        with tempfile.TemporaryDirectory() as temporary:
            ledger = Path(temporary, "ledger-0")
            if result.budget.on_gpu:
                env = card_variables(result.budget, Path(temporary))

            def read_ledger() -> bool:
                if ledger.exists():
                    vram[0] = max(
                        vram[0], int(np.fromfile(ledger, LEDGER)["bytes"].sum(axis=0).max(initial=0))
                    )
                return False

            run = metered(command, env, self.folder, until=read_ledger)
        if "OutOfMemoryError" in run.output + run.errors:
            return float("inf")
        if run.status != 0:
            sys.exit(f"the export did not train:\n{run.output}{run.errors}")
        return round((vram[0] if result.budget.on_gpu else run.ram_bytes) / MIB, 1)


def main() -> Iterator[Check]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exports", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "virtual"], help="run only the jobs of this device")
    parser.add_argument(
        "--keep", type=Path, help="append each job's row to this file, and skip those that it has"
    )
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.keep.open()] if args.keep and args.keep.exists() else []
    if args.device != "cpu":
        needs.virtual_gpu()
    with tempfile.TemporaryDirectory() as temporary, shared_helpers():
        os.environ["AUTOFIT_CACHE"] = str(Path(temporary, "cache"))
        bench = Bench(Path(temporary))
        for case in cases(args.seed):
            if sum("peak_mib" in row for row in rows) >= args.exports:
                break
            if args.device in (None, case.device) and not any(row["share"] == case.share for row in rows):
                rows.append(row := bench.run(case))
                took = (
                    f"took {row['peak_mib'] / row['budget_mib']:6.1%}"
                    if "peak_mib" in row
                    else "nothing fits"
                )
                print(
                    f"{case.shape:<9}{case.model:<15}{case.gpus} × {case.device:<8}{row['budget_mib']:>5} MB  {took}",
                    flush=True,
                )
                if args.keep:
                    with args.keep.open("a") as file:
                        print(json.dumps(row), file=file)
    shares = [
        max(row["peak_mib"], row.get("tenfold_mib", 0)) / row["budget_mib"]
        for row in rows
        if "peak_mib" in row
    ]
    for row in rows:
        if "tenfold_mib" in row:
            print(f"Ten times the {row['shape']}: {row['peak_mib']} MB became {row['tenfold_mib']} MB.")
    print(f"{len(rows) - len(shares)} jobs found nothing that fits.")
    yield at_least("exports that trained", len(shares), args.exports)
    if shares:
        yield at_most("the fullest export's share of its budget", max(shares), 1, ".1%")
        # A meter that saw nothing would pass every export.
        yield at_least("the emptiest export's share of its budget", min(shares), 0.25, ".1%")


if __name__ == "__main__":
    conclude(main())
