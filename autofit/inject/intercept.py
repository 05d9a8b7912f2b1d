"""Apply a Setup to training that is not ours, at from_pretrained, TrainingArguments and Trainer.

Trials, `autofit run` and `best.trainer()` all go through this. It runs in the user's environment.
"""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autofit import registry
from autofit.devices.meter import cap
from autofit.errors import BadInput
from autofit.hooks import startup
from autofit.hooks.startup import when_imported
from autofit.hooks.upstream import lookup, wrap
from autofit.inject import apply, loss_only
from autofit.inject.arguments import change_own_arguments, changed_command, executable, is_wrapped
from autofit.plugin import Strategy
from autofit.setup import BATCH_ARGUMENTS, CHECKPOINTING, Plain, Setup, merged

if TYPE_CHECKING:
    from autofit.hardware.budget import Budget

VARIABLE = "AUTOFIT_CHANGES"
# The file that a process holds open once it has imported Trainer.
MARK_VARIABLE = "AUTOFIT_TRAINER_MARK"
_GENERATING = "steps_per_generation"
_DEEPSPEED_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


@dataclass(frozen=True, kw_only=True)
class Changes(Plain):
    """What is to be different in a user's own training."""

    # Only the settings that change, and the values that they replace.
    setup: Setup = field(default_factory=Setup)
    own: Setup = field(default_factory=Setup)
    # Where the strategies of `setup.hooks` are.
    sources: dict[str, str] = field(default_factory=dict)
    # For a loop that a wrapper starts: that its arguments change in its own Python, and its config files' copies.
    is_wrapped: bool = False
    copies: dict[str, str] = field(default_factory=dict)
    guards: bool = False
    # Outside a trial: the budget's cards, and what the allocator is held to.
    gpus: int | None = None
    cap_bytes: int | None = None
    context_bytes: int = 0

    @classmethod
    def of(cls, setup: Setup, own: Setup | None, budget: Budget | None = None) -> Changes:
        changes = cls(
            setup=setup, own=own or Setup(), sources=registry.sources_of(registry.installed(setup.hooks))
        )
        if budget is None:
            return changes
        return changes.replace(
            gpus=budget.gpus, cap_bytes=budget.vram_bytes, context_bytes=budget.context_bytes(setup) or 0
        )

    def for_command(self, command: Sequence[str], copies: dict[str, str]) -> tuple[list[str], Changes]:
        """What to start, and the changes that are left to make inside."""
        inside = self.replace(is_wrapped=is_wrapped(command, self.setup.script), copies=copies)
        return executable(changed_command(command, self.setup, copies)), inside

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_json(cls, text: str) -> Changes:
        values = json.loads(text)
        return cls(**values | {name: Setup(**values[name]) for name in ("setup", "own")})


def install_from_environment() -> None:
    """Runs as each Python of a command starts under `autofit run`."""

    def mark(_: object) -> None:
        with suppress(OSError):  # This is another machine.
            startup.mark(os.environ[MARK_VARIABLE])

    changes = Changes.from_json(os.environ[VARIABLE])
    if changes.guards:  # First, so that a strategy's own hooks for saved tensors go before it.
        when_imported("torch", lambda _: lookup("autofit.inject.guard:guard_training")())
    install(changes)
    when_imported("torch" if changes.setup.script or changes.guards else "transformers.trainer", mark)


def install(changes: Changes, stack: ExitStack | None = None) -> None:
    """The changes hold for good, or while `stack` is open."""
    if changes.setup.script:
        _change_loop(changes)
        return
    path = "transformers.training_args:TrainingArguments.__post_init__"
    when_imported("transformers.training_args", lambda _: wrap(path, partial(_arguments, changes), stack))
    when_imported("transformers.trainer", lambda _: apply.wrap_trainer(_Trainers(changes).make, stack))

    def load(original: Any, *args: Any, **keywords: Any) -> Any:
        apply.before_loading()
        with apply.while_loading(changes.setup, registry.from_sources(changes.sources)):
            return original(*args, **apply.loading_keywords(changes.setup.model, keywords))

    if changes.setup.model or changes.setup.deepspeed or changes.setup.hooks:
        when_imported("transformers.modeling_utils", lambda _: apply.wrap_loading(load, stack))


