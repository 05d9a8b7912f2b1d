"""Predicted against measured RAM in real CPU runs, phase by phase, with offload and while saving."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import small_models

import autofit

MIB = 2**20
WIDE = {"hidden_size": 640, "intermediate_size": 2048, "vocab_size": 16000}
CASES: list[dict[str, Any]] = [
    {},
    {"checkpointing": "full", "loss": "chunked", "optimizer": "adamw-8bit"},
    {"method": "lora"},
    {"zero": 2, "offload": "optimizer"},
    {"zero": 3, "offload": "all"},
    {"zero": 2, "offload": "optimizer", "gpus": 2},
]


def main() -> None:
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        model = small_models.save("llama", Path(folder), **WIDE)
        plain = autofit.estimate(model, device="cpu").recipe
        for pins in CASES:
            fixed = {
                name: plain[name] for name in ("method", "precision", "checkpointing", "optimizer", "loss")
            } | pins
            job = {
                "device": "cpu",
                "seq_len": 128,
                "batch_size": 2,
                "effective_batch": 4 * pins.get("gpus", 1),
            }
            run = autofit.verify(
                autofit.find(model, predict=True, **job, **fixed).export(Path(folder, "export"))
            )
            print(f"{run.label}{', 2 ranks' * ('gpus' in pins)}: {run.outcome}")
            peaks = {
                phase: (usage.ram_bytes, run.phases[phase].ram_bytes)
                for phase, usage in run.predicted.phases.items()
            }
            for phase, (predicted, measured) in {
                **peaks,
                "whole run": (run.predicted.ram_bytes, run.ram_bytes),
            }.items():
                error = predicted / measured - 1
                errors += [abs(error)] * (phase != "load")
                print(
                    f"  {phase:<11} predicted {predicted / MIB:5.0f} MB, measured {measured / MIB:5.0f} MB  {error:+6.1%}",
                    flush=True,
                )
    print(f"Apart from loading: median error {statistics.median(errors):.1%}, worst {max(errors):.1%}")


if __name__ == "__main__":
    main()
