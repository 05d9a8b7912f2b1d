"""`autofit doctor --test`: small real runs on this machine's card, beside the dry run and the virtual GPU."""

import json
import tempfile
import time
import tomllib
from contextlib import ExitStack, closing
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from autofit.api import calls
from autofit.api.call import Call
from autofit.devices.virtual import card as virtual_card
from autofit.errors import AutofitError
from autofit.frozen import Frozen
from autofit.hardware import constants
from autofit.hardware.cards import Card, Measured, card_for
from autofit.hardware.machine import Machine
from autofit.hardware.resolve import Target, resolve
from autofit.job import Job
from autofit.process.deadline import Deadline
from autofit.result import Candidate, Figures
from autofit.search.loop import Search
from autofit.search.program import Program, Progress
from autofit.sizes import MIB, format_size
from autofit.trace.timing import expected_rates
from autofit.trial.launchers import ForkLauncher
from autofit.trial.runner import Runner

# No case starts after this, so that all ends within five minutes.
_LAST_START_S, _TRIAL_S = 220, 60
# A measured rate beyond these multiples of the expected one is no card's. A bus of one lane is within them.
_PLAUSIBLE = 0.05, 4.0
# As in benchmarks/against_virtual.py: allocated bytes may differ by this much.
_TOLERANCE = 0.02
_TABLE = tomllib.loads(files("autofit.api").joinpath("card_test.toml").read_text("utf-8"))


class _Case(Frozen):
    name: str
    options: dict[str, Any] = {}
    model: str = "llama"
    kind: Literal["trial", "out of memory", "whole run"] = "trial"


_CASES = tuple(map(_Case.model_validate, _TABLE["cases"]))


class Peaks(Frozen):
    allocated_bytes: int | None
    reserved_bytes: int | None
    vram_bytes: int | None
    ram_bytes: int | None
    samples_per_s: float | None


class CaseResult(Frozen):
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    reason: str | None = None
    # By the dry run, on the virtual GPU and on the card.
    predicted: Peaks | None = None
    virtual: Peaks | None = None
    measured: Peaks | None = None


class Constant(Frozen):
    name: str
    predicted: float | None
    measured: float | None
    # Whether later predictions on this machine use it.
    kept: bool


class CardTest(Frozen):
    card: str | None = None
    # Why nothing was tested.
    skipped: str | None = None
    constants: list[Constant] = []
    cases: list[CaseResult] = []
    notes: list[str] = []
    seconds: float = 0


