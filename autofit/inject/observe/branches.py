"""Bring forward what a script would do later, by jumping into its branches as a debugger does.

`if step % 500 == 0` then runs at once, and a loop over further steps or epochs is left when they can tell no more.
"""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from autofit.inject.batching.own_code import OURS, callers, is_own_frame
from autofit.inject.observe.source import (
    Branch,
    SourceLoop,
    branches_of,
    is_last_call,
    loops_around,
    value_of,
)

# What Trainer, Lightning and their kin call of a user's code, besides what is running at a backward pass.
_CALLED_BACK = ("on_", "training_step", "compute_loss", "after_", "before_")
# In these a count is that of a layer or of a sample.
_NO_HELPERS = ("forward", "__init__", "__getitem__", "__iter__", "__next__")
# A branch that leaves more than this behind is taken again, which tells whether that piles up.
_KEPT_BYTES = 2**16


def place_of(code: CodeType, line: int) -> str:
    return f"{Path(code.co_filename).name}:{line}"


def script_frames(frame: FrameType) -> list[FrameType]:
    """The user's own, and those of the package that an installed command starts. The outermost first."""
    frames = list(callers(frame, set()))[::-1]
    starts = [
        at
        for at, one in enumerate(frames)
        if (one.f_globals.get("__name__"), one.f_code.co_name) == ("__main__", "<module>")
    ]
    frames = frames[max(starts, default=0) :]
    packages = [one.f_globals.get("__package__") or "" for one in frames]
    scripts = [one for one in frames if one.f_globals.get("__name__") == "__main__"]
    # A cell of a notebook has no suffix either.
    is_installed = bool(scripts) and not scripts[0].f_code.co_filename.endswith((".py", ">"))
    is_installed |= bool(scripts) and bool(scripts[0].f_globals.get("__package__"))
    started = next(filter(None, packages), "").partition(".")[0] if is_installed else None
    return [
        one
        for one, package in zip(frames, packages, strict=True)
        if package.partition(".")[0] != OURS
        if is_own_frame(one) or one in scripts or package.partition(".")[0] == started
    ]


