"""Train a Assembly on its worst batches, through evaluation and saving. Dry runs and trials both do this."""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from autofit.builtin.assembly import Assembly
from autofit.builtin.predictions import Pile, Shape
from autofit.devices.fake.shapes import each
from autofit.inject.phases import Callback, Phases
from autofit.models import frameworks
from autofit.setup import merged

Mark = Callable[[str, int, int], None]

# fp16's loss scale may have to halve many times before a step is applied.
MOST_STEPS = 48
# A prime, so that its multiples reach every sample.
_STRIDE = 104_729
# The datasets are ranges of numbers. That of evaluation starts here.
_EVALUATION_START = 2**40
# What is not part of the fit, and would get in the way if the user's arguments set it.
_UNDISTURBED = {
    "report_to": [],
    "push_to_hub": False,
    "disable_tqdm": True,
    "eval_strategy": "no",
    "eval_on_start": False,
    "save_strategy": "no",
    "load_best_model_at_end": False,
    "metric_for_best_model": None,
    "logging_strategy": "steps",
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "lr_scheduler_type": "constant",
    "lr_scheduler_kwargs": None,
    "warmup_steps": 0,
    "auto_find_batch_size": False,
    "train_sampling_strategy": "sequential",
    "ignore_data_skip": True,
    "max_steps": 2 * MOST_STEPS,
    "save_only_model": False,
    "enable_jit_checkpoint": False,
    "ddp_backend": None,
    "bf16_full_eval": False,
    "fp16_full_eval": False,
}
# Where nothing is computed, the workers' RAM is counted by predict/overheads.py.
_NO_WORKERS = {
    "dataloader_num_workers": 0,
    "dataloader_prefetch_factor": None,
    "dataloader_persistent_workers": False,
}


class Schedule(Callback):
    """Trains until `has_enough()`. It may then evaluate and save, as a long run does now and then, and go on."""

    def __init__(self, has_enough: Callable[[Any], bool], *, saves: bool, steps_after: int = 0) -> None:
        self.has_enough, self.saves, self.steps_after = has_enough, saves, steps_after
        self._last_step: int | None = None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._last_step is None and self.has_enough(state):
            self._last_step = state.global_step + self.steps_after
            control.should_evaluate = control.should_save = self.saves
        control.should_training_stop = (
            state.global_step == self._last_step or state.global_step >= args.max_steps
        )


def trainer_of(
    assembly: Assembly,
    output: str,
    callbacks: Sequence[Callback],
    mark: Mark,
    *,
    most_micro_steps: int | None,
    evaluation_batches: int,
    samples: Any = None,
    **keywords: Any,
) -> Any:
    """Two micro-steps show all that more would, since the second runs with gradients already there.

    With the user's `samples`, the first step trains on them and evaluation starts with them, the largest first.
    """
    setup, ranks = assembly.setup, assembly.device.budget.world_size
    accumulation = min(setup.grad_accum, most_micro_steps or setup.grad_accum)
    evaluation_size = setup.training.get("per_device_eval_batch_size", 8)
    worst = cache(lambda size: frameworks.worst_batch(assembly.trainable.worst_batch(size), setup))

    def collate(rows: Sequence[int]) -> Any:
        if samples is not None:
            # The steps that are timed read them too, since decoding takes memory, but train on the worst batch.
            is_evaluating, first = divmod(rows[0], _EVALUATION_START)
            position = first // (len(rows) * ranks)
            is_real = position < (1 if is_evaluating else accumulation)
            batch = assembly.trainable.collate(_picked(samples, rows, position if is_real else 0), None)
            if is_real:
                return batch
        return each(dict(worst(len(rows))), torch.Tensor, torch.clone)

    data = {
        "train_dataset": range(setup.batch_size * ranks * accumulation * 2 * MOST_STEPS),
        "eval_dataset": range(
            _EVALUATION_START, _EVALUATION_START + evaluation_size * ranks * evaluation_batches
        ),
        "data_collator": collate,
    }
    given: dict[str, Any] = {
        **_UNDISTURBED,
        "gradient_accumulation_steps": accumulation,
        "output_dir": output,
    }
    if (deepspeed := assembly.entered.deepspeed) is not None:
        given["deepspeed"] = _following_trainer(deepspeed)
    given |= {} if assembly.device.computes else _NO_WORKERS
    trainer = assembly.trainer(
        collated="data_collator" not in keywords and "train_dataset" not in keywords,
        callbacks=list(callbacks),
        **(given | data | keywords),
    )
    trainer.add_callback(_Start(assembly, trainer, setup.grad_accum - accumulation, worst, mark))
    trainer.add_callback(Phases(trainer, mark))
    if setup.kept_predictions and (shape := Shape.of(assembly.trainable)):
        trainer.add_callback(Pile(shape, setup.kept_predictions, assembly.device))
    return trainer


def _following_trainer(deepspeed: dict[str, Any]) -> dict[str, Any]:
    """Trainer refuses a DeepSpeed config whose batch or schedule is not its own, and the run changes both."""
    batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = {**deepspeed, **dict.fromkeys(batch, "auto")}
    config.pop("scheduler", None)
    if "optimizer" in config:
        rates = {"lr", "betas", "eps", "weight_decay"} & config["optimizer"].get("params", {}).keys()
        config = merged(config, {"optimizer": {"params": dict.fromkeys(rates, "auto")}})
    return copy.deepcopy(config)


def _picked(samples: Any, rows: Sequence[int], position: int) -> list[Any]:
    """The largest samples for the first batch, and after it some from all over the data."""
    largest = getattr(samples, "largest", None) if position == 0 else None
    if largest:
        return [samples[largest[at % len(largest)]] for at in range(len(rows))]
    return [samples[row * _STRIDE % len(samples)] for row in rows]


class _Start(Callback):
    def __init__(
        self, assembly: Assembly, trainer: Any, skipped: int, worst: Callable[[int], Any], mark: Mark
    ) -> None:
        self.assembly, self.trainer, self.skipped, self.worst, self.mark = (
            assembly,
            trainer,
            skipped,
            worst,
            mark,
        )

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.assembly.device.watch(self.trainer.model_wrapped, self.trainer.optimizer)
        self.mark("forward", 0, 0)  # The first batches are fetched before the first step begins.
        # Trainer fetches all of a step's micro-batches before it starts, so those that are skipped count too.
        sizes: list[int] = [self.trainer.cached_bytes(self.worst(self.assembly.setup.batch_size))]
        each(
            dict(self.worst(self.assembly.setup.batch_size)),
            torch.Tensor,
            lambda tensor: sizes.append(tensor.nbytes),
        )
        self._waiting = torch.empty(
            self.skipped * sum(sizes), dtype=torch.uint8, device=self.assembly.device.name
        )
