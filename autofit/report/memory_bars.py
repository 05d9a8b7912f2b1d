"""Where the memory goes, drawn in characters."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from autofit.hardware.budget import Budget
from autofit.report import words
from autofit.report.text import line
from autofit.report.words import size_words
from autofit.result import Candidate
from autofit.sizes import format_size

BAR_WIDTH = 40
# For the largest parts, and the last for all the rest.
_SHADES = "█▓░"


def one_bar(candidate: Candidate, budget: Budget) -> Iterator[RenderableType]:
    """The memory that is short, or else that of the device which trains."""
    bars = words.bars(candidate, budget)
    if not bars:
        return
    bar = bars[-1] if candidate.outcome == "host_oom" else bars[0]
    parts, rest = bar.parts[: len(_SHADES) - 1], bar.parts[len(_SHADES) - 1 :]
    if rest:
        parts.append(("the rest", sum(size for _, size in rest)))
    scale, cells, total = BAR_WIDTH / max(bar.total_bytes, bar.budget_bytes or 0, 1), "", 0
    for shade, (_, size) in zip(_SHADES, parts, strict=False):
        total += size
        cells = cells.ljust(round(total * scale), shade)
    yield ""
    drawn = Text(cells.ljust(BAR_WIDTH, "·"), "cyan")
    yield line(f"{bar.title:<5}") + drawn + line(f" {_total(bar)}, {_source(candidate, bar)}")
    key = (f"{shade} {name} {format_size(size)}" for shade, (name, size) in zip(_SHADES, parts, strict=False))
    yield line(" " * 5 + "  ".join(key), "dim")


def _source(candidate: Candidate, bar: words.Bar) -> str:
    """A command has no dry run, so its bars are those of its trial."""
    if candidate.predicted or (candidate.ran_on == "virtual-gpu" and bar.title == "RAM"):
        return "predicted"
    return words.evidence_words(candidate)


def _total(bar: words.Bar) -> str:
    return " of ".join(format_size(size) for size in (bar.total_bytes, bar.budget_bytes) if size is not None)


def stepped_bars(candidate: Candidate, budget: Budget) -> Iterator[RenderableType]:
    for bar in words.bars(candidate, budget):
        yield ""
        yield line(f"{bar.title}, {_source(candidate, bar)}: {_total(bar)}", "bold")
        scale = BAR_WIDTH / max(bar.total_bytes, bar.budget_bytes or 0)
        limit = None if bar.limit_bytes is None else min(round(bar.limit_bytes * scale), BAR_WIDTH)
        start = 0
        for name, size in bar.parts:
            # Each part starts where the last ended, so the steps lead up to the total.
            first = min(round(start * scale), BAR_WIDTH - 1)
            drawn = "█" * (round((start + size) * scale) - first) or "▏"
            cells = list((" " * first + drawn).ljust(BAR_WIDTH + 1))
            if limit is not None:
                cells.insert(limit, "│")
            start += size
            yield line(f"  {name:<17}{format_size(size):>9}  ") + Text("".join(cells).rstrip(), "cyan")
        if limit is not None:
            yield line(f"{f'limit {size_words(bar.limit_bytes)} ':>{30 + limit}}┘", "dim")
        if bar.detail:
            yield line(f"  {bar.detail}", "dim")
