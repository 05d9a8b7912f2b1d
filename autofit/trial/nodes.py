"""The whole-run check on several machines. Each starts and watches its own ranks, and all give one verdict."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from autofit.errors import AutofitError
from autofit.hardware.resolve import Target
from autofit.process.deadline import Deadline
from autofit.process.launch import rank_environment
from autofit.process.nodes import MEETING_VARIABLE, Node
from autofit.result import Candidate, Figures, Usage, highest
from autofit.setup import Setup
from autofit.trial.failures import Ending
from autofit.trial.protocol import Mode, Request
from autofit.trial.runner import CHECK_TIME_FACTOR, Runner
from autofit.trial.watch import Record, Watch


class NodeRunner(Runner):
    # One machine cannot repeat a run alone.
    repeats = 0

    def __init__(self, node: Node, target: Target, time_limit_s: float, deadline: Deadline) -> None:
        super().__init__(target, time_limit_s, deadline)
        self.node = node

    def _exchange(self, name: str, text: str, has_failed: bool = False) -> list[str]:
        arguments = self.node, name, text, has_failed, self.time_limit_s * CHECK_TIME_FACTOR
        texts: list[str] | str = self._server.call("autofit.process.nodes:exchange", *arguments)
        if isinstance(texts, str):
            raise AutofitError(f"the other machines did not answer at {self.node.address}: {texts}")
        return texts

    def _start(self, request: Request, folder: Path, predicted: Figures | None) -> tuple[Watch, list[int]]:
        budget, mode, pids = self.budget, request.mode, []
        self._exchange(f"before-{mode}", "")  # One machine may still be fetching the weights.
        if mode != "reload":
            ranks = range(self.node.index * budget.gpus, (self.node.index + 1) * budget.gpus)
            watch = Watch(self._server, folder, budget, self.time_limit_s * CHECK_TIME_FACTOR, ranks)
            # accelerate insists on an address for several machines, though the group is made before it looks.
            own = {MEETING_VARIABLE: self.node.meeting(mode), "MASTER_ADDR": self.node.address}
            pids = [
                self._fork(folder, rank_environment(rank, budget.gpus, budget.nodes, folder) | own)
                for rank in ranks
            ]
        elif self.node.index == 0:
            watch, pids = super()._start(request, folder, predicted)
        else:
            watch = Watch(self._server, folder, budget, 0, ())
        return _Agreeing(watch, lambda ending: self._agree(mode, ending)), pids

    def _agree(self, mode: Mode, ending: Ending) -> Ending:
        """A machine that runs out of memory makes the others crash, so its word goes first."""
        if ending.outcome != "fits":
            ending = Ending(ending.outcome, f"on machine {self.node.index}, {ending.reason}")
        texts = self._exchange(mode, json.dumps(asdict(ending)), ending.outcome != "fits")
        return min((Ending(**json.loads(text)) for text in texts), key=lambda end: _lateness(end.outcome))

    def _judged(
        self, blank: Candidate, records: dict[Mode, Record], setup: Setup, predicted: Figures | None
    ) -> Candidate:
        own = super()._judged(blank, records, setup, predicted)
        machines = [
            Candidate.model_validate_json(text) for text in self._exchange("figures", own.model_dump_json())
        ]
        worst = min(machines, key=lambda machine: _lateness(machine.outcome))
        fullest = max(machines, key=lambda machine: machine.allocated_bytes or 0)
        return machines[0].replace(
            **vars(Usage.highest(machines)),
            outcome=worst.outcome,
            reason=worst.reason,
            log=own.log,
            fullest_rank=fullest.fullest_rank,
            reserved_bytes=highest([machine.reserved_bytes for machine in machines]),
            phases={
                name: Usage.highest([machine.phases.get(name, usage) for machine in machines])
                for name, usage in machines[0].phases.items()
            },
        )


def _lateness(outcome: str) -> int:
    return {"crashed": 1, "fits": 2}.get(outcome, 0)


class _Agreeing(Watch):
    """A watch whose run ends as the worst of all machines' does."""

    def __init__(self, watch: Watch, agree: Callable[[Ending], Ending]) -> None:
        vars(self).update(vars(watch))
        self._agree = agree

    def follow(self, pids: Sequence[int], should_prune: Callable[[list[float]], bool]) -> Record:
        record = super().follow(pids, should_prune) if pids else self.record
        record.ending = self._agree(record.ending)
        return record
