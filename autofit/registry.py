"""Find the installed strategies, and load them again in a user's command, where they are not installed."""

import inspect
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from autofit.errors import AutofitError, first_line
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


def installed(names: Iterable[str]) -> dict[str, Strategy]:
    """The strategies that a recipe's hooks name."""
    try:
        return {name: registry().strategies[name] for name in names}
    except KeyError as error:
        raise AutofitError(
            f"this recipe uses the strategy {error}; install the package that provides it"
        ) from None


def probing() -> dict[str, Strategy]:
    """The strategies that have a probe."""
    return {name: one for name, one in registry().strategies.items() if type(one).probe is not Strategy.probe}


def sources_of(strategies: Mapping[str, Strategy]) -> dict[str, str]:
    """Each strategy's `file:Class`, for `from_sources`."""
    return {name: f"{inspect.getfile(type(one))}:{type(one).__name__}" for name, one in strategies.items()}


def from_sources(sources: Mapping[str, str], *, is_trial: bool = True) -> dict[str, Strategy]:
    """Each file's folder becomes a package with a name of ours, so that it hides none of the user's modules."""
    strategies = {}
    for name, source in sources.items():
        file, _, class_name = source.rpartition(":")
        package = f"_autofit_strategy_{name.replace('.', '_')}"
        sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(Path(file).parent)]
        strategies[name] = getattr(import_module(f"{package}.{Path(file).stem}"), class_name)()
        strategies[name].name, strategies[name].is_trial = name, is_trial
    return strategies


def stand_in(setup: Setup) -> Setup:
    """The Setup without what a dry run cannot see."""
    for strategy in registry().strategies.values():
        setup = strategy.stand_in(setup)
    return setup
