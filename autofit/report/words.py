"""The wording that the terminal and the page share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autofit.export.folder import ACCELERATE, SCRIPT
from autofit.hardware.budget import Budget
from autofit.inject.arguments import variables_before
from autofit.phrases import KIND_NAMES, shell_word
from autofit.report import changes, script
from autofit.result import FOLDER, Candidate, Document, Figures, SearchResult
from autofit.setup import COMMAND_TASK, OWN_TASK
from autofit.sizes import GIB, MIB, format_size
from autofit.trace.timing import is_fitted

# More than most desktops have.
_MUCH_RAM_BYTES = 32 * GIB
_LONG = 8192


def printable(text: str) -> str:
    """Names and messages come from users and libraries, and must not steer the terminal."""
    # A file's name may hold bytes that are not UTF-8, which Python keeps as surrogates.
    text = re.sub(r"[\ud800-\udfff]", "\ufffd", text)
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)


def size_words(size_bytes: int | None) -> str:
    return "–" if size_bytes is None else format_size(size_bytes)


def speed_words(candidate: Figures) -> str:
    speed = candidate.speed
    return "–" if not speed else f"{speed:.3g}" if speed < 1000 else f"{speed:.0f}"


def epoch_words(candidate: Candidate) -> str:
    """With enough digits to tell two rows apart."""
    seconds = candidate.epoch_s or 0
    value, unit = (
        (seconds, "s")
        if seconds < 120
        else (seconds / 60, "min")
        if seconds < 7200
        else (seconds / 3600, "h")
    )
    return "–" if not seconds else f"{value:.3g} {unit}" if value < 100 else f"{value:.0f} {unit}"


def tokens_words(document: Document, candidate: Candidate) -> str | None:
    """At a long length, a speed in samples says little."""
    is_long = candidate.fits and candidate.tokens_per_s and document.workload.seq_len >= _LONG
    return (
        f"It trains on {candidate.tokens_per_s:,.0f} tokens a second ({candidate.evidence})."
        if is_long
        else None
    )


def batch_words(candidate: Candidate) -> str:
    return f"{candidate.recipe['batch_size']}×{candidate.recipe['grad_accum']}"


def memory_words(candidate: Candidate) -> str:
    sizes = {"VRAM": candidate.vram_bytes, "RAM": candidate.ram_bytes}
    return " and ".join(f"{size_words(size)} {name}" for name, size in sizes.items() if size is not None)


def evidence_words(candidate: Candidate) -> str:
    if candidate.ran_on == "virtual-gpu":
        return "virtual GPU"
    return "verified" if candidate.verified else candidate.evidence


def source_words(candidates: Sequence[Candidate]) -> str:
    if any(candidate.ran_on == "virtual-gpu" for candidate in candidates):
        return "VRAM is from a virtual GPU. RAM and speed are predicted."
    return f"All figures are {'measured' if any(candidate.ran for candidate in candidates) else 'predicted'}."


def outcome_words(candidate: Candidate) -> str:
    return {"gpu_oom": "no: VRAM", "host_oom": "no: RAM", "fits": "yes"}.get(
        candidate.outcome, candidate.outcome
    )


def duration_words(seconds: float) -> str:
    return (
        f"{max(seconds, 1):.0f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


def _count_words(count: int) -> str:
    if count < 100_000:
        return f"{count:,} weights"
    return f"{count / 1e9:.1f}B" if count >= 999_500_000 else f"{count / 1e6:.3g}M"


def sureness(document: Document, unfitted: Sequence[str]) -> str:
    """How far a predicted speed can be trusted. `unfitted` are cards of a generation with no published run."""
    # docs/accuracy.md has the figure, from the fit that leaves each model out.
    text = "Speed is predicted, and was within 22% in nine of ten published runs of language models."
    if document.workload.task == COMMAND_TASK:
        text = "Speed is predicted from the kernels alone, so a slow data loader makes it too high."
    if unfitted:
        text += f" It was never fitted to the generation of the {' or the '.join(unfitted)}, and may be far off there."
    return text


def time_words(document: Document, candidate: Candidate) -> str | None:
    """The whole job's, where that is more than the data's line says."""
    hours, card = document.hours_of(candidate), document.budget.card
    if hours is None or (document.data and document.data.samples == document.samples_in_all):
        return None
    text = f"Training on all {document.samples_in_all:,} samples takes {duration_words(hours * 3600)}"
    if candidate.evidence == "measured" or card is None:
        return f"{text}, at the {candidate.evidence} speed."
    return f"{text}. {sureness(document, [] if is_fitted(card) else [card.name])}"


def job_words(document: Document, *, with_length: bool = True) -> str:
    workload, count = document.workload, document.parameters
    parts = [_count_words(count)] if count else []
    if workload.task == COMMAND_TASK:
        if workload.seq_len:
            parts.append(f"up to {workload.seq_len} tokens")
        return f"{workload.model} ({', '.join(parts)})" if parts else workload.model
    if workload.task != OWN_TASK:
        parts.append(workload.task)
    if with_length and workload.task not in ("image-classification", "speech-seq2seq"):
        parts.append(f"{workload.seq_len} tokens")
    if workload.target_len:
        parts.append(f"targets of {workload.target_len}")
    return f"{workload.model} ({', '.join(parts)})"


def data_words(document: Document, candidate: Candidate | None) -> str | None:
    """For the terminal, which alone shows a sample."""
    text = data_summary(document, candidate)
    if document.data is None or not document.data.example:
        return text
    return f"{text} One sample: {example_words(document.data.example)}"


def data_summary(document: Document, candidate: Candidate | None) -> str | None:
    data = document.data
    if data is None:
        return None
    text = f"Data: {data.samples} samples" + (f" in column {data.column!r}" if data.column else "")
    about = "about " if data.estimated else ""
    if data.percentiles:
        lengths = data.percentiles
        text += f". Tokens: median {lengths[50]}, p90 {lengths[90]}, p99 {lengths[99]}, longest {about}{data.longest}"
    text += f"; the length cuts {f'{about}{data.cut}' if data.cut else 'none'}"
    if data.split:
        texts = "text" if data.split == 1 else "texts"
        text += f"; train.py splits {about}{data.split} long {texts} into several samples"
    if data.skipped:
        text += f"; {data.skipped} {'row is' if data.skipped == 1 else 'rows are'} left out"
    if candidate is not None and candidate.epoch_s:
        text += f". An epoch takes {epoch_words(candidate)} at the {candidate.evidence} speed"
        if candidate.data_samples_per_s:
            text += ". Times and speeds are for these lengths, and memory is for the longest batch"
    return text + "."


def example_words(pieces: Sequence[tuple[str, bool]]) -> str:
    text = "".join(f"«{piece}»" if is_scored else piece for piece, is_scored in pieces)
    return text.replace("\n", "\\n") + (" (the loss counts what is in «»)" if "«" in text else "")


def least_loss(result: SearchResult) -> Candidate | None:
    """The best of the fits that change least of what is learned."""
    return min((fit for fit in result.candidates if fit.fits), key=lambda fit: fit.lossy_cost, default=None)


def ram_words(fits: Mapping[str, Candidate], budget: Budget) -> str | None:
    """Where RAM has no budget, a great need for it is pointed out."""
    needs = [
        f"{name if len(fits) > 1 else 'it'} needs {size_words(fit.ram_bytes)}"
        for name, fit in fits.items()
        if budget.ram_bytes is None and (fit.ram_bytes or 0) > _MUCH_RAM_BYTES
    ]
    return f"No --ram given, so RAM is not judged: {', '.join(needs)} of it." if needs else None


def verdict(result: SearchResult) -> str:
    best = result.best
    stopped = {"interrupted": "Interrupted. ", "timeout": "Out of time. "}.get(result.stopped or "", "")
    if best is None:
        return f"{stopped}No recipe had fitted yet." if stopped else "Nothing fits."
    how = "measured, and its export passed a whole run" if best.verified else f"{best.evidence}, unverified"
    if best.ran_on == "virtual-gpu":
        passed = "its export passed a whole run" if best.whole_run else "it had a trial"
        how = f"{passed} on a virtual GPU; speed and RAM are predicted"
    if best.reach:
        how = (
            f"measured {best.reach}"
            if best.evidence == "measured"
            else f"on a virtual GPU it fits {best.reach}"
        )
        how += "" if best.evidence == "measured" else "; speed and RAM are predicted"
    if best.compile_s:
        how += f"; compiling took {duration_words(best.compile_s)}"
    if (result.row or 1) > 1:
        return f"Row {result.row}: {best.name} ({how})."
    if stopped:
        return f"{stopped}Best so far: {best.name} ({how})."
    if best.unchanged:
        return f"It fits as it is, and nothing faster was found: {best.name} ({how})."
    own = next((one for one in result.candidates if one.unchanged and one.fits and one.samples_per_s), None)
    if own is not None:
        gain = (best.samples_per_s or 0) / (own.samples_per_s or 1) - 1
        return f"It fits as it is. This is {gain:.0%} faster: {best.name} ({how})."
    return f"Winner: {best.name} ({how})."


@dataclass(frozen=True)
class Bar:
    title: str
    # Names and sizes, which add up to the total.
    parts: list[tuple[str, int]]
    budget_bytes: int | None
    limit_bytes: int | None
    detail: str = ""

    @property
    def total_bytes(self) -> int:
        return sum(size for _, size in self.parts)


def bars(candidate: Candidate, budget: Budget) -> list[Bar]:
    """Memory by kind against each budget. The kinds come from a dry run, or from a trial's recorded step."""
    figures = candidate.predicted or candidate
    if not figures.breakdown:
        return []
    found = [Bar("RAM", _parts(figures.ram_breakdown), budget.ram_bytes, budget.ram_limit_bytes)]
    if figures.reserved_bytes is not None:
        allocated, context = figures.allocated_bytes or 0, figures.context_bytes or 0
        parts = [
            *_parts(figures.breakdown),
            ("allocator cache", figures.reserved_bytes - allocated),
            ("CUDA context", context),
        ]
        detail = (
            f"allocated {format_size(allocated)}, reserved {format_size(figures.reserved_bytes)}, "
            f"context {format_size(context)}; peak in {figures.peak_phase}"
        )
        found.insert(0, Bar("VRAM", parts, budget.vram_bytes, budget.vram_limit_bytes, detail))
    return found


