"""Reach into other libraries so that a rename there fails loudly, and names the library's version."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from autofit.errors import AutofitError


def lookup(path: str) -> Any:
    """The object at `package.module:Class.name`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise changed(path.partition(":")[0], path.replace(":", ".")) from error


def attribute(owner: object, name: str) -> Any:
    """A private attribute of a library's object."""
    if not hasattr(owner, name):
        raise changed(type(owner).__module__, f"{type(owner).__name__}.{name}")
    return getattr(owner, name)


def changed(module: str, what: str) -> AutofitError:
    library = module.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "of an unknown version")
    return AutofitError(
        f"{library} {version} has no {what}, which autofit needs; upgrade autofit, or use another {library}"
    )


def replace(path: str, value: object, stack: ExitStack | None = None) -> Any:
    """Put the value in the place of the object at `path`, for good or while `stack` is open. Returns that object."""
    original = lookup(path)
    module, _, qualified = path.partition(":")
    inside, _, name = qualified.rpartition(".")
    owner = lookup(f"{module}:{inside}")
    if stack is not None:
        is_own = name in getattr(owner, "__dict__", ())
        stored = inspect.getattr_static(owner, name, original)
        stack.callback(setattr, owner, name, stored) if is_own else stack.callback(delattr, owner, name)
    setattr(owner, name, value)
    return original


def wrap(path: str, wrapper: Callable[..., Any], stack: ExitStack | None = None) -> None:
    """Route the calls of a function or a method through `wrapper`, which gets the original as its first argument."""
    original = lookup(path)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    replace(path, call, stack)
