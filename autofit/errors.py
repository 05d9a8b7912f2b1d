"""The errors that users meet. Each carries the command's exit status."""

from collections.abc import Sequence

# The exit status after Ctrl-C, as shells give it.
INTERRUPTED = 130


class AutofitError(Exception):
    """The machine or a library failed. Also the base of every other autofit error."""

    exit_status = 3


class BadInput(AutofitError, ValueError):
    """Something that the user gave is wrong. The message names the value and the next step."""

    exit_status = 2


class Unsupported(BadInput):
    """Something that could change the verdict was not run, so there is none. The message says what can judge it."""


class NothingFits(AutofitError):
    """No recipe stays within the budget. `advice` lists changes that would."""

    exit_status = 1

    def __init__(self, message: str, advice: Sequence[str] = ()) -> None:
        super().__init__("\n".join([message, *advice]))
        self.advice = list(advice)


def first_line(error: BaseException) -> str:
    """A library's error as one line for a message of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
