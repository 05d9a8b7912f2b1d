"""The caller's side of trials on a real device: start one, watch it, and return a Candidate."""

import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from autofit.cache import cache_folder, write_whole
from autofit.devices.base import CPU_ENV, DEVICES
from autofit.devices.deepspeed_support import needed_ops
from autofit.devices.libraries import DEEPSPEED
from autofit.errors import AutofitError
from autofit.hardware.resolve import Target
from autofit.process.deadline import Deadline
from autofit.process.fork_server import ForkServer
from autofit.process.launch import launcher
from autofit.process.payload import pack
from autofit.process.pool import Failure
from autofit.result import Candidate, Figures
from autofit.setup import LOADING_ENV, OWN_TASK, Setup, Workload
from autofit.sizes import MIB
from autofit.source import fetch_weights
from autofit.trial.contention import Contention
from autofit.trial.figures import measured, with_prediction
from autofit.trial.protocol import LOG_FILE, REQUEST_FILE, Mode, Request
from autofit.trial.watch import Record, Watch

# bitsandbytes is not among them: its import initialises CUDA, which does not survive a fork.
_PRELOAD = [
    "torch",
    DEEPSPEED,
    "peft",
    "autofit.builtin.trainer",
    "autofit.builtin.task",
    "autofit.builtin.worst_case",
    "autofit.trial.child",
]
# The whole-run check takes full optimizer steps, where a trial takes two micro-steps.
CHECK_TIME_FACTOR = 4
# More logs than one search can leave, and of each more lines than anyone reads.
KEPT_LOGS, KEPT_LOG_BYTES = 50, 2 * MIB
ShouldPrune = Callable[[list[float]], bool]


