"""Write new values of its own options into a command.

An option is spelt as it is typed. One that ends in `=` takes its value in the same word, as `data.batch_size=` and
`--batch_size=` do. Any other takes it in the next word, or is a switch, whose value is empty.
"""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from autofit.setup import Setup

_VARIABLE = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)


def variables_before(command: Sequence[str]) -> int:
    """How many words at its start are `NAME=value`."""
    return next((at for at, word in enumerate(command) if not _VARIABLE.fullmatch(word)), len(command))


def executable(command: Sequence[str]) -> list[str]:
    """As a shell would start it."""
    return ["env", *command] if variables_before(command) else list(command)


def script_name() -> str:
    """That of the script or the module that this Python runs."""
    return Path(sys.orig_argv[-len(sys.argv)]).name if sys.argv[0] != "-c" else "-c"


def is_wrapped(command: Sequence[str], script: str) -> bool:
    """Whether the script is started by another, whose words are not the command's."""
    return all(Path(word).name != script for word in command)


def changed_command(command: Sequence[str], setup: Setup, copies: Mapping[str, str]) -> list[str]:
    """`copies` has the path of an edited copy for each config file. A wrapper gets no option that it had not."""
    return _changed(command, setup.arguments, copies, adds=not is_wrapped(command, setup.script))


def change_own_arguments(setup: Setup, copies: Mapping[str, str]) -> None:
    """In a Python that a wrapper has started. Those that it starts itself get their arguments from it."""
    if script_name() == setup.script and not os.environ.get("AUTOFIT_ARGUMENTS_CHANGED"):
        os.environ["AUTOFIT_ARGUMENTS_CHANGED"] = "1"
        # A variable of the wrapper's is no option of the script's.
        own = {name: text for name, text in setup.arguments.items() if name.rstrip("=") not in os.environ}
        sys.argv[1:] = _changed(sys.argv[1:], own, copies, adds=True)


def _changed(
    command: Sequence[str], arguments: Mapping[str, str], copies: Mapping[str, str], *, adds: bool
) -> list[str]:
    words = []
    for word in command:
        name, equals, value = word.rpartition("=")
        words.append(copies.get(word) or name + equals + copies.get(value, value))
    for option, value in arguments.items():
        is_joined = option.endswith("=")
        found = [
            at for at, word in enumerate(words) if (word.startswith(option) if is_joined else word == option)
        ]
        if not found:
            words += ([option + value] if is_joined else [option, *filter(None, [value])]) if adds else []
        elif is_joined:
            words[found[-1]] = option + value
        elif value:
            words[found[-1] + 1 : found[-1] + 2] = [value]
    return words
