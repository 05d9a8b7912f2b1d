"""Save a run's checkpoints on a timer and when it is told to stop, and find the one to go on from."""

import json
import signal
import time
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofit.inject.phases import Callback
from autofit.library_types import Trainer

# Trainer writes it last.
_STATE = "trainer_state.json"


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


class Saver(Callback):
    def __init__(self, trainer: Trainer, interval_s: float) -> None:
        self._trainer, self._interval_s = trainer, interval_s
        self._saved_at, self._signal = time.monotonic(), 0
        self.has_begun = False
        # The signal that ended the run early.
        self.stopped_by = 0

    def note_signal(self, number: int) -> None:
        self._signal = number
        if number == signal.SIGINT:  # A second Ctrl-C does not wait.
            signal.signal(number, signal.default_int_handler)

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.has_begun, self._saved_at = True, time.monotonic()

    def on_save(self, *_: object, **__: object) -> None:
        self._saved_at = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
        number, is_due = self._signal, int(0 < self._interval_s <= time.monotonic() - self._saved_at)
        if args.world_size > 1:  # The ranks must save at one step, though their clocks and signals differ.
            import torch

            flags = self._trainer.accelerator.gather(torch.tensor([[number, is_due]], device=args.device))
            number, is_due = flags.cpu().amax(dim=0).tolist()
        control.should_save = control.should_save or bool(number or is_due)
        if number and state.global_step < state.max_steps:
            self.stopped_by = number
            control.should_training_stop, control.should_evaluate = True, False

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: object) -> None:
        self.on_step_end(args, state, control)
