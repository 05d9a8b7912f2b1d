"""Results as text for 80 columns. Colour only adds to what the characters already say."""

import io
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from autofit.hardware.budget import Budget
from autofit.phrases import pace, signed
from autofit.report import changes, words
from autofit.report.words import printable, size_words
from autofit.result import FOLDER, Candidate, Document, EstimateResult, SearchResult, SweepTable
from autofit.setup import COMMAND_TASK
from autofit.sizes import format_size

WIDTH = 80
BAR_WIDTH = 40
MOST_MISSES = 4


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def indented(text: str) -> Padding:
    return Padding(line(text), (0, 0, 0, 2), expand=False)


def table_of(headings: Sequence[str], rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> Table:
    """Columns in `left` hold words and may wrap. The others hold figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, heading in enumerate(headings):
        table.add_column(
            line(heading),
            justify="left" if index in left else "right",
            no_wrap=index not in left,
            overflow="fold",
        )
    for row in rows:
        table.add_row(*map(line, row))
    return table


def emit(console: Console, *parts: RenderableType) -> None:
    """Print without the spaces that wrapping and tables leave at the ends of lines."""
    with console.capture() as captured:
        for part in parts:
            # A command has to survive being copied, so it is never wrapped.
            console.print(part, soft_wrap=isinstance(part, Text) and bool(part.no_wrap))
    console.file.write(re.sub(r" +((?:\x1b\[[\d;]*m)*)$", r"\1", captured.get(), flags=re.MULTILINE))


def unwrapped(text: str) -> Text:
    return Text(printable(text), no_wrap=True)


def show(document: Document | Candidate, console: Console, folder: str | None = None) -> None:
    if isinstance(document, SearchResult):
        emit(console, *_result(document))
        if document.best is not None and folder is not None:
            emit(console, *_next_steps(document, folder))
    elif isinstance(document, SweepTable):
        emit(console, *_sweep(document))
    elif isinstance(document, EstimateResult):
        emit(console, *_estimate(document))
    elif isinstance(document, Candidate):
        emit(console, _candidates([document], Budget()))


def _configs(result: SearchResult, folder: str) -> Iterator[RenderableType]:
    yield unwrapped(f"\nExported to {folder}")
    for config in result.configs:
        name, best = config.files[0] if config.files else config.framework, config.best
        if best is None:
            yield line(f"\n{name}: nothing that its config can say fits.", "bold red")
            continue
        yield line(
            f"\n{name}: {best.label}, batch {words.batch_words(best)}, {words.memory_words(best)}.", "bold"
        )
        for key, value in config.changes.items():
            yield indented(f"{key}: {json.dumps(value)}")
        place = shlex.quote(f"./{folder}" if folder.startswith("-") else folder)
        for purpose, command in (("Train", config.command), ("Check it by running it", config.check)):
            yield unwrapped(f"{purpose}:\n  {command.replace(FOLDER, place)}")


def _next_steps(result: SearchResult, folder: str) -> Iterator[RenderableType]:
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
    elif steps := words.own_script_steps(result):
        yield line(f"\nWithout autofit, a script must also: {'; '.join(steps)}.", "dim")
    yield unwrapped(f"\nExported to {folder}")
    for purpose, command in words.commands(result, folder):
        yield unwrapped(f"{purpose}:\n  {command}")


def as_text(document: Document | Candidate) -> str:
    console = Console(file=(text := io.StringIO()), width=WIDTH, color_system=None, force_jupyter=False)
    show(document, console)
    return text.getvalue().rstrip()


def _heading(document: Document) -> Iterator[RenderableType]:
    yield line(f"{words.job_words(document)} on {document.budget.describe()}", "bold")
    for note in document.notes:
        yield line(note, "dim")
    yield ""


def _candidates(candidates: Sequence[Candidate], budget: Budget) -> Table:
    on_card = budget.on_gpu or any(candidate.vram_bytes for candidate in candidates)
    rows = []
    for rank, candidate in enumerate(candidates, 1):
        sizes = [candidate.vram_bytes] * on_card + [candidate.ram_bytes]
        stopped = words.was_stopped(candidate)
        figures = ["–" if stopped else size_words(size) for size in sizes]
        speed = words.speed_words(candidate) if candidate.fits else words.outcome_words(candidate)
        rows.append(
            [
                str(rank) if candidate.fits else "",
                candidate.label,
                words.batch_words(candidate),
                *figures,
                speed,
                words.evidence_words(candidate),
            ]
        )
    return table_of(
        ["#", "recipe", "batch", *["VRAM"] * on_card, "RAM", "samples/s", "evidence"], rows, left=(1,)
    )


def _result(result: SearchResult) -> Iterator[RenderableType]:
    yield from _heading(result)
    best, fitting = result.best, [candidate for candidate in result.candidates if candidate.fits]
    misses = [candidate for candidate in result.candidates if not candidate.fits]
    # A method with no fit is always shown, by its nearest miss.
    nearest = {miss.recipe["method"]: miss for miss in reversed(misses)}
    lost = [
        miss for method, miss in nearest.items() if all(fit.recipe["method"] != method for fit in fitting)
    ]
    misses = [miss for rank, miss in enumerate(misses) if rank < MOST_MISSES or miss in lost]
    if result.candidates:
        yield _candidates([*fitting, *misses], result.budget)
        yield ""
    for miss in misses:
        if not miss.outcome.endswith("_oom"):
            yield line(f"{miss.label}: {miss.reason}" + (f" (log: {miss.log})" if miss.log else ""), "yellow")
    for flag, reason in result.skipped.items():
        if "import" in reason or "installed" in reason or flag.startswith("strategy"):
            yield line(f"Skipped {flag}: {reason}.", "dim")
    yield line(words.verdict(result), "bold green" if best else "bold red")
    if best is None:
        yield from map(line, result.advice[:1])
        if result.advice[1:]:
            yield line("Add any one of these:")
            yield from map(indented, result.advice[1:])
        return
    fastest = {
        candidate.recipe["method"]: (rank, candidate)
        for rank, candidate in reversed(list(enumerate(fitting, 1)))
    }
    for rank, candidate in sorted(fastest.values(), key=lambda pair: pair[0]):
        share = (candidate.samples_per_s or 0) / (best.samples_per_s or 1)
        relative = "" if rank == 1 else f", {share:.0%} of the winner's speed"
        gives_up = "; ".join(candidate.gives_up) or "nothing"
        yield indented(
            f"Fastest {candidate.label.partition(',')[0]}: #{rank}{relative}. Gives up: {gives_up}."
        )
    for miss in lost:
        yield indented(f"No {miss.label.partition(',')[0]} recipe fits. The nearest: {miss.reason}.")
    if data := words.data_words(result, best):
        yield line(data)
    yield from _memory(best, result.budget, result.why)


def _memory(candidate: Candidate, budget: Budget, why: Sequence[str]) -> Iterator[RenderableType]:
    for bar in words.bars(candidate, budget):
        of = "" if bar.budget_bytes is None else f" of {format_size(bar.budget_bytes)}"
        yield ""
        yield line(f"{bar.title}, predicted: {format_size(bar.total_bytes)}{of}", "bold")
        scale = BAR_WIDTH / max(bar.total_bytes, bar.budget_bytes or 0)
        limit = None if bar.limit_bytes is None else min(round(bar.limit_bytes * scale), BAR_WIDTH)
        start = 0
        for name, size in bar.parts:
            # Each part starts where the last ended, so the steps lead up to the total.
            first = min(round(start * scale), BAR_WIDTH - 1)
            cells = list(
                (" " * first + "█" * max(round((start + size) * scale) - first, 0) or "").ljust(BAR_WIDTH + 1)
            )
            cells[first] = "█" if cells[first] == "█" else "▏"
            if limit is not None:
                cells.insert(limit, "│")
            start += size
            yield line(f"  {name:<17}{format_size(size):>9}  ") + Text("".join(cells).rstrip(), "cyan")
        if limit is not None:
            yield line(f"{f'limit {size_words(bar.limit_bytes)} ':>{30 + limit}}┘", "dim")
        if bar.detail:
            yield line(f"  {bar.detail}", "dim")
    if why:
        yield ""
        yield from map(line, why)


def _estimate(result: EstimateResult) -> Iterator[RenderableType]:
    yield from _heading(result)
    recipe = f"{result.label}, batch {words.batch_words(result)}"
    evidence = "on a virtual GPU" if result.ran_on == "virtual-gpu" else result.evidence
    if result.outcome == "unsupported":
        reason, _, command = str(result.reason).partition(": `autofit ")
        yield line(f"No verdict: {reason}{':' if command else '.'}", "bold yellow")
        if command:
            yield unwrapped(f"  autofit {command[:-1]}")
    elif not result.fits:
        verb = "Does not fit" if result.outcome.endswith("_oom") else "Fails"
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
        text = (
            f"{start}: {recipe} takes {words.memory_words(result)}, at {words.speed_words(result)} samples/s."
        )
        yield line(text + " RAM and speed are predicted." * (result.ran_on == "virtual-gpu"), "bold green")
    if result.log:
        yield line(f"The log is {result.log}")
    if data := words.data_words(result, result):
        yield line(data)
    if result.ran and result.phases:
        yield ""
        yield _phases(result)
    if result.whole_run:
        return
    yield from _memory(result, result.budget, result.why)
    if result.effects:
        on_card = result.budget.on_gpu
        rows = [
            [
                effect.flags,
                *[signed(effect.memory_bytes)] * on_card,
                signed(effect.ram_bytes) if abs(effect.ram_bytes) > 2**20 else "–",
                pace(effect.speed_ratio),
            ]
            for effect in result.effects
        ]
        yield ""
        yield table_of(["one change (predicted)", *["VRAM"] * on_card, "RAM", "speed"], rows)
    if result.unaccounted:
        yield line("\nNot taken into account:", "yellow")
        yield from map(indented, result.unaccounted)


def _phases(result: EstimateResult) -> Table:
    predicted = result.predicted.phases if result.predicted else {}
    is_virtual = result.ran_on == "virtual-gpu"
    columns = [
        ("VRAM predicted", "vram_bytes", predicted),
        ("VRAM on virtual GPU" if is_virtual else "VRAM measured", "vram_bytes", result.phases),
    ] * result.budget.on_gpu
    columns += [("RAM predicted", "ram_bytes", predicted)] + [
        ("RAM measured", "ram_bytes", result.phases)
    ] * (not is_virtual)
    if result.workload.task == COMMAND_TASK:  # It has no dry run.
        columns = [column for column in columns if column[2]] + [
            ("RAM predicted", "ram_bytes", result.phases)
        ] * is_virtual
    rows = [
        [phase, *(size_words(getattr(phases.get(phase), field, None)) for _, field, phases in columns)]
        for phase in result.phases
    ]
    return table_of(["phase", *(heading for heading, _, _ in columns)], rows)


def _sweep(table: SweepTable) -> Iterator[RenderableType]:
    yield from _heading(table)
    names, on_card = list(table.points[0].values), table.budget.on_gpu
    rows = [
        [
            *map(str, point.values.values()),
            *[size_words(point.vram_bytes)] * on_card,
            size_words(point.ram_bytes),
            words.speed_words(point),
            words.outcome_words(point),
        ]
        for point in table.points
    ]
    yield line(words.source_words(table.points))
    yield table_of([*names, *["VRAM"] * on_card, "RAM", "samples/s", "fits"], rows, left=range(len(names)))
    for reason in dict.fromkeys(
        point.reason for point in table.points if not (point.fits or point.outcome.endswith("_oom"))
    ):
        yield line(str(reason), "yellow")
    if table.largest:
        yield ""
    yield from (line(_largest_words(largest)) for largest in table.largest)


def _largest_words(largest: dict[str, Any]) -> str:
    at = ", ".join(f"{name}={value}" for name, value in largest["at"].items())
    return f"Largest {largest['name']} that fits{f' at {at}' if at else ''}: {'none' if largest['value'] is None else largest['value']}"
