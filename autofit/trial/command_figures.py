"""Turn a trial of a user's command into a Candidate, or into the error that says why it is none."""

import copy
import statistics

import numpy as np

from autofit.devices.base import CUDA_HOST_BYTES
from autofit.errors import AutofitError, BadInput
from autofit.hooks.lookout import ADVICE
from autofit.inject.plan import TRACED
from autofit.result import Candidate, Outcome, Usage, judge
from autofit.trace.scaling import Step, work_seconds
from autofit.trace.timing import RETRY_S, Hardware
from autofit.trial.command import Run
from autofit.trial.figures import measured
from autofit.trial.watch import Record

# What a phase other than training holds beyond the state.
_OWN_KIND = {"load": "loading", "save": "saving"}


def failure(run: Run) -> AutofitError | None:
    """Where the command did not come to train, and memory was not the cause."""
    seen, ending = run.seen, run.record.ending
    if seen.returned is not None:
        return BadInput(
            f"the function returned a {seen.returned}, not a Trainer; a model of your own needs batch=, "
            "a function of batch size and length that returns its inputs"
        )
    has_trained = run.record.phase == TRACED or run.trace is not None
    if ending.outcome not in ("crashed", "timeout") or has_trained or _was_refused(run):
        return None
    kind: type[AutofitError] = BadInput
    if seen.asks is not None:
        text = f"asks for input ({seen.asks.strip()[:200]!r}), and a trial has no keyboard; give the answer as an argument"
    elif not run.had_hooks and "status 0" in str(ending.reason):
        kind, text = AutofitError, f"ended unwatched, since no Python of it loaded autofit's hooks. {ADVICE}"
    elif seen.never_steps or "status 0" in str(ending.reason):
        steps = "only one optimizer step" if seen.steps else "no optimizer step"
        text = f"took {steps}, so its training cannot be sized; it needs a torch.optim optimizer, and at least two steps"
    elif ending.outcome == "timeout":
        kind, text = AutofitError, f"was stopped: {ending.reason}"
    else:
        kind, text = AutofitError, f"failed in {run.record.phase}: {ending.reason}"
        if "Permission denied" in run.log_end:
            text += (
                ". A trial redirects what Python writes, and refuses the writes of a shell or of compiled code; "
                "give the Python command itself, and have that line write to an open file"
            )
    log = f"Its log, {run.log}," if run.log else "Its log"
    ending_text = f"\n{log} ends:\n" + "\n".join(f"  {line}" for line in run.log_end.splitlines())
    return kind(f"the command {text}." + (ending_text if run.log_end else " It printed nothing."))


def candidate_of(blank: Candidate, run: Run, step: Step | None) -> Candidate:
    budget, seen, virtual = run.target.budget, run.seen, run.target.virtual
    record = _counted(run)
    candidate = measured(blank, {"time": record}, seen.setup, budget.replace(vram_bytes=None, ram_bytes=None))
    if virtual:
        candidate = candidate.replace(evidence="predicted", ran_on="virtual-gpu")
    seconds = _step_seconds(run, step, candidate.allocator_retries)
    speed = seconds and seen.setup.batch_size * seen.setup.grad_accum * seen.world_size / seconds
    candidate = candidate.replace(
        samples_per_s=speed,
        epoch_s=seen.samples / speed if speed and seen.samples and not seen.generations_per_step else None,
        log=run.log,
    )
    if step is not None:
        candidate = _with_breakdown(candidate, run, step)
    outcome, reason = judge(candidate, budget)
    if outcome == "fits":
        outcome, reason = _ending(run)
    if outcome == "fits" and budget.on_gpu and not candidate.allocated_bytes:
        outcome, reason = "unsupported", "it put nothing on the card, so no VRAM was measured"
    return candidate.replace(outcome=outcome, reason=reason)


def _ending(run: Run) -> tuple[Outcome, str | None]:
    """How a run fared whose peaks, as far as it came, are within the budget."""
    ending, phase, last_line = run.record.ending, run.record.phase, run.log_end.rpartition("\n")[2]
    if ending.outcome == "fits" or (phase == TRACED and run.trace is None):  # Only the recording is lost.
        return ("unsupported", run.seen.unjudged) if run.seen.unjudged else ("fits", None)
    if ending.outcome == "gpu_oom":
        return "gpu_oom", f"{ending.reason}, in {phase}"
    if ending.outcome == "host_oom" and run.target.virtual:
        return "crashed", f"this machine had too little RAM for the virtual run: {ending.reason}"
    if ending.outcome == "host_oom":
        return "host_oom", ending.reason
    if run.trace is not None:
        return "unsupported", f"the script failed after a trial had cut its epoch short ({last_line})"
    if _was_refused(run):
        return "unsupported", run.seen.unjudged
    return ending.outcome, ending.reason if ending.outcome == "timeout" else last_line or ending.reason


def _was_refused(run: Run) -> bool:
    """Whether the trial was ended from inside, at something that cannot be judged."""
    return any(event.text for event in run.record.of_kind("error"))


