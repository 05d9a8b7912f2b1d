"""The caller's side of trials: start one, watch it, and turn what was seen into a Candidate."""

import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from autofit.backends import base
from autofit.backends.deepspeed_support import needed_ops
from autofit.backends.launch import launcher
from autofit.cache import cache_folder
from autofit.errors import AutofitError
from autofit.hardware.budget import Budget
from autofit.hardware.machine import Gpu
from autofit.process.deadline import Deadline
from autofit.process.fork_server import ForkServer
from autofit.process.payload import pack
from autofit.process.pool import Failure
from autofit.result import Candidate, Usage, judge
from autofit.setup import Setup, Workload
from autofit.trial.protocol import LOG_FILE, REQUEST_FILE, Mode, Request
from autofit.trial.watch import Record, Watch

# bitsandbytes is not among them: its import initialises CUDA, which does not survive a fork.
_PRELOAD = [
    "torch",
    "deepspeed",
    "transformers.trainer",
    "peft",
    "autofit.trial.observer",
    "autofit.trial.child",
]
# The whole-run check takes full optimizer steps, where a trial takes two micro-steps.
_CHECK_TIME_FACTOR = 4


class Runner:
    """Real runs on this machine's device, one at a time."""

    def __init__(self, budget: Budget, gpus: Sequence[Gpu], time_limit_s: float, deadline: Deadline) -> None:
        self.budget, self.time_limit_s = budget, time_limit_s
        env = {
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus),
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        }
        if budget.card is None:
            env |= {"DS_ACCELERATOR": "cpu", **base.CPU_ENV}
        self._server = ForkServer(env, _PRELOAD, deadline)
        self._compiled: dict[tuple[str, ...], str | None] = {(): None}

    def close(self) -> None:
        self._server.close()

    def scratch(self) -> Path:
        """A folder that is removed with this runner, even if the caller is killed."""
        return Path(tempfile.mkdtemp(dir=self._server.folder))

    def why_unusable(self) -> str | None:
        return self._ask("autofit.backends.cuda:why_unusable") if self.budget.card else None

    def broken_modules(self, modules: Sequence[str]) -> dict[str, str]:
        """A library can import for a dry run, with the GPU hidden, and fail with it in sight."""
        answer = self._call_in_child("autofit.process.server:import_all", list(modules))
        return {} if isinstance(answer, Failure) else dict(answer)

    def trial(
        self,
        blank: Candidate,
        workload: Workload,
        setup: Setup,
        should_prune: Callable[[list[float]], bool] | None = None,
    ) -> Candidate:
        return self._run(blank, workload, setup, ["time"], None, should_prune)

    def whole_run(self, blank: Candidate, workload: Workload, setup: Setup, export: Path) -> Candidate:
        """Run an export's files: load, train, evaluate and save; then resume; then load what was saved."""
        candidate = self._run(blank, workload, setup, ["train", "resume", "reload"], export, None)
        return candidate.replace(whole_run=True, verified=candidate.fits)

    def _run(
        self,
        blank: Candidate,
        workload: Workload,
        setup: Setup,
        modes: list[Mode],
        export: Path | None,
        should_prune: Callable[[list[float]], bool] | None,
    ) -> Candidate:
        ops = tuple(needed_ops(setup))
        if ops not in self._compiled:
            self._compiled[ops] = self._ask("autofit.backends.deepspeed_support:compile_ops", setup)
        if reason := self._compiled[ops]:
            return blank.replace(evidence="measured", outcome="unsupported", reason=reason)
        output, records, log = self.scratch(), {}, None
        device_class = base.DEVICE_CLASSES[self.budget.device]
        try:
            for mode in modes:
                folder = output / mode
                request = Request(mode, workload, setup, self.budget, device_class, str(output), export)
                record = records[mode] = self._watch(request, folder, should_prune or (lambda _: False))
                if record.ending.outcome != "fits":
                    log = (
                        _keep(folder / LOG_FILE) if record.ending.outcome in ("crashed", "timeout") else None
                    )
                    break
        except OSError as error:
            raise AutofitError(
                f"cannot write to {output}: {error.strerror}; point TMPDIR to another disk"
            ) from None
        finally:
            shutil.rmtree(output, ignore_errors=True)
        return _measured(blank, records, setup, self.budget).replace(log=log)

    def _watch(self, request: Request, folder: Path, should_prune: Callable[[list[float]], bool]) -> Record:
        folder.mkdir()
        (folder / REQUEST_FILE).write_bytes(pack(request))
        log, budget, module = str(folder / LOG_FILE), self.budget, ["-m", "autofit.trial.child", str(folder)]
        if request.mode == "reload":  # Not part of training, so held only to what is free.
            budget = budget.replace(gpus=1, ram_bytes=None)
        watch = Watch(
            self._server,
            folder,
            budget,
            self.time_limit_s * (1 if request.mode == "time" else _CHECK_TIME_FACTOR),
        )
        watch.record.phase = "resume" if request.mode == "resume" else "load"
        if budget.gpus > 1:
            command, env = launcher(budget.gpus, folder)
            env |= {"PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": str(max(budget.cores // budget.gpus, 1))}
            pid = self._server.call("autofit.process.children:execute", [*command, *module], env, log)
        elif request.mode == "train":
            pid = self._server.call(
                "autofit.process.children:execute", [sys.executable, "-P", *module], {}, log
            )
        else:
            pid = self._server.call(
                "autofit.process.children:fork", "autofit.trial.child:main", str(folder), log
            )
        return watch.follow(pid, should_prune)

    def _call_in_child(self, function: str, *args: Any) -> Any:
        return self._server.call("autofit.process.pool:run_once", pack((function, args)))

    def _ask(self, function: str, *args: Any) -> str | None:
        """A reason, or None, from a function that runs in a child of its own."""
        answer = self._call_in_child(function, *args)
        return answer.reason if isinstance(answer, Failure) else None if answer is None else str(answer)


def _keep(log: Path) -> str:
    with tempfile.NamedTemporaryFile(
        dir=cache_folder("logs"), prefix="trial-", suffix=".txt", delete=False
    ) as kept:
        kept.write(log.read_bytes())
    return kept.name


def _measured(blank: Candidate, records: dict[Mode, Record], setup: Setup, budget: Budget) -> Candidate:
    ending = list(records.values())[-1].ending
    trained = {mode: record for mode, record in records.items() if mode != "reload"}
    phases: dict[str, Usage] = {}
    for mode, record in trained.items():
        names = dict.fromkeys([*record.ram_bytes, *(peak.phase for peak in record.of_kind("peak"))])
        if mode == "resume":
            phases["resume"] = _usage(record, list(names), budget)
        else:
            phases |= {name: _usage(record, [name], budget) for name in names}
    peaks = [peak for record in trained.values() for peak in record.of_kind("peak")]
    whole = Usage(
        **{name: _most([getattr(usage, name) for usage in phases.values()]) for name in Usage.model_fields}
    )
    outcome, reason = judge(whole, budget) if ending.outcome == "fits" else (ending.outcome, ending.reason)
    first = next(iter(trained.values()))
    seconds, speed, noise = first.step_seconds, None, 0.0
    if seconds:
        middle = statistics.median(seconds)
        speed = setup.batch_size * setup.grad_accum * budget.world_size / middle
        noise = statistics.median(abs(step - middle) for step in seconds) / middle
    # The first step's retries only clear what loading left behind.
    retries = [peak.retries for peak in first.events[0] if peak.kind == "peak" and peak.phase == "training"]
    return blank.replace(
        **vars(whole),
        evidence="measured",
        outcome=outcome,
        reason=reason,
        reserved_bytes=_most([peak.reserved_bytes for peak in peaks]),
        context_bytes=_most([peak.context_bytes for peak in peaks]),
        samples_per_s=speed,
        timing_noise=noise,
        pruned=first.pruned,
        allocator_retries=retries[-1] - retries[0] if retries else 0,
        phases=phases,
        peak_phase=max(phases, key=lambda name: phases[name].vram_bytes or phases[name].ram_bytes or 0),
    )


def _most(values: list[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _usage(record: Record, phases: list[str], budget: Budget) -> Usage:
    """VRAM on the fullest card, and RAM over all ranks."""
    by_rank = [
        [event for event in events if event.kind == "peak" and event.phase in phases]
        for events in record.events.values()
    ]
    peaks = [peak for events in by_rank for peak in events]
    ram_bytes = max(record.ram_bytes.get(phase, 0) for phase in phases)
    if budget.card is None:  # The kernel's high-water marks miss nothing between two polls.
        ram_bytes = max(
            ram_bytes, sum(max((peak.resident_bytes for peak in events), default=0) for events in by_rank)
        )
    vram = [
        peak.reserved_bytes + (peak.context_bytes or 0) for peak in peaks if peak.reserved_bytes is not None
    ]
    allocated = _most([peak.allocated_bytes for peak in peaks])
    return Usage(vram_bytes=max(vram, default=None), allocated_bytes=allocated, ram_bytes=ram_bytes)