def run_card_test(machine: Machine, progress: Progress) -> CardTest:
    if not machine.gpus:
        return CardTest(skipped="this machine has no NVIDIA card")
    start, target = time.monotonic(), resolve(Job(model=""), machine, runs_trials=True)
    card = card_for(target.gpus[0])[0]
    with ExitStack() as stack:
        tester = _Tester(machine, Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
        launcher = tester.runner(target).launcher
        assert isinstance(launcher, ForkLauncher)
        progress.status("Measuring the card's rates")
        if reason := launcher.why_unusable():
            return CardTest(card=card.name, skipped=reason)
        rates, cases = launcher.measure(), []
        for case in _CASES:
            progress.status(f"Testing {case.name}")
            is_late = time.monotonic() - start > _LAST_START_S
            cases.append(_skipped(case, "time ran out") if is_late else tester.compare(case))
    found = _constants(card, rates.replace(context_bytes=max(tester.contexts, default=None)))
    notes = (
        []
        if tester.why_no_virtual_gpu is None
        else [f"No case ran on the virtual GPU, since {tester.why_no_virtual_gpu}."]
    )
    try:
        constants.keep(
            card, machine, Measured.model_validate({one.name: one.measured for one in found if one.kept})
        )
    except OSError as error:
        found = [one.replace(kept=False) for one in found]
        notes.append(f"The constants could not be stored in the cache: {error.strerror}.")
    return CardTest(
        card=card.name, constants=found, cases=cases, notes=notes, seconds=time.monotonic() - start
    )


def _constants(card: Card, measured: Measured) -> list[Constant]:
    expected = vars(expected_rates(card).replace(context_bytes=card.context_bytes, workspace_share=1))
    found = {name: value for name, value in vars(measured).items() if value is not None}
    rates = {
        name: found[name] / expected[name]
        for name in found
        if name.endswith(("tflops", "gbs")) and expected[name]
    }
    doubted = () if all(_PLAUSIBLE[0] <= ratio <= _PLAUSIBLE[1] for ratio in rates.values()) else rates
    return [
        Constant(
            name=name, predicted=value, measured=found.get(name), kept=name in found and name not in doubted
        )
        for name, value in expected.items()
    ]


def _skipped(case: _Case, reason: str) -> CaseResult:
    return CaseResult(name=case.name, outcome="skipped", reason=reason)


def _peaks(figures: Figures | None) -> Peaks | None:
    if figures is None:
        return None
    return Peaks.model_validate({name: getattr(figures, name) for name in Peaks.model_fields})


class _Tester:
    """The cases share their helper processes, whose imports take longer than a trial."""

    def __init__(self, machine: Machine, folder: Path, stack: ExitStack) -> None:
        self._machine, self._folder, self._stack = machine, folder, stack
        self._runners: dict[tuple[bool, int], Runner] = {}
        self._programs: dict[str, Program] = {}
        self.why_no_virtual_gpu = virtual_card.why_unavailable()
        # What each trial on one card held outside the allocator.
        self.contexts: list[int] = []

    def runner(self, target: Target) -> Runner:
        if (key := (target.virtual, target.budget.gpus)) not in self._runners:
            self._runners[key] = self._stack.enter_context(
                closing(Runner(ForkLauncher(target, Deadline()), _TRIAL_S))
            )
        return self._runners[key]

    def _call(self, case: _Case) -> Call:
        (model := self._folder / case.model).mkdir(exist_ok=True)
        (model / "config.json").write_text(json.dumps(_TABLE["models"][case.model]))
        has_bf16 = all(card_for(gpu)[0].has_bf16 for gpu in self._machine.gpus)
        options = _TABLE["options"] | _TABLE["with_bf16" if has_bf16 else "without_bf16"] | case.options
        return Call.of(model, options, takes=())

    def compare(self, case: _Case) -> CaseResult:
        if case.options.get("gpus", 1) > len(self._machine.gpus):
            return _skipped(case, "there is one card")
        call = self._call(case)
        if case.model not in self._programs:
            self._programs[case.model] = self._stack.enter_context(
                calls.opened(call, Progress(), searches=True)
            )
        program, job = self._programs[case.model], call.job
        target = resolve(job, self._machine, runs_trials=True)
        try:
            resolved = program.settle(job, target)
            resolved.space.drop_broken(self.runner(target).broken_modules, None)
        except AutofitError as error:  # A library is missing.
            return _skipped(case, str(error))
        try:
            return self._compared(case, program, job, target)
        except AutofitError as error:
            return CaseResult(name=case.name, outcome="failed", reason=str(error))

    def _trial(self, program: Program, job: Job, target: Target) -> Candidate:
        resolved = program.settle(job, target)
        return self.runner(target).trial(resolved.trial(resolved.space.plain(), resolved.workload)).candidate

    def _compared(self, case: _Case, program: Program, job: Job, target: Target) -> CaseResult:
        if case.kind == "out of memory":  # The budget has room for the weights, and not for training them.
            assert target.budget.card is not None
            budget = target.budget.replace(
                vram_bytes=max([*self.contexts, target.budget.card.context_bytes]) + 400 * MIB
            )
            real = self._trial(program, job, Target(budget, gpus=target.gpus))
            reason = None if real.outcome == "gpu_oom" else f"it ended as {real.outcome}: {real.reason}"
            return CaseResult(name=case.name, outcome="failed" if reason else "passed", reason=reason)
        if case.kind == "whole run":
            result = Search(program.settle(job, target), self.runner(target), Progress()).run()
            if not result.trials:
                return _skipped(case, "too little memory is free")
            real = result.best or result.trials[-1]
        else:
            real = self._trial(program, job, target)
        virtual = None
        if self.why_no_virtual_gpu is None and case.kind == "trial" and job.gpus == 1:
            virtual = self._trial(program, job, Target(target.budget.replace(here=False), virtual=True))
        if job.gpus == 1 and real.context_bytes and real.offloads_with != "deepspeed":  # That has NCCL's too.
            self.contexts.append(real.context_bytes)
        reason = _fault(real, virtual, target.budget.headroom, is_convolutional=case.model == "resnet")
        figures = {"predicted": _peaks(real.predicted), "virtual": _peaks(virtual), "measured": _peaks(real)}
        return CaseResult(name=case.name, outcome="failed" if reason else "passed", reason=reason, **figures)


def _fault(
    real: Candidate, virtual: Candidate | None, headroom: float, *, is_convolutional: bool
) -> str | None:
    """Speed is shown and not judged: at this size the host sets the pace."""
    for where, run in (("the card", real), ("the virtual GPU", virtual)):
        if run is not None and not run.fits:
            return f"on {where} it ended as {run.outcome}: {run.reason}"
    for whose, figures in (("dry run", real.predicted), ("virtual GPU", virtual)):
        if figures is None or not (figures.allocated_bytes and real.allocated_bytes):
            continue
        error = figures.allocated_bytes / real.allocated_bytes - 1
        # cuDNN chooses among plans with smaller workspaces too.
        if error < -_TOLERANCE or (error > _TOLERANCE and not is_convolutional):
            return f"the {whose}'s tensors are {error:+.1%} off"
        if (short := (real.reserved_bytes or 0) - (figures.reserved_bytes or 0)) > headroom * (
            real.vram_bytes or 0
        ):
            return f"the {whose}'s reserved memory is {format_size(short)} too low"
    return None