def _parts(breakdown: dict[str, int]) -> list[tuple[str, int]]:
    least = max(sum(breakdown.values()) / 200, MIB)
    parts = [(KIND_NAMES.get(kind, kind), size) for kind, size in breakdown.items() if size >= least]
    rest = sum(size for size in breakdown.values() if size < least)
    parts.sort(key=lambda part: -part[1])
    return [*parts, ("other", rest)] if rest >= MIB else parts


def _own_code_commands(result: SearchResult, folder: str) -> tuple[tuple[str, str], str]:
    """What trains a user's own model, command or function, with what that is for, and what verifies it."""
    workload, is_virtual = result.workload, result.budget.on_gpu and not result.budget.here
    if workload.command:
        flags = " --device virtual" if is_virtual else ""
        check = f"autofit verify {shell_word(folder)}{flags} -- {' '.join(map(shell_word, workload.command))}"
        return ("Train, with no edit", f"autofit run {shell_word(folder)}"), check
    function, data, batch = workload.model, "", ""
    if workload.task == OWN_TASK:
        function, data, batch = "build", "train_dataset=data", ", batch=batch"
    elif workload.in_memory:
        function, data = "model", "train_dataset=data"
    device = ", device='virtual'" if is_virtual else ""
    train = f"autofit.load({folder!r}, {function}).best.trainer({data}).train()"
    return ("Train, in Python", train), f"autofit.verify({folder!r}, {function}{batch}{device})"


