"""Direct preference optimisation: of two answers, make the chosen one the likelier."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from autofit.data import columns
from autofit.data.columns import ColumnFinder, Roles
from autofit.data.conversations import Note, as_turns
from autofit.data.table import is_blank, optional, plain_name
from autofit.library_types import ModelConfig, Tensor
from autofit.setup import Workload
from autofit.tasks import tokens
from autofit.tasks.base import Columns
from autofit.tasks.causal_lm import CausalLm
from autofit.tasks.encoding import Encoder, Raw
from autofit.tasks.tokens import Batch, Ids, Row

_PAIRS: columns.Sets = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
)


class Dpo(CausalLm):
    """A raw sample's inputs are two samples of a causal model: the chosen one, and the rejected one.

    The start that both share is not scored. Its terms would cancel in the loss.
    """

    name = "dpo"
    needs = "trl"
    trainer = "autofit.builtin.preference:PreferenceTrainer"
    arguments_class = "trl:DPOConfig"
    # Samples come cut, and what DPOConfig turns on unasked is the recipe's to decide.
    default_arguments = {"max_length": None, "bf16": False, "gradient_checkpointing": False}
    # DPOConfig's default, and what TRL's guide advises for adapters.
    learning_rates = {"full": 1e-6, "lora": 1e-5}

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        chosen, rejected = (tokens.random_ids(config, workload.seq_len, index, side) for side in (0, 1))
        rejected[0], rejected[1] = chosen[0], chosen[1] ^ 1
        return {"input_ids": chosen, "rejected_ids": rejected}

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        import torch

        pairs = [_pair(row) for row in rows]
        ids = [pair[side] for side in (0, 1) for pair in pairs]
        starts = [tokens.shared_start(*pair) for pair in pairs] * 2
        masks = [np.arange(len(row)) >= start for row, start in zip(ids, starts, strict=True)]
        batch = tokens.padded(ids, workload.seq_len, tokens.pad_id(config), workload.pad_to)
        return {
            "input_ids": batch,
            # TRL asks for a mask. Padding on the right need not be in it, and would cost memory there.
            "attention_mask": torch.ones_like(batch),
            "completion_mask": tokens.padded(masks, workload.seq_len, 0, workload.pad_to),
        }

    def count_scored(self, batch: Batch) -> Tensor:
        return batch["input_ids"].new_tensor(len(batch["input_ids"]) // 2)

    def roles(self, finder: ColumnFinder) -> Roles:
        if len(finder.chosen) > 3:
            raise finder.error("has too many columns named", "give --text-column PROMPT,CHOSEN,REJECTED")
        pair = finder.chosen[-2:] if len(finder.chosen) > 1 else pair_in(finder)
        if not pair:
            step = "name them with --text-column PROMPT,CHOSEN,REJECTED"
            raise finder.error("has no columns named chosen and rejected", step)
        parts = finder.dialogue("reply", "text")
        if len(finder.chosen) in (1, 3):
            parts = {"prompt": finder.chosen[:1]}
        elif "prompt" not in parts and "context" in parts:
            parts["prompt"] = parts.pop("context")
        return Roles((*(column for found in parts.values() for column in found), *pair), parts=parts)

    def read(self, row: Row, roles: Roles, encoder: Encoder, note: Note) -> Raw | None:
        sides = [self._side(row, column, roles, encoder, note) for column in roles.inputs[-2:]]
        if None in sides:
            if not all(map(is_blank, row.values())):
                note("Rows that lack one of the two answers, or their prompt, are left out")
            return None
        if sides[0] == sides[1]:
            note("Rows whose two answers are the same are left out")
            return None
        return Raw(tuple(sides))

    def _side(self, row: Row, column: str, roles: Roles, encoder: Encoder, note: Note) -> Raw | None:
        if is_blank(answer := optional(row, column)):
            return None
        turns, parts = as_turns(answer, note), dict(roles.parts)
        if turns and turns[0]["role"] != "assistant":  # The whole conversation, with its prompt.
            parts = {part: parts[part] for part in ("system", "tools") if part in parts} | {"chat": (column,)}
        elif not {"prompt", "chat"} & parts.keys():
            parts = {"text": (column,)}
        else:
            parts["reply"] = (column,)
            # A conversation beside the pair often ends with the chosen answer already.
            earlier = as_turns(optional(row, parts["chat"][0]), note) if "chat" in parts else None
            if earlier and earlier[1:] and earlier[-1]["role"] == "assistant":
                row = {**row, parts["chat"][0]: earlier[:-1]}
        return super().read(row, replace(roles, parts=parts), encoder, note)

    def clipped(self, sample: Raw, chars: int) -> Raw:
        clip = super().clipped
        return Raw(tuple(clip(side, chars) for side in sample.inputs))

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        sides = zip(*(sample.inputs for sample in samples), strict=True)
        chosen, rejected = (CausalLm().encode(side, encoder)["input_ids"] for side in sides)
        starts = map(tokens.shared_start, chosen, rejected)
        labels = [[tokens.IGNORED] * start + ids[start:] for start, ids in zip(starts, chosen, strict=True)]
        return {"input_ids": chosen, "labels": labels, "rejected_ids": rejected}

    def input_length(self, row: Row) -> int:
        return max(map(len, _pair(row)))

    def first_scored(self, row: Row) -> int:
        return tokens.shared_start(*_pair(row))


def pair_in(finder: ColumnFinder) -> tuple[str, ...]:
    """The columns of the two answers. One that holds a single turn is listed by its parts, as `chosen.role`."""
    outer = {plain_name(name): name for name in (name.partition(".")[0] for name in finder.table.examples)}
    return next((tuple(outer[name] for name in pair) for pair in _PAIRS if outer.keys() >= set(pair)), ())


def _pair(row: Row) -> tuple[Ids, Ids]:
    return tokens.unpadded(row, "input_ids"), tokens.as_ids(tokens.required(row, "rejected_ids"))
