"""A search as HTML: a page that needs no network and no script, and a table for notebooks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from autofit.explain import holders
from autofit.hardware.budget import Budget
from autofit.phrases import pace, signed
from autofit.report import charts, words
from autofit.result import Candidate, Effect, Figures, SearchResult, load_ratio
from autofit.sizes import MIB


def report_page(result: SearchResult) -> str:
    """The text of report.html."""
    budget, side = result.budget, _sides(result.budget)[0]
    peaks = [(number, one, side.peak_bytes(one)) for number, one in enumerate(_ranked(result), 1)]
    sized = [(number, one, size) for number, one, size in peaks if size]
    explained = result.best or _nearest_miss(result)
    bars = words.bars(explained, budget) if explained else []
    stack = charts.stack(result.timeline)
    kinds = [layer.name for layer in stack.layers] if stack else []
    zero, swings = charts.swings([side.change_bytes(effect) for effect in result.effects])
    held = holders.worth_showing(explained) if explained else []
    return _render(
        "page.html.jinja",
        result,
        scatter=charts.scatter(sized, side.budget_bytes, side.limit_bytes),
        undrawn=[number for number, _, size in peaks if not size],
        stack=stack,
        explained=explained,
        steps=[(bar, *charts.steps(bar)) for bar in bars if bar.parts],
        colours=charts.colours([*kinds, *(name for bar in bars for name, _ in bar.parts)]),
        holders=list(zip(held, charts.swings([one.bytes for one in held])[1], strict=True)),
        zero=zero,
        swings=swings,
    )


def notebook_table(result: SearchResult) -> str:
    """The verdict and the candidates, as a fragment that takes its colours from the notebook."""
    return _render("notebook.html.jinja", result)


def _render(template: str, result: SearchResult, **values: object) -> str:
    notes = [*filter(None, [words.data_summary(result, result.best)]), *result.notes]
    values |= {"result": result, "ranked": _ranked(result), "sides": _sides(result.budget), "notes": notes}
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("autofit.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_tidy,
        trim_blocks=True,
        # Folding constants costs more than it saves in a template that is rendered once.
        optimized=False,
    )
    helpers = (pace, change_words, failure_words, comparisons)
    environment.globals |= {helper.__name__: helper for helper in helpers}
    environment.globals |= {"words": words, "holder_words": holders, "plot_height": charts.PLOT_HEIGHT}
    return environment


def _tidy(value: object) -> object:
    """Short coordinates, and no control characters. A macro's output is a subclass of str and passes as it is."""
    if isinstance(value, float):
        return round(value, 2)
    return words.printable(value) if type(value) is str else value


@dataclass(frozen=True)
class _Side:
    """One of the two memories that have a budget."""

    name: str
    # What the figures are counted over, where the job has several cards or machines.
    scope: str
    budget_bytes: int | None
    limit_bytes: int | None

    def peak_bytes(self, figures: Figures) -> int | None:
        """None for a run that was stopped, since it had not reached its peak."""
        if isinstance(figures, Candidate) and figures.was_stopped:
            return None
        return figures.vram_bytes if self.name == "VRAM" else figures.ram_bytes

    def change_bytes(self, effect: Effect) -> int:
        return effect.memory_bytes if self.name == "VRAM" else effect.ram_bytes


def _sides(budget: Budget) -> list[_Side]:
    """The memory of the device that trains comes first."""
    per_card = " per card" if budget.world_size > 1 else ""
    vram = _Side("VRAM", per_card, budget.vram_bytes, budget.vram_limit_bytes)
    ram = _Side("RAM", " per machine" if budget.nodes > 1 else "", budget.ram_bytes, budget.ram_limit_bytes)
    return [vram, ram] if budget.on_gpu else [ram]


def _ranked(result: SearchResult) -> list[Candidate]:
    """Those that fit come first, so that their numbers are the terminal's."""
    return sorted(result.candidates, key=lambda candidate: not candidate.fits)


def _nearest_miss(result: SearchResult) -> Candidate | None:
    misses = [miss for miss in result.candidates if miss.ran_out and miss.breakdown]
    return min(misses, key=lambda miss: load_ratio(miss.predicted or miss, result.budget), default=None)


def comparisons(trial: Candidate, sides: Sequence[_Side]) -> list[tuple[str, str, str, str]]:
    """For each figure its name, the prediction, the measurement, and how far they differ."""
    predicted, found = trial.predicted or Figures(), []
    for side in sides:
        sizes = side.peak_bytes(predicted), side.peak_bytes(trial)
        found.append((side.name, words.size_words(sizes[0]), words.size_words(sizes[1]), _difference(*sizes)))
    if trial.ran_on == "virtual-gpu":
        return found[:1]
    difference = _difference(predicted.speed, trial.speed)
    return [*found, ("samples/s", words.speed_words(predicted), words.speed_words(trial), difference)]


def _difference(predicted: float | None, measured: float | None) -> str:
    if not predicted or not measured:
        return ""
    return f"{measured / predicted - 1:+z.0%}".replace("-", "−")


def change_words(change_bytes: int) -> str:
    return signed(change_bytes) if abs(change_bytes) > MIB else "–"


def failure_words(candidate: Candidate) -> str:
    what = "Does not fit" if candidate.ran_out else candidate.outcome.capitalize()
    return f"{what}: {candidate.reason}" if candidate.reason else what
