"""A Trainer that is already built, as a function that returns it.

The function takes it through the ends of TrainingArguments' and Trainer's constructors once more, where
intercept.py applies a Setup as it does to any other. A subclass's own constructor does not run again.
"""

import copy
import inspect
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import ProgressCallback, Trainer, TrainingArguments

from autofit.errors import BadInput
from autofit.inject import in_place
from autofit.inject.batching.micro_batches import MicroBatches
from autofit.inject.phases import Callback
from autofit.inject.plan import Plan
from autofit.process.snapshot import InMemory, Parcel, Snapshot

# What Trainer derives from its process and from the settings that a Setup changes. The rest stays as it was.
_REMADE = """args model model_wrapped accelerator gather_function deepspeed is_deepspeed_enabled is_fsdp_enabled
place_model_on_device is_model_parallel _train_batch_size _memory_tracker""".split()  # noqa: SIM905
# Where TrainingArguments keeps its device, from transformers 5 and before.
_DEVICE_CACHES = ("_setup_devices", "__cached__setup_devices")


class BuiltTrainer(InMemory):
    __name__ = "trainer"

    def __init__(self, trainer: Any) -> None:
        if trainer.args.world_size > 1 or trainer.is_fsdp_enabled or trainer.deepspeed is not None:
            raise BadInput(
                "this Trainer is spread over ranks or has trained with DeepSpeed, so it cannot be copied; "
                "build it again, or pass a function that builds it"
            )
        if (
            trainer.train_dataset is None
            and type(trainer).get_train_dataloader is Trainer.get_train_dataloader
        ):
            raise BadInput(
                "this Trainer has no train_dataset; give it one, since a search runs its own batches"
            )
        super().__init__(trainer)

    def __call__(self, *_: object) -> Any:
        return _built_again(self.value)

    def pack(self, parcel: Parcel, file: Path) -> None:
        trainer, handler = self.value, self.value.callback_handler
        _end_micro_batches(trainer)
        with in_place.for_a_moment(trainer.model, trainer, trainer.args, handler):
            _as_it_was_built(trainer)
            handler.callbacks = [one for one in handler.callbacks if not _only_reports(one)]
            parcel.write(trainer, file)
        self.for_child = partial(_in_a_trial, Snapshot(file))


def _only_reports(callback: Any) -> bool:
    """transformers' own callbacks for progress hold connections and displays, and no trial has them."""
    modules = "transformers.integrations", "transformers.utils.notebook"
    return type(callback) is ProgressCallback or type(callback).__module__.startswith(modules)


def _in_a_trial(snapshot: Snapshot) -> Any:
    device = Plan.read().device
    card = "cpu" if device == "cpu" else f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if device != "cpu":
        torch.cuda.set_device(card)
    return _built_again(snapshot(card, device != "virtual"))


def _end_micro_batches(trainer: Any) -> None:
    """A run that was interrupted has left their patches on it."""
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, MicroBatches):
            callback.on_train_end()


def _as_it_was_built(trainer: Any) -> None:
    """Without an earlier winner, and without what a run leaves behind that belongs to its Accelerator."""
    handler, optimizer = trainer.callback_handler, trainer.optimizer
    if hasattr(optimizer, "gradient_state"):  # accelerate has wrapped it.
        # Only a run of the user's own that has ended leaves a state that their next train() goes on from.
        starts_afresh = trainer.is_in_train or in_place.is_changed(trainer)
        is_dropped = starts_afresh and _is_trainers_own(trainer, optimizer.optimizer)
        trainer.optimizer = None if is_dropped else optimizer.optimizer
    if trainer._created_lr_scheduler:
        trainer.lr_scheduler = None
    added = vars(trainer).pop("autofit_callbacks", ())
    handler.callbacks = [one for one in handler.callbacks if one not in added]
    handler.optimizer = handler.lr_scheduler = handler.train_dataloader = handler.eval_dataloader = None
    vars(trainer).pop("_eval_dataloaders", None)
    trainer.model_wrapped = trainer.model
    in_place.take_back(trainer)
    in_place.take_back_from_model(trainer.model)


def _is_trainers_own(trainer: Any, optimizer: Any) -> bool:
    """Whether it is what Trainer makes of its arguments, and so would make again."""
    arguments = trainer.args
    kind, keywords = trainer.optimizer_cls_and_kwargs or trainer.get_optimizer_cls_and_kwargs(
        arguments, trainer.model
    )
    groups = [(group.get("initial_lr"), group.get("weight_decay")) for group in optimizer.param_groups]
    return (
        type(optimizer) is kind
        and groups == [(arguments.learning_rate, arguments.weight_decay), (arguments.learning_rate, 0)]
        and all(optimizer.defaults.get(name, value) == value for name, value in keywords.items())
    )


class _Keeping(Callback):
    """Gives a Trainer its own attributes back as its constructor ends, before a Setup is attached to it."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.own = {name: value for name, value in vars(trainer).items() if name not in _REMADE}
        if trainer.model_init is not None:  # intercept.py wraps it.
            del self.own["model_init"]

    def on_init_end(self, *_: Any, **__: Any) -> None:
        vars(self.trainer).update(self.own)


def _built_again(trainer: Any) -> Any:
    _end_micro_batches(trainer)
    _as_it_was_built(trainer)
    trainer.args = copy.copy(trainer.args)  # Another Trainer may have the same ones.
    model, handler, callbacks = (
        trainer.model,
        trainer.callback_handler,
        list(trainer.callback_handler.callbacks),
    )
    before, model_before = in_place.Before(trainer, trainer.args), in_place.Before(model)
    with _keeping_random_state():
        _construct(trainer)
    handler.model = trainer.model
    # New adapters stay, and so does their learning rate.
    kept = ["learning_rate"] if trainer.model is not model else []
    before.record(trainer, but=[*_REMADE, *_DEVICE_CACHES, *kept])
    model_before.record_on_model(model)
    trainer.autofit_callbacks = [one for one in handler.callbacks if one not in callbacks]
    return trainer


def _construct(trainer: Any) -> None:
    arguments, device, accelerator = trainer.args, trainer.args.device, trainer.accelerator
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:  # It would have put a batch on every card in sight.
        arguments.per_device_train_batch_size = arguments.train_batch_size
    if hasattr(arguments, "steps_per_generation"):  # GRPO has derived it, and will not again.
        arguments.autofit_names_steps = True
    for name in _DEVICE_CACHES:
        vars(arguments).pop(name, None)
    _, *names = inspect.signature(Trainer.__init__).parameters
    parts = {name: vars(trainer).get(name) for name in names}
    parts |= {"callbacks": [_Keeping(trainer)], "optimizers": (trainer.optimizer, trainer.lr_scheduler)}
    if trainer.model_init is not None:
        parts |= {"model": None, "optimizers": (None, None)}
    TrainingArguments.__post_init__(arguments)
    Trainer.__init__(trainer, **parts)
    vars(accelerator).update(vars(trainer.accelerator))  # A callback may hold the old one.
    # Where a machine with no card searches a virtual one, a teacher or a reference model goes there too.
    for other in vars(trainer).values() if device.type != arguments.device.type else ():
        if isinstance(other, torch.nn.Module) and other is not trainer.model:
            other.to(arguments.device)


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Trainer's constructor seeds every generator."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        yield
    random.setstate(states[0])
    np.random.set_state(states[1])
