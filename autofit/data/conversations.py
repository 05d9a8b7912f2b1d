"""Conversations in the forms of OpenAI, Anthropic, Gemini and ShareGPT, as the turns that chat templates take."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from autofit.data.limits import spelled_value
from autofit.data.table import as_text, is_blank, shown
from autofit.errors import BadInput

# `role` and `content`, and where they apply `tool_calls`, `reasoning_content` and `weight` (0 is not scored).
Turn = dict[str, Any]
Note = Callable[[str], None]

ROLES = ("system", "user", "assistant", "tool")
REASONING = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "chatbot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
_SPELLED_LIST = re.compile(r"""\s*\[\s*["']?\{""")
_SPEAKER = ("role", "from", "speaker")
_CONTENT = ("content", "value", "parts", "text")


def is_turn(value: object) -> bool:
    return isinstance(value, dict) and any(str(value.get(key)).lower() in _ROLES for key in _SPEAKER)


def as_row(value: object) -> object:
    """A bare text or conversation as a row with that one column."""
    if isinstance(value, str):
        return {"text": value}
    return {"messages": value} if isinstance(value, list) and value and is_turn(value[0]) else value


def is_spelled_list(value: object) -> bool:
    return isinstance(value, str) and bool(_SPELLED_LIST.match(value))


def as_turns(value: Any, note: Note) -> list[Turn] | None:
    """The turns of a conversation, or None where the value is ordinary text."""
    if isinstance(value, str):
        value = spelled_value(value) if is_spelled_list(value) else None
        if not value or not is_turn(_parsed(value[0])):
            return None
    value = value.tolist() if hasattr(value, "tolist") else [value] if is_turn(value) else value
    if not isinstance(value, list):
        return None
    return [turn for item in value for turn in _turns(_parsed(item), note)]


def as_tools(value: object) -> list[dict[str, Any]]:
    """The tools' schemas in OpenAI's form."""
    tools = [] if is_blank(value) else _parsed(value)
    tools = [_parsed(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadInput(
            f"{shown(value)} is not a list of tools; write their JSON schemas, or remove the column"
        )
    for at, tool in enumerate(map(_without_nulls, tools)):
        tool = {"parameters" if key == "input_schema" else key: item for key, item in tool.items()}
        tools[at] = tool if "function" in tool else {"type": "function", "function": tool}
    return tools


def has_answer(turn: Turn) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


def _parsed(value: object) -> Any:
    """A cell of a CSV file, and some columns of Parquet, hold their lists and objects as text."""
    parsed = spelled_value(value) if isinstance(value, str) else None
    return value if parsed is None else parsed


def _without_nulls(value: object) -> Any:
    """Arrow gives every object the keys of all the objects in its column."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _is_plain(value: object) -> bool:
    """Nearly every turn is, and needs none of the work below."""
    if type(value) is not dict or len(value) != 2 or value.get("role") not in ("user", "assistant", "system"):
        return False
    content = value.get("content")
    return type(content) is str and content == as_text(content) and not is_blank(content)


def _turns(value: Any, note: Note) -> list[Turn]:
    """One turn, after a turn for each tool result that it holds."""
    if _is_plain(value):
        return [dict(value)]
    items = value.items() if isinstance(value, Mapping) else ()
    turn = {str(key).strip().lower(): item for key, item in items if item is not None}
    speaker, content = _take(turn, _SPEAKER), _take(turn, _CONTENT)
    role = _ROLES.get(speaker.strip().lower(), speaker) if isinstance(speaker, str) else None
    if role is None or (content is None and role not in ("assistant", "system", "tool")):
        raise BadInput(f'{shown(value)} is not a chat turn; write {{"role": ..., "content": ...}}')
    calls = _parsed(_take(turn, ("tool_calls", "function_call")))
    if speaker == "function_call":
        calls, content = _parsed(content), None
    calls = [_call(call) for call in (calls if isinstance(calls, list) else [calls] if calls else [])]
    thoughts, results = [as_text(_take(turn, REASONING))], list[Turn]()
    if role == "tool":
        content = _result(content, note)
    elif isinstance(content, list | dict):
        content = _parts_text(content, calls, results, thoughts, note)
    turn |= {"role": role, "content": as_text(content)}
    if calls:
        turn["tool_calls"] = calls
    if any(thoughts):
        turn["reasoning_content"] = "".join(thoughts)
    if is_blank(turn["content"]) and not calls:
        if results:
            return results
        if role == "assistant":
            turn["weight"] = 0
    return [*results, turn]


def _parts_text(parts: object, calls: list[Any], results: list[Turn], thoughts: list[str], note: Note) -> str:
    """The text of a turn's parts. Those of other kinds are added to the lists."""
    texts = []
    for part in parts if isinstance(parts, list) else [parts]:
        part = _without_nulls(part) if isinstance(part, Mapping) else {"text": part}
        kind = part.get("type") or next(iter(part), "text")
        if kind in ("tool_use", "tool_call", "functionCall"):
            calls.append(_call(part.get(kind, part)))
        elif kind in ("tool_result", "functionResponse"):
            result = {"role": "tool", "content": _result(part.get("content", part.get(kind)), note)}
            results.append(result | ({"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}))
        elif kind in ("thinking", "reasoning"):
            thoughts.append(as_text(part.get(kind, part.get("text"))))
        elif "text" in part or kind in ("text", "refusal"):
            texts.append(as_text(_take(part, ("text", "value", "content", "refusal"))))
        else:
            note(f"Parts of the kind {shown(kind)} are left out, since this task reads only text")
    return "".join(texts)


def _result(content: object, note: Note) -> str:
    parts = content if isinstance(content, list) else []
    if any(isinstance(part, Mapping) and part.get("type") == "text" for part in parts):
        return _parts_text(content, [], [], [], note)
    return as_json(content) if isinstance(content, list | dict) else as_text(content)


def _call(value: object) -> dict[str, Any]:
    call = _parsed(value)
    function = _parsed(call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadInput(f'{shown(value)} is not a tool call; write {{"name": ..., "arguments": ...}}')
    arguments = _take(_without_nulls(function), ("arguments", "input", "args", "parameters")) or {}
    # Templates want the arguments as an object, where OpenAI has them as text.
    body = {"type": "function", "function": {"name": function["name"], "arguments": _parsed(arguments)}}
    return body | ({"id": call["id"]} if call.get("id") else {})


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
