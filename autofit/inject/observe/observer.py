"""Reads a command's peaks and times its steps, phase by phase, and has one step recorded."""

from __future__ import annotations

import ctypes
import os
import pickle
import re
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from autofit.inject.apply import cap
from autofit.inject.observe.recorder import Recorder
from autofit.inject.plan import TRACED, Plan
from autofit.trace.base import TRAINING_PHASES


class Observer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.phase = plan, "load"
        self.on_card = plan.device != "cpu"
        # The steps that come before the traced one. The first warms up, and a virtual card times none.
        self.plain_steps = 2 if plan.device == "virtual" else 3
        self.applied = 0
        self.model: Any = None
        self.recorder: Recorder | None = None
        self.has_trace = False
        # Time inside a step that is counted apart.
        self.paused_s = 0.0
        self._mode = ExitStack()
        self._starts: list[float] = []
        self._micro_steps = 0

    def clock(self) -> float:
        if self.plan.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - self.paused_s

    def mark(self, phase: str, step: int = 0, micro_step: int = 0) -> None:
        if phase == "forward":
            self._starts = [*self._starts[:micro_step], self.clock()]
        if self.recorder is None:
            self.enter("training" if phase in TRAINING_PHASES else phase)
        elif phase in TRAINING_PHASES:
            self._trace(self.recorder, phase, micro_step)

    def enter(self, phase: str) -> None:
        if phase != self.phase:
            self.read()
            self.phase = phase
            self.plan.emit("phase", phase=phase)

    def stepped(self, grad_accum: int | None = None, is_applied: bool = True) -> None:
        """Called after the optimizer's step. `grad_accum` is the command's own, where the trial takes fewer."""
        end, self._micro_steps = self.clock(), len(self._starts)
        if self.recorder is not None:
            return self._write_trace(self.recorder)
        self.read()
        self.applied += is_applied
        self.plan.tell(steps=self.applied)
        if is_applied and self.applied > 1 and self._starts and self.plan.device != "virtual":
            # The last micro-step includes the optimizer's step. The others stand for any number of them.
            micro_s = (self._starts[-1] - self._starts[0]) / max(self._micro_steps - 1, 1)
            others = (grad_accum or self._micro_steps) - 1
            self.plan.emit("step", seconds=end - self._starts[-1] + others * micro_s)
        return None

    def trace_next_step(self) -> None:
        self.enter(TRACED)
        if self.plan.device == "cuda":
            cap(None, 0)
        self.recorder = self.new_recorder()
        self.recorder.start()

    def new_recorder(self) -> Recorder:
        modules = self.model.modules() if self.model is not None else ()
        heads = (
            module.get_output_embeddings() for module in modules if hasattr(module, "get_output_embeddings")
        )
        return Recorder("cuda" if self.on_card else "cpu", getattr(next(heads, None), "out_features", None))

    def _trace(self, recorder: Recorder, phase: str, micro_step: int) -> None:
        """Only the first and the last micro-step are recorded."""
        is_recorded = micro_step == 0 or micro_step >= self._micro_steps - 1
        if phase == "forward":
            self._mode.close()
            if is_recorded:
                self._mode.enter_context(recorder)
        if is_recorded:
            recorder.begin(phase, min(micro_step, 1))

    def _write_trace(self, recorder: Recorder) -> None:
        self._mode.close()
        Path(self.plan.folder, f"trace-{self.plan.rank}").write_bytes(pickle.dumps(recorder.finish()))
        self.plan.tell(tokens=recorder.tokens)
        self.recorder, self.has_trace = None, True

    def read(self) -> None:
        """Report the peaks since the last reading."""
        fields = {"resident_bytes": _status_bytes("RssAnon" if self.on_card else "VmHWM")}
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        if self.on_card and torch.cuda.is_initialized():
            fields |= self._read_cards()
        if self.plan.device == "virtual":
            host_peak = ctypes.CDLL(None).virtual_host_peak
            host_peak.restype = ctypes.c_size_t
            fields["untouched_bytes"] = host_peak()
        self.plan.emit("peak", phase=self.phase, **fields)

    def _read_cards(self) -> dict[str, int]:
        """One process may spread a model over several cards, and the fullest counts."""
        cards = range(torch.cuda.device_count())
        index = max(cards, key=torch.cuda.max_memory_reserved)
        stats = torch.cuda.memory_stats(index)
        fields = {
            "allocated_bytes": stats.get("allocated_bytes.all.peak", 0),
            "reserved_bytes": stats.get("reserved_bytes.all.peak", 0),
            "retries": stats.get("num_alloc_retries", 0),
        }
        for used in filter(torch.cuda.max_memory_reserved, cards):
            torch.cuda.reset_peak_memory_stats(used)
        if self.plan.device == "cuda":
            free_bytes, total_bytes = torch.cuda.mem_get_info(index)
            others_bytes = self.plan.used_bytes[min(index, len(self.plan.used_bytes) - 1)]
            held_bytes = total_bytes - free_bytes - others_bytes - torch.cuda.memory_reserved(index)
            fields["context_bytes"] = max(held_bytes, 0)
            cap(self.plan.limit_bytes, max(held_bytes, self.plan.context_bytes))
        return fields


def _status_bytes(field: str) -> int:
    with suppress(OSError):
        found = re.search(
            rf"{field}:\s*(\d+)", Path(f"/proc/{os.getpid()}/status").read_text(errors="replace")
        )
        return 1024 * int(found[1]) if found else 0
    return 0
