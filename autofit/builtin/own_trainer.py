"""Holds any Trainer that gets a winner's arguments or its model to the fit, and to the user's own training.

Both carry a `Fit` as plain data, and Trainer's constructor is hooked to read it. Other Trainers are left alone.
"""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import psutil
import torch
from transformers import Trainer

from autofit.builtin.fit import Fit
from autofit.builtin.predictions import COPIES, shape_for
from autofit.builtin.sliced_logits import attach_readers
from autofit.errors import BadInput
from autofit.inject import apply
from autofit.inject.batching.loss_structure import has_batch_norm
from autofit.inject.batching.micro_batches import MicroBatches
from autofit.inject.facts import is_from_trl
from autofit.inject.one_row import drop_padding_mask
from autofit.inject.phases import Callback
from autofit.models import frameworks
from autofit.plugin import Strategy
from autofit.setup import BATCH_ARGUMENTS, Setup
from autofit.sizes import format_size

_ATTRIBUTE = "autofit_fit"
# Those of the hooks of every model that was handed out.
_STRATEGIES: dict[str, Strategy] = {}


def put_fit_on(carrier: Any, fit: Fit, setup: Setup, strategies: Mapping[str, Strategy]) -> Any:
    """As plain data, since Trainer pickles its arguments into every checkpoint."""
    _hook()
    _STRATEGIES.update(strategies)
    if fit.is_causal and hasattr(carrier, "forward") and not hasattr(carrier, _ATTRIBUTE):
        drop_padding_mask(carrier)
    setattr(carrier, _ATTRIBUTE, fit._replace(setup=setup.to_dict())._asdict() | {"module": __name__})
    return carrier


@functools.cache
def _hook() -> None:
    apply.wrap_trainer(_make)


def _make(initialise: Callable[..., None], trainer: Any, parts: dict[str, Any]) -> None:
    model, args = parts.get("model"), parts.get("args")
    stored = getattr(args, _ATTRIBUTE, None) or getattr(model, _ATTRIBUTE, None)
    # A recipe.py has a copy of this module, and each copy minds only its own.
    if stored is None or args is None or stored["module"] != __name__:
        initialise(**parts)
        return
    fit = Fit(*map(stored.get, Fit._fields))
    setup, batch = Setup(**fit.setup), tuple(getattr(args, name) for name in BATCH_ARGUMENTS)
    is_trl = is_from_trl(trainer)
    has_own_loss = parts.get("compute_loss_func") or not (
        is_trl or type(trainer).compute_loss is Trainer.compute_loss
    )
    is_alike = batch == fit.own_batch or (
        fit.counts_labels and not (has_own_loss or args.dataloader_drop_last)
    )
    own = None
    if fit.own_batch is not None:
        # A batch norm sees the micro-batch however it is weighed, and a search changes that only for a flag.
        own = None if is_alike or batch != setup.batch or (model and has_batch_norm(model)) else fit.own_batch
    if own is not None:
        args = parts["args"] = copy.copy(args)
        vars(args).update(zip(BATCH_ARGUMENTS, own, strict=True))
    initialise(**parts)
    if hasattr(model, _ATTRIBUTE):
        # Packing gives the same update only where the loss is a mean over all the tokens of a step.
        if not setup.packs or (is_alike and trainer.model_accepts_loss_kwargs):
            apply.attach(trainer, setup, {name: _STRATEGIES[name] for name in setup.hooks})
        else:
            apply.attach_sharding(trainer, setup)
        if setup.framework:
            frameworks.attach(trainer, setup)
    if own is not None:
        trainer.add_callback(MicroBatches(trainer, own, batch[0]))
    is_stock_loss = trainer.compute_loss_func is None and trainer.label_smoother is None and not is_trl
    if own is None and not is_alike and is_stock_loss:
        trainer.model_accepts_loss_kwargs = False  # Trainer then averages the micro-batches.
    if not setup.returns_logits and hasattr(model, _ATTRIBUTE) and not is_trl:
        attach_readers(trainer)
    if trainer.compute_metrics is not None and not args.batch_eval_metrics:
        sets = trainer.eval_dataset
        for rows in sets.values() if isinstance(sets, dict) else [sets]:
            _make_room(trainer, fit, rows)
    if fit.lengths and not setup.packs:
        trainer._prepare_inputs = functools.partial(_check_length, fit.lengths[1], trainer._prepare_inputs)
    trainer.predict = functools.update_wrapper(functools.partial(_predict, trainer, fit), trainer.predict)


def _check_length(fitted: int, prepare: Callable[[Any], Any], inputs: Any) -> Any:
    """A row with positions of its own holds several samples."""
    ids = inputs.get("input_ids") if isinstance(inputs, Mapping) and "position_ids" not in inputs else None
    if isinstance(ids, torch.Tensor) and ids.dim() == 2 and ids.shape[1] > fitted:
        advice = "cut the samples to that, in TRL with training_arguments(SFTConfig)"
        warnings.warn(
            f"A batch is longer than the {fitted} tokens that were fitted, and may not fit; {advice}.",
            stacklevel=1,
        )
    return prepare(inputs)


def _predict(trainer: Any, fit: Fit, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
    _make_room(trainer, fit, test_dataset)
    return type(trainer).predict(trainer, test_dataset, *args, **kwargs)


def _make_room(trainer: Any, fit: Fit, rows: Any) -> None:
    """Predictions beyond those that the fit counted go to RAM, and are refused where that is too small."""
    if fit.lengths is None or trainer.args.prediction_loss_only or not hasattr(rows, "__len__"):
        return
    model = trainer.model  # The user may have loaded another head.
    new_head = hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is None
    fitted = shape_for(model.config, new_head, *fit.lengths)
    shape = fitted.for_rows(rows)
    if trainer.preprocess_logits_for_metrics is not None:
        shape = shape._replace(width=2, other_values=0)  # It is taken to leave one int64 for each position.
    needed = COPIES * len(rows) * shape.nbytes
    if needed <= COPIES * fit.setup["kept_predictions"] * fitted.nbytes:
        return
    spare = psutil.virtual_memory().available
    if needed > (spare := min(spare, spare if fit.spare_ram_bytes is None else fit.spare_ram_bytes)):
        raise BadInput(
            f"the predictions for {len(rows):,} samples take {format_size(needed)} of RAM, and the fit leaves "
            f"{format_size(spare)}; pass preprocess_logits_for_metrics, set batch_eval_metrics, or evaluate on fewer"
        )
    if trainer.args.device.type != "cpu":
        trainer.args.eval_accumulation_steps = 1


class RequireMetric(Callback):
    """Trainer would miss the metric only at its first checkpoint."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        if self.trainer.compute_metrics is None and args.eval_strategy != "no":
            raise BadInput(
                f"metric_for_best_model is {args.metric_for_best_model}, and nothing computes it; pass "
                'compute_metrics to best.trainer(), or set it and greater_is_better to "loss" and false'
            )
