"""Results as text for 80 columns. A search prints its answer first, and its details only where they are asked for."""

import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table

from autofit.explain import holders
from autofit.hardware.budget import Budget
from autofit.phrases import pace, shell_path, signed
from autofit.report import changes, comparison, words
from autofit.report.memory_bars import one_bar, stepped_bars
from autofit.report.text import WIDTH, emit, indented, line, table_of, unwrapped
from autofit.report.words import size_words
from autofit.result import (
    FOLDER,
    Candidate,
    Comparison,
    Document,
    Effect,
    EstimateResult,
    SearchResult,
    SweepTable,
    Usage,
)
from autofit.search.ranking import WORTH_CODE
from autofit.setup import COMMAND_TASK

MOST_ROWS = 5


def show(
    document: Document | Candidate,
    console: Console,
    folder: str | None = None,
    *,
    verbose: bool = False,
    data: Any = None,
) -> None:
    if isinstance(document, SearchResult):
        emit(console, *_result(document, verbose))
        if document.best is not None and folder is not None:
            emit(console, *_next_steps(document, folder, verbose, data))
    elif isinstance(document, SweepTable):
        emit(console, *_sweep(document))
    elif isinstance(document, Comparison):
        emit(console, *comparison.as_lines(document))
    elif isinstance(document, EstimateResult):
        emit(console, *_estimate(document, verbose))
    elif isinstance(document, Candidate):
        emit(console, _candidates({1: document}, Budget()))


def _other_rows(result: SearchResult, folder: str) -> Iterator[RenderableType]:
    if len(result.rows) > 1:
        yield unwrapped(f"For another row: autofit export {shell_path(folder)} --row N")


def _configs(result: SearchResult, folder: str) -> Iterator[RenderableType]:
    yield unwrapped(f"\nExported to {folder}")
    yield from _other_rows(result, folder)
    for config in result.configs:
        name, best = config.files[0] if config.files else config.framework, config.best
        if best is None:
            yield line(f"\n{name}: nothing that its config can say fits.", "bold red")
            continue
        yield line(f"\n{name}: {best.name}, {words.memory_words(best)}.", "bold")
        for key, value in config.changes.items():
            yield indented(f"{key}: {json.dumps(value)}")
        yield from (line(text, "yellow") for text in config.to_do)
        for purpose, command in (("Train", config.command), ("Check it by running it", config.check)):
            yield unwrapped(f"{purpose}:\n  {_in_folder(command, folder)}")


def _in_folder(command: str, folder: str) -> str:
    """As a shell would, it fills in FOLDER only outside quotes."""
    return re.sub(
        f"""'[^']*'|"[^"]*"|{re.escape(FOLDER)}""",
        lambda found: shell_path(folder) if found[0] == FOLDER else found[0],
        command,
    )


def _next_steps(result: SearchResult, folder: str, verbose: bool, data: Any) -> Iterator[RenderableType]:
    if result.unaccounted:
        yield line("\nNot taken into account:", "yellow")
        yield from map(indented, result.unaccounted)
    if result.configs:
        yield from _configs(result, folder)
        return
    if result.workload.task == COMMAND_TASK:
        diff = changes.diff(result)
        yield line("\nWhat changes:" if diff else "\nNothing has to change.")
        yield from map(unwrapped, diff)
    more = "" if verbose else "; --verbose and its report.html show more"
    yield unwrapped(f"\nExported to {folder}{more}")
    yield from _other_rows(result, folder)
    if result.workload.task != COMMAND_TASK and (script := words.own_script(result, folder)):
        yield line(f"{script.heading}:")
        yield from (unwrapped(f"  {text}") for text in script.code)
        yield from map(line, script.remarks)
    for purpose, command in words.commands(result, folder, data, every=verbose):
        yield unwrapped(f"{purpose}:\n  {command}")


def as_text(document: Document | Candidate) -> str:
    console = Console(file=(text := io.StringIO()), width=WIDTH, color_system=None, force_jupyter=False)
    show(document, console)
    return text.getvalue().rstrip()


