"""Predict the next token."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, groupby
from typing import Any, NamedTuple

import numpy as np

from autofit.data import columns
from autofit.data.columns import ColumnFinder, Roles
from autofit.data.conversations import ROLES, Note, Turn, as_tools, as_turns, has_answer, is_spelled_list
from autofit.data.limits import spelled_value
from autofit.data.table import as_text, is_blank, optional, shown
from autofit.errors import BadInput
from autofit.library_types import ModelConfig
from autofit.setup import Workload
from autofit.tasks import tokens
from autofit.tasks.base import Columns, Task
from autofit.tasks.chat import Span, Tools, paragraphs
from autofit.tasks.encoding import Encoder, Raw, joined
from autofit.tasks.tokens import Batch, Row

_NEVER = 2**31 - 1


class _Text(NamedTuple):
    text: str
    # None where all of it is scored.
    scored: list[Span] | None
    # A chat template writes its own special tokens.
    is_templated: bool = False


class CausalLm(Task):
    """A raw sample's inputs are one text, a prompt and its completion, or a list of turns and its tools."""

    name = "causal-lm"
    auto_class = "AutoModelForCausalLM"
    # Decoders that also take images or audio, trained on text alone.
    other_auto_classes: Sequence[str] = ("AutoModelForImageTextToText", "AutoModelForSeq2SeqLM")
    peft_task = "CAUSAL_LM"
    closes_text = True
    # False where an image may be the whole question.
    needs_prompt = True

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        return {"input_ids": tokens.random_ids(config, workload.seq_len, index)}

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        # No attention mask: no token attends to padding on its right, so the loss is the same,
        # and sdpa may take a faster kernel. The figures hold with a mask too: builtin/task.py, worst_batch.
        ids = [tokens.unpadded(row, "input_ids") for row in rows]
        labels = [tokens.unpadded(row, "labels", "input_ids") for row in rows]
        return {
            "input_ids": tokens.padded(ids, workload.seq_len, tokens.pad_id(config), workload.pad_to),
            "labels": tokens.padded(labels, workload.seq_len, tokens.IGNORED, workload.pad_to),
        }

    def roles(self, finder: ColumnFinder) -> Roles:
        parts = finder.dialogue()
        if chosen := finder.chosen:
            parts = {part: kept for part in parts if (kept := tuple(c for c in parts[part] if c in chosen))}
            are_all_parts = sum(map(len, parts.values())) >= len(chosen)
            if len(chosen) == 1 or not are_all_parts or not {"chat", "reply"} & parts.keys():
                return Roles(chosen)
        if "prompt" not in parts and "context" in parts:
            parts["prompt"] = parts.pop("context")
        if not {"prompt", "reply"} <= parts.keys():
            if "chat" not in parts:
                return Roles((finder.input(columns.TEXT),))
            parts = {part: found for part, found in parts.items() if part not in ("prompt", "history")}
        return Roles(tuple(column for found in parts.values() for column in found), parts=parts)

    def read(self, row: Row, roles: Roles, encoder: Encoder, note: Note) -> Raw | None:
        if not roles.parts:
            if (sample := super().read(row, roles, encoder, note)) is None:
                return None
            pieces = [as_turns(value, note) for value in sample.inputs if not is_blank(value)]
            if not all(pieces):
                return Raw((joined(sample.inputs),))
            turns = [turn for piece in pieces for turn in piece or ()]
            return None if self._lacks_prompt(turns, note) else _conversation(turns, (), encoder, note)
        values = _values(row, roles, note)
        if isinstance(values.get("chat"), str) and not is_spelled_list(values["chat"]) and len(values) == 1:
            values = {"text": values["chat"]}
        if not {"chat", "prompt", "reply"} & values.keys():
            return Raw((as_text(values["text"]),)) if "text" in values else self.empty(row, roles, note)
        turns = _turns(values, note)
        if self._lacks_prompt(turns, note):
            return None
        for part in values.keys() & ({"prompt", "history", "text"} if "chat" in values else {"text"}):
            note(f"The column {roles.parts[part][0]} is left out where the row has a conversation or a reply")
        speakers = [turn["role"] for turn in turns]
        is_pair = speakers in (["user", "assistant"], ["system", "user", "assistant"])
        is_plain = is_pair and isinstance(values.get("reply"), str) and not {"chat", "tools"} & values.keys()
        if is_plain and not encoder.template.exists:
            return Raw((joined([turn["content"] for turn in turns[:-1]]), turns[-1]["content"]))
        return _conversation(turns, as_tools(values.get("tools")), encoder, note)

    def _lacks_prompt(self, turns: list[Turn], note: Note) -> bool:
        asked = [turn["content"] for turn in turns if turn["role"] == "user"]
        if self.needs_prompt and asked and all(map(is_blank, asked)):
            note("Rows with an empty prompt are left out")
            return True
        return False

    def plain_text(self, sample: Raw) -> str | None:
        return sample.inputs[0] if len(sample.inputs) == 1 else None

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        texts = [_text(sample, encoder) for sample in samples]
        runs = groupby(texts, key=lambda text: text.is_templated)
        rows = [row for _, run in runs for row in _tokenized(list(run), encoder)]
        return {"input_ids": [ids for ids, _ in rows], "labels": [labels for _, labels in rows]}

    def first_scored(self, row: Row) -> int:
        if "labels" not in row:
            return 0
        scored = np.flatnonzero(tokens.unpadded(row, "labels")[1:] != tokens.IGNORED)
        return int(scored[0]) + 1 if len(scored) else _NEVER


