"""Turn what was seen of a trial into a Candidate."""

import statistics
from itertools import takewhile

import numpy as np

from autofit.devices.base import CUDA_HOST_BYTES
from autofit.devices.meter import Peak
from autofit.inject.events import Timed
from autofit.inject.plan import TRACED
from autofit.ranks import Ranks
from autofit.result import Candidate, Figures, Usage, highest
from autofit.trace.epoch import Epoch, MicroSteps, through
from autofit.trace.scaling import Step, work_seconds
from autofit.trace.timing import RETRY_S, Hardware
from autofit.trial.confirmation import refutation
from autofit.trial.outlook import with_growth, with_outlook
from autofit.trial.run import Trial
from autofit.trial.verdict import verdict
from autofit.trial.watch import Record

# What a phase holds beyond the recorded step, where that has another name than the phase.
_OWN_KIND = {"load": "loading", "save": "saving", "training": "workspace", "resume": "workspace"}
_OWN_KIND |= {"later training": "second stage", "after training": "later lines"}


def candidate_of(trial: Trial, records: list[Record]) -> Candidate:
    """The first record is of training. A second is of resuming, and a third, of reloading, has no figures."""
    first, target = records[0], trial.target
    phases = with_growth(_phases(trial, first), first.outlook)
    if len(records) > 1:
        phases["resume"] = Usage.highest(list(_phases(trial, records[1]).values()))
    peaks = [peak for record in records[:2] for peak in record.peaks()]
    # The first step's retries only clear what loading left behind.
    measured = takewhile(lambda peak: peak.phase != TRACED, first.of(Peak, min(first.events)))
    retries = [peak.retries for peak in measured if peak.phase == "training"]
    sizes = {name: usage.vram_bytes or usage.ram_bytes or 0 for name, usage in phases.items()}
    candidate = trial.blank.replace(
        **vars(Usage.highest(list(phases.values()))),
        evidence="predicted" if target.virtual else "measured",
        ran_on="virtual-gpu" if target.virtual else "gpu" if target.budget.on_gpu else "cpu",
        fullest_rank=first.fullest_rank,
        reserved_bytes=highest([peak.reserved_bytes for peak in peaks]),
        context_bytes=highest([peak.context_bytes for peak in peaks]) or _expected_context(trial, first),
        compile_s=first.observations.compile_s,
        allocator_retries=retries[-1] - retries[0] if retries else 0,
        phases=phases,
        peak_phase=max(sizes, key=sizes.__getitem__, default=None),
        log=records[-1].log,
    )
    if first.outlook and candidate.vram_bytes:
        grown_bytes = candidate.vram_bytes - (candidate.context_bytes or 0)
        candidate = candidate.replace(reserved_bytes=max(candidate.reserved_bytes or 0, grown_bytes))
    step = Step(first.trace) if first.trace else None
    candidate = _with_speed(candidate, trial, first, step)
    if trial.predicted is not None:
        candidate = _with_prediction(candidate, trial.predicted)
    elif step is not None:
        candidate = _with_breakdown(candidate, trial, first, step)
    candidate = with_outlook(candidate, first, target.budget)
    outcome, reason = verdict(trial, records, candidate)
    candidate = candidate.replace(outcome=outcome, reason=reason)
    wrong = refutation(candidate, trial.setup, trial.known, first.observations)
    return candidate.replace(outcome="unsupported", reason=wrong.reason) if wrong else candidate


def _expected_context(trial: Trial, record: Record) -> int | None:
    """A virtual card that grows has no context of its own, since NCCL's share depends on what the command does."""
    return trial.target.budget.context_bytes(record.observations.setup) if trial.target.virtual else None


def _phases(trial: Trial, record: Record) -> dict[str, Usage]:
    """VRAM on the fullest card, and RAM over all ranks."""
    phases, expected_bytes = {}, _expected_context(trial, record) or 0
    # In the order of the readings, since the watchdog may have slept through a short phase.
    for phase in dict.fromkeys([*(peak.phase for peak in record.peaks()), *record.ram_bytes]):
        on_card = [peak for peak in record.peaks() if peak.phase == phase and peak.reserved_bytes is not None]
        vram = [(peak.reserved_bytes or 0) + (peak.context_bytes or expected_bytes) for peak in on_card]
        phases[phase] = Usage(
            vram_bytes=highest(vram),
            allocated_bytes=highest([peak.allocated_bytes for peak in on_card]),
            ram_bytes=_ram_bytes(trial, record, phase),
        )
    phases.pop(TRACED, None)
    return phases


def _ram_bytes(trial: Trial, record: Record, phase: str) -> int:
    budget, seen, ram_bytes = trial.target.budget, record.observations, record.ram_bytes.get(phase, 0)
    by_rank = [[peak for peak in record.peaks(rank) if peak.phase == phase] for rank in record.events]
    resident = [max(peak.resident_bytes for peak in peaks) for peaks in by_rank if peaks]
    if not budget.on_gpu:  # The kernel's high-water marks miss nothing between two polls.
        ram_bytes = max(ram_bytes, sum(resident))
    elif trial.target.virtual and resident:
        # Add the ranks that did not run, the driver, and the host tensors that take no RAM here.
        untouched_bytes = max(peak.untouched_bytes for peaks in by_rank for peak in peaks)
        in_training = [peak.untouched_bytes for peak in record.peaks() if peak.phase == "training"]
        copies = 1 if phase == "save" or (phase == "load" and seen.loads_on_one_rank) else budget.gpus
        ram_bytes = (
            max(ram_bytes, *resident)
            + max(budget.gpus - len(record.events), 0) * max(resident)
            + budget.gpus * CUDA_HOST_BYTES
            + copies * untouched_bytes
            + (budget.gpus - copies) * min(max(in_training, default=0), untouched_bytes)
        )
    else:  # At worst, all that is paged is in RAM.
        ram_bytes += sum(max((peak.paged_bytes for peak in peaks), default=0) for peaks in by_rank)
    return ram_bytes + seen.piled_ram_bytes * budget.gpus if phase == "evaluation" else ram_bytes


