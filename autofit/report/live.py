"""Progress: a line that updates on a terminal, one display in a notebook, and plain lines on stderr anywhere else."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from rich.console import Console
from rich.status import Status
from rich.text import Text

from autofit.report.words import memory_words, printable, speed_words
from autofit.result import Candidate
from autofit.search.program import Progress
from autofit.trial.caller import notebook


class Live(Progress):
    def __init__(self) -> None:
        self.console = Console(file=sys.stderr, highlight=False, force_jupyter=False)
        # A notebook's kernel has its children force colours, which rich takes for a terminal.
        self.spinner = (
            Status("", console=self.console) if self.console.is_terminal and sys.stderr.isatty() else None
        )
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
        self.add(printable(f"{what}: {trial.name}: {result}"), "green" if trial.fits else "yellow")

    def add(self, line: str, style: str) -> None:
        self.console.print(Text(line, style=style), soft_wrap=True)

    def close(self) -> None:
        if self.spinner is not None:
            self.spinner.stop()


class InNotebook(Live):
    """The runs so far, and below them what is going on."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._display = import_module("IPython.display").display(
            {"text/plain": ""}, raw=True, display_id=True
        )

    def _show(self, *more: str) -> None:
        self._display.update({"text/plain": "\n".join([*self._lines, *more])}, raw=True)

    def status(self, text: str) -> None:
        self._show(printable(text) + "…")

    def add(self, line: str, style: str) -> None:
        self._lines.append(line)
        self._show()

    def close(self) -> None:
        self._show()


@contextmanager
def showing_progress() -> Iterator[Progress]:
    live = InNotebook() if notebook() else Live()
    try:
        yield live
    finally:
        live.close()
