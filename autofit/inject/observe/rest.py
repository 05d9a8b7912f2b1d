"""The rest of a command's run, once its steps are measured: shortened, sealed off, and watched for growth.

A loop of the user's own and a Trainer both tell it of their steps, and ask it when to end an epoch.
"""

import ctypes
import gc
import math
import os
import sys
import threading
import time
from collections import Counter, deque
from types import FrameType
from typing import Any, NoReturn

import torch

from autofit.errors import first_line
from autofit.inject.events import Finished, Held, Note, Observations, Outlook
from autofit.inject.observe.batches import ENDLESS
from autofit.inject.observe.branches import Branches, script_frames
from autofit.inject.observe.growth import WORTH_FOLLOWING_BYTES, Growth
from autofit.inject.observe.holders import Holders, Site, listed
from autofit.inject.observe.observer import EVALUATION_BATCHES, Observer
from autofit.inject.sandbox.seal import Seal
from autofit.nested import tensors_in
from autofit.process.status import status_bytes
from autofit.sizes import GIB, MIB, format_size

# As shares of the time that the command took to come this far, and at the least: how long further steps and epochs
# run before their loops are left, and how long the whole rest may take.
_STEPS_SHARE, _STEPS_S = 0.3, 1.5
_WHOLE_SHARE, _WHOLE_S = 4.0, 60.0
# The steps after the measured ones. In the first each branch's line comes, and in the second it is taken again.
_FEWEST_STEPS = 2
# What may still come once the loops are to be left.
_MOST_LATE_STEPS = 4
AFTERWARDS = "after training"