def _with_speed(candidate: Candidate, trial: Trial, record: Record, step: Step | None) -> Candidate:
    seen, noise, epoch, steps = record.observations, 0.0, trial.epoch, record.of(Timed, min(record.events))
    if timed := [one for one in steps if one.shape is None]:
        seconds, generation_s = statistics.median(one.seconds for one in timed), seen.generation_s
        noise = statistics.median(abs(one.seconds - seconds) for one in timed) / seconds
        speedup = epoch and _measured_speedup(epoch, steps, trial.setup.grad_accum)
    elif trial.target.virtual and step is not None:
        hardware = Hardware.of(trial.target.budget, seen.setup)
        seconds = float(step.seconds(hardware, np.ones(1), np.array([seen.setup.grad_accum]))[0])
        # A card that grows releases its cache at each new peak, so only one retry counts.
        seconds += min(candidate.allocator_retries, 1) * RETRY_S
        generation_s = work_seconds(record.generation, hardware)
        speedup = epoch and step.speedup(hardware, 1, epoch)
    else:
        return candidate
    samples = Ranks(seen.world_size).effective_batch(seen.setup.batch_size, seen.setup.grad_accum)
    speed = samples / (seconds + generation_s * seen.generations_per_step)
    epoch_s = seen.samples / speed if seen.samples and not seen.generations_per_step else None
    return candidate.replace(
        samples_per_s=speed,
        data_samples_per_s=speedup and speed * speedup,
        timing_noise=noise,
        epoch_s=epoch_s,
    )


def _measured_speedup(epoch: Epoch, steps: list[Timed], grad_accum: int) -> float | None:
    """None where the run did not come to the data's usual shapes."""
    shapes = epoch.usual_shapes()
    groups = [[one for one in steps if one.shape == shape] for shape in (None, *shapes)]
    if not all(groups):
        return None
    shares, earlier = [1, *map(epoch.share, shapes)], max(grad_accum - 1, 1)
    earlier_s = [statistics.median(one.seconds - one.last_s for one in group) / earlier for group in groups]
    last_s = [statistics.median(one.last_s for one in group) for group in groups]
    # Only noise can make shorter batches seem slower than the worst.
    return max(epoch.speedup(MicroSteps(through(shares, earlier_s), through(shares, last_s))), 1)


def _with_prediction(candidate: Candidate, predicted: Figures) -> Candidate:
    """The dry run tells what the memory holds. On a virtual card it also tells the RAM and the speed."""
    figures = Figures(**{name: getattr(predicted, name) for name in Figures.model_fields})
    candidate = candidate.replace(
        predicted=figures, breakdown=figures.breakdown, ram_breakdown=figures.ram_breakdown
    )
    if candidate.evidence == "measured":
        return candidate
    phases = {
        name: usage.replace(ram_bytes=figures.phases.get(name, Usage()).ram_bytes)
        for name, usage in candidate.phases.items()
    }
    return candidate.replace(
        phases=phases,
        ram_bytes=figures.ram_bytes,
        samples_per_s=figures.samples_per_s,
        data_samples_per_s=figures.data_samples_per_s,
    )


def _with_breakdown(candidate: Candidate, trial: Trial, record: Record, step: Step) -> Candidate:
    """The traced step tells the kinds, and the other steps the total."""
    budget, seen = trial.target.budget, record.observations
    breakdown, moment = step.peak({}, seen.setup.grad_accum > 1)
    if budget.on_gpu:
        in_ram = {"tensors": max(peak.untouched_bytes for peak in record.peaks())}
        phase = max(candidate.phases, key=lambda name: candidate.phases[name].allocated_bytes or 0)
        if phase not in ("training", "resume"):
            breakdown, moment = step.resting({}), phase
        if phase == "load":
            breakdown = dict.fromkeys(breakdown, 0) | {"weights": breakdown["weights"]}
        elif seen.vllm_bytes:
            other_bytes = max(breakdown.get("other", 0) - seen.vllm_bytes, 0)
            breakdown |= {"vllm": seen.vllm_bytes, "other": other_bytes}
        grows = record.outlook is not None and record.outlook.unseen_bytes and phase != "load"
        rest = "growth" if grows else _OWN_KIND.get(phase, phase)
        breakdown = _adding_up(breakdown, candidate.allocated_bytes or 0, rest)
        candidate = candidate.replace(peak_phase=moment)
    else:
        in_ram = {kind: size * budget.gpus for kind, size in breakdown.items()}
    in_ram = {kind: size for kind, size in in_ram.items() if size}
    return candidate.replace(
        breakdown=breakdown,
        ram_breakdown=_adding_up(in_ram, candidate.ram_bytes or 0, "libraries and data"),
        allocated_bytes=sum(breakdown.values()),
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
