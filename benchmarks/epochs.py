"""The time of an epoch over skewed data, against its real batches and against a real epoch.

python benchmarks/epochs.py [--only predicted|measured|REGEX]

The predicted cases make every batch of a shuffled epoch, and time each by exact dry runs on a grid of lengths.
The measured ones search on the CPU, and then time one epoch of the export's train.py. They need a quiet machine.
"""

import json
import os
import random
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import large_models
import numpy as np
import real_data
import transformers
from checks import Check, at_most, conclude, parser_for
from processes import in_a_fork, shared_helpers
from real_data import text

import autofit
from autofit.api import calls
from autofit.api.call import Call
from autofit.builtin.base import trainable_of
from autofit.predict.dry_run import dry_run
from autofit.registry import registry
from autofit.search.program import Progress, ResolvedJob
from autofit.setup import Setup
from autofit.trace.timing import Floats, Hardware, micro_step_seconds
from autofit.trial.launchers import ForkLauncher

PREDICTED_ROWS, MEASURED_ROWS = 4096, 1024
# The grid's lengths for each column, by the number of columns.
GRID_POINTS = {1: 12, 2: 5}
T5_BASE = {"model_type": "t5", "d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}

Row = dict[str, Any]


def chat(draw: random.Random, words: float) -> Row:
    """Log-normal: the longest is over ten times the median."""
    length = words * draw.lognormvariate(0, 0.8)
    turns = (("user", length / 4), ("assistant", length))
    return {"messages": [{"role": role, "content": text(draw, count)} for role, count in turns]}


def summaries(draw: random.Random, words: float) -> Row:
    """The source and the target vary apart."""
    source, target = words * draw.lognormvariate(0, 0.6), words / 4 * draw.lognormvariate(0, 0.7)
    return {"source": text(draw, source), "target": text(draw, target)}


def preferences(draw: random.Random, words: float) -> Row:
    """Short pairs, and one in thirty that is ten times as long."""
    length = words * (5 if draw.random() < 1 / 30 else 0.5)
    prompt, chosen, rejected = (text(draw, 2 + length * draw.uniform(0.3, 0.7)) for _ in range(3))
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


class Case(NamedTuple):
    model: str
    make_row: Callable[[random.Random, float], Row]
    # About the median sample's.
    words: int
    options: dict[str, Any]


_LEAN = {"gpu": "4090", "method": "qlora", "checkpointing": "full", "loss": "chunked", "batch_size": 1}
_A100 = {"gpu": "A100-80GB", "precision": "bf16", "batch_size": 4}
PREDICTED = {
    "chat, QLoRA": Case("Llama-3.1-8B", chat, 200, _LEAN | {"precision": "bf16"}),
    "chat, packed": Case("Llama-3.2-1B", chat, 200, _A100 | {"batch_size": 1, "packing": "on"}),
    "chat, ZeRO-3 on 4 cards": Case("Llama-3.2-1B", chat, 200, _A100 | {"gpus": 4, "zero": 3}),
    "summaries": Case("t5-base", summaries, 150, _A100 | {"batch_size": 8}),
    "preferences, 2 cards": Case("Llama-3.2-1B", preferences, 200, _A100 | {"gpus": 2, "method": "lora"}),
}
_CPU = {"device": "cpu", "method": "full", "precision": "fp32", "effective_batch": 8, "max_trials": 1}
MEASURED = {
    "chat": Case("llama", chat, 30, _CPU | {"batch_size": 1, "packing": "off"}),
    "chat, packed": Case("llama", chat, 30, _CPU | {"batch_size": 1, "packing": "on"}),
    "summaries": Case("t5", summaries, 40, _CPU | {"batch_size": 4}),
    "preferences": Case("llama", preferences, 20, _CPU | {"batch_size": 2}),
}


@cache
def model_in(folder: Path, name: str) -> Path:
    if name in large_models.CONFIGS:
        return real_data.with_tokenizer(large_models.save(name, folder))
    if name == "t5-base":
        transformers.AutoConfig.for_model(**T5_BASE, decoder_start_token_id=0).save_pretrained(folder / name)
        return real_data.with_tokenizer(folder / name)
    return real_data.save_model(name, folder)


def data_of(case: Case, rows: int, folder: Path) -> Path:
    draw, file = random.Random(0), folder / f"{case.make_row.__name__}-{rows}.jsonl"
    file.write_text("".join(json.dumps(case.make_row(draw, case.words)) + "\n" for _ in range(rows)))
    return file


def real_lengths(resolved: ResolvedJob, setup: Setup, data: Path) -> list[list[list[tuple[int, ...]]]]:
    """The padded lengths of each micro-batch of one shuffled epoch, by step and rank."""
    trainable, ranks = trainable_of(resolved.workload), resolved.budget.ranks.data_parallel
    samples, names = (
        trainable.dataset(data),
        ("input_ids", "labels")[: 2 if resolved.workload.target_len else 1],
    )
    order = np.random.default_rng(1).permutation(len(samples)).reshape(-1, ranks, *setup.batch[::-1])

    def lengths(indexes: Any) -> tuple[int, ...]:
        batch = trainable.collate([samples[index] for index in indexes], None)
        return tuple(batch[name].shape[1] for name in names)

    steps = [[list(map(lengths, own)) for own in step] for step in order]
    if not setup.packs:
        return steps
    assert setup.batch_size == 1
    pack, length = registry().strategies["packing"].shapes, setup.hooks["packing"]
    packed = (pack(length, [[tokens for (tokens,) in own] for own in step], 1) for step in steps)
    return [[[shape[1:] for shape in own] for own in step] for step in packed]


def dry_run_seconds(resolved: ResolvedJob, setup: Setup, lengths: tuple[int, ...]) -> Floats:
    """Of an earlier micro-step and of the last, where the whole job has these lengths."""
    workload = resolved.workload.replace(**dict(zip(("seq_len", "target_len"), lengths, strict=False)))
    if setup.packs:
        setup = setup.merge(hooks={"packing": workload.seq_len})
    trace = dry_run(trainable_of(workload), setup, resolved.budget)
    return np.hstack(micro_step_seconds(trace, Hardware.of(resolved.budget, setup), None, np.ones(1)))


def summed_epoch(resolved: ResolvedJob, setup: Setup, data: Path) -> float:
    steps = real_lengths(resolved, setup, data)
    seen = np.array([lengths for step in steps for own in step for lengths in own])
    points = GRID_POINTS[seen.shape[1]]
    axes = [
        np.unique(np.geomspace(column.min(), column.max(), points).round().astype(int)) for column in seen.T
    ]
    grid = np.array([dry_run_seconds(resolved, setup, tuple(map(int, at))) for at in product(*axes)])

    def seconds(lengths: tuple[int, ...], is_last: bool) -> float:
        values = grid[:, int(is_last)].reshape([len(axis) for axis in axes])
        for length, axis in zip(lengths, axes, strict=True):
            values = np.apply_along_axis(lambda line: np.interp(length, axis, line), 0, values)  # noqa: B023
        return float(values)

    total = 0.0
    for step in steps:
        each = np.array([[seconds(one, at == len(own)) for at, one in enumerate(own, 1)] for own in step])
        total += each.max(axis=0).sum() if setup.zero.get("stage") == 3 else each.sum(axis=1).max()
    return total


def compared(name: str, stated_s: float, real_s: float, limit: float) -> Check:
    return at_most(
        f"{name}: {stated_s:.1f} s against {real_s:.1f} s", abs(stated_s / real_s - 1), limit, ".1%"
    )


def predicted(name: str, case: Case, folder: Path) -> Check:
    data = data_of(case, PREDICTED_ROWS, folder)
    options = {"data": data, "effective_batch": 32, "task": "dpo" if case.make_row is preferences else None}
    call = Call.of(model_in(folder, case.model), options | case.options, takes=("data",))
    with calls.opened(call, Progress(), searches=False) as program:
        resolved = program.settle(call.job)
        (stated,) = resolved.estimator.predict([recipe := resolved.space.plain()])
    assert stated.epoch_s, stated.reason
    return compared(
        name, stated.epoch_s, in_a_fork(summed_epoch, resolved, resolved.space.setup(recipe), data), 0.1
    )


def real_epoch(export: Path, data: Path) -> float:
    """The seconds for which train.py is in `Trainer.train`."""
    train, took = transformers.Trainer.train, []

    def timed(*args: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        output = train(*args, **keywords)
        took.append(time.perf_counter() - start)
        return output

    os.dup2(1, 2)  # Its progress bar.
    flags = {"--data": data, "--epochs": 1, "--eval-split": 0, "--output-dir": export / "trained"}
    sys.argv = [str(export / "train.py"), *(f"{flag}={value}" for flag, value in flags.items())]
    with mock.patch.object(transformers.Trainer, "train", timed):
        runpy.run_path(sys.argv[0], run_name="__main__")
    return took[0]


def measured(name: str, case: Case, folder: Path) -> Check:
    data, task = data_of(case, MEASURED_ROWS, folder), "dpo" if case.make_row is preferences else None
    with mock.patch.object(ForkLauncher, "fresh_modes", ()):  # The whole-run check is not what is timed.
        result = autofit.find(model_in(folder, case.model), data=data, task=task, **case.options)
    assert result.best.evidence == "measured"
    export = result.export(Path(tempfile.mkdtemp(dir=folder), "export"))
    return compared(name, result.best.epoch_s, in_a_fork(real_epoch, export, data), 0.2)


def main() -> Iterator[Check]:
    options = parser_for(__doc__).parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, shared_helpers():
        os.environ["AUTOFIT_CACHE"] = str(Path(folder, "cache"))
        for check, cases in ((predicted, PREDICTED), (measured, MEASURED)):
            for title, case in cases.items():
                if options.only.search(name := f"{check.__name__}, {title}"):
                    yield check(name, case, Path(folder))


if __name__ == "__main__":
    conclude(main())
