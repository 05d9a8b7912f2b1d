"""A comparison of cards as a table, as a CSV file and as a chart."""

import csv
import io
from collections.abc import Iterator

from rich.console import RenderableType

from autofit.report import words
from autofit.report.sweep_files import cell, plain
from autofit.report.text import line, table_of
from autofit.result import CardRow, Comparison

_COLUMNS = ("gpu", "gpus", "outcome", "seq_len", "samples_per_s", "hours", "price", "cost", "speed_is_fitted")


def _cards(row: CardRow) -> str:
    return row.gpu if row.gpus == 1 else f"{row.gpus} × {row.gpu}"


def _amount_words(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 0.1 else f"{amount:.2g}"


def as_lines(comparison: Comparison) -> Iterator[RenderableType]:
    rows = comparison.rows
    fits = {_cards(row): row.best for row in rows if row.best}
    has_lengths = len({row.seq_len for row in rows if row.best}) > 1
    yield line(_verdict(rows), "bold green" if fits else "bold red")
    yield line(words.job_words(comparison, with_length=not has_lengths), "bold")
    yield from (line(note, "dim") for note in comparison.notes if not note.startswith("Skipped"))
    columns = {
        "cards": list(map(_cards, rows)),
        "recipe": [
            row.best.name if row.best else "nothing fits" if row.outcome.endswith("oom") else "no verdict"
            for row in rows
        ],
        "tokens": [str(row.seq_len) if row.best and has_lengths else "–" for row in rows],
        "VRAM": [words.size_words(row.best.vram_bytes if row.best else None) for row in rows],
        "samples/s": [words.speed_words(row.best) if row.best else "–" for row in rows],
        "time": [words.duration_words(row.hours * 3600) if row.hours else "–" for row in rows],
        "cost": ["–" if row.cost is None else _amount_words(row.cost) for row in rows],
    }
    columns = {heading: cells for heading, cells in columns.items() if set(cells) != {"–"}}
    yield ""
    yield table_of(list(columns), list(zip(*columns.values(), strict=True)), left=(0, 1))
    yield from (line(f"{_cards(row)}: {row.reason}.", "yellow") for row in rows if row.reason)
    yield from map(line, _remarks(comparison))
    if ram := words.ram_words(fits, comparison.budget):
        yield line(ram, "yellow")


def _verdict(rows: list[CardRow]) -> str:
    if not (fits := [row for row in rows if row.best]):
        return "Nothing fits on any of these."
    if len({row.seq_len for row in fits}) > 1:
        longest = max(fits, key=lambda row: row.seq_len or 0)
        return f"Longest: {_cards(longest)}, {longest.seq_len} tokens."
    fastest = max(fits, key=lambda row: row.samples_per_s or 0)
    text = f"Fastest: {_cards(fastest)}" + (
        f", {words.duration_words(fastest.hours * 3600)}." if fastest.hours else "."
    )
    if priced := [row for row in fits if row.cost is not None]:
        cheapest = min(priced, key=lambda row: row.cost or 0)
        which = "Cheapest" if len(priced) == len(fits) else "Cheapest of those with a price"
        text += f" {which}: {_cards(cheapest)}, at {_amount_words(cheapest.cost or 0)}."
    return text


def _remarks(comparison: Comparison) -> Iterator[str]:
    if not (fits := [(row, row.best) for row in comparison.rows if row.best]):
        return
    if len({best.lossy_cost for _, best in fits}) > 1:
        yield "The recipes differ in what is learned. To compare like with like, pin the method and the optimizer."
    if len({row.seq_len for row, _ in fits}) > 1:
        yield "Each row's speed, time and cost are at its own length, so they do not compare."
    if comparison.samples_in_all:
        yield f"Times are for the training steps of {comparison.samples_in_all:,} samples."
    else:
        yield "For the time and the cost, add --samples N and --epochs N."
    if measured := [_cards(row) for row, best in fits if best.evidence == "measured"]:
        yield f"The figures for {' and '.join(measured)} are measured."
    if predicted := [(row, best) for row, best in fits if best.evidence != "measured"]:
        unfitted = dict.fromkeys(row.gpu for row, _ in predicted if not row.speed_is_fitted)
        vram = "from a virtual GPU" if predicted[0][1].ran else "predicted"
        yield f"{'Elsewhere ' if measured else ''}VRAM is {vram}. {words.sureness(comparison, list(unfitted))}"


def as_csv(comparison: Comparison) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([*_COLUMNS, "recipe", "vram_bytes", "ram_bytes", "ran_on", "reason"])
    for row in comparison.rows:
        of_best = [
            row.best and getattr(row.best, name) for name in ("name", "vram_bytes", "ram_bytes", "ran_on")
        ]
        writer.writerow(map(cell, [*(getattr(row, name) for name in _COLUMNS), *of_best, row.reason]))
    return text.getvalue()


def as_png(comparison: Comparison) -> bytes:
    """A bar for each row: its hours, or else its speed, and its cost. A hatched one is of a generation with no fit."""
    from matplotlib.figure import Figure  # With no pyplot, the caller's backend stays as it is.

    rows = comparison.rows
    panels = (
        {"hours": [row.hours for row in rows]}
        if comparison.samples_in_all
        else {"samples per second": [row.samples_per_s for row in rows]}
    )
    if any(row.cost is not None for row in rows):
        panels["cost, at your prices"] = [row.cost for row in rows]
    figure = Figure(figsize=(11, 1.6 + 0.42 * len(rows)), layout="constrained")
    is_measured = [bool(row.best and row.best.evidence == "measured") for row in rows]
    names = [f"{_cards(row)}\n{row.best.label}" if row.best else _cards(row) for row in rows]
    for axes, (title, values) in zip(
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels.items(), strict=True
    ):
        hatches = [
            "" if row.speed_is_fitted or is_so else "//" for row, is_so in zip(rows, is_measured, strict=True)
        ]
        bars = axes.barh(range(len(rows)), [value or 0 for value in values], hatch=hatches, edgecolor="white")
        texts = [
            ("no price" if row.best else "no fit")
            if value is None
            else f"{f'{value:,.0f}' if value >= 100 else _amount_words(value)}{' (measured)' if is_so else ''}"
            for row, value, is_so in zip(rows, values, is_measured, strict=True)
        ]
        axes.bar_label(bars, texts, padding=3, fontsize="small")
        axes.set_yticks(range(len(rows)), list(map(plain, names)), fontsize="small")
        axes.set(xlabel=title if all(is_measured) else f"{title} (predicted)", ylim=(len(rows) - 0.5, -0.5))
        axes.margins(x=0.15)
    figure.suptitle(
        plain(words.job_words(comparison, with_length=len({row.seq_len for row in rows if row.best}) < 2))
    )
    figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()
