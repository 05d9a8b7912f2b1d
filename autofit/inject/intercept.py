"""Apply a Setup to training that is not ours, at from_pretrained, TrainingArguments and Trainer.

Trials, `autofit run` and `best.trainer()` all go through this. It runs in the user's environment.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autofit import registry
from autofit.devices.meter import cap
from autofit.hooks.loopback import only_loopback
from autofit.hooks.startup import when_imported
from autofit.hooks.upstream import lookup, wrap
from autofit.inject import loss_only
from autofit.inject.apply import wrap_loading
from autofit.setup import BATCH_ARGUMENTS, CHECKPOINTING, Plain, Setup

if TYPE_CHECKING:
    from autofit.hardware.budget import Budget

VARIABLE = "AUTOFIT_CHANGES"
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

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_json(cls, text: str) -> Changes:
        values = json.loads(text)
        return cls(**values | {name: Setup(**values[name]) for name in ("setup", "own")})


def install_from_environment() -> None:
    install(Changes.from_json(os.environ[VARIABLE]))


def install(changes: Changes, stack: ExitStack | None = None) -> None:
    """The changes hold for good, or while `stack` is open."""
    arguments, trainer = "transformers.training_args", "transformers.trainer"
    when_imported(
        arguments,
        lambda _: wrap(f"{arguments}:TrainingArguments.__post_init__", partial(_arguments, changes), stack),
    )
    when_imported(
        trainer, lambda _: wrap(f"{trainer}:Trainer.__init__", partial(_trainer, changes, _First()), stack)
    )
    if changes.setup.model:
        when_imported("transformers.modeling_utils", lambda _: wrap_loading(partial(_load, changes), stack))


def _set(arguments: Any, training: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """A setting changes only where it has the value that the trial saw, which a later stage need not."""
    for name, value in training.items():
        spellings = {name.replace(old, new) for old in CHECKPOINTING for new in CHECKPOINTING}
        for spelling in filter(partial(hasattr, arguments), spellings):
            now = getattr(arguments, spelling)
            # The trial reads checkpointing from the model, where a framework may have turned it on.
            if name.startswith(CHECKPOINTING) or now is None or now == own.get(name, now):
                setattr(arguments, spelling, dict(value) if isinstance(value, dict) else value)


def _set_batch(changes: Changes, arguments: Any) -> tuple[tuple[int, int], int]:
    """The batch and the accumulation that the arguments are to have, and the size of a pass.

    They stay the script's own, unless the user has asked for another effective batch.
    """
    training, now = changes.setup.training, [getattr(arguments, name) for name in BATCH_ARGUMENTS]
    own = [changes.own.training.get(name, now[at]) for at, name in enumerate(BATCH_ARGUMENTS)]
    size, steps = (training.get(name, own[at]) for at, name in enumerate(BATCH_ARGUMENTS))
    if hasattr(arguments, _GENERATING):  # It cuts what it has generated into batches by itself.
        wanted = [size, steps]
    elif size * steps == own[0] * own[1]:
        wanted = own
    else:
        wanted = [size * steps, 1]
    if now == own != wanted:
        for at, name in enumerate(BATCH_ARGUMENTS):
            setattr(arguments, name, wanted[at])
        if _GENERATING in training:
            setattr(arguments, _GENERATING, training[_GENERATING])
    return (wanted[0], wanted[1]), size


def _besides_the_batch(changes: Changes) -> dict[str, Any]:
    return {
        name: value
        for name, value in changes.setup.training.items()
        if name not in (*BATCH_ARGUMENTS, _GENERATING)
    }


def _arguments(changes: Changes, finish: Any, arguments: Any) -> None:
    # GRPO derives it from the batch where it is not given.
    if getattr(arguments, _GENERATING, None) and not getattr(arguments, "generation_batch_size", None):
        arguments.autofit_names_steps = True
    before = [getattr(arguments, name) for name in BATCH_ARGUMENTS]
    _set(arguments, _besides_the_batch(changes), changes.own.training)
    _set_batch(changes, arguments)
    if changes.setup.deepspeed:
        arguments.deepspeed = json.loads(json.dumps(changes.setup.deepspeed))
        _join_a_group_of_one()
    if before != [getattr(arguments, name) for name in BATCH_ARGUMENTS]:
        if "ACCELERATE_GRADIENT_ACCUMULATION_STEPS" in os.environ:
            os.environ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = str(arguments.gradient_accumulation_steps)
        if config := arguments.deepspeed:  # Its own batch would contradict the new one.
            config = config if isinstance(config, dict) else json.loads(Path(config).read_text("utf-8-sig"))
            arguments.deepspeed = {**config, **dict.fromkeys(_DEEPSPEED_BATCH, "auto")}
    finish(arguments)


def _join_a_group_of_one() -> None:
    """DeepSpeed needs a process group, and without a launcher it would look for MPI."""
    import torch

    if "RANK" not in os.environ and not torch.distributed.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        only_loopback()
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        torch.distributed.init_process_group(
            backend, store=lookup("torch.distributed:HashStore")(), rank=0, world_size=1
        )


def _load(changes: Changes, load: Any, kind: Any, *args: Any, **kwargs: Any) -> Any:
    import torch
    import transformers

    keywords = dict(changes.setup.model)
    if dtype := keywords.pop("dtype", None):
        kwargs = {name: value for name, value in kwargs.items() if name not in ("dtype", "torch_dtype")}
        keywords["torch_dtype" if transformers.__version__.startswith("4.") else "dtype"] = getattr(
            torch, dtype
        )
    if quantization := keywords.pop("quantization_config", None):
        own = kwargs.get("quantization_config")
        settings = {
            **(own.to_diff_dict() if isinstance(own, transformers.BitsAndBytesConfig) else {}),
            **quantization,
        }
        keywords["quantization_config"] = transformers.BitsAndBytesConfig(**settings)
    return load(kind, *args, **(kwargs | keywords))


class _First:
    """The trial saw only the first Trainer that trains. The hooks may not suit another class of Trainer or of model."""

    kinds: tuple[type, type] | None = None

    def is_like(self, trainer: Any, model: Any) -> bool:
        return self.kinds in (None, (type(trainer), type(loss_only.base_of(model))))

    def note(self, trainer: Any, train: Any, *args: Any, **kwargs: Any) -> Any:
        self.kinds = self.kinds or (type(trainer), type(loss_only.base_of(trainer.model)))
        return train(*args, **kwargs)


def _trainer(
    changes: Changes,
    first: _First,
    initialise: Any,
    trainer: Any,
    model: Any = None,
    args: Any = None,
    *rest: Any,
    **kwargs: Any,
) -> None:
    if args is not None:  # The script may have set these again since it made the arguments.
        later = {
            name: value
            for name, value in _besides_the_batch(changes).items()
            if name.startswith(("per_device", *CHECKPOINTING))
        }
        _set(args, later, changes.own.training)
        if changes.gpus == 1 and args.n_gpu > 1:
            args._n_gpu = 1  # Trainer would put a batch on every card in sight.

    def adapted(model: Any) -> Any:
        return _adapted(changes, model, changes.sources if first.is_like(trainer, model) else {})

    if (build := kwargs.get("model_init")) is not None:
        kwargs["model_init"] = lambda trial: adapted(build(*[trial][: build.__code__.co_argcount]))
    initialise(trainer, model if model is None else adapted(model), args, *rest, **kwargs)
    if changes.setup.hooks and first.is_like(trainer, trainer.model):
        loss_only.attach(trainer)
        trainer.train = update_wrapper(partial(first.note, trainer, trainer.train), trainer.train)
    own, size = _set_batch(changes, trainer.args)
    if size != own[0]:
        from autofit.inject.batching.micro_batches import MicroBatches

        trainer.add_callback(MicroBatches(trainer, own, size))
    if changes.cap_bytes and trainer.args.device.type == "cuda":
        cap(changes.cap_bytes, changes.context_bytes)


def _adapted(changes: Changes, model: Any, hooks: Mapping[str, str]) -> Any:
    if any(name in changes.setup.training for name in CHECKPOINTING):
        # Some frameworks turn it on in the model. Trainer turns it on again if the arguments say so.
        for module in model.modules():
            for name in CHECKPOINTING:
                if getattr(module, name, None) is True:
                    setattr(module, name, False)
    if changes.setup.peft and not hasattr(model, "peft_config"):  # A second stage has its adapters already.
        import peft

        model = peft.get_peft_model(model, peft.get_peft_config(dict(changes.setup.peft)))
    if hooks and not loss_only.is_prepared(model):
        with loss_only.preparing(model):
            for name, strategy in registry.from_sources(hooks).items():
                strategy.prepare(changes.setup.hooks[name], model)
    return model
