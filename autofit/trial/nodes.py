"""The whole-run check on several machines. Each starts and watches its own ranks, and all give one verdict."""

import json
from dataclasses import asdict, replace

from autofit.errors import AutofitError
from autofit.hardware.resolve import Target
from autofit.inject.plan import Mode, Plan
from autofit.process.deadline import Deadline
from autofit.process.launch import rank_environment
from autofit.process.nodes import MEETING_VARIABLE, Node
from autofit.result import Candidate, Usage, highest
from autofit.trial.failures import Ending
from autofit.trial.launchers import ForkLauncher
from autofit.trial.run import Trial
from autofit.trial.watch import Record


class NodeLauncher(ForkLauncher):
    # One machine cannot repeat a start alone.
    repeats = 0

    def __init__(self, node: Node, target: Target, deadline: Deadline) -> None:
        super().__init__(target, deadline)
        self.node = node

    def _exchange(self, name: str, text: str, has_failed: bool = False) -> list[str]:
        arguments = self.node, name, text, has_failed, self._patience_s
        texts: list[str] | str = self.server.call("autofit.process.nodes:exchange", *arguments)
        if isinstance(texts, str):
            raise AutofitError(f"the other machines did not answer at {self.node.address}: {texts}")
        return texts

    def ranks(self, trial: Trial, mode: Mode) -> tuple[int, ...]:
        first, local = self.node.index * trial.target.budget.gpus, super().ranks(trial, mode)
        return () if mode == "reload" and first else tuple(first + rank for rank in local)

    def follow(self, trial: Trial, plan: Plan, time_limit_s: float) -> Record:
        """A machine that runs out of memory makes the others crash, so its word goes first."""
        self._patience_s = time_limit_s
        self._exchange(f"before-{plan.mode}", "")  # One machine may still be fetching the weights.
        record = super().follow(trial, plan, time_limit_s)
        if (ending := record.ending).outcome != "fits":
            ending = Ending(ending.outcome, f"on machine {self.node.index}, {ending.reason}")
        texts = self._exchange(plan.mode, json.dumps(asdict(ending)), ending.outcome != "fits")
        return replace(record, ending=min((Ending(**json.loads(text)) for text in texts), key=_lateness))

    def _start(self, trial: Trial, plan: Plan, env: dict[str, str]) -> list[int]:
        if plan.mode == "reload":
            return [self._fork(plan, env) for _ in plan.ranks]
        # accelerate insists on an address for several machines, though the group is made before it looks.
        env |= {MEETING_VARIABLE: self.node.meeting(plan.mode), "MASTER_ADDR": self.node.address}
        place = plan.split.per_node, plan.split.nodes, plan.folder
        return [self._fork(plan, env | rank_environment(rank, *place)) for rank in plan.ranks]

    def over_all_machines(self, candidate: Candidate) -> Candidate:
        texts = self._exchange("figures", candidate.model_dump_json())
        machines = [Candidate.model_validate_json(text) for text in texts]
        worst = min(machines, key=_lateness)
        return machines[0].replace(
            **vars(Usage.highest(machines)),
            outcome=worst.outcome,
            reason=worst.reason,
            log=candidate.log,
            fullest_rank=max(machines, key=lambda machine: machine.allocated_bytes or 0).fullest_rank,
            reserved_bytes=highest([machine.reserved_bytes for machine in machines]),
            phases={
                name: Usage.highest([machine.phases.get(name, usage) for machine in machines])
                for name, usage in machines[0].phases.items()
            },
        )


def _lateness(ended: Ending | Candidate) -> int:
    return {"crashed": 1, "fits": 2}.get(ended.outcome, 0)
