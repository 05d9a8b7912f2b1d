"""How a search tells its caller what it is doing. This one says nothing."""

from autofit.result import Candidate


class Progress:
    def status(self, text: str) -> None:
        """What is going on now."""

    def finished(self, trial: Candidate, reused: bool) -> None:
        """A real run has ended, or was taken from an earlier search."""

    def leads(self, candidate: Candidate) -> None:
        """A dry run has found the best recipe so far."""
