"""The caller's side of a trial of a user's command: start it where it can do no harm, and watch it."""

import json
import os
import pickle
import re
import shutil
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from autofit.cache import cache_folder
from autofit.devices.virtual import card
from autofit.errors import AutofitError, BadInput, Unsupported
from autofit.hardware.nccl import nccl_bytes
from autofit.hardware.nvml import read_use
from autofit.hardware.resolve import Target
from autofit.hooks import lookout, startup, variables
from autofit.inject.intercept import Changes
from autofit.inject.plan import PLAN_FILE, VARIABLE, Plan
from autofit.inject.sandbox.shells import why_unsafe
from autofit.process import tree
from autofit.process.deadline import Deadline
from autofit.process.fork_server import ForkServer
from autofit.process.launch import launcher
from autofit.process.payload import pack
from autofit.programs.command import stored
from autofit.registry import probing, sources_of
from autofit.secrets import hide_secrets, without_secrets
from autofit.setup import Setup, Workload, merged
from autofit.trace.base import Trace, Work
from autofit.trial.contention import Contention
from autofit.trial.protocol import LOG_FILE
from autofit.trial.runner import keep_log
from autofit.trial.sandbox import Sandbox
from autofit.trial.seen import Seen
from autofit.trial.watch import Record, Watch

# A command hangs if for this long it prints and writes nothing, and uses less than this share of one core.
IDLE_S, IDLE_SHARE = 120.0, 0.01
LOG_LINES = 12
_HOOKED_FILE = "hooked"
# A launcher's own traceback only says that its child has failed.
_ERROR_LINE = re.compile(
    r"^(\[rank\d+\]: )?(?!\S*(CalledProcess|ChildFailed))[\w.]*(Error|Exception)\b.*", re.MULTILINE
)


@dataclass(frozen=True)
class Run:
    """All that one trial of a command left."""

    target: Target
    record: Record
    seen: Seen
    trace: Trace | None
    generation: Counter[Work]
    # The last lines of its log, and where all of it is kept if it failed.
    log_end: str
    log: str | None
    # Whether any Python of it loaded the hooks.
    had_hooks: bool = True


class _Watch(Watch):
    # A command runs for long, and reports its own high-water marks.
    poll_s = 0.1
    _active = (0.0, 0.0, -1)

    @cached_property
    def _lookout(self) -> lookout.Lookout:
        return lookout.Lookout(self.folder / _HOOKED_FILE)

    def members(self, pids: Sequence[int]) -> list[psutil.Process]:
        """Also those that the command has disowned, which the server has adopted."""
        return tree.below(self.server.pid)

    def why_stuck(self, family: list[psutil.Process], elapsed_s: float) -> str | None:
        if reason := self._lookout.why_unhooked(family):
            raise AutofitError(f"the command was stopped, since it would train unwatched: {reason}")
        busy_s, written_bytes = 0.0, (self.folder / LOG_FILE).stat().st_size
        for process in family:
            with suppress(psutil.Error):
                busy_s += sum(process.cpu_times()[:2])
                if hasattr(process, "io_counters"):  # A slow download shows only in what it writes.
                    written_bytes += process.io_counters().write_bytes
        since, was_busy_s, had_bytes = self._active
        if written_bytes != had_bytes or abs(busy_s - was_busy_s) > IDLE_S * IDLE_SHARE:
            self._active = time.monotonic(), busy_s, written_bytes
        elif time.monotonic() - since > IDLE_S:
            return f"it hangs: for {IDLE_S:g} s it has printed and computed nothing"
        return super().why_stuck(family, elapsed_s)


