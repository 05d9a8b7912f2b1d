"""Conversations as text in the form that the model was tuned on, and which of that text the assistant wrote."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from os.path import commonprefix
from typing import Any

from autofit.data.conversations import REASONING, Note, Turn, as_json, has_answer
from autofit.data.table import as_bad_input
from autofit.errors import BadInput
from autofit.library_types import Tokenizer

Span = tuple[int, int]
Tools = Sequence[dict[str, Any]]

# Stands for a part of a conversation, to see where a template puts that part, if anywhere.
_MARK = "Zq9markZq"
# Stands for an image in a turn's text: Unicode's object replacement character.
IMAGE = "\ufffc"
_GENERATION = re.compile(r"\{%-?\s*generation\s*-?%\}")
_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")
_USER: Turn = {"role": "user", "content": "Hello"}
_ASSISTANT: Turn = {"role": "assistant", "content": "Hello"}
_CALL_ID = "call00000"  # Mistral's template wants nine characters.


class Template:
    """A tokenizer's chat template, or `role: content` lines where it has none."""

    def __init__(self, tokenizer: Tokenizer, *, has_images: bool = False) -> None:
        self.tokenizer, self._has_images = tokenizer, has_images
        self.exists = bool(tokenizer.chat_template)
        # The templates of some vision models take a turn's content only as a list of parts.
        self._wants_parts = False
        asked = [{**_USER, "content": _MARK}, _ASSISTANT]
        if not self._shows(asked):
            self._wants_parts = True  # Kept only if it helps.
            self._wants_parts = self._shows(asked)
        self._has_system = self._shows([{"role": "system", "content": _MARK}, _USER, _ASSISTANT])
        function = {"name": _MARK, "description": "", "parameters": {"type": "object", "properties": {}}}
        self._has_tools = self._shows([_USER, _ASSISTANT], [{"type": "function", "function": function}])
        result = {"role": "tool", "content": f"{_MARK}result", "tool_call_id": _CALL_ID}
        exchange = self._shown([_USER, _calling(""), result, _ASSISTANT])
        self._has_calls = f"{_MARK}call" in exchange and f"{_MARK}result" in exchange
        self._has_text_beside_calls = f"{_MARK}text" in self._shown([_USER, _calling(f"{_MARK}text")])
        keys = (key for key in REASONING if self._shows([_USER, {**_ASSISTANT, key: _MARK}]))
        self._reasoning_key = next(keys, None)
        thought = [_USER, self._adapted({**_ASSISTANT, "reasoning_content": _MARK}, lambda _: None)]
        # In an earlier answer, and in the last.
        self._keeps_reasoning = self._shows([*thought, _USER, _ASSISTANT]), self._shows(thought)

    def _spelled(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        if not (self._wants_parts or self._has_images):
            return turns
        return [{**turn, "content": _parts(turn["content"], self._has_images)} for turn in turns]

    def render(self, turns: Sequence[Turn], tools: Tools = (), *, prompt: bool = False) -> str:
        """With `prompt`, it ends where the assistant would start to write."""
        if not self.exists:
            lines = [f"{turn['role']}: {turn['content']}" for turn in turns]
            return "\n".join([*lines, "assistant:"] if prompt else lines)
        options = {"tools": list(tools) or None, "tokenize": False, "add_generation_prompt": prompt}
        with as_bad_input("the model's chat template refuses this conversation", "correct its turns"):
            return str(self.tokenizer.apply_chat_template(self._spelled(turns), **options))

    def knows_role(self, role: str) -> bool:
        """Whether the template names a role of its own, as some do for documents. Most print any word."""
        comparison = rf"""role\W+(in\b[^%]*?)?['"]{re.escape(role)}['"]"""
        return bool(re.search(comparison, str(self.tokenizer.chat_template)))

    def adapted(self, turns: Sequence[Turn], tools: Tools, note: Note) -> tuple[list[Turn], Tools]:
        """The conversation with all that this template would drop or refuse written into the turns' text."""
        for turn in turns:
            has_tags = turn["role"] == "assistant" and "</think>" in turn["content"]
            if ("reasoning_content" in turn or has_tags) and not self._keeps_reasoning[turn is turns[-1]]:
                which = "an answer" if turn is turns[-1] else "earlier answers"
                note(f"The model's chat template leaves out the reasoning of {which}")
        turns = [self._adapted(dict(turn), note) for turn in turns]
        if tools and not self._has_tools:
            note("The model has no chat format for tools, so their schemas go in the system prompt")
            schemas = "\n".join(["<tools>", *map(as_json, tools), "</tools>"])
            system = turns.pop(0)["content"] if turns[0]["role"] == "system" else ""
            turns, tools = [{"role": "system", "content": paragraphs(system, schemas)}, *turns], ()
        if not self._has_system and any(turn["role"] == "system" for turn in turns):
            note("The model has no chat format for a system prompt, so it goes in the user's turn")
            as_user = {"role": "user", "joins": True}
            turns = [turn | as_user if turn["role"] == "system" else turn for turn in turns]
        return _merged(turns), tools

    def _adapted(self, turn: Turn, note: Note) -> Turn:
        if "reasoning_content" in turn:
            thought = turn.pop("reasoning_content")
            if self._reasoning_key:
                turn[self._reasoning_key] = thought
            else:
                note("The model has no chat format for reasoning, so it goes in <think> tags")
                turn["content"] = f"<think>\n{thought}\n</think>\n{turn['content']}"
        if ("tool_calls" in turn or turn["role"] == "tool") and not self._has_calls:
            note(
                "The model has no chat format for tool calls, so they go in <tool_call> and <tool_response> tags"
            )
            calls = [as_json(call["function"]) for call in turn.pop("tool_calls", ())]
            tagged = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
            turn["content"] = "\n".join(filter(None, [turn["content"], *tagged]))
            if turn["role"] == "tool":
                response = f"<tool_response>\n{turn['content']}\n</tool_response>"
                return {"role": "user", "content": response, "joins": True}
        elif "tool_calls" in turn and turn["content"] and not self._has_text_beside_calls:
            note("The model's chat template leaves out the text beside a tool call")
        return turn

    def answers(self, text: str, turns: Sequence[Turn], tools: Tools) -> list[Span]:
        """Where each scored turn is in the rendered text, from after its header through its closing token."""
        if (spans := self._marked(turns, tools)) is not None:
            return spans
        spans = []
        for index, turn in enumerate(turns):
            if not has_answer(turn):
                continue
            before = self.render(turns[:index], tools, prompt=True) if index else None
            through = text if index == len(turns) - 1 else self.render(turns[: index + 1], tools)
            if before is not None and through.startswith(before) and text.startswith(through):
                spans.append((len(before), len(through)))
            else:
                spans.append(self._by_difference(text, turns, tools, index))
        return spans

    def _marked(self, turns: Sequence[Turn], tools: Tools) -> list[Span] | None:
        """What the template's own `{% generation %}` blocks hold. None where it has none."""
        template = self.tokenizer.get_chat_template(None, list(tools) or None) if self.exists else ""
        if not _GENERATION.search(template):
            return None
        from transformers.utils.chat_template_utils import render_jinja_template

        options = {"chat_template": template, "return_assistant_tokens_mask": True}
        options |= self.tokenizer.special_tokens_map
        (spans,) = render_jinja_template([self._spelled(turns)], list(tools) or None, **options)[1]
        scored = [has_answer(turn) for turn in turns if turn["role"] == "assistant"]
        if len(spans) == len(scored):
            return list(compress(spans, scored))
        return list(spans) if spans and all(scored) else None

    def _by_difference(self, text: str, turns: Sequence[Turn], tools: Tools, index: int) -> Span:
        """For templates that write a turn differently once more follows, as those of reasoning models do."""
        calls, is_last = "tool_calls" in turns[index], index == len(turns) - 1
        # The results of a call cannot stay without it.
        marked = [*turns[:index], {**_ASSISTANT, "content": _MARK}, *(() if calls else turns[index + 1 :])]
        before, found, after = self.render(marked, tools).partition(_MARK)
        same = len(commonprefix([text, before]))  # noqa: RUF071
        if not found or self._closing.search(before, same):
            raise BadInput(
                "the assistant's turns cannot be found in what the chat template writes; pass --loss-on all"
            )
        # Two different tags may start alike.
        start = tag.start() if (tag := _OPEN_TAG.search(text, max(same - 40, 0), same)) else same
        least, most = len(text) - len(after) if not calls and text.endswith(after) else start, len(text)
        if calls and not is_last:
            marked = [*turns[: index + 1], {**turns[index + 1], "content": _MARK}, *turns[index + 2 :]]
            most = self.render(marked, tools).find(_MARK) % (most + 1)
        closing = self._closing.search(text, least, most)
        return start, closing.end() if closing else most if calls or is_last else least

    @cached_property
    def _closing(self) -> re.Pattern[str]:
        """The token that ends a turn of the assistant's, with the line end after it."""
        endings = [self._shown([_USER, {**_ASSISTANT, "content": _MARK}, *rest]) for rest in ([], [_USER])]
        added = sorted(self.tokenizer.get_added_vocab(), key=len, reverse=True)
        afters = [text.partition(_MARK)[2].lstrip() for text in endings]
        tokens = {next(filter(after.startswith, added), None) for after in afters}
        return re.compile(f"({'|'.join(re.escape(token) for token in tokens if token) or '(?!)'})\n?")

    def _shown(self, turns: Sequence[Turn], tools: Tools = ()) -> str:
        try:
            return self.render(turns, tools)
        except BadInput:
            return ""

    def _shows(self, turns: Sequence[Turn], tools: Tools = ()) -> bool:
        return _MARK in self._shown(turns, tools)


def _parts(text: str, has_images: bool) -> list[dict[str, str]]:
    if not has_images or IMAGE not in text:
        return [{"type": "text", "text": text}]
    pieces = filter(None, re.split(f"({IMAGE})\n?", text))
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


def _calling(content: str) -> Turn:
    call = {"type": "function", "id": _CALL_ID, "function": {"name": f"{_MARK}call", "arguments": {"a": 1}}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _merged(turns: Sequence[Turn]) -> list[Turn]:
    """A turn that was made the user's joins the user's turns beside it, since many templates want them to alternate."""
    merged: list[Turn] = []
    for turn in turns:
        last = merged[-1] if merged else {}
        if last.get("role") == turn["role"] == "user" and (last.get("joins") or turn.get("joins")):
            merged[-1] = {**turn, "content": paragraphs(last["content"], turn["content"])}
        else:
            merged.append(turn)
    return merged
