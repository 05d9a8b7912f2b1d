"""Tell tokens, keys and passwords from other settings, so that none is stored or printed."""

import re

HIDDEN = "<secret>"

# The words of a name are joined by _ before these are matched.
_SECRET_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|secret|apikey|authorization|access_key_id"
    r"|(api|access|auth|secret|private|license|account|wandb)_key"
    r"|(api|access|auth|bearer|refresh|session|secret|security|hub|hf|huggingface)_token)$|^token$"
)
# `slack_token` is a secret and `eos_token` is none, which only the value tells.
_DOUBTFUL_NAME = re.compile(r"(^|_)(token|key|auth|credentials?|pat|pass|pwd)$")
# One long word with a digit, or in both cases: what services hand out, and no token of a vocabulary.
_RANDOM = re.compile(r"(?=.*\d|.*[a-z][A-Z])[\w+=:.~-][\w+=:./~-]{15,}", re.ASCII)
_SWITCHES = ("", "true", "false", "none", "null")
_SECRET_TEXT = re.compile(
    # The prefixes of Hugging Face, GitHub, GitLab, OpenAI and Anthropic, Slack, Weights & Biases and AWS.
    r"(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|sk-(proj-|ant-)[\w-]{20,}|sk-[A-Za-z0-9]{20,}|xox[abprs]-[\w-]{10,}|wandb_v1_\w{20,}|A[KS]IA[A-Z0-9]{16})"
    # In an address: a user with a password, a webhook, and a signature or token in the query.
    r"|(?<=://)[^\s/:@]*:[^\s/]+(?=@)"
    r"|(?:(?<=hooks\.slack\.com/services/)|(?<=discord\.com/api/webhooks/))[\w/-]+"
    r"|(?i:(?<=[?&]sig=)|(?<=[?&-]signature=)|(?<=[?&_-]token=)(?=[\w%.~-]{16})|(?<=[?&]api_key=))[\w%.~-]+"
    r"|(?<=Bearer )[\w.~+/=-]{16,}"
)


def is_secret(name: str, value: object) -> bool:
    """Whether the value of an option, a key or a variable is a secret, or holds one.

    The name may be spelled `hub_token`, `--hub-token`, `HF_TOKEN`, `logger.apiKey` or "".
    """
    return bool(secrets_in(name, value))


def secrets_in(name: str, value: object) -> list[str]:
    """The value, if its name says that it is a secret; else those parts of it that look like one."""
    if isinstance(value, bool) or not isinstance(value, str | int) or str(value).lower() in _SWITCHES:
        return []
    text = str(value)
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", name)).lower()
    if _SECRET_NAME.search(words) or (_DOUBTFUL_NAME.search(words) and _RANDOM.fullmatch(text)):
        return [text]
    return [found[0] for found in _SECRET_TEXT.finditer(text)]