class CommandRunner:
    """Trials of one command, one at a time."""

    def __init__(self, workload: Workload, time_limit_s: float, deadline: Deadline) -> None:
        if workload.command and shutil.which(workload.command[0]) is None:
            program = without_secrets(workload.command)[0]
            raise BadInput(f"{program} is not a program here; write it like -- python train.py")
        # Results are made from `workload`, so only `_words` has the command's secrets.
        self.workload, self._words, self.time_limit_s = stored(workload), workload.command, time_limit_s
        self._server, self._count = ForkServer({}, [], deadline), 0
        self._contention = Contention(self._server.pid)

    def close(self) -> None:
        self._server.close()

    def run(self, target: Target, changes: Setup, known: Seen | None = None) -> Run:
        """`known` is what an earlier trial saw."""
        return self._contention.undisturbed(
            target, lambda: self._run(target, changes, known or Seen()), lambda run: [run.record]
        )

    def _run(self, target: Target, changes: Setup, known: Seen) -> Run:
        self._count += 1
        (folder := self._server.folder / str(self._count)).mkdir()
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.callback((sandbox := Sandbox(target, self._server.folder, folder)).close)
            stack.callback(tree.kill_below, self._server.pid)
            return _collected(
                target, self._watch(target, changes, known, folder, sandbox), folder, self._words
            )

    def _watch(self, target: Target, changes: Setup, known: Seen, folder: Path, sandbox: Sandbox) -> Record:
        budget = target.budget
        ranks = list(range(budget.gpus))
        if target.virtual:  # Only under ZeRO-1 and 2 do the ranks hold different tensors.
            differ = changes.zero.get("stage", known.zero_stage) in (1, 2)
            ranks = sorted({0, (budget.gpus - 1) * differ})
        expected = known.setup.replace(deepspeed=changes.deepspeed or known.setup.deepspeed)
        env = self._environment(target, changes, expected, folder, ranks)
        command = self._command(folder, budget.gpus, budget.nodes)
        if not sandbox.is_confined and (reason := why_unsafe(command)):
            raise Unsupported(f"the command was not run: {reason}")
        held = {**sandbox.variables, **changes.env, variables.VISIBLE: env[variables.VISIBLE]}
        env |= variables.environment(held, {**os.environ, **env})
        free_now = [use.free_bytes for use in read_use([gpu.uuid for gpu in target.gpus])]
        free_bytes = free_now or [gpu.free_bytes for gpu in target.gpus]
        plan = Plan(
            folder=str(folder),
            device="virtual" if target.virtual else budget.device,
            gpus=budget.gpus,
            nodes=budget.nodes,
            ranks=ranks,
            limit_bytes=budget.vram_limit_bytes,
            context_bytes=budget.context_bytes(expected) or 0,
            used_bytes=[gpu.total_bytes - free for gpu, free in zip(target.gpus, free_bytes, strict=True)],
            redirects=sandbox.redirects,
            downloads=sandbox.downloads,
            is_confined=sandbox.is_confined,
            changes=Changes.of(changes, known.setup).to_json(),
            probes={} if known.trainer else sources_of(probing()),
        )
        watched = budget.replace(ram_bytes=None) if target.virtual else budget
        watch = _Watch(self._server, folder, watched, self.time_limit_s, ranks)
        (folder / PLAN_FILE).write_text(json.dumps(asdict(plan)), "utf-8")
        start = sandbox, command, env, str(folder / LOG_FILE)
        return watch.follow(
            [self._server.call("autofit.trial.sandbox:Sandbox.execute", *start)], lambda _: False
        )

    def _command(self, folder: Path, gpus: int, nodes: int) -> list[str]:
        if self.workload.builder is None:
            return list(self._words)
        (folder / "function").write_bytes(pack(self.workload.builder.build))
        start = [*launcher(gpus, folder)[0], f"--nnodes={nodes}"] if gpus * nodes > 1 else [sys.executable]
        return [*start, "-m", "autofit.inject.function", str(folder / "function")]

    def _environment(
        self, target: Target, changes: Setup, expected: Setup, folder: Path, ranks: Sequence[int]
    ) -> dict[str, str]:
        budget = target.budget
        # The fork server drops these, which a Trainer in the caller's process may have left behind.
        env = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("ACCELERATE_") and self.workload.command
        }
        env |= {
            **changes.env,
            VARIABLE: str(folder),
            variables.VISIBLE: ",".join(gpu.uuid for gpu in target.gpus),
        }
        if target.virtual:
            if sys.platform != "linux":
                raise AutofitError(
                    f"{budget.gpu} is not here, and the virtual GPU needs Linux; run this on the card"
                )
            assert budget.card is not None
            limit_bytes = budget.vram_limit_bytes or budget.card.memory_bytes
            limit_bytes -= nccl_bytes(budget.card, budget.gpus, budget.nodes, expected)
            env |= card.startup_environment() | card.card_environment(
                budget, folder, 0, ranks, grows_from_bytes=limit_bytes
            )
            # torch would warn each time that the card grows.
            env |= {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        env |= lookout.environment(folder / _HOOKED_FILE, cache_folder("hooks"), {**os.environ, **env})
        return env | startup.environment("autofit.inject.install:install", base={**os.environ, **env})


def _collected(target: Target, record: Record, folder: Path, command: Sequence[str]) -> Run:
    facts: dict[str, Any] = {}
    for rank in sorted(record.events, reverse=True):
        for event in record.events[rank]:
            facts = merged(facts, event.facts)
    if (attention := facts.pop("attention", None)) and "setup" in facts:  # A stand-in ran in its place.
        facts = merged(facts, {"setup": {"model": {"attn_implementation": attention}}})
    fullest = max(
        record.events,
        key=lambda rank: max((event.allocated_bytes or 0 for event in record.events[rank]), default=0),
        default=0,
    )

    def loaded(name: str) -> Any:
        path = folder / f"{name}-{fullest}"
        return pickle.loads(path.read_bytes()) if path.exists() else None

    if facts.get("asks"):
        facts["asks"] = hide_secrets(facts["asks"], command)
    text = hide_secrets((folder / LOG_FILE).read_bytes().decode(errors="replace"), command)
    (folder / LOG_FILE).write_bytes(text.encode())
    log = keep_log(folder / LOG_FILE) if record.ending.outcome in ("crashed", "timeout") and text else None
    generation, had_hooks = loaded("generation") or Counter(), (folder / _HOOKED_FILE).exists()
    return Run(target, record, Seen(**facts), loaded("trace"), generation, end_of(text), log, had_hooks)


def end_of(log: str) -> str:
    """The last lines up to the command's own error, with each progress bar at its last state."""
    log = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", log)
    if errors := list(_ERROR_LINE.finditer(log)):
        log = re.split(r"Traceback \(most|\n[WE]\d{4} ", log[errors[-1].end() :])[0].join(
            [log[: errors[-1].end()], ""]
        )
    lines = [line.rstrip().rpartition("\r")[2] for line in log.split("\n")]
    return "\n".join(line[:300] for line in [line for line in lines if line.strip(" ^~")][-LOG_LINES:])
