"""Progress on stderr: a line that updates on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.status import Status
from rich.text import Text

from autofit.report.words import memory_words, printable, speed_words
from autofit.result import Candidate
from autofit.search.program import Progress


class Live(Progress):
    def __init__(self) -> None:
        self.console = Console(file=sys.stderr, highlight=False, force_jupyter=False)
        self.spinner = Status("", console=self.console) if self.console.is_terminal else None
        self._said: set[str] = set()

    def status(self, text: str) -> None:
        if self.spinner is not None:
            self.spinner.update(Text(printable(text)))
            self.spinner.start()
        elif text not in self._said:
            self.console.print(Text(printable(text) + "…"), soft_wrap=True)
        self._said.add(text)

    def finished(self, trial: Candidate, reused: bool) -> None:
        what = ("earlier " if reused else "") + ("whole run" if trial.whole_run else "trial")
        if trial.ran_on == "virtual-gpu":
            what += " on the virtual GPU"
        result = f"{trial.outcome}: {trial.reason}"
        if trial.fits:
            result = f"fits in {memory_words(trial)}, {speed_words(trial)} samples/s"
        line = f"{what}: {trial.name}: {result}"
        self.console.print(Text(printable(line), style="green" if trial.fits else "yellow"), soft_wrap=True)


@contextmanager
def showing_progress() -> Iterator[Progress]:
    live = Live()
    try:
        yield live
    finally:
        if live.spinner is not None:
            live.spinner.stop()