def _counted(run: Run) -> Record:
    """The record without the traced step, and with the memory that a trial counts without taking it."""
    budget, record = run.target.budget, copy.copy(run.record)
    context_bytes = budget.context_bytes(run.seen.setup) if run.target.virtual else None
    record.events = {
        rank: [
            event.replace(context_bytes=event.context_bytes or context_bytes)
            for event in events
            if event.phase != TRACED
        ]
        for rank, events in {0: [], **record.events}.items()
    }
    record.ram_bytes = {phase: size for phase, size in record.ram_bytes.items() if phase != TRACED}
    peaks = record.of_kind("peak")
    for phase in dict.fromkeys(peak.phase for peak in peaks):
        record.ram_bytes.setdefault(phase, 0)
        if run.target.virtual:
            own = [peak for peak in peaks if peak.phase == phase]
            absent = budget.gpus - len(record.events)
            copies = 1 if phase == "save" or (phase == "load" and run.seen.loads_on_one_rank) else budget.gpus
            resident_bytes = max(peak.resident_bytes for peak in own)
            steady_bytes = max(
                (peak.untouched_bytes for peak in peaks if peak.phase == "training"), default=0
            )
            untouched_bytes = max(peak.untouched_bytes for peak in own)
            record.ram_bytes[phase] = (
                max(record.ram_bytes[phase], resident_bytes)
                + absent * resident_bytes
                + budget.gpus * CUDA_HOST_BYTES
                + copies * untouched_bytes
                + (budget.gpus - copies) * min(steady_bytes, untouched_bytes)
            )
    if piled := [event.resident_bytes for event in record.events[0] if event.kind == "pile"]:
        record.ram_bytes["evaluation"] = record.ram_bytes.get("evaluation", 0) + sum(piled) * budget.gpus
    return record


def _step_seconds(run: Run, step: Step | None, retries: int) -> float | None:
    seen, generation_s = run.seen, run.seen.generation_s
    if not run.target.virtual:
        timed = run.record.step_seconds
        return statistics.median(timed) + generation_s * seen.generations_per_step if timed else None
    if step is None:
        return None
    hardware = Hardware.of(run.target.budget, seen.setup)
    seconds = float(step.seconds(hardware, np.ones(1), np.array([seen.setup.grad_accum]))[0])
    # A card that grows releases its cache at each new peak, so only one retry counts.
    return (
        seconds
        + work_seconds(run.generation, hardware) * seen.generations_per_step
        + min(retries, 1) * RETRY_S
    )


def _with_breakdown(candidate: Candidate, run: Run, step: Step) -> Candidate:
    """The traced step tells the kinds, and the other steps the total."""
    budget = run.target.budget
    breakdown, moment = step.peak({}, run.seen.setup.grad_accum > 1)
    if not budget.on_gpu:
        tensors = {kind: size * budget.gpus for kind, size in breakdown.items() if size}
        return candidate.replace(
            breakdown=breakdown,
            ram_breakdown=_adding_up(tensors, candidate.ram_bytes or 0, "libraries and data"),
            allocated_bytes=sum(breakdown.values()),
            state_bytes=step.state_bytes,
        )
    phase = max(candidate.phases, key=lambda name: candidate.phases[name].allocated_bytes or 0)
    if phase != "training":
        breakdown, moment = step.resting({}), phase
        if phase == "load":
            breakdown = dict.fromkeys(breakdown, 0) | {"weights": breakdown["weights"]}
    if run.seen.vllm_bytes and phase != "load":
        breakdown |= {
            "vllm": run.seen.vllm_bytes,
            "other": max(breakdown.get("other", 0) - run.seen.vllm_bytes, 0),
        }
    rest = "workspace" if phase == "training" else _OWN_KIND.get(phase, phase)
    return candidate.replace(
        breakdown=_adding_up(breakdown, candidate.allocated_bytes or 0, rest),
        ram_breakdown=_ram_breakdown(run, candidate),
        peak_phase=moment,
        state_bytes=step.state_bytes,
    )


def _adding_up(parts: dict[str, int], total_bytes: int, rest: str) -> dict[str, int]:
    """What is missing becomes `rest`. What is too much was a copy that only the recording made."""
    missing = total_bytes - sum(parts.values())
    if missing >= 0:
        return {**parts, rest: parts.get(rest, 0) + missing}
    parts = dict(parts)
    for kind in sorted(parts, key=lambda kind: (kind in ("weights", "optimizer"), -parts[kind])):
        taken = min(parts[kind], -missing)
        parts[kind], missing = parts[kind] - taken, missing + taken
    return parts


def _ram_breakdown(run: Run, usage: Usage) -> dict[str, int]:
    untouched_bytes = max(peak.untouched_bytes for peak in run.record.of_kind("peak"))
    return _adding_up(
        {"tensors": untouched_bytes} if untouched_bytes else {}, usage.ram_bytes or 0, "libraries and data"
    )
