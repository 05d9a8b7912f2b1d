"""What a coarse dry run of one recipe gives. The caller's process reads it, so this needs no torch."""

from dataclasses import dataclass

from autofit.trace.base import WINDOWS
from autofit.trace.timing import Floats

_TRAINING = [index for index, (phase, _) in enumerate(WINDOWS) if phase not in ("evaluation", "save")]


@dataclass(frozen=True)
class Coarse:
    # One column for each batch size. The rows are VRAM by window, RAM by window, and the time of a step.
    table: Floats

    @property
    def seconds(self) -> Floats:
        seconds: Floats = self.table[-1]
        return seconds

    def peaks(self, *, trains_only: bool = False) -> Floats:
        """A row of VRAM and one of RAM. With `trains_only`, in the windows that a timed trial goes through."""
        windows = self.table[:-1].reshape(2, len(WINDOWS), -1)
        peaks: Floats = (windows[:, _TRAINING] if trains_only else windows).max(axis=1)
        return peaks
