"""Rows of programs.jsonl: training loops that are not a Trainer's, and their scores."""

import hashlib
import json
import pickle
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
from checks import Check, Skipped, at_most
from on_card import SCRIPTS
from scores import Pair, Row, errors, percentiles, spread
from scripts import published_loop

import autofit
from autofit.devices.fake.device import Fake
from autofit.errors import Unsupported
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.setup import Setup
from autofit.trace.base import Trace
from autofit.trace.replay import predict

LIBRARIES = ("torchvision", "timm", "diffusers")
FIGURES = ("samples_per_s", "reserved_bytes", "nvidia_smi_bytes")
# By kind of row: the most that the median error in speed may be, and the worst.
LIMITS = {"convolutional": (0.12, 0.35), "diffusion": (0.08, 0.25), "transformer": (0.2, 1)}
# Its fp16 run is no faster than its fp32 run, or than an H200's.
DOUBTED = ("lambda-resnet50-b200-fp16",)


def need_libraries() -> None:
    if missing := [name for name in LIBRARIES if find_spec(name) is None]:
        raise Skipped(f"these rows need {', '.join(missing)}; install the extra 'benchmarks'")


def kind_of(row: Row) -> str:
    if row["group"] == "diffusion":
        return "diffusion"
    attends = any(word in row["settings"].get("model", "").lower() for word in ("vit", "swin", "gpt"))
    return "transformer" if attends else "convolutional"


class PublishedProgram:
    def __init__(self, row: Row) -> None:
        if published_loop.builder_of(row) is None:
            raise Unsupported("unscored, since they ran a project's own model code, or compiled it")
        if find_spec(library := published_loop.library_of(row)) is None:
            raise Unsupported(f"unscored, since {library} is not installed")
        card = find_card(row["card"])
        self.row, self.budget = (
            row,
            Budget(card=card, gpu=card.name, vram_bytes=card.memory_bytes, headroom=0),
        )
        tf32 = {"tf32": True} if row["settings"].get("tf32") else {}
        self.setup = Setup(training={"per_device_train_batch_size": row["settings"]["batch_size"], **tf32})

    def trace(self, cache: Path | None) -> Trace:
        file = cache and cache / hashlib.sha256(json.dumps(self.row, sort_keys=True).encode()).hexdigest()
        if file and file.exists():
            return pickle.loads(file.read_bytes())
        # LoKr skips a layer unless a random number is above 0, and a dry run has no random numbers.
        with Fake(self.budget) as device, mock.patch.object(torch, "rand", torch.ones):
            device.enter(self.setup)
            published_loop.train(self.row, device.name, 2, device.mark)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(pickle.dumps(device.trace))
        return device.trace

    def predicted(self, cache: Path | None, virtual: bool) -> Row:
        """With `virtual`, the loop is run as a user's command."""
        if virtual:
            command = [sys.executable, str(SCRIPTS / "published_loop.py"), json.dumps(self.row)]
            figures = autofit.estimate(command, gpu=self.budget.gpu, device="virtual")
        else:
            figures = predict(self.trace(cache), self.setup, self.budget).figures
        found = {
            name: getattr(figures, name) for name in ("samples_per_s", "allocated_bytes", "reserved_bytes")
        }
        if length := self.row["settings"].get("seq_len"):
            found["tokens_per_s"] = figures.samples_per_s * length
        return found | {
            "nvidia_smi_bytes": figures.vram_bytes,
            "oom": figures.vram_bytes > self.budget.vram_bytes,
        }


def checks(pairs: list[Pair]) -> Iterator[Check]:
    if not pairs:
        need_libraries()
    pairs = [pair for pair in pairs if pair[0].get("run") not in DOUBTED]
    print(f"{'rows, median error, 90th percentile':36}" + "".join(f"{name:>22}" for name in FIGURES))
    kinds = {kind: [pair for pair in pairs if kind_of(pair[0]) == kind] for kind in LIMITS}
    for kind, some in kinds.items():
        print(f"{kind:36}" + "".join(f"{spread(errors(some, figure)):>22}" for figure in FIGURES))
    for figure in FIGURES:
        print(
            f"\n{figure}",
            *(f"  {error:+7.1%}  {name}" for error, name in errors(pairs, figure)[:12]),
            sep="\n",
        )
    for row, predicted in pairs:
        if "error" in predicted or predicted["oom"]:
            print(f"{row['run']}: {predicted.get('error', 'it finished, and is called out of memory')}")
    for kind, (most_median, most) in LIMITS.items():
        if found := errors(kinds[kind], "samples_per_s"):
            yield at_most(f"{kind}, speed, median error", percentiles(found)[0], most_median, ".1%")
            yield at_most(f"{kind}, speed, worst error", abs(found[0][0]), most, ".1%")
    yield at_most("rows with no prediction", sum("error" in predicted for _, predicted in pairs), 0)
