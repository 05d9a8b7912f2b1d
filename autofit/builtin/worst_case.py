"""Train an Assembly on its worst batches, through evaluation and saving. Dry runs and trials both do this."""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from autofit.builtin.assembly import Assembly
from autofit.builtin.base import Batch, Trainable
from autofit.builtin.generation import FullCache
from autofit.builtin.predictions import Pile, Shape
from autofit.inject.observe.driver import UNDISTURBED
from autofit.inject.phases import Callback, Phases
from autofit.models import frameworks
from autofit.nested import map_nested, tensors_in
from autofit.setup import Setup, merged

Mark = Callable[[str, int, int], None]

# A prime, so that its multiples reach every sample.
_STRIDE = 104_729
# The datasets are ranges of numbers. That of evaluation starts here.
_EVALUATION_START = 2**40
# The run's data and its ending are autofit's own, whatever the user's arguments say.
_OWN_RUN = {
    "eval_strategy": "no",
    "save_strategy": "no",
    "logging_strategy": "no",
    "lr_scheduler_type": "constant",
    "lr_scheduler_kwargs": None,
    "warmup_steps": 0,
    "train_sampling_strategy": "sequential",
    "save_only_model": False,
    "enable_jit_checkpoint": False,
    "ddp_backend": None,
    "bf16_full_eval": False,
    "fp16_full_eval": False,
}
# Where nothing is computed, the workers' RAM is counted by predict/dry_run.py.
_NO_WORKERS = {
    "dataloader_num_workers": 0,
    "dataloader_prefetch_factor": None,
    "dataloader_persistent_workers": False,
}


def for_steps(steps: int, *, saves: bool) -> dict[str, Any]:
    """The keywords of a run with no Driver. It takes these steps, and may then evaluate and save."""
    ending = {"eval_strategy": "steps", "eval_steps": steps, "eval_delay": 0, "save_strategy": "steps"}
    return {"max_steps": steps, "save_steps": steps, **(ending if saves else {})}


def worst_batch(trainable: Trainable, setup: Setup, size: int) -> Batch:
    """Of the batches that a stock collator makes, or a framework's, the one that takes the most memory."""
    batch = trainable.worst_batch(size)
    if (setup.framework or not setup.pads) and "attention_mask" in batch:
        batch = {**batch, "attention_mask": torch.ones_like(batch["attention_mask"])}
    return frameworks.worst_batch(batch, setup)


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
    """With the user's `samples`, the first step trains on them and evaluation starts with them, the largest first."""
    setup, ranks = assembly.setup, assembly.device.budget.ranks.data_parallel
    accumulation = min(setup.grad_accum, most_micro_steps or setup.grad_accum)
    evaluated = setup.eval_batch_size * ranks * evaluation_batches
    worst = cache(lambda size: worst_batch(assembly.trainable, setup, size))

    def collate(rows: Sequence[int]) -> Any:
        if samples is not None:
            # The steps that are timed read them too, since decoding takes memory, but train on the worst batch.
            is_evaluating, first = divmod(rows[0], _EVALUATION_START)
            position = first // (len(rows) * ranks)
            is_real = position < (1 if is_evaluating else accumulation)
            batch = assembly.trainable.collate(_picked(samples, rows, position if is_real else 0), None)
            if is_real:
                return batch
        return map_nested(torch.Tensor, torch.clone, dict(worst(len(rows))))

    data = {
        "train_dataset": range(setup.batch_size * ranks * accumulation * UNDISTURBED["max_steps"]),
        "eval_dataset": range(_EVALUATION_START, _EVALUATION_START + evaluated),
        "data_collator": collate,
    }
    given: dict[str, Any] = {
        **copy.deepcopy(UNDISTURBED),
        **_OWN_RUN,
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

    class FirstStep(Callback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            assembly.device.watch(trainer.model_wrapped, trainer.optimizer)
            mark("forward", 0, 0)  # The first batches are fetched before the first step begins.
            # Trainer fetches all of a step's micro-batches before it starts, so those that are skipped count too.
            batch, skipped = worst(setup.batch_size), setup.grad_accum - accumulation
            size_bytes = trainer.cached_bytes(batch) + sum(tensor.nbytes for tensor in tensors_in(batch))
            self.waiting = torch.empty(skipped * size_bytes, dtype=torch.uint8, device=assembly.device.name)

    trainer.add_callback(FirstStep())
    trainer.add_callback(Phases(trainer, mark))
    if setup.kept_predictions and (shape := Shape.of(assembly.trainable)):
        trainer.add_callback(Pile(shape, setup.kept_predictions, assembly.device))
    if setup.generation:
        trainer.add_callback(FullCache(trainer, setup, lambda: worst(setup.eval_batch_size)))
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
