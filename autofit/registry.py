"""Find the installed strategies."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points

from autofit.errors import first_line
from autofit.plugin import Strategy
from autofit.setup import Setup


@dataclass(frozen=True)
class Registry:
    # In the order in which they apply.
    strategies: dict[str, Strategy]
    # Name to the reason why it did not load.
    broken: dict[str, str]


@cache
def registry() -> Registry:
    loaded, broken = {}, {}
    for point in entry_points(group="autofit.strategies"):
        try:
            strategy = point.load()()
            if not (isinstance(strategy, Strategy) and isinstance(strategy.key, str)):
                raise TypeError("not an autofit.plugin.Strategy")
        except Exception as error:  # One package's fault must not stop the others.
            broken[point.name] = first_line(error)
        else:
            strategy.name = point.name
            loaded[point.name] = strategy
    return Registry(dict(sorted(loaded.items(), key=lambda item: (item[1].order, item[0]))), broken)


def stand_in(setup: Setup) -> Setup:
    """The Setup without what a dry run cannot see."""
    for strategy in registry().strategies.values():
        setup = strategy.stand_in(setup)
    return setup
