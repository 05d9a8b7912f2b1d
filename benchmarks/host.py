"""Predicted against measured RAM in real CPU runs, phase by phase, with offload and while saving."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import small_models
from checks import Check, at_least, at_most, conclude, holds, parser_for

import autofit
from autofit.sizes import MIB

WIDE = {"hidden_size": 640, "intermediate_size": 2048, "vocab_size": 16000}
CASES: list[dict[str, Any]] = [
    {},
    {"checkpointing": "full", "loss": "chunked", "optimizer": "adamw-8bit"},
    {"method": "lora"},
    {"zero": 2, "offload": "optimizer"},
    {"zero": 3, "offload": "all"},
    {"zero": 2, "offload": "optimizer", "gpus": 2},
]


def main() -> Iterator[Check]:
    only, errors, whole_run_errors = parser_for(__doc__).parse_args().only, [], []
    with tempfile.TemporaryDirectory() as folder:
        model = small_models.save("llama", Path(folder), **WIDE)
        plain = autofit.estimate(model, device="cpu").recipe
        for pins in (pins for pins in CASES if only.search(str(pins))):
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
            yield holds(f"{run.label} on {run.budget.gpus} × CPU runs to its end", run.fits)
            if not run.fits:
                continue
            whole_run_errors.append(run.predicted.ram_bytes / run.ram_bytes - 1)
            peaks = {
                phase: (usage.ram_bytes, run.phases[phase].ram_bytes)
                for phase, usage in run.predicted.phases.items()
            }
            for phase, (predicted, measured) in {
                **peaks,
                "whole run": (run.predicted.ram_bytes, run.ram_bytes),
            }.items():
                error = predicted / measured - 1
                if phase != "load":  # Mapped weights become resident only when they are first read.
                    errors.append(abs(error))
                print(
                    f"  {phase:<11} predicted {predicted / MIB:5.0f} MB, measured {measured / MIB:5.0f} MB  {error:+6.1%}",
                    flush=True,
                )
    if errors:
        yield at_most("apart from loading, the median error", statistics.median(errors), 0.05, ".1%")
        yield at_most("apart from loading, the worst error", max(errors), 0.2, ".1%")
        yield at_least("a whole run, the most too low", min(whole_run_errors), -0.08, ".1%")


if __name__ == "__main__":
    conclude(main())
