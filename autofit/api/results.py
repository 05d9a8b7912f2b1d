"""What the Python functions return."""

import copy
import os
import pkgutil
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import optuna

from autofit.api import running
from autofit.api.exporting import Destination, Stored
from autofit.api.rows import with_row
from autofit.builtin.base import require_builder, trainable_of
from autofit.builtin.handover import Handover
from autofit.devices.base import DEVICES
from autofit.devices.meter import cap
from autofit.errors import AutofitError, BadInput, NothingFits
from autofit.export import relocate
from autofit.export.lengths import check_lengths
from autofit.export.output import OutputFolder
from autofit.hardware.machine import Machine, probe
from autofit.hardware.nvml import visible
from autofit.hardware.resolve import freest
from autofit.process import launch
from autofit.result import Candidate, Comparison, Document, SearchResult, SweepTable
from autofit.search.study import study_of
from autofit.setup import COMMAND_TASK, OWN_TASK
from autofit.source import require_weights
from autofit.trial.caller import room_to_train


class _View:
    """Reads like the JSON document: each field is an attribute."""

    def __init__(self, document: Document | Candidate) -> None:
        self._document = document

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (name in type(self._document).model_fields or name == "fits"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self._document, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *type(self._document).model_fields]

    def to_dict(self) -> dict[str, Any]:
        """The document that `--json` prints."""
        document = self._document
        return document.to_dict() if isinstance(document, Document) else document.model_dump(mode="json")

    def __repr__(self) -> str:
        from autofit.report.terminal import as_text

        return as_text(self._document)


class Estimate(_View):
    """One recipe's figures, from `estimate` or `verify`: `fits`, `outcome`, `vram_bytes`, `breakdown`…"""


