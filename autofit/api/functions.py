"""The public functions. Keywords mirror the command line's flags; docs/python.md lists them."""

import copy
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, TypeAlias, Unpack

from autofit.api import calls, checking, comparing
from autofit.api.call import Call, given_builder, tokenizer_name, with_builder
from autofit.api.exporting import Destination, Stored
from autofit.api.keywords import Keywords, SearchKeywords, showing
from autofit.api.results import Cards, Estimate, Result, Sweep, exported
from autofit.api.rows import with_row_configs
from autofit.errors import AutofitError
from autofit.export.folder import COMPARISON_FILES, SWEEP_FILES, read_export
from autofit.job import make_job
from autofit.library_types import Tokenizer, Trainer
from autofit.report.live import showing_progress
from autofit.setup import OWN_TASK
from autofit.source import exists, locate_tokenizer
from autofit.trial.caller import Caller

# A model by its name or loaded, a Trainer, or a function that builds either.
Model: TypeAlias = str | os.PathLike[str] | Callable[..., Any] | Trainer
Folder = str | os.PathLike[str]


@showing(SearchKeywords)
def find(model: Model | None = None, **options: Unpack[SearchKeywords]) -> Result:
    """Search for the fastest recipe that fits. Nothing is written unless `out=` is given.

    `model` is a name, a path or a loaded model. It may also be a Trainer, or a function that returns one, and
    `best.trainer()` then gives that Trainer with the winner applied.

    >>> result = autofit.find("gpt2-large", vram="11GB", ram="24GB")  # doctest: +SKIP
    >>> result.best.trainer(train_dataset="notes.txt", output_dir="out").train()  # doctest: +SKIP
    """
    call = Call.of(model, options, takes=["args", "config", "emit", "command"])
    destination = Destination(out, call.export_names) if (out := call.apart.get("out")) else None
    with showing_progress() as progress:
        result = calls.find(call, progress)
    if result.stopped == "interrupted":
        raise KeyboardInterrupt  # A script must not go on to train. The same call resumes the search.
    if destination:
        _export(result, destination)
    return Result(result, copy.copy(call.apart.get("args")))


def _export(document: Stored, destination: Destination) -> None:
    """An exception here would take the result with it."""
    try:
        exported(document, destination)
    except AutofitError as error:
        warnings.warn(f"{error}. The result is returned; store it with its export(folder).", stacklevel=3)


@showing(Keywords)
def estimate(model: Model | None = None, **options: Unpack[Keywords]) -> Estimate:
    """Predict one recipe and explain its memory. Choices that are not pinned are plain training."""
    call = Call.of(model, options, takes=["args", "config", "command"])
    with showing_progress() as progress:
        return Estimate(calls.estimate(call, progress))


def sweep(
    model: Model | None = None, vary: Mapping[str, Sequence[Any]] | None = None, **options: Any
) -> Sweep:
    """Memory and speed at every combination of `vary`: pins, lengths, config keys or the builder's arguments."""
    call = Call.of(model, {"vary": vary, **options}, takes=["vary", "measure", "command"])
    destination = Destination(out, SWEEP_FILES) if (out := call.apart.get("out")) else None
    with showing_progress() as progress:
        table = calls.sweep(call, progress)
    if destination:
        _export(table, destination)
    return Sweep(table)


def compare(model: Model | None = None, **options: Any) -> Cards:
    """The best recipe on each card of `gpu=[...]` and each count of `gpus=[...]`. It takes `find`'s keywords.

    `price` has what one card costs for an hour, as in {"4090": 0.4}. `samples` and `epochs` give the job's length.
    """
    call = Call.of(model, options, takes=[*comparing.TAKES, "args", "command"])
    destination = Destination(out, COMPARISON_FILES) if (out := call.apart.get("out")) else None
    with showing_progress() as progress:
        comparison = comparing.compare(call, progress)
    if destination:
        _export(comparison, destination)
    return Cards(comparison)


def verify(
    folder: Folder,
    model: Callable[..., Any] | Trainer | None = None,
    *,
    batch: Callable[[int, int], Any] | None = None,
    loss_fn: Callable[[Any, Any], Any] | None = None,
    trust_remote_code: bool = False,
    data: Any = None,
    random_weights: bool = False,
    trial_timeout: float | str | None = None,
    device: str | None = None,
    gpu: str | None = None,
    vram: int | str | None = None,
) -> Estimate:
    """Run an export under its budgets: load, train, evaluate, save and resume.

    With `device="virtual"` it runs on a virtual card: the export's, or the one that `gpu` and `vram` name.
    """
    builder = None if model is None else given_builder(model, batch, loss_fn)
    options = {"trust_remote_code": trust_remote_code, "random_weights": random_weights}
    job = make_job(
        "", {**options, "trial_timeout": trial_timeout, "device": device, "gpu": gpu, "vram": vram}
    )
    with showing_progress() as progress, ExitStack() as stack:
        caller = Caller(builder, stack)
        caller.pack(data)
        if device != "virtual":
            caller.make_way(on_card=True)
        return Estimate(checking.verify(Path(folder).expanduser(), builder, job, progress, data))


def load(
    folder: Folder,
    model: Model | None = None,
    *,
    batch: Callable[[int, int], Any] | None = None,
    loss_fn: Callable[[Any, Any], Any] | None = None,
    text_column: str | None = None,
    loss_on: Literal["assistant", "all"] | None = None,
    language: str | None = None,
    tokenizer: Folder | Tokenizer | None = None,
    trust_remote_code: bool = False,
) -> Result:
    """Open an export. `model` is what was searched, unless that was a name, or where the model is on this machine."""
    result = with_row_configs(read_export(Path(folder).expanduser()), Path(folder).expanduser())
    if result.workload.task == OWN_TASK and callable(model):
        batch = batch or _no_batch
    builder = None if model is None else given_builder(model, batch, loss_fn)
    workload = with_builder(result.workload, builder).replace(trust_remote_code=trust_remote_code)
    if model is not None and builder is None:
        path = Path(str(model)).expanduser()
        name = str(path.absolute()) if exists(path) else str(model)
        workload = workload.replace(
            model=name, revision=workload.revision if name == workload.model else None, in_memory=False
        )
    if tokenizer is not None:
        name, commit = locate_tokenizer(str(tokenizer_name(tokenizer)))
        workload = workload.replace(tokenizer=name, tokenizer_revision=commit)
    given = {"text_column": text_column, "loss_on": loss_on, "language": language}
    job = make_job("", given)
    workload = workload.replace(**{name: getattr(job, name) for name, value in given.items() if value})
    return Result(result.replace(workload=workload))


def _no_batch(size: int, length: int) -> Any:
    raise TypeError("training from an export takes its batches from the dataset")
