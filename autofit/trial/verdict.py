"""Say how a trial fared, and why a user's command did not come to train."""

import re

from autofit.errors import AutofitError, BadInput
from autofit.hooks.lookout import ADVICE
from autofit.result import Outcome, Usage, judge
from autofit.trial.run import Trial
from autofit.trial.watch import Record

VIRTUAL_CAUSE = (
    "The virtual GPU may be the cause, since it runs no kernels and its large float tensors read as zeros; "
    "to tell, run this on a card or with --device cpu"
)


def verdict(trial: Trial, records: list[Record], usage: Usage) -> tuple[Outcome, str | None]:
    """`usage` has the peaks of the run, as far as it came."""
    record, budget = records[-1], trial.target.budget
    outcome, reason = record.ending.outcome, record.ending.reason
    if outcome == "gpu_oom":
        return outcome, f"{reason}, in {record.phase if len(records) == 1 else 'resume'}"
    if outcome == "host_oom" and not trial.target.virtual:
        return outcome, reason
    if (over := judge(usage, budget))[0] != "fits":
        return over
    if trial.setup.stock and any(peak.retries for one in records for peak in one.peaks()):
        return (
            "gpu_oom",
            "the allocator's cache grew to the limit, and with --stock nothing would stop it there",
        )
    if outcome == "host_oom":
        return "crashed", f"this machine had too little RAM for the virtual run: {reason}"
    outlook, seen = records[0].outlook, records[0].observations
    # A script may count on every sample, or on metrics that a trial leaves out. If only a change fails it, that is to blame.
    is_cut_off = outlook is not None and record is records[0] and not trial.known.ran_to_end
    if outcome == "fits" or (is_cut_off and outcome in ("crashed", "timeout")):
        reason = seen.unjudged
        if seen.has_uneven_batches and not (outlook and outlook.ran_to_end and outlook.covers_all):
            reason = "its batches differ in size and come from no DataLoader, so the largest is not known; add --whole"
        if outlook and outlook.is_open_ended:
            reason = "its memory keeps growing, and the length of its run could not be read; add --whole"
        if reason is None and budget.on_gpu and not usage.allocated_bytes:
            reason = "it put nothing on the card, so no VRAM was measured"
        return "unsupported" if reason else "fits", reason
    if (
        outcome in ("crashed", "timeout")
        and trial.is_command
        and record.trace is not None
        and outlook is None
    ):
        reason = f"the script failed after a trial had cut its epoch short ({record.last_line})"
        return "unsupported", f"{reason}. {VIRTUAL_CAUSE}" if trial.target.virtual else reason
    if outcome == "crashed" and trial.is_command:
        return outcome, record.last_line if len(records) == 1 else f"resuming failed: {record.last_line}"
    return outcome, reason


def why_no_training(record: Record, is_virtual: bool = False) -> AutofitError | None:
    """Where memory was not the cause."""
    seen, ending = record.observations, record.ending
    if seen.returned is not None:
        return BadInput(
            f"the function returned a {seen.returned}, not a Trainer; a model of your own needs batch=, "
            "a function of batch size and length that returns its inputs"
        )
    if seen.launches is not None:
        gpus, nodes = seen.launches
        flags = f"--gpus {gpus} --nodes {nodes}" if nodes > 1 else f"--gpus {gpus}"
        return BadInput(f"the command starts {gpus * nodes} ranks, unlike the budget; use {flags}")
    if ending.outcome not in ("crashed", "timeout") or record.trace is not None or record.outlook:
        return None
    kind: type[AutofitError] = BadInput
    if seen.asks is not None:
        text = f"asks for input ({seen.asks.strip()[:200]!r}), and a trial has no keyboard; give the answer as an argument"
    elif not record.had_hooks and "status 0" in str(ending.reason):
        kind, text = AutofitError, f"ended unwatched, since no Python of it loaded autofit's hooks. {ADVICE}"
    elif seen.never_steps or "status 0" in str(ending.reason):
        steps = "only one optimizer step" if seen.steps else "no optimizer step"
        text = f"took {steps}, so its training cannot be sized; it needs at least two steps"
    elif ending.outcome == "timeout":
        kind, text = AutofitError, f"was stopped: {ending.reason}"
    else:
        kind, text = AutofitError, f"failed in {record.phase}: {ending.reason}"
        if is_virtual and (
            record.phase != "load" or seen.script or re.search("CUDA|cu[A-Z]", str(ending.reason))
        ):
            text += f". {VIRTUAL_CAUSE}"
    if (
        "Permission denied" in record.log_end and seen.asks is None
    ):  # A wrapper may have gone on, and ended well.
        kind, text = (
            AutofitError,
            (
                f"failed in {record.phase}, since a write was refused. A trial redirects what Python writes, and here "
                "it cannot do so for a shell or for compiled code; give the Python command itself, without its "
                "redirections, as in -- python train.py"
            ),
        )
    log = f"Its log, {record.log}," if record.log else "Its log"
    ending_text = f"\n{log} ends:\n" + "\n".join(f"  {line}" for line in record.log_end.splitlines())
    return kind(f"the command {text}." + (ending_text if record.log_end else " It printed nothing."))