class Runner:
    """Real runs on this machine's device, one at a time."""

    whole_run_modes: tuple[Mode, ...] = ("train", "resume", "reload")
    # These start a new interpreter, as train.py does. The others are forked.
    fresh_modes: tuple[Mode, ...] = ("train",)
    # How often a run is repeated after another process has made it fail.
    repeats = 1

    def __init__(self, target: Target, time_limit_s: float, deadline: Deadline) -> None:
        self.target, self.budget, self.time_limit_s = target, target.budget, time_limit_s
        self.device = DEVICES["virtual" if target.virtual else self.budget.device]
        env = {**LOADING_ENV, "PYTORCH_NVML_BASED_CUDA_CHECK": "1", **self._environment()}
        self._server = ForkServer(env, _PRELOAD, deadline)
        self._contention = Contention(self._server.pid)
        self._compiled: dict[tuple[str, ...], str | None] = {(): None}

    def _environment(self) -> dict[str, str]:
        env = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in self.target.gpus)}
        return env if self.budget.on_gpu else {**env, "DS_ACCELERATOR": "cpu", **CPU_ENV}

    def close(self) -> None:
        self._server.close()

    def scratch(self) -> Path:
        """A folder that is removed with this runner, even if the caller is killed."""
        return Path(tempfile.mkdtemp(dir=self._server.folder))

    def why_unusable(self) -> str | None:
        return self._ask("autofit.devices.cuda:why_unusable") if self.budget.on_gpu else None

    def broken_modules(self, modules: Sequence[str]) -> dict[str, str]:
        """A library can import for a dry run, with the GPU hidden, and fail with it in sight."""
        answer = self._call_in_child("autofit.devices.libraries:broken", list(modules), self.budget.device)
        return {} if isinstance(answer, Failure) else dict(answer)

    def with_weights(self, workload: Workload, random_weights: bool, say: Callable[[str], None]) -> Workload:
        """The workload as trials load it. Its weights are downloaded now, outside any trial's time limit."""
        if random_weights:
            return workload.replace(has_weights=False)
        if workload.has_weights and workload.task != OWN_TASK:
            say("Fetching the weights")
            fetch_weights(workload.model, workload.revision)
        return workload

    def trial(
        self,
        blank: Candidate,
        workload: Workload,
        setup: Setup,
        predicted: Figures | None = None,
        should_prune: ShouldPrune = lambda _: False,
    ) -> Candidate:
        return self._run(blank, workload, setup, predicted, ["time"], None, should_prune)

    def whole_run(
        self,
        blank: Candidate,
        workload: Workload,
        setup: Setup,
        predicted: Figures | None,
        export: Path,
        data: Any = None,
    ) -> Candidate:
        """Run an export's files: load, train, evaluate and save; then resume; then load what was saved."""
        candidate = self._run(
            blank, workload, setup, predicted, self.whole_run_modes, export, lambda _: False, data
        )
        return candidate.replace(whole_run=True, verified=candidate.fits and candidate.evidence == "measured")

    def _run(
        self,
        blank: Candidate,
        workload: Workload,
        setup: Setup,
        predicted: Figures | None,
        modes: Sequence[Mode],
        export: Path | None,
        should_prune: ShouldPrune,
        data: Any = None,
    ) -> Candidate:
        if reason := self._compile(setup):
            ran_on = "gpu" if self.budget.on_gpu else "cpu"
            return blank.replace(evidence="measured", ran_on=ran_on, outcome="unsupported", reason=reason)
        request = Request(modes[0], workload, setup, self.budget, self.device, "", export, data)
        records, log = self._contention.undisturbed(
            replace(self.target, budget=self.budget),
            lambda: self._follow(request, modes, predicted, should_prune),
            lambda followed: followed[0].values(),
            self.repeats,
        )
        return self._judged(blank.replace(log=log), records, setup, predicted)

    def _follow(
        self, request: Request, modes: Sequence[Mode], predicted: Figures | None, should_prune: ShouldPrune
    ) -> tuple[dict[Mode, Record], str | None]:
        """Each mode's record up to the first that fails, and where its log is kept."""
        output, records, log = self.scratch(), {}, None
        try:
            for mode in modes:
                (folder := output / mode).mkdir()
                request = replace(request, mode=mode, output=str(output))
                (folder / REQUEST_FILE).write_bytes(pack(request))
                watch, pids = self._start(request, folder, predicted)
                watch.record.phase = "resume" if mode == "resume" else "load"
                record = records[mode] = watch.follow(pids, should_prune)
                if record.ending.outcome != "fits":
                    log = (
                        keep_log(folder / LOG_FILE)
                        if record.ending.outcome in ("crashed", "timeout")
                        else None
                    )
                    break
        except OSError as error:
            raise AutofitError(
                f"cannot write to {output}: {error.strerror}; point TMPDIR to another disk"
            ) from None
        finally:
            shutil.rmtree(output, ignore_errors=True)
        return records, log

    def _judged(
        self, blank: Candidate, records: dict[Mode, Record], setup: Setup, predicted: Figures | None
    ) -> Candidate:
        return with_prediction(measured(blank, records, setup, self.budget), predicted)

    def _compile(self, setup: Setup) -> str | None:
        ops = tuple(needed_ops(setup))
        if ops not in self._compiled:
            self._compiled[ops] = self._ask("autofit.devices.deepspeed_support:compile_ops", setup)
        return self._compiled[ops]

    def _start(self, request: Request, folder: Path, predicted: Figures | None) -> tuple[Watch, list[int]]:
        log, budget, module = str(folder / LOG_FILE), self.budget, ["-m", "autofit.trial.child", str(folder)]
        if request.mode == "reload":  # Not part of training, so held only to what is free.
            budget = budget.replace(gpus=1, ram_bytes=None)
        time_limit_s = self.time_limit_s * (1 if request.mode == "time" else CHECK_TIME_FACTOR)
        watch = Watch(self._server, folder, budget, time_limit_s, range(budget.gpus))
        if budget.gpus > 1:
            command, env = launcher(budget.gpus, folder)
            env |= {"PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": str(max(budget.cores // budget.gpus, 1))}
        elif request.mode in self.fresh_modes:
            command, env = [sys.executable, "-P"], {}
        else:
            return watch, [self._fork(folder, {})]
        env |= _own_cache(folder)
        return watch, [self._server.call("autofit.process.children:execute", [*command, *module], env, log)]

    def _fork(self, folder: Path, env: dict[str, str]) -> int:
        arguments = "autofit.trial.child:main", str(folder), env | _own_cache(folder), str(folder / LOG_FILE)
        return int(self._server.call("autofit.process.children:fork", *arguments))

    def _call_in_child(self, function: str, *args: Any) -> Any:
        return self._server.call("autofit.process.pool:run_once", pack((function, args)))

    def _ask(self, function: str, *args: Any) -> str | None:
        """A reason, or None, from a function that runs in a child of its own."""
        answer = self._call_in_child(function, *args)
        return answer.reason if isinstance(answer, Failure) else None if answer is None else str(answer)


def _own_cache(folder: Path) -> dict[str, str]:
    """A trial's encoded samples go beside its checkpoints, so that it needs room on one disk only."""
    return {"AUTOFIT_CACHE": str(folder / "cache")}


def keep_log(log: Path) -> str | None:
    """Where the end of a log is now kept; None if the cache is full. The oldest logs make room for it."""
    folder = cache_folder("logs", room_bytes=0)
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(log.stat().st_size - KEPT_LOG_BYTES, 0))
        logs = sorted(folder.glob("trial-*.txt"), key=lambda path: -path.stat().st_mtime_ns)
        for old in logs[KEPT_LOGS - 1 :]:
            old.unlink(missing_ok=True)
        kept = folder / f"trial-{uuid.uuid4().hex[:8]}.txt"
        write_whole(kept, file.read())
        return str(kept)
    return None
