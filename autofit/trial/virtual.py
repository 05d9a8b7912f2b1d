"""Trials on the virtual GPU. VRAM is the real allocator's; RAM and speed stay the dry run's."""

from collections.abc import Callable
from pathlib import Path

from autofit.devices.virtual import card
from autofit.errors import AutofitError
from autofit.hardware.nccl import nccl_bytes
from autofit.hardware.resolve import Target
from autofit.process.deadline import Deadline
from autofit.process.launch import rank_environment
from autofit.result import Candidate, Figures, judge
from autofit.setup import Setup, Workload
from autofit.trial.figures import measured, with_prediction
from autofit.trial.protocol import Mode, Request
from autofit.trial.runner import Runner
from autofit.trial.watch import Record, Watch


def runner_for(target: Target, time_limit_s: float, deadline: Deadline) -> Runner:
    return (VirtualRunner if target.virtual else Runner)(target, time_limit_s, deadline)


class VirtualRunner(Runner):
    # Its checkpoints hold no weights that could be loaded again.
    whole_run_modes = ("train", "resume")

    def _environment(self) -> dict[str, str]:
        if reason := card.why_unavailable():
            raise AutofitError(f"{reason}; leave out --device virtual to predict without it")
        return {**card.startup_environment(), **card.card_environment(self.budget), "OMP_NUM_THREADS": "1"}

    def why_unusable(self) -> str | None:
        """No kernel runs, so torch needs none for the card."""
        return None

    def with_weights(self, workload: Workload, random_weights: bool, say: Callable[[str], None]) -> Workload:
        return workload

    def _compile(self, setup: Setup) -> str | None:
        return None

    def _start(self, request: Request, folder: Path, predicted: Figures | None) -> tuple[Watch, list[int]]:
        budget, ranks, pids = self.budget, [0], []
        assert budget.card is not None
        if request.setup.zero.get("stage") in (1, 2):  # Only there do the ranks hold different tensors.
            ranks = sorted({0, predicted.fullest_rank if predicted else 0, budget.world_size - 1})
        watch = Watch(self._server, folder, budget.replace(ram_bytes=None), self.time_limit_s, ranks)
        held_bytes = nccl_bytes(budget.card, budget.gpus, budget.nodes, request.setup)
        for rank in ranks:
            env = card.card_environment(budget, Path(request.output), held_bytes, ranks, rank // budget.gpus)
            if budget.world_size > 1:
                env |= rank_environment(rank, budget.gpus, budget.nodes, folder)
            pids.append(self._fork(folder, env))
        return watch, pids

    def _judged(
        self, blank: Candidate, records: dict[Mode, Record], setup: Setup, predicted: Figures | None
    ) -> Candidate:
        run = measured(blank, records, setup, self.budget.replace(ram_bytes=None))
        known = predicted or Figures()
        phases = {
            name: usage.replace(ram_bytes=known.phases[name].ram_bytes if name in known.phases else None)
            for name, usage in run.phases.items()
        }
        run = run.replace(
            evidence="predicted",
            ran_on="virtual-gpu",
            phases=phases,
            ram_bytes=known.ram_bytes,
            samples_per_s=known.samples_per_s,
        )
        if run.outcome == "host_oom":
            run = run.replace(
                outcome="crashed", reason=f"this machine had too little RAM for the virtual run: {run.reason}"
            )
        elif run.fits and predicted is None and self.budget.ram_bytes:
            reason = (
                "only a dry run can tell its RAM, and it has none; leave out --ram, or run it on the card"
            )
            run = run.replace(outcome="unsupported", reason=reason)
        elif run.fits:
            outcome, over = judge(run, self.budget)
            run = run.replace(outcome=outcome, reason=over)
        return with_prediction(run, predicted)