def _title(document: Document) -> RenderableType:
    job, budget = words.job_words(document), f"on {document.budget.describe()}"
    return line(f"{job}{' ' if len(job) + len(budget) < WIDTH else chr(10)}{budget}", "bold")


def _notes(document: Document, verbose: bool = True) -> Iterator[RenderableType]:
    yield from (line(note, "dim") for note in document.notes if verbose or not note.startswith("Skipped"))


def _pace(document: Document, candidate: Candidate) -> Iterator[RenderableType]:
    texts = (say(document, candidate) for say in (words.data_words, words.tokens_words, words.time_words))
    yield from map(line, filter(None, texts))


def _size_headings(on_card: bool) -> list[str]:
    return ["VRAM", "RAM"] if on_card else ["RAM"]


def _sizes(usage: Usage, on_card: bool) -> list[str]:
    return [
        size_words(size) for size in ((usage.vram_bytes, usage.ram_bytes) if on_card else (usage.ram_bytes,))
    ]


def _candidates(candidates: Mapping[int, Candidate], budget: Budget, *, by_epoch: bool = False) -> Table:
    on_card = budget.on_gpu or any(candidate.vram_bytes for candidate in candidates.values())
    rows = []
    for rank, candidate in candidates.items():
        figures = ["–" if candidate.was_stopped else size for size in _sizes(candidate, on_card)]
        speed = words.epoch_words(candidate) if by_epoch else words.speed_words(candidate)
        rows.append(
            [
                str(rank) if candidate.fits else "",
                candidate.label,
                words.batch_words(candidate),
                *figures,
                speed if candidate.fits else words.outcome_words(candidate),
                words.evidence_words(candidate),
            ]
        )
    ranked_by = "epoch" if by_epoch else "samples/s"
    return table_of(
        ["#", "recipe", "batch", *_size_headings(on_card), ranked_by, "evidence"], rows, left=(1,)
    )


def _shown(result: SearchResult) -> list[Candidate]:
    """The best of each kind, each other method's nearest miss, the command as it is, and what failed in another way."""
    fits = {one.kind: one for one in reversed(result.candidates) if one.fits}
    firsts = {one.recipe.get("method"): one for one in reversed(result.candidates)}
    wanted = [*fits.values(), *firsts.values()]
    failures = {one.label: one for one in reversed(result.candidates) if not (one.fits or one.ran_out)}
    return [
        one for one in result.candidates if one in wanted or one.unchanged or failures.get(one.label) is one
    ][:MOST_ROWS]


def _beside_the_winner(result: SearchResult, number: int, row: Candidate, verbose: bool) -> Iterator[str]:
    assert result.best is not None
    share = row.speed / (result.candidates[0].speed or 1)
    pace = f"at {share:.0%} of the winner's speed"
    is_least = row is words.least_loss(result) and row.gives_up != result.best.gives_up
    if (is_least or verbose) and row.gives_up:
        yield f"#{number} gives up{' least' if is_least else ''}, {pace}: {'; '.join(row.gives_up)}."
    elif is_least or verbose:
        yield f"#{number} gives up nothing, {pace}."
    if row.needs_code and not result.best.needs_code and 1 < share <= WORTH_CODE:
        yield f"#{number} needs code of autofit's, and would have to be {WORTH_CODE - 1:.0%} faster to win."


