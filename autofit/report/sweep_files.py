"""A sweep as a CSV file and as a plot."""

import csv
import io

from autofit.report.words import job_words
from autofit.result import Point, SweepTable
from autofit.sizes import GIB

_FIGURES = ("vram_bytes", "allocated_bytes", "ram_bytes", "samples_per_s")
_COLUMNS = ("evidence", "outcome", *_FIGURES, "reason", "ran_on")
_MOST_IN_LEGEND = 14


def cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


def as_csv(table: SweepTable) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    columns = (*_COLUMNS, "data_samples_per_s", "epoch_s") if table.data else _COLUMNS
    writer.writerow(map(cell, [*table.points[0].values, *columns]))
    for point in table.points:
        writer.writerow(map(cell, [*point.values.values(), *(getattr(point, name) for name in columns)]))
    return text.getvalue()


def as_png(table: SweepTable) -> bytes:
    """Memory and speed along the name with the most values, a line for each setting of the others."""
    from matplotlib.figure import Figure  # With no pyplot, the caller's backend stays as it is.

    points, on_card = table.points, table.budget.on_gpu
    distinct, numeric = {}, {}
    for name in points[0].values:
        distinct[name] = list({repr(point.values[name]): point.values[name] for point in points}.values())
        numeric[name] = all(type(value) in (int, float) for value in distinct[name])
    along = max(distinct, key=lambda name: (numeric[name], len(distinct[name])))
    lines: dict[str, list[Point]] = {}
    for point in sorted(points, key=lambda point: point.values[along]) if numeric[along] else points:
        if point.samples_per_s:
            label = ", ".join(f"{name}={value}" for name, value in point.values.items() if name != along)
            lines.setdefault(label, []).append(point)
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    memory, speed = figure.subplots(1, 2)
    for label, line in lines.items():
        xs = [point.values[along] if numeric[along] else plain(point.values[along]) for point in line]
        sizes = [((point.vram_bytes if on_card else point.ram_bytes) or 0) / GIB for point in line]
        memory.plot(xs, sizes, marker="o", label=plain(label))
        speed.plot(xs, [point.speed for point in line], marker="o")
    name = "VRAM" if on_card else "RAM"
    limit = table.budget.vram_limit_bytes if on_card else table.budget.ram_limit_bytes
    if limit is not None:
        memory.axhline(limit / GIB, color="black", linestyle="--", label="budget less headroom")
    evidence = "measured" if any(point.evidence == "measured" for point in points) else "predicted"
    for axes, title in ((memory, f"{name}, GB"), (speed, "samples per second")):
        is_virtual = axes is memory and any(point.ran_on == "virtual-gpu" for point in points)
        axes.set(xlabel=plain(along), ylabel=f"{title} ({'virtual GPU' if is_virtual else evidence})")
        if numeric[along] and min(distinct[along]) > 0:
            axes.set_xscale("log", base=2)
            axes.set_xticks(distinct[along], [str(value) for value in distinct[along]])
        low, high = axes.dataLim.intervaly
        if lines and high > 30 * low > 0:
            axes.set_yscale("log")
        else:
            axes.set_ylim(bottom=0)
        axes.grid(alpha=0.25)
    if 0 < len(memory.get_legend_handles_labels()[0]) <= _MOST_IN_LEGEND:
        figure.legend(loc="outside right center", fontsize="small", frameon=False)
    figure.suptitle(plain(f"{job_words(table).split(' (')[0]} on {table.budget.describe()}"))
    figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()


def plain(text: object) -> str:
    """matplotlib reads dollar signs as mathematics."""
    return str(text).replace("$", r"\$")