class _Table(_View):
    def __init__(self, table: SweepTable | Comparison) -> None:
        super().__init__(table)
        self._table = table

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Write it as JSON, as CSV and as a chart."""
        return exported(self._table, Destination(folder))


class Sweep(_Table):
    """The `points` of a sweep. It exports sweep.json, sweep.csv and sweep.png."""


class Cards(_Table):
    """The `rows` of a comparison. It exports compare.json, compare.csv and compare.png."""


class Result(_View):
    """A search: `best`, `candidates`, `trials` and `advice`."""

    def __init__(self, result: SearchResult, arguments: Any = None) -> None:
        super().__init__(result)
        self._result, self._arguments = result, arguments

    @cached_property
    def best(self) -> "Best":
        """The winner. Raises NothingFits, with the advice, if there is none."""
        if self._result.best is None:
            what = "The search ended before a recipe fitted" if self._result.stopped else "Nothing fits"
            raise NothingFits(f"{what} {self._result.budget.describe()}.", self._result.advice)
        return Best(self._result, self._arguments)

    @cached_property
    def study(self) -> optuna.Study:
        """The search's trials, or else its dry runs, for Optuna's plots and dashboard."""
        return study_of(self._result.trials or self._result.candidates, self._result.budget)

    def export(self, folder: str | os.PathLike[str], row: int | None = None) -> Path:
        """Write the config files, train.py, result.json and report.html. Other files there are left alone.

        An export that is replaced is kept in a subfolder. A search that found nothing, or that did not finish,
        replaces none. `row` is the number of another row of the table, to export in the winner's place.
        Returns the folder that was written.
        """
        return exported(self._result if row is None else with_row(self._result, row), Destination(folder))

    def _repr_html_(self) -> str:
        from autofit.report.page import notebook_table

        return notebook_table(self._result)


def exported(document: Stored, destination: Destination) -> Path:
    folder, notes = destination.export(document)
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return folder or destination.folder


class Best(_View):
    """The winning recipe: its figures, and the objects that train with it."""

    def __init__(self, result: SearchResult, arguments: Any = None) -> None:
        self._arguments = arguments
        assert result.best is not None and result.setup is not None
        super().__init__(result.best)
        self._result, self._best, self._setup = result, result.best, result.setup
        self._budget, self._workload = result.budget, result.workload
        self._machine: Machine | None = None

    @property
    def deepspeed_config(self) -> dict[str, Any] | None:
        return copy.deepcopy(self._setup.deepspeed)

    @property
    def peft_config(self) -> Any:
        """A `peft.PeftConfig`, or None. `load_model` has applied it already."""
        if self._setup.peft is None:
            return None
        import peft

        return peft.get_peft_config(dict(self._setup.peft))

    def trainer(self, *, overwrite: bool | None = None, **keywords: Any) -> Any:
        """A `transformers.Trainer`, set up as in the trial. Takes Trainer's and TrainingArguments' keywords.

        `train_dataset` and `eval_dataset` may be raw or tokenised datasets, or paths as for `--data`.
        Its `train` refuses an `output_dir` that holds another run, unless `overwrite` lets it delete that.
        For a Trainer that was searched, or a function that returns one, it is that Trainer with the winner applied.
        """
        if self._workload.task == COMMAND_TASK:
            return running.trainer(self._result, keywords)
        run = self._with_room(*keywords.values())
        if self._workload.in_memory and keywords.get("processing_class") is not None:
            run.trainable.processor = keywords["processing_class"]  # It may have the tokens that were added.
        if "model" not in keywords:
            self._require_weights()
        if keywords.get("train_dataset") is not None:
            keywords = self._with_checked_data(keywords)
        trainer = run.trainer(**keywords)
        trainer.output_folder = OutputFolder(trainer, self._result, overwrite)
        return trainer

    def _with_checked_data(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Evaluation takes the data's validation split, unless it is given other data."""
        _ = self._run.entered  # Before the libraries are imported.
        from autofit.data.files import has_validation_split
        from autofit.samples.dataset import Samples

        trainable = self._run.trainable
        data, held_out = keywords["train_dataset"], keywords.get("eval_dataset")
        if (collator := keywords.get("data_collator")) is not None or self._workload.task == OWN_TASK:
            check_lengths(self._result, trainable, data, collator)
            return keywords
        samples = trainable.dataset(data)
        is_read = isinstance(samples, Samples)  # An encoded dataset comes back as it is.
        check_lengths(self._result, trainable, data, cut_share=samples.cut_share if is_read else 1)
        is_given = held_out is not None and not (isinstance(held_out, tuple) and not held_out)
        if not is_given and (samples.has_validation if is_read else has_validation_split(data)):
            keywords = {**keywords, "eval_dataset": data}
        return {**keywords, "train_dataset": samples}

    def training_arguments(self, **overrides: Any) -> Any:
        """With `args=`, an object of that class in which only the fitted fields differ."""
        return self._run.arguments(**overrides)

    def load_model(self) -> Any:
        """The model on its device, in its type, with its adapters and its loss."""
        run = self._with_room()
        self._require_weights()
        return run.model()

    def _with_room(self, *parts: Any) -> Handover:
        """An earlier training in this process, as in a notebook, makes way for this one."""
        self._machine, cap_bytes = room_to_train(self._workload.builder, self._best, self._budget, parts)
        run = self._run
        if run.device.budget.on_gpu:
            cap(cap_bytes, self._budget.context_bytes(run.entered) or 0)
        return run

    def _require_weights(self) -> None:
        if self._workload.builder is None:
            require_weights(self._workload.model, self._workload.revision)

    def launch(self) -> None:
        """For a recipe on several GPUs, run this script again once for each, and exit with its status.

        Does nothing for one device, or in a process that a launcher started.
        """
        budget, machine = self._budget, probe()
        gpus = freest(machine, budget.gpus, budget.gpu) if budget.on_gpu else ()
        ranks = len(gpus) if budget.on_gpu else budget.gpus
        if launch.launched_ranks() > 1 or ranks <= 1 or "RANK" in os.environ:
            return
        if not launch.is_script():
            raise AutofitError("several devices train from a script: export the result, and run its train.py")
        os.environ.update(visible(gpus))
        launch.start_again(ranks, machine.cores, launch.launcher_source())

    @cached_property
    def _run(self) -> Handover:
        if self._workload.task == COMMAND_TASK:
            raise BadInput(
                "your own code makes the model and the arguments; use best.trainer() or `autofit run DIR`"
            )
        require_builder(self._workload)
        setup, budget, machine = self._setup, self._budget, self._machine or probe()
        os.environ.update(setup.env)
        notes = relocate.differences(self._best, budget, machine)
        lacks_card = budget.on_gpu and not (machine.gpus and _torch_has_cuda())
        if lacks_card:
            budget = budget.replace(card=None, vram_bytes=None)
        elif budget.on_gpu:
            relocate.check_precision(setup, budget, machine)
        setup = relocate.moved(setup, budget.world_size, notes, lacks_card=lacks_card)
        device = pkgutil.resolve_name(DEVICES[budget.device])(budget, budget.vram_bytes)
        # The search may have had none. Only a trial runs on random weights.
        trainable = trainable_of(self._workload.replace(has_weights=True))
        return Handover(trainable, setup, device, self._result, self._arguments)


def _torch_has_cuda() -> bool:
    import torch

    return torch.version.cuda is not None