def _result(result: SearchResult, verbose: bool) -> Iterator[RenderableType]:
    best, shown = result.best, result.candidates if verbose else _shown(result)
    yield line(words.verdict(result), "bold green" if best else "bold red")
    if best is None:
        yield from map(line, result.advice[:1])
        if result.advice[1:]:
            yield line("Add any one of these:")
            yield from map(indented, result.advice[1:])
        yield ""
    elif best.gives_up:
        yield line(f"In return, {'; '.join(best.gives_up)}.")
    yield from (_title(result), "")
    # A row has one number, here, with --verbose and in the report, since `autofit export` takes it.
    ranked = enumerate(sorted(result.candidates, key=lambda candidate: not candidate.fits), 1)
    numbered = {number: one for number, one in ranked if one in shown or number == result.row}
    if numbered:
        yield _candidates(numbered, result.budget, by_epoch=result.ranked_by == "epoch_s")
    for number, candidate in numbered.items():
        if not candidate.fits and (verbose or not candidate.ran_out):
            log = f" (log: {candidate.log})" if candidate.log else ""
            yield line(f"{candidate.label}: {candidate.reason}{log}", "yellow")
        elif candidate.fits and best and number > 1:
            yield from map(line, _beside_the_winner(result, number, candidate, verbose))
    if ram := words.ram_words(
        {f"#{number}": fit for number, fit in numbered.items() if fit.fits}, result.budget
    ):
        yield line(ram, "yellow")
    for flag, reason in result.skipped.items():
        if "import" in reason or "installed" in reason or flag.startswith("strategy"):
            yield line(f"Skipped {flag}: {reason}.", "dim")
    if best is not None:
        yield from _pace(result, best)
        yield from (stepped_bars if verbose else one_bar)(best, result.budget)
        yield from map(line, filter(None, [holders.growth_words(best)]))
        yield from _holders(best, verbose) if verbose else ()
        yield from map(line, ["", *result.why] if verbose and result.why else ())
    elif own := next((one for one in result.candidates if one.unchanged and one.breakdown), None):
        yield line("\nThe command as it is:")
        yield from list((stepped_bars if verbose else one_bar)(own, result.budget))[1:]
        yield from map(line, result.why)
        yield from _holders(own, verbose)
    yield from _notes(result, verbose)


def _estimate(result: EstimateResult, verbose: bool) -> Iterator[RenderableType]:
    recipe = result.name
    evidence = "on a virtual GPU" if result.ran_on == "virtual-gpu" else result.evidence
    if result.outcome == "unsupported":
        reason, _, command = str(result.reason).partition(": `autofit ")
        yield line(f"No verdict: {reason}{':' if command else '.'}", "bold yellow")
        if command:
            yield unwrapped(f"  autofit {command[:-1]}")
        if result.breakdown:
            yield line(f"Without counting that, {recipe} takes {words.memory_words(result)} ({evidence}).")
    elif not result.fits:
        verb = "Does not fit" if result.ran_out else "Fails"
        yield line(f"{verb} ({evidence}): {recipe}: {result.reason}.", "bold red")
    else:
        judged = result.budget.vram_bytes or result.budget.ram_bytes
        start = (
            "Verified (measured)"
            if result.verified
            else f"Fits ({evidence})"
            if judged
            else evidence[0].upper() + evidence[1:]
        )
        if result.reach and judged:
            comma = "," if result.reach.startswith("to ") else ""
            start = start.replace(" (", f"{comma} {result.reach} (", 1)
        text = f"{start}: {recipe} takes {words.memory_words(result)}"
        text += f", at {words.speed_words(result)} samples/s." if result.samples_per_s else "."
        text += f" Compiling took {words.duration_words(result.compile_s)}." if result.compile_s else ""
        if result.ran_on == "virtual-gpu":
            text += f" RAM and speed are {'predicted' if result.ram_bytes else 'not known'}."
        yield line(text, "bold green")
    yield from map(line, filter(None, [holders.growth_words(result)]))
    has_remedy = result.ran_out and any(effect.after for effect in result.effects)
    remedy, why = (result.why[:1], result.why[1:]) if has_remedy else ([], result.why)
    yield from map(line, remedy)
    if result.log:
        yield line(f"The log is {result.log}")
    if ram := words.ram_words({"it": result}, result.budget):
        yield line(ram, "yellow")
    yield from (_title(result), *_notes(result))
    yield from _pace(result, result)
    if result.ran and result.phases:
        yield ""
        yield _phases(result)
    yield from _holders(result, verbose)
    if result.whole_run:
        return
    yield from (stepped_bars if verbose else one_bar)(result, result.budget)
    yield from map(line, why)
    if result.effects:
        yield ""
        yield _effects(result.effects if verbose else result.effects[:MOST_ROWS], result.budget)
    if result.unaccounted:
        yield line("\nNot taken into account:", "yellow")
        yield from map(indented, result.unaccounted)


