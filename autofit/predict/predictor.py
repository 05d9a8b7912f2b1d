"""The caller's side of dry runs: ask the cache, then a child process. No torch is imported here."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from autofit.cache import key_of, recall, remember
from autofit.description import Description, SampleLengths
from autofit.errors import AutofitError, BadInput, Unsupported
from autofit.hardware.budget import Budget
from autofit.job import Job
from autofit.models.config import check_limits
from autofit.predict import helper
from autofit.predict.coarse_figures import Coarse
from autofit.process.deadline import Deadline
from autofit.process.fork_server import ForkServer
from autofit.process.payload import pack
from autofit.process.pool import Failure
from autofit.result import Prediction
from autofit.setup import BATCH_ARGUMENTS, Setup, Workload
from autofit.source import Source, exists, file_stamp, folders_stamp

_MOST_WORKERS = 4

Case = tuple[Workload, Setup, Budget, SampleLengths | None]


def _workers() -> int:
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1, _MOST_WORKERS)


@dataclass(frozen=True)
class Question:
    function: str
    args: tuple[Any, ...]
    key: str


class Predictor:
    """Dry runs of one model. Its process starts only when the cache has no answer."""

    def __init__(self, source: Source | None, deadline: Deadline) -> None:
        """A model of the user's own has no source. Nothing tells when it changed, so it is not stored."""
        self.source, self._deadline = source, deadline
        self._server: ForkServer | None = None
        self._answers: dict[str, Any] = {}
        self._modules: dict[str, str | None] = {}
        # What will be asked next. Cores that the present questions leave free start on it.
        self.ahead: list[Question] = []

    def close(self) -> None:
        if self._server is not None or helper.is_early():
            self._started().close()
            self._server = None

    def broken_modules(self, modules: Sequence[str]) -> dict[str, str]:
        """The reason for each of these that does not import."""
        for module in modules:
            if module not in self._modules:
                key = key_of("imports", module)
                failures = (
                    {} if recall(key) else self._started().call("autofit.devices.libraries:broken", [module])
                )
                self._modules[module] = failures.get(module)
                if not failures and self._server is not None:
                    remember(key, True)
        return {module: reason for module in modules if (reason := self._modules[module])}

    def describe(self, job: Job, workload: Workload, data: Any) -> Description:
        # Here too, so that the refusal does not wait for torch to be imported.
        check_limits(workload.overrides, "--set")
        check_limits(self.source.config if self.source else {}, f"the config of {job.model}")
        asked = Job(model=job.model, task=job.task, seq_len=job.seq_len, target_len=job.target_len)
        asked = asked.replace(max_pixels=job.max_pixels)
        # Only a local file has a stamp that tells when it changed.
        stamp, is_file = "" if data is None else str(id(data)), False
        if isinstance(data, str | Path) and exists(path := Path(data).expanduser().absolute()):
            data, is_file = str(path), path.is_file()
            stamp = data + file_stamp(path)
        stamp += folders_stamp(self.source) if self.source else ""
        question = replace(self._question("describe", asked, workload, stamp), args=(asked, workload, data))
        (answer,) = self.run(
            [question],
            # The stamp of a data file does not cover the images that it names.
            keeps=lambda answer: data is None or (is_file and not answer["workload"]["images"]),
        )
        if isinstance(answer, Failure):
            if answer.is_unsupported:
                raise Unsupported(answer.reason)
            raise AutofitError(f"{job.model} could not be examined: {answer.reason}")
        description = Description.model_validate(answer)
        private = {"builder": workload.builder, "trust_remote_code": workload.trust_remote_code}
        return description.replace(workload=description.workload.replace(**private))

    def exact(self, runs: Sequence[Case]) -> list[Prediction | Failure]:
        answers = self.run([self.exact_question(*run) for run in runs])
        return [one if isinstance(one, Failure) else Prediction.model_validate(one) for one in answers]

    def exact_question(
        self, workload: Workload, setup: Setup, budget: Budget, lengths: SampleLengths | None
    ) -> Question:
        # Where an export saves changes no figure, so verify finds its search's answer.
        setup = setup.replace(
            training={key: value for key, value in setup.training.items() if key != "output_dir"}
        )
        return self._question("exact", workload, setup, budget.replace(ram_bytes=None, here=False), lengths)

    def coarse(self, questions: Sequence[Question]) -> list[Coarse | Failure]:
        return [one if isinstance(one, Failure) else Coarse(np.array(one)) for one in self.run(questions)]

    def coarse_question(
        self, description: Description, setup: Setup, budget: Budget, batches: Sequence[tuple[int, int]]
    ) -> Question:
        hardware = budget.replace(ram_bytes=None, vram_bytes=None, headroom=0, here=False)
        # A coarse estimate sets its own batch, and has no allocator for the environment to change.
        batch = (*BATCH_ARGUMENTS, "per_device_eval_batch_size")
        training = {key: value for key, value in setup.training.items() if key not in batch}
        # Its batch is at full length, which no card's padding changes.
        workload, plain = description.workload.replace(pad_to=1), setup.replace(env={}, training=training)
        return self._question(
            "coarse_estimate", workload, plain, hardware, description.facts, batches, description.lengths
        )

    def knows(self, question: Question) -> bool:
        if question.key not in self._answers and self.source and (kept := recall(question.key)) is not None:
            self._answers[question.key] = kept
        return question.key in self._answers

    def run(
        self, questions: Sequence[Question], *, keeps: Callable[[Any], bool] = lambda _: True
    ) -> list[Any]:
        """Each question's answer or Failure. They run side by side. The cache gets the answers that `keeps` takes."""
        self._deadline.check()
        if missing := self._payloads(questions):
            spare = self._payloads(self.ahead)
            found = self._started().call("autofit.process.pool:run_all", missing, _workers(), spare)
            self._answers |= found
            for key, answer in found.items():
                if self.source and not isinstance(answer, Failure) and (key not in missing or keeps(answer)):
                    remember(key, answer)
        answers = [self._answers[question.key] for question in questions]
        for answer in answers:
            if isinstance(answer, Failure) and answer.is_bad_input:
                raise BadInput(answer.reason)
        return answers

    def _payloads(self, questions: Sequence[Question]) -> dict[str, bytes]:
        return {one.key: pack((one.function, one.args)) for one in questions if not self.knows(one)}

    def _question(self, name: str, *args: Any) -> Question:
        workload = next(arg for arg in args if isinstance(arg, Workload))
        identity = workload.builder and workload.builder.identity
        model = (self.source.config, self.source.stamp) if self.source else identity
        key = key_of(name, model, workload.trust_remote_code, *args)
        return Question(f"autofit.predict.jobs:{name}", args, key)

    def _started(self) -> ForkServer:
        if self._server is None:
            self._server = helper.started(self._deadline)
        return self._server
