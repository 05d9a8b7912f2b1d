"""How a program's processes start: autofit's own Trainer in a fork, and a user's command in its sandbox."""

import os
import shutil
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from autofit.cache_folder import cache_folder
from autofit.devices.base import CPU_ENV, DEVICES
from autofit.devices.deepspeed_support import needed_ops
from autofit.devices.libraries import DEEPSPEED
from autofit.devices.virtual import card
from autofit.errors import AutofitError, BadInput, Unsupported
from autofit.export.command import write_copies
from autofit.hardware.cards import Measured
from autofit.hardware.nccl import nccl_bytes
from autofit.hardware.nvml import visible
from autofit.hardware.resolve import Target
from autofit.hooks import lookout, startup, variables
from autofit.inject.arguments import variables_before
from autofit.inject.intercept import Changes
from autofit.inject.plan import Mode, Plan
from autofit.inject.sandbox.reads import INPUTS_FILE
from autofit.inject.sandbox.shells import why_unsafe
from autofit.process import launch
from autofit.process.deadline import Deadline
from autofit.process.fork_server import ForkServer
from autofit.process.payload import pack
from autofit.process.pool import Failure
from autofit.registry import probing, sources_of
from autofit.result import Candidate
from autofit.secrets import without_secrets
from autofit.setup import LOADING_ENV, Workload
from autofit.source import fetch_weights
from autofit.trial.failures import Ending
from autofit.trial.inputs import Inputs, is_python
from autofit.trial.run import Trial
from autofit.trial.sandbox import Sandbox, refuse_to_escape
from autofit.trial.watch import HOOKED_FILE, Record, Watch

# bitsandbytes is not among them: its import initialises CUDA, which does not survive a fork.
_OWN_MODULES = ("builtin.trainer", "builtin.task", "builtin.worst_case", "trial.child")
_PRELOAD = ["torch", DEEPSPEED, "peft", *(f"autofit.{name}" for name in _OWN_MODULES)]


class Launcher(ABC):
    server: ForkServer
    # How often a start is repeated after another process has made it fail.
    repeats = 1

    @abstractmethod
    def follow(self, trial: Trial, plan: Plan, time_limit_s: float) -> Record:
        """Start the processes, and return when nothing of them is left."""

    def ranks(self, trial: Trial, mode: Mode) -> tuple[int, ...]:
        """Those that run. One virtual rank stands for all, except where they hold different tensors."""
        budget = trial.target.budget
        if not trial.target.virtual:
            return (0,) if mode == "reload" else tuple(range(budget.gpus))
        if trial.setup.zero.get("stage", trial.known.zero_stage) not in (1, 2):
            return (0,)
        # A command's own launcher starts only the ranks of one machine.
        last = (budget.gpus if trial.is_command else budget.world_size) - 1
        return tuple(sorted({0, trial.predicted.fullest_rank if trial.predicted else 0, last}))

    def over_all_machines(self, candidate: Candidate) -> Candidate:
        return candidate

    def why_unusable(self) -> str | None:
        """A command has libraries of its own, and only its run shows whether they work."""
        return None

    def broken_modules(self, modules: Sequence[str]) -> dict[str, str]:
        return {}

    def with_weights(self, workload: Workload, random_weights: bool, say: Callable[[str], None]) -> Workload:
        return workload


