"""The caller's side of trials, for every kind of program: start one, watch it, and return a Run."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from autofit.errors import AutofitError
from autofit.hardware.nvml import read_use
from autofit.inject.events import Note, Observations
from autofit.inject.plan import Mode, Plan
from autofit.sizes import format_size
from autofit.trial.contention import Contention
from autofit.trial.figures import candidate_of
from autofit.trial.launchers import Launcher
from autofit.trial.outlook import notes_of
from autofit.trial.run import Run, Trial
from autofit.trial.verdict import why_no_training
from autofit.trial.watch import Record

# The whole-run check takes full optimizer steps, where a trial takes two micro-steps.
CHECK_TIME_FACTOR = 4


class Runner:
    """Runs of one program, one at a time."""

    def __init__(self, launcher: Launcher, time_limit_s: float) -> None:
        self.launcher, self.time_limit_s = launcher, time_limit_s
        self.why_unusable, self.broken_modules = launcher.why_unusable, launcher.broken_modules
        self.with_weights = launcher.with_weights
        self._contention = Contention(launcher.server.pid)
        # The last run's checkpoints, and the trial of a command that wrote them.
        self._output = self.scratch()
        self._last: tuple[Trial, Record] | None = None
        # A loop's trial is its whole run too.
        self._of_loops: list[tuple[Trial, Record]] = []
        # Starts that no search has among its trials.
        self.uncounted = 0

    def close(self) -> None:
        shutil.rmtree(self._output, ignore_errors=True)
        self.launcher.server.close()

    def scratch(self) -> Path:
        """A folder that is removed with this runner, even if the caller is killed."""
        return Path(tempfile.mkdtemp(dir=self.launcher.server.folder))

    def trial(self, trial: Trial) -> Run:
        record = self._first_start(trial, "time")
        self._last = trial, record
        self._of_loops += [self._last] if record.observations.script else []
        return self._run_of(trial, [record])

    def whole_run(self, trial: Trial, export: Path | None = None) -> Run:
        """Train, evaluate and save; then resume in a new process; then load what was saved."""
        self._require_disk(trial)
        records = [self._trial_to_resume(trial) or self._first_start(trial, "train", export)]
        self._last, seen, note = None, records[0].observations, None
        modes: list[Mode] = ["resume"]
        if trial.is_command and not seen.resumes:
            why = "Its Trainer saves no optimizer state" if seen.trainer else "It has a loop of its own"
            modes, note = [], f"{why}, so resuming was not checked."
        elif not (trial.is_command or trial.target.virtual):  # A virtual card's checkpoints hold no weights.
            modes.append("reload")
        for mode in modes:
            if _has_trained(records[-1]):
                records.append(self._start(_informed(trial, seen), mode, export))
        has_ended = _has_trained(records[-1])
        if len(records) > 1 and records[-1].ending.outcome == "crashed" and _keeps_its_checkpoints(trial):
            note = f"It could not resume, and no other recipe would: {records.pop().last_line}"
        run = self._run_of(trial, records)
        verified = has_ended and run.candidate.fits and run.candidate.evidence == "measured"
        notes = (*run.notes, note) if note and run.candidate.fits else run.notes
        return replace(run, candidate=run.candidate.replace(whole_run=True, verified=verified), notes=notes)

    def _require_disk(self, trial: Trial) -> None:
        """A checkpoint holds the optimizer's state and the weights that train, which are half as large as Adam's."""
        if trial.predicted is None or trial.target.virtual:
            return
        parts = [
            trial.predicted.breakdown,
            *([trial.predicted.ram_breakdown] if trial.target.budget.on_gpu else []),
        ]
        needed_bytes = sum(part.get("optimizer", 0) for part in parts) * 3 // 2
        shutil.rmtree(self._output, ignore_errors=True)
        if needed_bytes > (free_bytes := shutil.disk_usage(self._output.parent).free):
            raise AutofitError(
                f"the whole run saves a checkpoint of at least {format_size(needed_bytes)}, and the disk that holds "
                f"{self._output.parent.parent} has {format_size(free_bytes)} free; make room, or point TMPDIR to another"
            )

    def _trial_to_resume(self, trial: Trial) -> Record | None:
        """A command's trial has evaluated and saved, so resuming from it leaves only a full step to take."""
        for last, record in [*self._of_loops, *filter(None, [self._last])] if trial.is_command else ():
            took_full_steps = not record.observations.trainer or record.observations.setup.grad_accum == 1
            is_same = (last.workload, last.setup, last.target) == (trial.workload, trial.setup, trial.target)
            if is_same and (record.observations.resumes or took_full_steps):
                return record
        return None

    def _first_start(self, trial: Trial, mode: Mode, export: Path | None = None) -> Record:
        self._last = None
        shutil.rmtree(self._output, ignore_errors=True)
        record = self._start(trial, mode, export)
        # Only a run shows that a command uses ZeRO, under which a second virtual rank has to run.
        informed = _informed(trial, record.observations)
        if self.launcher.ranks(informed, mode) != self.launcher.ranks(trial, mode):
            return self._first_start(informed, mode, export)
        return record

    def _start(self, trial: Trial, mode: Mode, export: Path | None) -> Record:
        time_limit_s = self.time_limit_s * (1 if mode == "time" else CHECK_TIME_FACTOR)

        def follow() -> Record:
            try:
                self._output.mkdir(exist_ok=True)
                with tempfile.TemporaryDirectory(
                    dir=self._output.parent, ignore_cleanup_errors=True
                ) as folder:
                    return self.launcher.follow(
                        trial, self._plan(trial, mode, Path(folder), export), time_limit_s
                    )
            except OSError as error:
                problem = f"cannot write to {self._output.parent}: {error.strerror}"
                raise AutofitError(f"{problem}; point TMPDIR to another disk") from None

        return self._contention.undisturbed(trial.target, follow, self.launcher.repeats)

    def _plan(self, trial: Trial, mode: Mode, folder: Path, export: Path | None) -> Plan:
        target, budget = trial.target, trial.target.budget
        # What is free of unified memory also moves with the page cache, so it says nothing of a context.
        cards = [] if target.virtual else [gpu for gpu in target.gpus if not gpu.unified_memory]
        used_bytes = {gpu.uuid: gpu.total_bytes - gpu.free_bytes for gpu in cards}
        for gpu, use in zip(cards, read_use(list(used_bytes)), strict=False):
            used_bytes[gpu.uuid] = gpu.total_bytes - use.free_bytes
        return Plan(
            mode=mode,
            folder=folder,
            output=self._output,
            device="virtual" if target.virtual else budget.device,
            split=budget.ranks,
            ranks=self.launcher.ranks(trial, mode),
            records=(trial.records or trial.is_command) and mode in ("time", "train"),
            limit_bytes=budget.vram_limit_bytes,
            context_bytes=budget.context_bytes(trial.expected_setup),
            used_bytes=used_bytes,
            export=export,
            whole=trial.whole and mode != "resume",
        )

    def _run_of(self, trial: Trial, records: list[Record]) -> Run:
        first = records[0]
        notes = dict.fromkeys(
            [*(note.text for record in records for note in record.of(Note)), *notes_of(first)]
        )
        candidate = self.launcher.over_all_machines(candidate_of(trial, records))
        error = why_no_training(first, trial.target.virtual) if trial.is_command else None
        return Run(candidate, trial.setup, first.observations, first.trace, tuple(notes), error, first.inputs)


def _has_trained(record: Record) -> bool:
    """A command may fail in its later lines, which a shortened run has not given what they count on."""
    return record.ending.outcome == "fits" or (
        record.ending.outcome == "crashed" and record.outlook is not None
    )


def _informed(trial: Trial, seen: Observations) -> Trial:
    return replace(trial, known=trial.known.replace(zero_stage=seen.zero_stage or trial.known.zero_stage))


def _keeps_its_checkpoints(trial: Trial) -> bool:
    """Whether a command's checkpoints are as they would be with no changes, so that no other recipe would resume."""
    setup = trial.setup
    changes_state = setup.model or setup.peft or setup.deepspeed or setup.hooks or setup.fsdp is not None
    return trial.is_command and not changes_state and "optim" not in setup.training