class Branches:
    def __init__(
        self, live_bytes: Callable[[], int], at_end: Callable[[], None], waits: Callable[[], bool]
    ) -> None:
        """`at_end` is called where nothing follows the loop that is left. While `waits()`, no branch is taken."""
        self._live_bytes, self._at_end, self._waits = live_bytes, at_end, waits
        # That of the branch that was taken last.
        self.last_period = 0
        self._branches: dict[CodeType, list[Branch]] = {}
        self._loops: dict[CodeType, list[SourceLoop]] = {}
        # How often each is still to be taken, and those whose line has come.
        self._left: dict[Branch, int] = {}
        self._reached: set[Branch] = set()
        self._at_once: set[Branch] = set()
        # Those of functions that a step calls, and of these the ones that only an epoch calls.
        self._of_helpers: set[Branch] = set()
        self._by_epoch: set[Branch] = set()
        self.steps = 0
        self._leaves = False
        self.total_steps: int | None = None
        self.total_epochs: int | None = None
        # The places of those that the model's results decide, and of those that could not be taken.
        self.on_values: dict[str, None] = {}
        self.missed: dict[str, None] = {}
        # For each that keeps more each time: the bytes, and how many steps or epochs lie between.
        self.piling: dict[Branch, tuple[int, int]] = {}
        self.has_left_a_loop = False

    def follow(self, frames: list[FrameType]) -> None:
        """These are running a step. It is called again for a second stage."""
        self._leaves = False
        for frame in frames:
            if frame.f_code.co_name not in ("forward", "<lambda>"):
                self._read(frame.f_code, loops_around(frame), is_inside=bool(self._loops))
                frame.f_trace = _Tracer(self) if self._has_work(frame.f_code) else None
        sys.settrace(self._called)

    def _read(self, code: CodeType, loops: list[SourceLoop], is_inside: bool) -> None:
        if loops:
            self._loops[code] = loops
        if code not in self._branches:
            self._branches[code] = branches_of(code, loops) if loops or is_inside else []
            self._left |= {one: 1 + (one.kind == "values") for one in self._branches[code]}

    def _has_work(self, code: CodeType) -> bool:
        return bool(self._branches.get(code) or self._loops.get(code))

    def _called(self, frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        if code not in self._branches:
            if code.co_name in _NO_HELPERS or not is_own_frame(frame):
                return None
            self._read(code, [], is_inside=True)
            if not code.co_name.startswith(_CALLED_BACK):  # Its other branches may be a schedule's.
                self._branches[code] = [one for one in self._branches[code] if one.kind == "periodic"]
                self._of_helpers.update(self._branches[code])
        return _Tracer(self) if self._has_work(code) else None

    @property
    def is_busy(self) -> bool:
        """Whether one whose line has come is still to be taken."""
        return any(self._left[one] and not one.ends_the_loop for one in self._reached)

    @property
    def loops(self) -> int:
        """How many are around a step."""
        return sum(map(len, self._loops.values()))

    def leave_loops(self) -> None:
        self._leaves = True

    def limits(self, frames: list[FrameType]) -> tuple[list[int], list[int]]:
        """The turns of the loops that only repeat, and the steps at which a branch ends one."""
        turns, steps = [], []
        for frame in frames:
            loops = self._loops.get(frame.f_code, [])
            turns += [count for loop in loops if loop.only_repeats and (count := loop.turns(frame))]
            ends = [one for one in self._branches.get(frame.f_code, []) if one.ends_the_loop]
            bounds = [
                value_of(one.bound, frame) for one in ends if one.is_allowed(frame) and not one.counts_epochs
            ]
            steps += [bound for bound in bounds if type(bound) is int and bound > 0]
        return turns, steps

    def counts_epochs(self, branch: Branch) -> bool:
        return branch.counts_epochs or branch in self._by_epoch

    def wanted(self, branch: Branch, frame: FrameType) -> bool:
        """At its line. Whether it would run later in the whole run, and is to run now."""
        if not self._left[branch] or not branch.is_allowed(frame):
            return False
        if branch.kind != "values":
            now, bound = value_of(branch.counter, frame), value_of(branch.bound, frame)
            are_counts = all(isinstance(one, int | float) and one is not True for one in (now, bound))
            if not are_counts or bound <= (1 if branch.kind == "periodic" else now):
                return False
            if branch in self._of_helpers and branch not in self._reached and 2 * now < self.steps:
                self._by_epoch.add(branch)
            most = self.total_epochs if self.counts_epochs(branch) else self.total_steps
            if most is not None and bound > most + 1 and not branch.ends_the_loop:
                return False
        self._reached.add(branch)
        if self._waits():
            return False
        return self._leaves and not self.is_busy if branch.ends_the_loop else True

    def taken(self, branch: Branch, frame: FrameType, before_bytes: int) -> None:
        """Its body has run, by itself or after a jump."""
        kept_bytes, is_again = self._live_bytes() - before_bytes, branch in self.piling
        self._left[branch] = max(self._left[branch] - 1, 0)
        period = int(value_of(branch.bound, frame, 1)) if branch.kind == "periodic" else 0
        self.last_period = 0 if self.counts_epochs(branch) else period
        if period and (is_again or kept_bytes > _KEPT_BYTES):
            self.piling[branch] = (kept_bytes if is_again and kept_bytes > _KEPT_BYTES else 0), period
            self._left[branch] = int(not is_again)

    def at_line(self, tracer: "_Tracer", frame: FrameType) -> None:
        code, line = frame.f_code, frame.f_lineno
        while tracer.inside and not _is_in(tracer.inside[-1][0].body, line):
            self.taken(tracer.inside[-1][0], frame, tracer.inside.pop()[1])
        if (branch := tracer.testing) is not None:
            if branch.node.lineno <= line <= (branch.node.test.end_lineno or 0):
                return
            tracer.testing = None
            if _is_in(branch.body, line) or self._jump(frame, branch.body[0].lineno, branch):
                tracer.inside.append((branch, self._live_bytes()))
                self.has_left_a_loop |= branch.ends_the_loop and not _is_in(branch.body, line)
                line = frame.f_lineno
        for branch in self._branches[code]:
            if branch.node.lineno == line and self.wanted(branch, frame):
                if branch.kind == "values":
                    self.on_values[place_of(code, line)] = None
                if branch not in self._at_once and branch.body[0].lineno != line:
                    tracer.testing = branch
                elif self._jump(frame, branch.body[0].lineno if branch.body[0].lineno != line else 0, branch):
                    tracer.inside.append((branch, self._live_bytes()))
        for loop in self._loops.get(code, ()) if self._leaves and not self.is_busy else ():
            has_own_end = any(one.ends_the_loop for one in self._reached & set(self._branches[code]))
            if loop.node.lineno == line and loop.only_repeats and not has_own_end:
                self._leave(loop, frame)

    def at_return(self, tracer: "_Tracer", frame: FrameType) -> None:
        """Where an `if` ends its function, no line follows its test. The next jump is then made before the test."""
        while tracer.inside:
            self.taken(tracer.inside[-1][0], frame, tracer.inside.pop()[1])
        if tracer.testing is not None:
            self._at_once.add(tracer.testing)

    def _leave(self, loop: SourceLoop, frame: FrameType) -> None:
        if loop.next_line is not None:
            self.has_left_a_loop |= self._jump(frame, loop.next_line)
        elif loop.is_last and all(map(is_last_call, script_frames(frame)[:-1])):
            self.has_left_a_loop = True
            self._at_end()

    def _jump(self, frame: FrameType, line: int, branch: Branch | None = None) -> bool:
        with suppress(ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # From Python 3.12 it says that it has bound some variables.
            frame.f_lineno = line  # type: ignore[misc]
            return True
        if branch is not None:
            self._left[branch] = 0
            self.missed[place_of(frame.f_code, branch.node.lineno)] = None
        return False


def _is_in(body: list[Any], line: int) -> bool:
    return bool(body[0].lineno <= line <= body[-1].end_lineno)


class _Tracer:
    """That of one call of a function."""

    def __init__(self, branches: Branches) -> None:
        self._branches = branches
        # The branch whose test is running, and those whose bodies are, each with the live bytes before it.
        self.testing: Branch | None = None
        self.inside: list[tuple[Branch, int]] = []

    def __call__(self, frame: FrameType, event: str, _: Any) -> "_Tracer":
        if event == "line":
            self._branches.at_line(self, frame)
        elif event == "return":
            self._branches.at_return(self, frame)
        return self