def _holders(candidate: Candidate, verbose: bool) -> Iterator[RenderableType]:
    if shown := holders.worth_showing(candidate, None if verbose else holders.FEW):
        rows = [
            [holders.place(one), holders.source(one), one.module or "–", size_words(one.bytes)]
            for one in shown
        ]
        yield ""
        yield table_of(["at the peak, held by", "", "module", ""], rows, left=(0, 1, 2))


def _effects(effects: Sequence[Effect], budget: Budget) -> Table:
    """The figures that an estimate with those flags prints, or else the differences."""
    rows = []
    for effect in effects:
        sizes = [signed(effect.ram_bytes)]
        if effect.after is not None:
            sizes = _sizes(effect.after, budget.on_gpu)
        elif budget.on_gpu:
            sizes.insert(0, signed(effect.memory_bytes))
        fits = {True: "yes", False: "no", None: "–"}[effect.fits]
        rows.append([", with ".join([effect.flags, *effect.brings]), *sizes, pace(effect.speed_ratio), fits])
    headings = ["with one change (predicted)", *_size_headings(budget.on_gpu), "speed", "fits"]
    is_judged = (budget.vram_bytes or budget.ram_bytes) and any(effect.fits is not None for effect in effects)
    end = None if is_judged else -1
    return table_of(headings[:end], [row[:end] for row in rows])


def _own_peak(result: EstimateResult, phase: Usage) -> Usage:
    """A virtual card lets one phase overflow, and the cache of that would count for all the later ones."""
    tensors_bytes, card = (phase.allocated_bytes or 0) + (result.context_bytes or 0), result.budget.card
    is_inherited = card and tensors_bytes < card.memory_bytes < (result.allocated_bytes or 0) < (
        phase.vram_bytes or 0
    )
    return phase.replace(vram_bytes=tensors_bytes) if is_inherited else phase


def _phases(result: EstimateResult) -> Table:
    is_virtual = result.ran_on == "virtual-gpu"
    predicted = result.predicted.phases if result.predicted else {}
    result = result.replace(phases={name: _own_peak(result, usage) for name, usage in result.phases.items()})
    columns = []
    if result.budget.on_gpu:
        columns.append(("VRAM predicted", "vram_bytes", predicted))
        columns.append(
            ("VRAM on virtual GPU" if is_virtual else "VRAM measured", "vram_bytes", result.phases)
        )
    columns.append(("RAM predicted", "ram_bytes", result.phases if is_virtual else predicted))
    if not is_virtual:
        columns.append(("RAM measured", "ram_bytes", result.phases))
    columns = [column for column in columns if column[2]]
    rows = [
        [phase, *(size_words(getattr(phases.get(phase), field, None)) for _, field, phases in columns)]
        for phase in result.phases
    ]
    return table_of(["phase", *(heading for heading, _, _ in columns)], rows)


def _sweep(table: SweepTable) -> Iterator[RenderableType]:
    yield from (_title(table), *_notes(table), "")
    names, on_card = list(table.points[0].values), table.budget.on_gpu
    rows = [
        [
            *map(str, point.values.values()),
            *_sizes(point, on_card),
            words.speed_words(point),
            words.outcome_words(point),
        ]
        for point in table.points
    ]
    yield line(words.source_words(table.points))
    yield table_of([*names, *_size_headings(on_card), "samples/s", "fits"], rows, left=range(len(names)))
    for reason in dict.fromkeys(point.reason for point in table.points if not (point.fits or point.ran_out)):
        yield line(str(reason), "yellow")
    if table.largest:
        yield ""
    yield from (line(_largest_words(largest)) for largest in table.largest)
    labels = {point.label for point in table.points if point.recipe}
    if len(labels) == 1 and not all(point.fits for point in table.points):
        more = " `autofit find` with --seq-len max searches for the longest." if "seq_len" in names else ""
        yield line(
            f"Every point has the recipe {labels.pop()}, since what no flag pins is plain training.{more}"
        )


def _largest_words(largest: dict[str, Any]) -> str:
    at = ", ".join(f"{name}={value}" for name, value in largest["at"].items())
    return f"Largest {largest['name']} that fits{f' at {at}' if at else ''}: {'none' if largest['value'] is None else largest['value']}"