class Rest:
    def __init__(self, observer: Observer, seal: Seal, started: float) -> None:
        self.observer, self.seal, self.plan, self._started = observer, seal, observer.plan, started
        self.has_begun = self.has_cut = False
        self.device, self.ram = (
            Growth(1 if observer.on_card else MIB),
            Growth(MIB if observer.computes else 1),
        )
        self.branches = Branches(self._device_bytes, lambda: self.end(ran_to_end=True), self._follows_growth)
        self.holders = Holders() if observer.on_card else None
        # The length of the whole run, and how many of its passes each of a trial's stands for.
        self.steps_per_epoch: int | None = None
        self.total_steps: int | None = None
        self.epochs: int | None = None
        self.scale, self.micro_steps = 1.0, 1
        # An evaluation of up to this many batches is not cut short.
        self.whole_evaluation = 0
        # False where the batches come from no loader, so that the largest is only known once all have come.
        self.knows_batches = True
        self._steps = self.epochs_run = self._stage_start = self._late_steps = 0
        self._late_at, self._steps_s = math.inf, _STEPS_S
        self._evaluation_start = 0.0
        self._sites: list[Counter[Site]] = []
        self._growers: Counter[Site] = Counter()
        self._queues: list[Any] | None = None
        self._lock = threading.RLock()
        self._exit: BaseException | int | None = None
        observer.on_peak = self._on_peak

    # What the run tells.

    def step(self, *, starts_epoch: bool, steers: bool = True) -> None:
        """As each step begins. The first has no optimizer state yet. A Trainer needs no steering out of its loops."""
        self._steps = self.branches.steps = self._steps + 1
        if self._steps == 1:
            self.seal.note_training()
            return
        sizes = {self.device: self._device_bytes(), self.ram: self._ram_bytes()}
        for growth, size in sizes.items():
            if not self.has_cut:
                growth.step(size, self.branches.last_period)
            elif starts_epoch:
                growth.epoch(size, self.steps_per_epoch or 0)
        self.epochs_run += starts_epoch
        self.branches.last_period = 0
        if self.device.per_step or (starts_epoch and self.has_cut):
            self._find_growers()
        if self.has_begun:
            self.report()
        if self.has_begun and steers:
            self._steer(starts_epoch)

    def evaluation_batch(self, number: int, length: int) -> None:
        before = self.device.evaluation_bytes
        if number == 1:
            self._evaluation_start = time.monotonic()
        for growth, size in ((self.device, self._device_bytes()), (self.ram, self._ram_bytes())):
            growth.evaluation_batch(size, number, number if length >= ENDLESS or self.plan.whole else length)
        if (
            self.holders is not None
            and number in (3, 4)
            and (number == 3 or self.device.evaluation_bytes > before)
        ):
            self._find_growers(anew=number == 3)
        if self.has_begun:
            self.report()

    def begin(self, frame: FrameType) -> bool:
        """Whether the run can go on. It cannot where nothing would keep the script from publishing its weights."""
        if self.plan.mode == "resume" or not self.seal.close():
            return False
        self.has_begun, taken_s = True, time.monotonic() - self._started
        self.observer.count_again()
        self._steps_s = max(_STEPS_SHARE * taken_s, _STEPS_S)
        self.new_stage(frame)
        if not self.plan.whole:
            timer = threading.Timer(max(_WHOLE_SHARE * taken_s, _WHOLE_S), self.end)
            timer.daemon = True
            timer.start()
        return True

    def new_stage(self, frame: FrameType) -> None:
        self._stage_start, self._late_steps = self._steps, 0
        if not self.plan.whole:
            self._late_at = time.monotonic() + self._steps_s
            self.branches.follow(frames := script_frames(frame))
            self._learn_length(frames)
        self.report()

    def _learn_length(self, frames: list[FrameType]) -> None:
        if self.total_steps is None:
            turns, steps = self.branches.limits(frames)
            if self.steps_per_epoch is not None:
                self.epochs = turns[0] if turns else self.epochs or (1 if self.branches.loops == 1 else None)
                steps += [self.epochs * self.steps_per_epoch] if self.epochs else []
            elif turns and not steps:  # The innermost may be that of the accumulation.
                steps.append(math.prod(turns) // (self.micro_steps if turns[-1] == self.micro_steps else 1))
            self.total_steps = min(steps, default=None)
        self.branches.total_steps = self.total_steps and self.total_steps * self.micro_steps
        self.branches.total_epochs = self.epochs

    # What it asks of the run.

    @property
    def _is_late(self) -> bool:
        """Ranks have to agree, and their clocks differ."""
        return not self.plan.whole and (len(self.plan.ranks) > 1 or time.monotonic() > self._late_at)

    @property
    def wants_steps(self) -> bool:
        """Whether the epoch is to go on. Growth is followed for a while, since a buffer stops growing when it is full."""
        steps = self._steps - self._stage_start
        if self._follows_growth():
            self._stage_start = self._steps - 1  # The branches have waited for this.
        return (
            self.plan.whole
            or steps < _FEWEST_STEPS * (2 if self.branches.is_busy else 1)
            or self._follows_growth()
        )

    def _follows_growth(self) -> bool:
        growths = () if self.has_cut else (self.device, self.ram)
        large = [one for one in growths if one.is_unbounded and one.per_step >= WORTH_FOLLOWING_BYTES]
        return any(one.may_grow for one in growths) or bool(large and not self._is_late)

    def wants_batches(self, evaluated: int) -> bool:
        """Whether an evaluation is to go on."""
        grows = self.device.grows_in_evaluation or self.ram.grows_in_evaluation
        has_time = len(self.plan.ranks) == 1 and time.monotonic() < self._evaluation_start + self._steps_s
        return self.plan.whole or evaluated < EVALUATION_BATCHES or (grows and has_time)

    @property
    def wants_epochs(self) -> bool:
        return (
            not self._is_late
            or self.branches.is_busy
            or (self.device.wants_epochs if self.has_cut else not self.epochs_run)
        )

    def _steer(self, starts_epoch: bool) -> None:
        has_epochs = self.knows_batches and self.steps_per_epoch is not None
        if self.wants_steps or (self.wants_epochs if has_epochs else not self._is_late):
            return
        self.branches.leave_loops()
        self._late_steps += starts_epoch or not has_epochs or not self.has_cut
        if self._late_steps > _MOST_LATE_STEPS:
            self.end()

    # What it tells the caller.

    def _device_bytes(self) -> int:
        return (
            torch.cuda.memory_allocated() if self.observer.on_card else status_bytes(os.getpid(), "RssAnon")
        )

    def _ram_bytes(self) -> int:
        if not self.observer.on_card:
            return 0
        if self.observer.computes:
            return status_bytes(os.getpid(), "RssAnon")
        # A virtual card's own memory is in RAM where it is touched, so only large tensors of the host's count.
        untouched_bytes = ctypes.CDLL(None).virtual_host_bytes
        untouched_bytes.restype = ctypes.c_size_t
        return int(untouched_bytes())

    def _find_growers(self, anew: bool = False) -> None:
        if self.holders is None or self._growers:
            return
        self._sites = [*([] if anew else self._sites[-1:]), self.holders.now()]
        grows = self.device.per_step or self.device.per_epoch or self.device.evaluation_bytes
        if len(self._sites) == 2 and grows:
            self._growers = self._sites[1] - self._sites[0]

    def _on_peak(self, peak_bytes: int) -> None:
        if self.holders is not None and self.holders.look(peak_bytes):
            self.plan.report(Held(listed(self.holders.at_peak)))

    def _unseen_bytes(self, growth: Growth) -> tuple[int, str | None]:
        """What the skipped steps and epochs would add, and how."""
        epochs_left = max((self.epochs or 0) - self.epochs_run - 1, 0)
        if each := int(growth.per_step * self.scale):
            seen_steps = (self.steps_per_epoch or 0) * (self.epochs_run + 1)
            last = (self.total_steps or seen_steps) if growth.cycle is None else growth.cycle
            seen_bytes = growth.per_step * self._grown_steps(growth)
            most_bytes = min(each * last, each * self._room() + seen_bytes)
            is_named = each >= WORTH_FOLLOWING_BYTES and growth.cycle != 0 and self._room() == math.inf
            return max(int(most_bytes) - seen_bytes, 0), f"{_amount(each)} a step" if is_named else None
        piling = self.branches.piling if growth is self.device else {}
        if piled := [
            (size, period, self.branches.counts_epochs(one)) for one, (size, period) in piling.items() if size
        ]:
            lengths = {True: self.epochs or 0, False: self.total_steps or 0}
            size, period, by_epoch = max(piled)
            words = f"{_amount(size)} every {period} {'epochs' if by_epoch else 'steps'}"
            return sum(
                size * max(lengths[by_epoch] // period - 2, 0) for size, period, by_epoch in piled
            ), words
        if each := growth.per_epoch:
            each += growth.evaluation_bytes
            skipped_bytes = growth.evaluation_bytes * self.epochs_run
            return (
                each * epochs_left + skipped_bytes,
                f"{_amount(each)} an epoch" if each >= WORTH_FOLLOWING_BYTES else None,
            )
        each = growth.per_evaluation_batch
        return 0, f"{_amount(each)} with each batch of the evaluation" if each >= MIB else None

    def _grown_steps(self, growth: Growth) -> int:
        return self._steps if growth.cycle is None else growth.grown_steps

    def _room(self) -> float:
        """For how many more steps a bounded queue takes tensors, if there is one."""
        if self._queues is None:
            queues = [one for one in gc.get_objects() if type(one) is deque and one.maxlen and one]
            self._queues = [one for one in queues if any(part.numel() > 1 for part in tensors_in(one[-1]))]
        return max(filter(None, (one.maxlen - len(one) for one in self._queues)), default=math.inf)

    def report(self, *, ran_to_end: bool = False) -> None:
        (unseen_bytes, words), (ram_bytes, ram_words) = map(self._unseen_bytes, (self.device, self.ram))
        has_skipped = self.branches.has_left_a_loop and not self.knows_batches
        is_endless = self.device.is_unbounded and not (self.total_steps or self.steps_per_epoch or ran_to_end)
        values = sys.modules.get("autofit.devices.virtual.values")
        took_all = ran_to_end and not (self.has_cut or self.branches.has_left_a_loop)
        # Its loops could not be read, so only a script that came to its end by itself has shown their length.
        has_length = (
            self.total_steps or self._room() < math.inf or (ran_to_end and not self.branches.has_left_a_loop)
        )
        outlook = Outlook(
            is_open_ended=bool(words) and self.device.is_unbounded and not has_length,
            pid=os.getpid(),
            steps=self.observer.steps,
            total_steps=self.observer.steps if took_all else self.total_steps,
            ran_to_end=ran_to_end,
            covers_all=not (has_skipped or is_endless or self.branches.missed),
            growth_bytes_per_step=int(self.device.per_step * self.scale),
            grown_steps=int(self._grown_steps(self.device) / self.scale),
            unseen_bytes=0 if took_all else unseen_bytes,
            unseen_evaluation_bytes=self.device.evaluation_bytes,
            unseen_ram_bytes=(0 if took_all else ram_bytes) + self.ram.evaluation_bytes,
            growth=words or (ram_words and f"{ram_words} in RAM"),
            on_values=tuple(self.branches.on_values),
            guesses_sizes=bool(values and values.GUESSED_SIZES),
        )
        self.plan.report(outlook)
        if self.holders is not None and self._growers:
            share = (outlook.unseen_bytes + outlook.unseen_evaluation_bytes) / self._growers.total()
            later = Counter({site: int(size * share) for site, size in self._growers.items()})
            growing = {
                site[:2] for site, size in self._growers.items() if 10 * size >= max(self._growers.values())
            }
            holders = listed(self.holders.at_peak + later)
            self.plan.report(
                Held(tuple(one.replace(grows=(one.file, one.line) in growing) for one in holders))
            )

    def end(self, *, ran_to_end: bool = False) -> NoReturn:
        """Also called from the timer's thread."""
        with self._lock:
            sys.settrace(None)
            self.observer.read()
            self.report(ran_to_end=ran_to_end)
            self.plan.report(Observations(ran_to_end=ran_to_end))
            if self.seal.refused:
                self.plan.report(
                    Note(
                        f"It tried to {self.seal.refused} after the trial had cut it short, which was refused."
                    )
                )
            for place in self.branches.missed:
                self.plan.report(
                    Note(f"The branch at {place} comes later, and could not be brought forward.")
                )
            self.plan.end()

    def note_exit(self, exit_now: Any, status: Any = None) -> Any:
        """For sys.exit. Hydra and the like print an error and exit, so that Python keeps no exception."""
        if status and threading.current_thread() is threading.main_thread():
            self._exit = sys.exc_info()[1] or RuntimeError(f"it ended with status {status}")
        return exit_now(status)

    @property
    def error(self) -> Any:
        """What has ended the script, if it failed."""
        return getattr(sys, "last_value", None) or self._exit

    def at_exit(self) -> NoReturn:
        if (error := self.error) is None:
            self.end(ran_to_end=True)
        with self._lock:
            self.observer.read_after_error()
            self.report()
            self.plan.report_error(error)
            self.plan.end(Finished("crashed", first_line(error)))


def _amount(size_bytes: int) -> str:
    return f"{size_bytes / MIB:.0f} MB" if MIB <= size_bytes < GIB else format_size(size_bytes)
