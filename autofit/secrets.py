"""Tell tokens, keys and passwords from other settings, so that none is stored or printed."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence

from autofit.errors import BadInput

HIDDEN = "<secret>"

# The words of a name are joined by _ before these are matched.
_SECRET_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|secret|apikey|authorization|access_key_id"
    r"|(api|access|auth|secret|private|license|account|wandb)_key"
    r"|(api|access|auth|bearer|refresh|session|secret|security|hub|hf|huggingface)_token)$|^token$"
)
# `slack_token` is a secret and `eos_token` is none, which only the value tells.
_DOUBTFUL_NAME = re.compile(r"(^|_)(token|key|auth|credentials?|pat|pass)$")
# Twelve letters and digits in a row, as in what services hand out and in no word, path or token of a vocabulary.
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{12}")
# The last three stand before a secret in an HTTP header.
_SWITCHES = ("", "true", "false", "none", "null", "bearer", "basic", "token")
_SECRET_TEXT = re.compile(
    # The prefixes of Hugging Face, GitHub, GitLab, OpenAI and Anthropic, Slack, Weights & Biases and AWS.
    r"(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|sk-(proj-|ant-)[\w-]{20,}|sk-[A-Za-z0-9]{20,}|xox[abprs]-[\w-]{10,}|wandb_v1_\w{20,}|A[KS]IA[A-Z0-9]{16})"
    # In an address: a user with a password, a webhook, and a signature or token in the query.
    r"|(?<=://)[^\s/:@]*:[^\s/]+(?=@)"
    r"|(?:(?<=hooks\.slack\.com/services/)|(?<=discord\.com/api/webhooks/))[\w/-]+"
    r"|(?i:(?<=[?&]sig=)|(?<=[?&-]signature=)|(?<=[?&_-]token=)(?=[\w%.~-]{16})|(?<=[?&]api_key=))[\w%.~-]+"
    r"|(?:(?<=Bearer )|(?<=: Basic )|(?<=: Token ))(?=[A-Za-z]*[\d=]|[A-Za-z]{16})[\w.~+/=-]{8,}|(?<=login )[0-9a-f]{40}"
)
# In a stored command: <AUTOFIT_SECRET_1>.
_VARIABLE = "AUTOFIT_SECRET_"
_PLACE = re.compile(rf"<{_VARIABLE}(\d+)>")
# A secret that is shorter may be another word, or a part of one, by chance.
_SHORTEST_UNIQUE = 8
# An option that takes a value, unlike --use-auth-token.
_OPTION = r"--?(?!(?:use|no)[-_])[A-Za-z][\w.-]*"
# --name VALUE, name=VALUE and "name": VALUE. Code such as token=os.environ[...] has no value.
_PAIR = re.compile(
    rf"""(?<![\w.-])(?=({_OPTION}(?= )|[\w.+-]+(?=["']?\s*[=:]))["']?\s*[=: ]\s*"""
    r"""(?:"([^"]+)"|'([^']+)'|(?!--)([^\s"',;&|(){}\[\]]+)(?![^\s"',;&|)}\]])))"""
)
# A shell's variable, or a secret's place.
_NO_VALUE = rf"\$\{{?[A-Z_]+\}}?|.*{_PLACE.pattern}.*"


def secrets_in(name: str, value: object) -> list[str]:
    """The value, if its name says that it is a secret; else those parts of it that look like one.

    The name may be spelled `hub_token`, `--hub-token`, `HF_TOKEN`, `logger.apiKey` or "".
    """
    if isinstance(value, bool) or not isinstance(value, str | int) or str(value).lower() in _SWITCHES:
        return []
    text = str(value)
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", name)).lower()
    if _SECRET_NAME.search(words) or (_DOUBTFUL_NAME.search(words) and _RANDOM.search(text)):
        return [text]
    return [found[0] for found in _SECRET_TEXT.finditer(text)]


def _named_values(words: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """Each value in a command with its word's index and its name, also inside a line for a shell, or JSON."""
    for index, word in enumerate(words):
        found = [
            ("", word),
            *((match[1], match[2] or match[3] or match[4]) for match in _PAIR.finditer(word)),
        ]
        if index and re.fullmatch(_OPTION, words[index - 1]) and not word.startswith("--"):
            found.append((words[index - 1], word))
        if whole := re.fullmatch(r"([-+]*[\w.-]+)=(.+)", word):
            found.append((whole[1], whole[2]))
        yield from ((index, name, value) for name, value in found)


def _in_command(words: Sequence[str]) -> list[tuple[int, str, str]]:
    """The secrets, in order. That of a variable counts under any name."""
    found = [
        (index, name, secret)
        for index, name, value in _named_values(words)
        for secret in secrets_in(name, value)
        if not re.fullmatch(_NO_VALUE, secret)
    ]
    found += [
        (index, "", one) for one in _in_environment() for index, word in enumerate(words) if one in word
    ]
    return sorted(found, key=lambda one: one[0])


def _in_environment() -> list[str]:
    found = [secret for name, value in os.environ.items() for secret in secrets_in(name, value)]
    return [secret for secret in found if len(secret) >= _SHORTEST_UNIQUE]


def without_secrets(command: Sequence[str]) -> tuple[str, ...]:
    """In the place of each secret stands the variable that `with_secrets` takes it from."""
    words, found = list(command), _in_command(command)
    places = [int(number) for word in words for number in _PLACE.findall(word)]
    in_order = dict.fromkeys(secret for _, _, secret in found)
    for secret in sorted(in_order, key=len, reverse=True):
        if not any(secret in word for word in words):  # It was a part of a longer one.
            continue
        places.append(max(places, default=0) + 1)
        for index, word in enumerate(words):
            if len(secret) >= _SHORTEST_UNIQUE:
                words[index] = word.replace(secret, f"<{_VARIABLE}{places[-1]}>")
            elif any((index, secret) == (at, one) for at, _, one in found):
                words[index] = re.sub(_whole(secret), f"<{_VARIABLE}{places[-1]}>", word)
    return tuple(words)


def with_secrets(stored: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """The stored command as it was. A secret comes from its variable, or from the same option among `arguments`."""
    given = {name: value for _, name, value in _named_values(arguments) if name}
    values = {
        place[0]: given[name]
        for _, name, value in _named_values(stored)
        if name in given and (place := _PLACE.fullmatch(value))
    }
    places = dict.fromkeys(place[0] for word in stored for place in _PLACE.finditer(word))
    values |= {place: os.environ[place[1:-1]] for place in places if place[1:-1] in os.environ}
    if missing := [place[1:-1] for place in places if place not in values]:
        raise BadInput(
            f"an export stores no secrets, and its command needs {len(missing)}:\n  {shlex.join(stored)}\n"
            f"Set {' and '.join(missing)} in the environment, or give the whole command: autofit run DIR -- COMMAND"
        )
    return [_PLACE.sub(lambda place: values[place[0]], word) for word in stored]


def hide_secrets(text: str, command: Sequence[str]) -> str:
    """What a command has printed, without its secrets, those of the environment, and what looks like one."""
    known = {*(secret for _, _, secret in _in_command(command)), *_in_environment()}
    for secret in sorted(known, key=len, reverse=True):
        text = re.sub(re.escape(secret) if len(secret) >= _SHORTEST_UNIQUE else _whole(secret), HIDDEN, text)
    return _SECRET_TEXT.sub(HIDDEN, text)


def _whole(word: str) -> str:
    return rf"(?<!\w){re.escape(word)}(?!\w)"
