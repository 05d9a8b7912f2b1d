"""The options that a running script may take: from its command line, its parser, and the settings that it holds.

Only counts and switches are kept, so no secret is. Each is a guess until a run with another value has confirmed it.
"""

import gc
import inspect
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from autofit.hooks.startup import wrap_when_imported
from autofit.inject.batching.own_code import callers, is_own, is_own_frame, variables_of
from autofit.inject.events import Setting
from autofit.setup import OPTION

# What programs call the object that holds their settings.
_HOLDER = re.compile(
    r"(.*_)?(args|cfg|conf|config|flags|hparams|opts?|options|overrides|params|settings)", re.I
)
_DEPTH, _MOST = 4, 4000
_SWITCHES = {"true": True, "false": False}


def typed(words: Sequence[str]) -> Iterator[Setting]:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        option, equals, text = word.partition("=")
        text = text if equals else following if word.startswith("-") else ""
        value = int(text) if text.isdecimal() and len(text) < 10 else _SWITCHES.get(text.lower())
        if value is not None and OPTION.fullmatch(option):
            yield Setting(option.lstrip("-+"), option + equals, value)


class SettingsFinder:
    def __init__(self) -> None:
        self._actions: list[Any] = []
        self._reads_arguments = False
        wrap_when_imported("argparse:Action.__init__", self._made_action)
        sys.addaudithook(self._audit)

    def _made_action(self, initialise: Any, action: Any, *args: Any, **kwargs: Any) -> None:
        initialise(action, *args, **kwargs)
        self._actions.append(action)

    def _audit(self, event: str, args: Any) -> None:
        if event == "exec" and isinstance(code := args[0], CodeType) and is_own(None, code.co_filename):
            self._reads_arguments |= _names_arguments(code)

    def find(self, frame: FrameType) -> tuple[Setting, ...]:
        """The surest first. `frame` is one that the script's own frames lead to."""
        words, held = sys.argv[1:], list(_held(frame))
        given, parsed = list(typed(words)), list(self._parsed(held))
        # An option that was typed keeps its spelling, and gets the name that its parser has for it.
        names = {one.option: one.name for one in parsed}
        given = [one.replace(name=names.get(one.option.rstrip("="), one.name)) for one in given]
        typed_names = {one.name for one in given} | {one.option.rstrip("=") for one in given}
        found = [*given, *(one for one in parsed if one.name not in typed_names)]
        # Without a parser that lists them, an override is taken to look like those that were typed.
        if "omegaconf" in sys.modules or any(re.match(r"\+*[A-Za-z_][\w.]*=", word) for word in words):
            found += [one for one in held if one.name not in typed_names]
        elif self._reads_arguments and not parsed and not any(word.isdecimal() for word in words[:1]):
            guesses = (one for one in held if one.name not in typed_names and one.option[0] != "+")
            found += [one.replace(option=f"--{one.option}", is_guess=True) for one in guesses]
        return tuple(dict.fromkeys(found))[:_MOST]

    def _parsed(self, held: Sequence[Setting]) -> Iterator[Setting]:
        """Those of argparse and what is built on it, and those of click and typer."""
        options = [
            (one.dest, one.option_strings, one.default, one.nargs == 0)
            for one in self._actions
            if one.dest != "help"
        ]
        objects = gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if _is_option(kind)}
        options += [(one.name, one.opts, one.default, one.is_flag) for one in objects if type(one) in kinds]
        now = {one.name: one.value for one in reversed(held)}
        for name, spellings, default, is_switch in options:
            values = [value for value in (now.get(name, default), default) if isinstance(value, int | None)]
            for option in sorted(spellings, key=len, reverse=True):
                yield from (Setting(str(name), option, value, bool(is_switch)) for value in values)


def _is_option(kind: type) -> bool:
    return any(vars(base).get("param_type_name") == "option" for base in kind.__mro__)


def _names_arguments(code: CodeType) -> bool:
    inner = (one for one in code.co_consts if isinstance(one, CodeType))
    return bool({"argv", "Fire"} & set(code.co_names)) or any(map(_names_arguments, inner))


def _held(frame: FrameType) -> Iterator[Setting]:
    """From the outermost frame, which has the whole of a nested config."""
    seen: set[int] = set()
    for caller in reversed(list(callers(frame, set()))):
        variables = variables_of(caller)
        if is_own_frame(caller):
            code = caller.f_code
            names = variables if code.co_name == "<module>" else code.co_varnames[: code.co_argcount]
            yield from _flat({name: variables.get(name) for name in names}, "", 1)
        with suppress(Exception):
            variables = {**vars(variables["self"]), **variables}
        for name, value in variables.items():
            if _HOLDER.fullmatch(str(name)) and id(value) not in seen:
                seen.add(id(value))
                yield from _flat(value, "", _DEPTH)


def _flat(holder: Any, prefix: str, depth: int) -> Iterator[Setting]:
    values = holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
    for key in [key for key in values if isinstance(key, str)][:_MOST]:
        with suppress(Exception):  # A value may be missing, or refer to one that is.
            value = values[key]
            if key == "_target_":
                yield from _of_target(value, prefix, values)
            elif key.startswith("_"):
                continue
            elif isinstance(value, int | None):
                yield Setting(prefix + key, f"{prefix}{key}=", value)
            elif depth > 1 and not callable(value):
                yield from _flat(value, f"{prefix}{key}.", depth - 1)


def _of_target(target: str, prefix: str, given: Any) -> Iterator[Setting]:
    """In Hydra's configs a section stands for a call, and `+` adds an argument that it leaves out."""
    module, _, name = target.rpartition(".")
    for parameter in inspect.signature(getattr(sys.modules[module], name)).parameters.values():
        if parameter.name not in given and isinstance(parameter.default, int | None):
            yield Setting(prefix + parameter.name, f"+{prefix}{parameter.name}=", parameter.default)
