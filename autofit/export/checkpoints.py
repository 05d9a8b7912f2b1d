"""Save a run's checkpoints on a timer and when it is told to stop, and find the one to go on from."""

import json
import os
import signal
import sys
import threading
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofit.export.writing import handling
from autofit.hooks.upstream import attribute
from autofit.inject.phases import Callback
from autofit.library_types import Trainer

# Trainer writes it last.
_STATE = "trainer_state.json"
# SLURM sends SIGTERM 30 s before it kills a job, and SIGUSR1 earlier where the job asks for that.
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1")
# Inside a step the ranks wait for each other about this often, and no more, since their micro-batches differ in length.
_MEETING_S = 5.0


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    # The length of the run that wrote it.
    steps: int


def last_checkpoint(output: Path) -> Checkpoint | None:
    """The newest that is whole. A run may have been killed while it saved."""
    states = sorted(output.glob(f"checkpoint-*/{_STATE}"), key=lambda path: path.stat().st_mtime_ns)
    for path in reversed(states):
        with suppress(OSError, ValueError, KeyError, TypeError):
            state = json.loads(path.read_bytes())
            if _is_whole(path.parent):
                return Checkpoint(path.parent, int(state["global_step"]), int(state["max_steps"]))
    return None


def _is_whole(folder: Path) -> bool:
    has_weights = any(path.is_dir() or "model" in path.name for path in folder.iterdir())
    return has_weights and _safetensors_open(folder) and all(map(zipfile.is_zipfile, folder.rglob("*.pt")))


def has_whole_weights(folder: Path) -> bool:
    return any(folder.glob("*model*.safetensors")) and _safetensors_open(folder)


def _safetensors_open(folder: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt"):  # type: ignore[no-untyped-call, unused-ignore]
                pass
    except SafetensorError:
        return False
    return True


class Stopped(BaseException):
    """A signal has ended the run, and its last whole step is saved."""

    def __init__(self, number: int) -> None:
        self.number = number


class Saver(Callback):
    """On a signal it stops after the micro-batch or the evaluation's batch, and drops the part of the step that is done."""

    def __init__(self, trainer: Trainer, interval_s: float) -> None:
        self._trainer, self._interval_s = trainer, interval_s
        self._signal = self._saved_step = self._passes = 0
        self._saved_at = self._passed_at = time.monotonic()
        self._longest_pass_s, self._passes_between_meetings = 0.0, 1
        self._is_listening = self.has_begun = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._trainer.add_callback(self)
        self._trainer.between_passes, self._is_listening = self.on_substep_end, True
        if sys.platform == "linux":
            os.register_at_fork(after_in_child=self._spare_worker)
        try:
            with handling(STOP_SIGNALS, self._note_signal):
                yield
        finally:
            self._trainer.remove_callback(self)
            self._is_listening = False
            del self._trainer.between_passes

    def _note_signal(self, number: int) -> None:
        self._signal = number
        if number == signal.SIGINT:  # A second Ctrl-C does not wait.
            signal.signal(number, signal.default_int_handler)

    def _spare_worker(self) -> None:
        """A scheduler signals every process, and a DataLoader fails once a worker dies. So a worker heeds only its parent."""
        numbers, parent = {signal.Signals[name] for name in STOP_SIGNALS}, os.getppid()

        def wait() -> None:
            while signal.sigwaitinfo(numbers).si_pid != parent:
                pass
            os._exit(0)

        if self._is_listening:
            signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            threading.Thread(target=wait, daemon=True).start()

    def has_signal(self) -> bool:
        return bool(self._signal)

    def _highest(self, *numbers: int) -> list[int]:
        """Over all ranks. They must save at one step, though their clocks and signals differ."""
        import torch

        if self._trainer.args.world_size == 1:
            return list(numbers)
        own = torch.tensor([numbers], device=self._trainer.args.device)
        return list(self._trainer.accelerator.gather(own).cpu().amax(dim=0).tolist())

    def stop_if_asked(self, *_: object, **__: object) -> None:
        if not (number := self._highest(self._signal)[0]):
            return
        trainer = self._trainer
        if trainer.state.global_step != self._saved_step:
            trainer.model.zero_grad()  # The fit has counted a save with no gradients beside it.
            getattr(trainer, "drop_unfinished_step", lambda: None)()  # A strategy may hold them elsewhere.
            self._restore_random_state()
            for buffer, value in self._statistics:
                buffer.copy_(value)
            attribute(trainer, "_save_checkpoint")(trainer.model_wrapped, None)
        trainer.accelerator.wait_for_everyone()
        raise Stopped(number)

    on_prediction_step = stop_if_asked

    def _remember_step(self) -> None:
        """What a part of the next step would change: the random state, and the statistics of batch norms."""
        from autofit.builtin.evaluation import random_state

        self._restore_random_state = random_state()
        self._statistics = [(buffer, buffer.to("cpu", copy=True)) for buffer in self._norm_buffers]

    def on_train_begin(self, args: Any, state: Any, *_: object, **__: object) -> None:
        self.has_begun, self._saved_at, self._saved_step = True, time.monotonic(), state.global_step
        modules = self._trainer.model.modules() if args.gradient_accumulation_steps > 1 else ()
        norms = (module for module in modules if getattr(module, "track_running_stats", False))
        self._norm_buffers = [buffer for norm in norms for buffer in norm.buffers()]
        self._remember_step()

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._passes, self._longest_pass_s, self._passed_at = 0, 0.0, time.monotonic()

    def on_substep_end(self, *_: object, **__: object) -> None:
        self._time_pass()
        if self._trainer.args.world_size == 1 or self._passes % self._passes_between_meetings == 0:
            self.stop_if_asked()

    def _time_pass(self) -> None:
        began, self._passed_at = self._passed_at, time.monotonic()
        self._passes, self._longest_pass_s = (
            self._passes + 1,
            max(self._longest_pass_s, self._passed_at - began),
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
        self._time_pass()
        self._remember_step()
        is_due = 0 < self._interval_s <= time.monotonic() - self._saved_at
        number, due, longest_ms = self._highest(self._signal, int(is_due), int(1000 * self._longest_pass_s))
        self._passes_between_meetings = max(int(1000 * _MEETING_S / (longest_ms + 1)), 1)
        control.should_save = control.should_save or bool(due)
        if number and state.global_step < state.max_steps:
            self.stop_if_asked()

    def on_evaluate(self, *_: object, **__: object) -> None:
        self._restore_random_state()  # So the training is the same whether or not a stop skips an evaluation.

    def on_save(self, args: Any, state: Any, *_: object, **__: object) -> None:
        self._saved_at, self._saved_step = time.monotonic(), state.global_step
        if state.global_step < state.max_steps:
            self.stop_if_asked()
