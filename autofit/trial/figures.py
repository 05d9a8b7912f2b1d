"""Turn what was seen of a trial into a Candidate."""

import statistics

from autofit.hardware.budget import Budget
from autofit.result import Candidate, Figures, Usage, highest, judge
from autofit.setup import Setup
from autofit.trial.protocol import Mode
from autofit.trial.watch import Record


def with_prediction(measured: Candidate, predicted: Figures | None) -> Candidate:
    """No run can tell what its memory holds, so the breakdown is always the dry run's."""
    if predicted is None:
        return measured
    figures = Figures(**{name: getattr(predicted, name) for name in Figures.model_fields})
    return measured.replace(
        predicted=figures, breakdown=figures.breakdown, ram_breakdown=figures.ram_breakdown
    )


def measured(blank: Candidate, records: dict[Mode, Record], setup: Setup, budget: Budget) -> Candidate:
    ending = list(records.values())[-1].ending
    trained = {mode: record for mode, record in records.items() if mode != "reload"}
    phases: dict[str, Usage] = {}
    for mode, record in trained.items():
        # In the order of the readings, since the watchdog may have slept through a short phase.
        names = dict.fromkeys([*(peak.phase for peak in record.of_kind("peak")), *record.ram_bytes])
        if mode == "resume":
            phases["resume"] = _usage(record, list(names), budget)
        else:
            phases |= {name: _usage(record, [name], budget) for name in names}
    peaks = [peak for record in trained.values() for peak in record.of_kind("peak")]
    whole = Usage.highest(list(phases.values()))
    outcome, reason = judge(whole, budget) if ending.outcome == "fits" else (ending.outcome, ending.reason)
    first = next(iter(trained.values()))
    seconds, speed, noise = first.step_seconds, None, 0.0
    if seconds:
        middle = statistics.median(seconds)
        speed = setup.batch_size * setup.grad_accum * budget.world_size / middle
        noise = statistics.median(abs(step - middle) for step in seconds) / middle
    # The first step's retries only clear what loading left behind.
    retries = [peak.retries for peak in first.events[0] if peak.kind == "peak" and peak.phase == "training"]
    return blank.replace(
        **vars(whole),
        evidence="measured",
        ran_on="gpu" if budget.on_gpu else "cpu",
        fullest_rank=max(
            first.events,
            key=lambda rank: highest([event.allocated_bytes for event in first.events[rank]]) or 0,
        ),
        outcome=outcome,
        reason=reason,
        reserved_bytes=highest([peak.reserved_bytes for peak in peaks]),
        context_bytes=highest([peak.context_bytes for peak in peaks]),
        samples_per_s=speed,
        timing_noise=noise,
        compile_s=max((event.seconds for event in first.of_kind("compiled")), default=None),
        pruned=first.pruned,
        allocator_retries=retries[-1] - retries[0] if retries else 0,
        phases=phases,
        peak_phase=max(phases, key=lambda name: phases[name].vram_bytes or phases[name].ram_bytes or 0),
    )


def _usage(record: Record, phases: list[str], budget: Budget) -> Usage:
    """VRAM on the fullest card, and RAM over all ranks."""
    by_rank = [
        [event for event in events if event.kind == "peak" and event.phase in phases]
        for events in record.events.values()
    ]
    peaks = [peak for events in by_rank for peak in events]
    ram_bytes = max(record.ram_bytes.get(phase, 0) for phase in phases)
    if not budget.on_gpu:  # The kernel's high-water marks miss nothing between two polls.
        ram_bytes = max(
            ram_bytes, sum(max((peak.resident_bytes for peak in events), default=0) for events in by_rank)
        )
    vram = [
        peak.reserved_bytes + (peak.context_bytes or 0) for peak in peaks if peak.reserved_bytes is not None
    ]
    allocated = highest([peak.allocated_bytes for peak in peaks])
    return Usage(vram_bytes=max(vram, default=None), allocated_bytes=allocated, ram_bytes=ram_bytes)
