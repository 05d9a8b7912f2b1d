"""Finds the secrets in a user's settings, and takes them out of a copy of their file."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from autofit.configs.documents import read_with_text
from autofit.configs.editing import is_json, written_afresh
from autofit.configs.read import mapping
from autofit.errors import BadInput
from autofit.secrets import HIDDEN, secrets_in

_COMMENT = re.compile(r"(?<!\S)(#|//).*|(?<!\S)/\*(?s:.*?)\*/")
# A setting as a comment may hold it, such as `# hub_token: ...`.
_ASSIGNMENT = re.compile(r"""([\w.-]+)["']?[ \t]*[:=][ \t]*["']?([^\s"',]{8,})""")


def secret_keys(values: Mapping[str, Any]) -> dict[str, list[str]]:
    """Each key that holds secrets, at any depth and spelled `outer.inner`, with those secrets."""
    found: dict[str, list[str]] = {}
    for path, value in _settings_in(values, ()):
        for secret in _secrets(path[-1], value):
            found.setdefault(".".join(path), []).append(secret)
    return found


def without_secrets(path: Path, text: str) -> str:
    """The file's text less the lines of its secrets, and with those in its comments hidden.

    Where a secret shares its line with another setting, the file is written afresh.
    """
    values = read_with_text(path, "", text)[0]
    wanted = redacted(values)
    secrets = {secret for found in secret_keys(values).values() for secret in found}
    kept = "".join(line for line in text.splitlines(True) if not any(secret in line for secret in secrets))
    if secrets and is_json(text):  # Strict JSON takes no comma after the last value.
        kept = re.sub(r",(\s*[}\]])", r"\1", kept)
    kept = _COMMENT.sub(_hidden, kept)
    with suppress(BadInput):
        if kept == text or read_with_text(path, "", kept)[0] == wanted:
            return kept
    return written_afresh(wanted, like=text)


def _secrets(name: str, value: object) -> list[str]:
    """`to_dict()` writes a token's name in its place, as in <HUB_TOKEN>."""
    if isinstance(value, str) and value.lstrip().startswith("{"):  # Trainer takes its dicts as JSON text too.
        return _named_in(value)
    return [] if value == f"<{name.upper()}>" else secrets_in(name, value)


def _named_in(text: str) -> list[str]:
    named = (secret for name, value in _ASSIGNMENT.findall(text) for secret in secrets_in(name, value))
    return [*named, *secrets_in("", text)]


def _settings_in(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _settings_in(item, (*path, str(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _settings_in(item, path)
    else:
        yield path, value


def redacted(value: Any, name: str = "") -> Any:
    """The value without the secrets in it."""
    if isinstance(value, Mapping):
        kept = {key: redacted(item, str(key)) for key, item in value.items()}
        return {key: item for key, item in kept.items() if not _secrets(str(key), item)}
    if isinstance(value, str) and _secrets("", value):
        with suppress(ValueError):
            return redacted(mapping(value), name)
    if isinstance(value, list):
        return [redacted(item, name) for item in value if not _secrets(name, item)]
    return value


def _hidden(comment: re.Match[str]) -> str:
    text = comment[0]
    for secret in _named_in(text):
        text = text.replace(secret, HIDDEN)
    return text
