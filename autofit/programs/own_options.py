"""Which of a command's own options set its batch, its accumulation and its checkpointing. A name is only a guess."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from autofit.configs.documents import read_document
from autofit.errors import BadInput
from autofit.inject.events import Observations, Setting
from autofit.inject.observe.settings import typed
from autofit.setup import OPTION_ROLES, Setup, Value

# What programs call the samples of a step, where they work out the accumulation from that.
_WHOLE_STEP = re.compile(r".*((global|total|effective|nominal).*(batch|bs).*|\bnbs)", re.IGNORECASE)
_CONFIGS = (".yaml", ".yml", ".json")


class OwnOptions:
    def __init__(self, command: Sequence[str], seen: Observations, named: Mapping[str, str]) -> None:
        """`named` has the options that the user has named, by their roles."""
        self._own, self._ranks = seen.setup, seen.world_size
        sure = [one for one in seen.settings if not one.is_guess]
        guessed = [one for one in seen.settings if one.is_guess]
        settings = [*sure, *typed(command), *_in_files(command), *guessed]
        self._names_whole_step = any(_WHOLE_STEP.fullmatch(one.name) and one.value for one in settings)
        # For each role the options that may have it, the likeliest first.
        self._left: dict[str, list[Setting]] = {}
        for role in OPTION_ROLES:
            if role in named:
                self._left[role] = [self._named(role, named[role], settings, command)]
            else:
                found = [one for one in settings if one.could_be(role) and self._has_value(role, one)]
                self._left[role] = sorted(found, key=lambda one: one.value is None)
        # Why a role has no option left.
        self.refuted: dict[str, str] = {}

    def _has_value(self, role: str, setting: Setting) -> bool:
        """Whether it has the value that the run showed, for one rank or for all."""
        if role == "checkpointing":
            return setting.value is False
        own = self._own.training.get(OPTION_ROLES[role], 0)
        if not setting.value:  # Left to a default.
            return role == "eval-batch" or (role == "accumulation" and own == 1)
        return setting.value in (own, own * self._ranks)

    def _named(self, role: str, name: str, settings: Sequence[Setting], command: Sequence[str]) -> Setting:
        def plain(text: str) -> str:
            return text.strip("-+=").replace("-", "_")

        known = [one for one in settings if plain(name) in (plain(one.name), plain(one.option))]
        if known:
            return min(known, key=lambda one: not self._has_value(role, one))
        is_switch = role == "checkpointing" and name.startswith("-") and not name.endswith("=")
        assigns = "." in name or any(re.match(r"\+*[A-Za-z_][\w.]*=", word) for word in command[1:])
        option = name if name.startswith(("-", "+")) or assigns else f"--{name}"
        return Setting(plain(name), option if is_switch else option.rstrip("=") + "=", None, is_switch)

    def of(self, role: str) -> Setting | None:
        return next(iter(self._left[role]), None)

    @property
    def may_keep_its_step(self) -> bool:
        """Whether the script may work out its accumulation by itself, which a run then tells."""
        batch = self.of("batch")
        is_micro = batch is not None and bool(re.search("micro|device", batch.name, re.IGNORECASE))
        return "own accumulation" not in self.refuted and (
            self._own.grad_accum > 1 or self._names_whole_step or is_micro
        )

    def refute(self, role: str, reason: str, *, for_good: bool = False) -> None:
        """Go on to the role's next option. Where one way to set it has failed, that way is given up for all roles."""
        self.refuted[role] = reason
        if role not in self._left or (wrong := self.of(role)) is None:
            return
        left = [one for one in self._left[role] if (one.name, one.file) != (wrong.name, wrong.file)]
        self._left[role] = [] if for_good else left
        for other, settings in self._left.items():
            alike = (wrong.is_guess, wrong.file)
            if wrong.is_guess or (self.of(role) or wrong).file != wrong.file:
                self._left[other] = [one for one in settings if (one.is_guess, one.file) != alike]

    def written(self, training: Mapping[str, Any]) -> Setup:
        """The changes to the command that stand for these TrainingArguments. One that has no option is left out."""
        arguments: dict[str, str] = {}
        files: dict[str, dict[str, Value]] = {}
        for role, name in OPTION_ROLES.items():
            if name not in training or (setting := self.of(role)) is None:
                continue
            value = training[name]
            if setting.value and role != "checkpointing":  # It may count for all ranks.
                value = int(Fraction(setting.value, self._own.training.get(name, setting.value)) * value)
            if setting.file:
                files.setdefault(setting.file, {})[setting.option] = value
            else:
                arguments[setting.option] = "" if setting.takes_no_value else str(value)
        return Setup(arguments=arguments, files=files)


def _in_files(command: Sequence[str]) -> Iterator[Setting]:
    for word in (word.rpartition("=")[2] for word in command):
        with suppress(BadInput, OSError):
            if word.lower().endswith(_CONFIGS) and Path(word).is_file():
                yield from _in_section(read_document(word, "the config"), "", word)


def _in_section(values: Mapping[Any, Any], prefix: str, file: str) -> Iterator[Setting]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _in_section(value, f"{prefix}{key}.", file)
        elif isinstance(value, int | None):
            yield Setting(f"{prefix}{key}", f"{prefix}{key}", value, file=file)