def _values(row: Row, roles: Roles, note: Note) -> dict[str, Any]:
    """The value of each part that this row has. Rows may name a part differently."""
    values = {}
    for part, names in roles.parts.items():
        filled = [(name, value) for name in names if not is_blank(value := optional(row, name))]
        if part == "context" and len(filled) > 1:
            values[part] = "\n\n".join(_context(value) for _, value in filled)
        elif filled:
            values[part] = filled[0][1]
            for name, _ in filled[1:]:
                note(f"The column {name} is left out where the row has {filled[0][0]} too")
    return values


def _context(value: object) -> str:
    return "\n\n".join(map(_context, value)) if isinstance(value, list) else as_text(value)


def _turns(values: dict[str, Any], note: Note) -> list[Turn]:
    context = _context(values.get("context"))
    if "chat" in values:
        turns = as_turns(values["chat"], note)
        if turns is None:
            raise BadInput(
                f"{shown(values['chat'])} is not a list of turns; to train on it as text, name it with --text-column"
            )
        if turns[-1]["role"] == "assistant" and "reply" in values:
            note("The reply is left out where the conversation already ends with one")
            values = {part: value for part, value in values.items() if part != "reply"}
        first = next((turn for turn in turns if turn["role"] == "user"), None)
        if context and first:
            first["content"] = f"{context}\n\n{first['content']}"
    elif (turns := as_turns(values.get("prompt"), note)) is not None:
        turns = [{**turn, "weight": 0} for turn in turns]
        turns[-1]["content"] = paragraphs(turns[-1]["content"], context)
    else:
        prompt = paragraphs(as_text(values.get("prompt")), context)
        turns = [*_history(values.get("history"), note), {"role": "user", "content": prompt}]
    if "reply" in values:
        reply = values["reply"]
        turns += as_turns(reply, note) or [{"role": "assistant", "content": as_text(reply)}]
    if system := as_text(values.get("system")):
        if turns[0]["role"] == "system":
            system = "\n\n".join(dict.fromkeys([system, turns.pop(0)["content"]]))
        turns.insert(0, {"role": "system", "content": system})
    return turns


def _history(value: Any, note: Note) -> list[Turn]:
    """Earlier turns, or the pairs of question and answer that LLaMA-Factory has."""
    pairs = (spelled_value(value) if isinstance(value, str) else value) or []
    if pairs and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        speakers = cycle(("user", "assistant"))
        pairs = [{"role": next(speakers), "content": text} for pair in pairs for text in pair]
    return as_turns(pairs, note) or []


def _conversation(turns: list[Turn], tools: Tools, encoder: Encoder, note: Note) -> Raw | None:
    for turn in turns:
        if turn["role"] not in ROLES and not encoder.template.knows_role(turn["role"]):
            raise BadInput(f"the role {shown(turn['role'])} is none of {', '.join(ROLES)}; correct it")
    if not encoder.scores_all and not any(map(has_answer, turns)):
        note("Rows with no answer are left out")
        return None
    last = turns[-1]
    if len(turns) > 1 and last["role"] == "assistant" and not (last["content"] or "tool_calls" in last):
        note("An empty last answer is left out")
        turns = turns[:-1]
    return Raw(encoder.template.adapted(turns, tools, note))


def _text(sample: Raw, encoder: Encoder) -> _Text:
    if isinstance(sample.inputs[0], list):
        turns, tools = sample.inputs
        text = encoder.template.render(turns, tools)
        scored = None if encoder.scores_all else encoder.template.answers(text, turns, tools)
        return _Text(text, scored, encoder.template.exists)
    text = joined(sample.inputs)
    is_whole = encoder.scores_all or len(sample.inputs) == 1
    return _Text(text, None if is_whole else [(len(text) - len(sample.inputs[-1]), len(text))])


def _tokenized(texts: list[_Text], encoder: Encoder) -> Iterator[tuple[list[int], list[int] | None]]:
    """The ids and the labels of texts that are all templated, or none."""
    is_templated, end = texts[0].is_templated, encoder.tokenizer.eos_token_id
    tokenize = partial(encoder.inputs, add_special_tokens=not is_templated)
    has_spans = any(text.scored is not None for text in texts)
    has_offsets = has_spans and getattr(encoder.tokenizer, "is_fast", False)
    encoded = tokenize([text.text for text in texts], return_offsets_mapping=has_offsets)
    for index, (text, ids) in enumerate(zip(texts, encoded["input_ids"], strict=True)):
        scored = np.zeros(len(ids), dtype=bool)
        if has_offsets:
            starts, ends = np.array(encoded["offset_mapping"][index], dtype=np.int64).reshape(-1, 2).T
        for start, stop in text.scored or ():
            if has_offsets:
                # Some tokenizers trim the offsets of a token of spaces to nothing.
                scored |= (starts < stop) & ((ends > start) | ((starts == ends) & (starts > start)))
            else:
                first, last = map(len, tokenize([text.text[:start], text.text[:stop]])["input_ids"])
                scored[first:last] = True
        labels = None if text.scored is None else np.where(scored, ids, tokens.IGNORED).tolist()
        # Other text is closed, so that the model learns to stop.
        if not is_templated and end is not None and len(ids) != encoder.seq_len:
            if ids[-1:] != [end]:
                ids, labels = [*ids, end], labels and [*labels, end]
            elif labels:
                labels[-1] = end
        yield ids, labels