def _loop_commands(result: SearchResult, folder: str, by_autofit: tuple[str, str]) -> list[tuple[str, str]]:
    """The command to type, which needs no autofit. Where that takes an edit first, `autofit run` comes before it."""
    setup = result.setup
    assert setup is not None
    words = [word.replace(f"{FOLDER}/fitted-", f"{folder}/fitted-") for word in result.command]
    at = variables_before(words)
    variables = [
        f"{name}={shell_word(value)}" for name, _, value in (word.partition("=") for word in words[:at])
    ]
    typed, steps = " ".join([*variables, *map(shell_word, words[at:])]), []
    if changes.needs_an_edit(result):
        options = "".join(text[1:] for text in changes.diff(result)[: len(setup.arguments)]).strip()
        steps.append((f"give {setup.script} these options where it is started", options))
    if setup.hooks:
        line = f"import sys; sys.path.insert(0, {str(Path(folder).absolute())!r}); import recipe"
        steps.append((f"paste this at the top of {setup.script}", line if folder != "." else "import recipe"))
    if not steps:
        return [("Train", typed)]
    edits = [(f"{'And' if at else 'Or'} {what}", text) for at, (what, text) in enumerate(steps)]
    return [by_autofit, *edits, ("And then type", typed)]


def commands(
    result: SearchResult, folder: str, data: object = None, *, every: bool = True
) -> list[tuple[str, str]]:
    """What to type next, each with what it is for."""
    budget, folder = result.budget, f"./{folder}" if folder.startswith("-") else folder
    if result.workload.task in (OWN_TASK, COMMAND_TASK) or result.workload.in_memory:
        train, check = _own_code_commands(result, folder)
        ways = _loop_commands(result, folder, train) if result.command else [train]
        return ways if result.best is None or result.best.whole_run else [*ways, ("Check it", check)]
    source = data if isinstance(data, str) else result.data and result.data.path
    script = shell_word(f"{folder}/{SCRIPT}".removeprefix("./") if folder == "." else f"{folder}/{SCRIPT}")
    script += (
        f" --data{'=' if source.startswith('-') else ' '}{shell_word(source)}" if source else " --data FILE"
    )
    steps = [("Train", f"python {script}")]
    if budget.nodes > 1:
        launch = f"accelerate launch --config_file {shell_word(f'{folder}/{ACCELERATE}')}"
        across = "--machine_rank RANK --main_process_ip HOST --main_process_port 29500"
        steps = [("Train, on each machine", f"{launch} {across} {script}")]
    best, verify = result.best, f"autofit verify {shell_word(folder)}"
    is_unchecked = best is not None and not best.ran and budget.on_gpu
    if best is not None and not best.verified and budget.nodes == 1 and (every or not is_unchecked):
        steps.append((f"Check it on {'the real card' if budget.on_gpu else 'this machine'}", verify))
    if is_unchecked:
        purpose = "Check it now, on a virtual GPU" + (
            "" if every else " (on the real card, leave out --device)"
        )
        steps.append((purpose, f"{verify} --device virtual"))
    return steps


@dataclass(frozen=True)
class OwnScript:
    heading: str
    code: list[str]
    remarks: list[str]


def own_script(result: SearchResult, folder: str) -> OwnScript | None:
    """None where there is nothing to write into a script."""
    if result.workload.task == COMMAND_TASK:
        return OwnScript("For a script of your own", diff, []) if (diff := changes.diff(result)) else None
    if result.setup is None or result.workload.task == OWN_TASK:
        return None
    return OwnScript(script.heading(result), script.own_script(result, folder), list(script.remarks(result)))
