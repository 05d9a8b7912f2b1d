"""Conversations as text, in the form that the model was tuned on."""

from collections.abc import Mapping, Sequence
from typing import Any

from autofit.data.table import shown
from autofit.errors import BadInput, first_line
from autofit.programs.tasks.encoding import as_list, as_text

# ShareGPT's names for the speakers.
_ROLES = {"human": "user", "gpt": "assistant"}


def as_turns(value: Any) -> list[dict[str, Any]] | None:
    """The turns of a conversation, or None where the value is ordinary text."""
    if isinstance(value, str):
        is_spelled_list = value.startswith("[{") and ("role" in value or "from" in value)
        value = as_list(value) if is_spelled_list else None
        if not value or not isinstance(value[0], Mapping) or not {"role", "from"} & set(value[0]):
            return None
    return [_turn(turn) for turn in value] if isinstance(value, list) else None


def _turn(turn: Any) -> dict[str, Any]:
    # Arrow gives every turn the keys of all turns, and templates test for a key, not for its value.
    items = turn.items() if isinstance(turn, Mapping) else ()
    fields = {key.strip().lower(): value for key, value in items if value is not None}
    role, content = (
        fields.pop("role", fields.pop("from", None)),
        fields.pop("content", fields.pop("value", None)),
    )
    if not isinstance(role, str) or (content is None and "tool_calls" not in fields):
        raise BadInput(f'{shown(turn)} is not a chat turn; write {{"role": ..., "content": ...}}')
    if isinstance(content, list):
        content = "".join(
            as_text(part.get("text") if isinstance(part, Mapping) else part) for part in content
        )
    return {**fields, "role": _ROLES.get(role, role), "content": as_text(content)}


def render(turns: Sequence[Mapping[str, Any]], tokenizer: Any) -> str:
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        return "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False))
    except (TemplateError, TypeError) as error:
        raise BadInput(
            f"the model's chat template refuses this conversation ({first_line(error)}); correct its turns"
        ) from None