class ForkLauncher(Launcher):
    # These start a new interpreter, as train.py does. The others are forked, to save the imports.
    fresh_modes: tuple[Mode, ...] = ("train",)

    def __init__(self, target: Target, deadline: Deadline) -> None:
        self.target, env = target, visible(target.gpus)
        if target.virtual:
            if reason := card.why_unavailable():
                raise AutofitError(f"{reason}; leave out --device virtual to predict without it")
            env = card.startup_environment() | card.card_environment(target.budget) | {"OMP_NUM_THREADS": "1"}
        elif not target.budget.on_gpu:
            env |= {"DS_ACCELERATOR": "cpu", **CPU_ENV}
        env |= LOADING_ENV | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        self.server, self._deadline = ForkServer(env, _PRELOAD, deadline), deadline
        self._build_errors: dict[tuple[str, ...], str | None] = {(): None}

    def why_unusable(self) -> str | None:
        """On a virtual card no kernel runs, so torch needs none."""
        is_real_card = self.target.budget.on_gpu and not self.target.virtual
        return self._reason_from("autofit.devices.cuda:why_unusable") if is_real_card else None

    def broken_modules(self, modules: Sequence[str]) -> dict[str, str]:
        """A library can import for a dry run, with the GPU hidden, and fail with it in sight."""
        answer = self._call("autofit.devices.libraries:broken", list(modules), self.target.budget.device)
        return {} if isinstance(answer, Failure) else dict(answer)

    def measure(self) -> Measured:
        answer = self._call("autofit.devices.rates:measure")
        return answer if isinstance(answer, Measured) else Measured()

    def with_weights(self, workload: Workload, random_weights: bool, say: Callable[[str], None]) -> Workload:
        """The workload as trials load it. Its weights are downloaded now, outside any trial's time limit."""
        if self.target.virtual:
            return workload
        if random_weights:
            return workload.replace(has_weights=False)
        if workload.has_weights and workload.builder is None:
            say("Fetching the weights")
            self._deadline.wait_for(lambda: fetch_weights(workload.model, workload.revision))
        return workload

    def follow(self, trial: Trial, plan: Plan, time_limit_s: float) -> Record:
        watch = Watch(self.server, trial, plan, time_limit_s)
        ops = () if trial.target.virtual else tuple(needed_ops(trial.setup))
        if ops not in self._build_errors:
            build = "autofit.devices.deepspeed_support:compile_ops"
            self._build_errors[ops] = self._reason_from(build, trial.setup)
        if reason := self._build_errors[ops]:
            return replace(watch.record, ending=Ending("unsupported", reason))
        (plan.folder / "trial").write_bytes(pack((trial, DEVICES[plan.device])))
        # Its encoded samples go beside its checkpoints, so that it needs room on one disk only.
        env = plan.write() | {"AUTOFIT_CACHE": str(plan.folder / "cache")}
        return watch.follow(self._start(trial, plan, env))

    def _start(self, trial: Trial, plan: Plan, env: dict[str, str]) -> list[int]:
        budget, command = trial.target.budget, [sys.executable, "-P"]
        if trial.target.virtual:
            return [self._fork(plan, env | _virtual_rank(trial, plan, rank)) for rank in plan.ranks]
        if len(plan.ranks) > 1:
            command, meeting = launch.launcher(budget.gpus, plan.folder)
            threads = max(budget.cores // budget.gpus, 1)
            env |= meeting | {"PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": str(threads)}
        elif plan.mode not in self.fresh_modes:
            return [self._fork(plan, env)]
        command += ["-m", "autofit.trial.child"]
        return [self.server.call("autofit.process.children:execute", command, env, str(plan.log))]

    def _fork(self, plan: Plan, env: dict[str, str]) -> int:
        arguments = "autofit.trial.child:main", "", env, str(plan.log)
        return int(self.server.call("autofit.process.children:fork", *arguments))

    def _call(self, function: str, *args: Any) -> Any:
        """In a child of its own."""
        return self.server.call("autofit.process.pool:run_once", pack((function, args)))

    def _reason_from(self, function: str, *args: Any) -> str | None:
        answer = self._call(function, *args)
        return answer.reason if isinstance(answer, Failure) else None if answer is None else str(answer)


def _virtual_rank(trial: Trial, plan: Plan, rank: int) -> dict[str, str]:
    budget = trial.target.budget
    env = card.card_environment(budget, plan.output, _nccl_bytes(trial), plan.ranks, rank // budget.gpus)
    if budget.world_size > 1:
        env |= launch.rank_environment(rank, budget.gpus, budget.nodes, plan.folder)
    return env


def _nccl_bytes(trial: Trial) -> int:
    budget = trial.target.budget
    assert budget.card is not None
    return nccl_bytes(budget.card, budget.gpus, budget.nodes, trial.expected_setup)


class CommandLauncher(Launcher):
    def __init__(self, workload: Workload, deadline: Deadline) -> None:
        """Only this workload needs the command's secrets. A Trial's may be the stored one."""
        at = variables_before(workload.command)
        paths = [word[len("PATH=") :] for word in workload.command[:at] if word.startswith("PATH=")]
        if workload.command and shutil.which(workload.command[at], path=paths[-1] if paths else None) is None:
            program = without_secrets(workload.command)[at]
            raise BadInput(f"{program} is not a program here; write it like -- python train.py")
        self._workload, self.server = workload, ForkServer({}, [], deadline)

    def follow(self, trial: Trial, plan: Plan, time_limit_s: float) -> Record:
        start_ns, (command, env) = time.time_ns(), self._command(plan)
        refuse_to_escape(program := command[variables_before(command)])
        changes = Changes.of(trial.setup, trial.known.setup)
        command, changes = changes.for_command(command, write_copies(trial.setup, command, plan.folder))
        with closing(Sandbox(trial.target, self.server.folder, plan.folder, is_python(program))) as sandbox:
            if not sandbox.is_confined and (reason := why_unsafe(command)):
                raise Unsupported(f"the command was not run: {reason}")
            plan = replace(
                plan,
                redirects=sandbox.redirects,
                downloads=sandbox.downloads,
                is_confined=sandbox.is_confined,
                changes=changes,
                probes={} if trial.known.trainer else sources_of(probing()),
            )
            if trial.target.virtual:  # The card grows, so that one run tells how much the command needs.
                plan = replace(plan, limit_bytes=None, context_bytes=None)
            watch = Watch(self.server, trial, plan, time_limit_s, self._workload.command)
            env |= self._environment(trial, plan, sandbox)
            record = watch.follow([self._start(sandbox, command, env, str(plan.log))])
        words = self._workload.command[variables_before(self._workload.command) :] or [sys.executable]
        return replace(record, inputs=Inputs.of(plan.folder / INPUTS_FILE, words, sandbox.scratch, start_ns))

    def _start(self, sandbox: Sandbox, command: list[str], env: dict[str, str | None], log: str) -> int:
        return int(self.server.call("autofit.trial.sandbox:Sandbox.execute", sandbox, command, env, log))

    def _command(self, plan: Plan) -> tuple[list[str], dict[str, str | None]]:
        """With the variables that the helper process has otherwise than the user's shell, and so `autofit run`."""
        env = {"TOKENIZERS_PARALLELISM": os.environ.get("TOKENIZERS_PARALLELISM")}
        if self._workload.builder is None:
            env |= {name: value for name, value in os.environ.items() if name.startswith("ACCELERATE_")}
            return list(self._workload.command), env
        (plan.folder / "function").write_bytes(pack(self._workload.builder.build))
        start = [sys.executable]
        if plan.split.world_size > 1:  # accelerate insists on an address, though the ranks meet on a file.
            start = launch.launcher(plan.split.per_node, plan.folder)[0]
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        return [*start, "-m", "autofit.inject.function"], env

    def _environment(self, trial: Trial, plan: Plan, sandbox: Sandbox) -> dict[str, str]:
        target, budget = trial.target, trial.target.budget
        env = plan.write() | visible(target.gpus)
        if target.virtual:
            if sys.platform != "linux":
                raise AutofitError(f"the virtual GPU needs Linux; run this on a machine with a {budget.gpu}")
            assert budget.card is not None
            room_bytes = (budget.vram_limit_bytes or budget.card.memory_bytes) - _nccl_bytes(trial)
            env |= card.startup_environment()
            env |= card.card_environment(budget, plan.output, 0, plan.ranks, grows_from_bytes=room_bytes)
            # torch would warn each time that the card grows.
            env |= {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        env |= lookout.environment(plan.folder / HOOKED_FILE, cache_folder("hooks"), os.environ | env)
        env |= startup.environment("autofit.inject.install:install", base=os.environ | env)
        held = {**sandbox.variables, **trial.setup.env, **{name: env[name] for name in visible(())}}
        return env | variables.environment(held, os.environ | env)