def _change_loop(changes: Changes) -> None:
    def capped(initialise: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """By now the script has chosen its card."""
        initialise(optimizer, *args, **kwargs)
        if lookup("torch.cuda:is_initialized")():
            cap(changes.cap_bytes, changes.context_bytes)

    def from_inside(_: object) -> None:
        for name, strategy in registry.from_sources(changes.sources, is_trial=changes.gpus is None).items():
            strategy.install(changes.setup.hooks[name])
        if changes.cap_bytes:
            wrap("torch.optim:Optimizer.__init__", capped)

    if changes.is_wrapped:
        change_own_arguments(changes.setup, changes.copies)
    when_imported("torch", from_inside)


def _as_dict(config: Any) -> dict[str, Any]:
    """TrainingArguments takes a config as a dict, as an object or as a file."""
    if isinstance(config, str | Path):
        config = json.loads(Path(config).read_text("utf-8-sig"))
    return dict(config.to_dict() if hasattr(config, "to_dict") else config or {})


def _set(changes: Changes, arguments: Any, starts: str | tuple[str, ...] = "") -> None:
    """All but the batch. A setting changes only where it has the value that the trial saw, which a later stage need not."""
    for name, value in copy.deepcopy(changes.setup.training).items():
        if name in (*BATCH_ARGUMENTS, _GENERATING) or not name.startswith(starts):
            continue
        for spelling in filter(partial(hasattr, arguments), apply.spellings(name)):
            now = getattr(arguments, spelling)
            # The trial reads checkpointing from the model, where a framework may have turned it on.
            if name.startswith(CHECKPOINTING):
                setattr(arguments, spelling, value)
            elif now is None or now == changes.own.training.get(name, now):
                new = merged(_as_dict(now), value) if isinstance(value, dict) else value
                setattr(arguments, spelling, new)


def _set_batch(changes: Changes, arguments: Any) -> tuple[tuple[int, int], int]:
    """The batch and the accumulation that the arguments are to have, and the size of a pass.

    They stay the script's own, unless the user has asked for another effective batch.
    """
    now = Setup(training={name: getattr(arguments, name) for name in BATCH_ARGUMENTS})
    own = now.merge(training=changes.own.training)
    fitted = own.merge(training=changes.setup.training)
    batch = fitted.batch  # GRPO cuts what it has generated into batches by itself.
    if not hasattr(arguments, _GENERATING):
        batch = fitted.as_batches_of(own)
    if now.batch == own.batch != batch:
        vars(arguments).update(zip(BATCH_ARGUMENTS, batch, strict=True))
        if _GENERATING in changes.setup.training:
            setattr(arguments, _GENERATING, changes.setup.training[_GENERATING])
    return batch, fitted.batch_size


def _arguments(changes: Changes, finish: Any, arguments: Any) -> None:
    import torch

    # GRPO derives it from the batch where it is not given.
    if getattr(arguments, _GENERATING, None) and not getattr(arguments, "generation_batch_size", None):
        arguments.autofit_names_steps = True
    setup, before = changes.setup, [getattr(arguments, name) for name in BATCH_ARGUMENTS]
    _set(changes, arguments)
    _set_batch(changes, arguments)
    if setup.deepspeed:
        arguments.deepspeed = copy.deepcopy(setup.deepspeed)
    if setup.shards_while_loading:
        # The script may use its model before it is sharded, so every rank loads all of it.
        arguments.fsdp_config["cpu_ram_efficient_loading"] = False
    if setup.deepspeed or setup.fsdp:
        apply.start(setup, "nccl" if torch.cuda.is_available() and not arguments.use_cpu else "gloo")
    if before != [getattr(arguments, name) for name in BATCH_ARGUMENTS]:
        if "ACCELERATE_GRADIENT_ACCUMULATION_STEPS" in os.environ:
            os.environ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = str(arguments.gradient_accumulation_steps)
        if arguments.deepspeed:  # Its own batch would contradict the new one.
            arguments.deepspeed = _as_dict(arguments.deepspeed) | dict.fromkeys(_DEEPSPEED_BATCH, "auto")
    finish(arguments)


class _Trainers:
    """The trial saw only the first Trainer that trains. The hooks may not suit another class of Trainer or of model."""

    def __init__(self, changes: Changes) -> None:
        self.changes, self.setup = changes, changes.setup
        self._first: tuple[type, type] | None = None
        self._after_training = ExitStack()
        self._is_loaded = False

    def _strategies(self, trainer: Any, model: Any) -> dict[str, Strategy]:
        if self._first not in (None, (type(trainer), type(loss_only.base_of(model)))):
            return {}
        return registry.from_sources(self.changes.sources, is_trial=self.changes.gpus is None)

    def _train(self, trainer: Any, train: Any, *args: Any, **kwargs: Any) -> Any:
        self._first = self._first or (type(trainer), type(loss_only.base_of(trainer.model)))
        self._after_training.close()
        result = train(*args, **kwargs)
        if self.setup.fsdp or self.setup.zero.get("stage") == 3:
            _keep_whole_weights(trainer, self._after_training)
        return result

    def make(self, initialise: Callable[..., None], trainer: Any, parts: dict[str, Any]) -> None:
        from autofit.inject.batching.micro_batches import MicroBatches

        changes, setup, arguments = self.changes, self.setup, parts.get("args")
        self._is_loaded = "callback_handler" in vars(trainer)  # It was built before: built.py.
        if arguments is not None:  # The script may have set these again since it made the arguments.
            _set(changes, arguments, ("per_device", *CHECKPOINTING))
            if changes.gpus == 1 and arguments.n_gpu > 1:
                arguments._n_gpu = 1  # Trainer would put a batch on every card in sight.
        if (setup.peft or setup.fsdp) and any(parts.get("optimizers") or ()):
            raise BadInput(
                "the command makes its own optimizer, which would not get the weights of new adapters or of FSDP; "
                "leave the optimizer to Trainer, or leave that option out"
            )
        if (build := parts.get("model_init")) is not None:
            parts["model_init"] = lambda trial: self._adapted(
                trainer, arguments, build(*[trial][: build.__code__.co_argcount])
            )
        if parts.get("model") is not None:
            parts["model"] = self._adapted(trainer, arguments, parts["model"])
        initialise(**parts)
        strategies = self._strategies(trainer, trainer.model)
        apply.attach(trainer, setup, strategies)
        if strategies:
            loss_only.attach(trainer)
        trainer.train = update_wrapper(partial(self._train, trainer, trainer.train), trainer.train)
        batch, size = _set_batch(changes, trainer.args)
        if size != batch[0]:
            trainer.add_callback(MicroBatches(trainer, batch, size, packs=setup.packs and bool(strategies)))
        if changes.cap_bytes and trainer.args.device.type == "cuda":
            cap(changes.cap_bytes, changes.context_bytes)

    def _adapted(self, trainer: Any, arguments: Any, model: Any) -> Any:
        from autofit.inject.in_place import as_if_loaded_with
        from autofit.inject.sharding import shard

        if self._is_loaded:
            as_if_loaded_with(model, self.setup.model)
        if any(name in self.setup.training for name in CHECKPOINTING):
            # Some frameworks turn it on in the model. Trainer turns it on again if the arguments say so.
            for module, name in product(model.modules(), CHECKPOINTING):
                if getattr(module, name, None) is True:
                    setattr(module, name, False)
        model = apply.add_adapters(model, self.setup)
        if (strategies := self._strategies(trainer, model)) and not loss_only.is_prepared(model):
            with loss_only.preparing(model):
                apply.prepare(model, self.setup, strategies)
        if self.setup.shards_while_loading and not hasattr(model, "reshard"):
            precision = {"bf16": arguments.bf16, "fp16": arguments.fp16}
            shard(model, self.setup.merge(training=precision), str(arguments.device))
        return model


def _keep_whole_weights(trainer: Any, patches: ExitStack) -> None:
    """The script knows nothing of shards, and may save on one rank alone. So the first keeps what Trainer would save."""
    from unittest.mock import patch

    def save_whole(save: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> None:
        if trainer.args.should_save:
            save(*args, state_dict=state_dict or dict(whole), **kwargs)

    model, whole = trainer.model, dict[str, Any]()
    with patch.object(trainer, "_save", lambda _, state_dict: whole.update(state_dict or {})):
        lookup("transformers:Trainer").save_model(trainer, _internal_call=True)
    patches.enter_context(patch.object(trainer.accelerator, "get_state_dict", lambda *_, **__: dict(whole)))
    if hasattr(model, "save_pretrained"):
        patches.enter_context(
            patch.object(model, "save_pretrained", partial(save_whole, model.save_pretrained))
        )
