"""A winner in a script that has no autofit. recipe.py holds a copy of this, and of all that it calls."""

import json
import os
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from autofit.builtin.assembly import adapted, keywords_for, make_arguments
from autofit.builtin.fit import Fit
from autofit.builtin.own_trainer import put_fit_on
from autofit.devices.cpu import return_freed_tensors
from autofit.devices.cuda import use_card
from autofit.devices.meter import cap
from autofit.errors import BadInput
from autofit.export.edits import with_edits
from autofit.export.relocate import moved
from autofit.hub import snapshot
from autofit.inject.apply import before_loading, start, while_loading
from autofit.inject.in_place import as_if_loaded_with
from autofit.models.adapter import fill_adapter
from autofit.models.pretrained import ACCESS_KEYWORDS, Pretrained
from autofit.plugin import Strategy
from autofit.process.launch import is_script, launched_ranks, start_again
from autofit.setup import Setup
from autofit.sizes import format_size


@dataclass(kw_only=True)
class Standalone:
    folder: Path
    # None where the user builds the model.
    pretrained: Pretrained | None
    # A saved adapter to go on from.
    adapter: str | None
    stored: Setup
    strategies: Mapping[str, Strategy]
    arguments_class: str
    default_arguments: Mapping[str, Any]
    fit: Fit
    # The processes of one machine, and of all.
    gpus: int
    world_size: int
    # On a card: the budget, what the recipe needs of it, and the part that is outside the allocator.
    cap_bytes: int | None
    needed_bytes: int | None
    context_bytes: int
    # The program that starts a process for each card.
    launcher: str | None = None
    # Whether the search was given a loaded transformers model.
    in_memory: bool = False

    def __post_init__(self) -> None:
        self.device, self._arguments = "cpu", None
        for name, strategy in self.strategies.items():
            strategy.name = name

    @cached_property
    def setup(self) -> Setup:
        """As it runs here. The card, its cap, the allocator and the process group are set up once."""
        setup = with_edits(self.stored, self.folder, lambda file: json.loads(file.read_bytes()))
        cards = torch.cuda.device_count() if self.needed_bytes else 0
        if self.launcher is not None:
            self._launch(self.launcher, cards)
        launched_ranks()
        notes = []
        if cards:
            self.device = f"cuda:{use_card(setup)}"
            cap(self.cap_bytes, self.context_bytes)
            room = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() + self.context_bytes
            if room < (self.needed_bytes or 0):
                notes.append(
                    f"it needs {format_size(self.needed_bytes or 0)} of VRAM, and has {format_size(room)}"
                )
        else:
            return_freed_tensors()
        setup = moved(setup, self.world_size, notes, lacks_card=bool(self.needed_bytes) and not cards)
        start(setup, "nccl" if cards else "gloo")
        return setup

    def _launch(self, source: str, cards: int) -> None:
        """Under plain `python`, the script starts again once for each card. A tool, such as pytest, does not."""
        is_alone = launched_ranks() == 1 and "RANK" not in os.environ
        is_tool = Path(sys.argv[0]).absolute().is_relative_to(sys.prefix)
        ranks = min(self.gpus, cards) if self.needed_bytes else self.gpus
        if is_alone and ranks > 1 and is_script() and not is_tool:
            start_again(ranks, os.cpu_count() or 1, source)

    def arguments(self, kind: Any, overrides: Mapping[str, Any]) -> Any:
        setup, kind = self.setup, kind or pkgutil.resolve_name(self.arguments_class)
        # TRL's configs cut the samples, by default to a length of their own.
        lengths = {"max_length": self.fit.lengths[1]} if self.fit.lengths else {}
        keywords = keywords_for(kind, setup, {**lengths, **self.default_arguments})[0]
        # Kept: transformers knows of ZeRO-3 only while the arguments are alive.
        self._arguments = make_arguments(kind, keywords, overrides)
        return put_fit_on(self._arguments, self.fit, setup, self.strategies)

    def model(self, source: Any, overrides: dict[str, Any]) -> Any:
        if self._arguments is None:
            self.arguments(None, {})  # ZeRO-3 loads a model partitioned only if these exist first.
        setup = self.setup
        if isinstance(source, torch.nn.Module):
            dtype = setup.model.get("dtype", "float32")
            if self.in_memory:
                as_if_loaded_with(source, setup.model)
                dtype = "float32"  # Each weight has its type now.
            model = source.to(self.device, None if dtype == "float32" else getattr(torch, dtype))
        else:
            model = self.load(source, overrides)
        model = adapted(model, setup, self.strategies, self.device, computes=True)
        if self.adapter is not None:
            fill_adapter(model, self.adapter, snapshot(self.adapter, weights=True))
        return put_fit_on(model, self.fit, setup, self.strategies)

    def load(self, source: str | Path | None, overrides: dict[str, Any]) -> Any:
        from transformers import AutoConfig

        if (pretrained := self.pretrained) is None:
            raise BadInput(
                "this recipe is for a model that you build or load; pass it, as in load_model(model)"
            )
        if source is not None:
            pretrained = pretrained._replace(name=str(source), revision=None)
        pretrained = pretrained._replace(
            revision=overrides.pop("revision", pretrained.revision),
            trust_remote_code=overrides.pop("trust_remote_code", False),
        )
        access = {key: overrides[key] for key in ACCESS_KEYWORDS if key in overrides}
        config = AutoConfig.from_pretrained(
            pretrained.name if Path(pretrained.name).exists() else pretrained.source(access),
            revision=pretrained.revision,
            trust_remote_code=pretrained.trust_remote_code,
            **access,
        )
        config = pretrained.adjusted(config)
        for key in [key for key in overrides if hasattr(config, key) and key not in self.setup.model]:
            pretrained = pretrained._replace(overrides={**pretrained.overrides, key: overrides[key]})
            setattr(config, key, overrides.pop(key))
        before_loading()
        with while_loading(self.setup, self.strategies):
            return pretrained.load(self.setup, config, self.device, **overrides)
