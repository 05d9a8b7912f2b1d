"""Run a Trainer's batches as smaller or larger micro-batches, with the gradient that they would have had.

The Trainer keeps its own batch size and accumulation. So its loader, its steps, its checkpoints and all that the
script computes from them stay as they are, and only the forward and backward passes change.
"""

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch

from autofit.hooks.upstream import lookup
from autofit.inject.batching import own_code
from autofit.inject.batching.formula import length_of
from autofit.inject.batching.loss_structure import CannotSplit, Loss, LossWatch
from autofit.inject.phases import Callback

_ROWS = "autofit_rows"
# torch numbers the nodes of its graphs as it makes them, which tells a graph's size without a walk.
_nodes_made = lookup("torch.autograd:_get_sequence_nr")
OWN_BATCHES = "its loader does not give batches of the size in its TrainingArguments"


class _LossChanged(Exception):
    """A pass has made another graph than those that were watched."""


class _Batch(NamedTuple):
    inputs: Any
    size: int


@dataclass
class _Rows:
    """A batch's samples as they were before collation. Neither accelerate nor Trainer looks inside."""

    rows: list[Any]


@dataclass
class _KeepingRows:
    """A collator that leaves the samples with a batch which will have to be collated again."""

    collate: Callable[[Any], Any]
    always: bool

    def __call__(self, rows: Any) -> Any:
        kept = _Rows([copy.copy(row) for row in rows])  # A collator may take a row's label out.
        batch = self.collate(rows)
        if isinstance(batch, MutableMapping) and (self.always or not _has_rows(batch, len(rows))):
            batch[_ROWS] = kept
        return batch


def _has_rows(value: Any, count: int) -> bool:
    """Whether all of a batch can be cut along its first dimension. Packed samples or pairs cannot."""
    if isinstance(value, Mapping):
        return all(_has_rows(item, count) for item in value.values())
    if isinstance(value, list | tuple):
        return _holds_fields(value, count) or len(value) == count
    return not getattr(value, "shape", None) or len(value) == count


def _holds_fields(items: Any, count: int) -> bool:
    return all(isinstance(item, torch.Tensor) and item.shape[:1] == (count,) for item in items)


def _sliced(value: Any, count: int, rows: slice) -> Any:
    if isinstance(value, Mapping):
        kind: Any = type(value)
        return kind({name: _sliced(item, count, rows) for name, item in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(item[rows] for item in value) if _holds_fields(value, count) else value[rows]
    return value[rows] if getattr(value, "shape", None) else value


def _numbers(owner: Any) -> dict[str, float]:
    return {name: value for name, value in vars(owner).items() if type(value) in (int, float)}


def _warn(reason: str) -> None:
    print(f"autofit: this Trainer keeps its micro-batch, since {reason}.", file=sys.stderr, flush=True)


class MicroBatches(Callback):
    def __init__(self, trainer: Any, own: tuple[int, int], size: int, *, packs: bool = False) -> None:
        """`own` is the batch size and the accumulation that a Trainer must have for this to apply."""
        self.trainer, self.own, self.size, self.packs = trainer, own, size, packs
        self.loss: Loss | None = None
        self.refusal: str | None = None
        # A trial sets these: what hears of a refusal, one pass, and the most passes over a batch.
        self.refuses: Callable[[str], None] = _warn
        self.step: Callable[..., Any]
        self.most_passes: int | None = None
        self.largest = own[0] if packs else 0
        self._waiting: list[tuple[_Batch, list[Any]]] = []
        self._weight: Callable[[Any], float] | None = None
        self._patches = ExitStack()
        # The sizes of the graphs that are known to be of this loss; the step that was watched, and the last one.
        self._graphs: set[int] = set()
        self._watched_step = self._last_step = -1
        plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
        if plugin is not None and self.applies():
            # DeepSpeed keeps gradients between passes only if it expects to.
            steps = trainer.accelerator.gradient_accumulation_steps = max(own[0] * own[1] // size, 1)
            plugin.deepspeed_config.update(
                train_micro_batch_size_per_gpu=size,
                gradient_accumulation_steps=steps,
                train_batch_size="auto",
            )

    def applies(self) -> bool:
        arguments = self.trainer.args
        return (arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps) == self.own

    def on_train_begin(self, args: Any, *_: Any, train_dataloader: Any, **__: Any) -> None:
        self._patches.close()
        self.step, self.loss, self.refusal, self._waiting = self.trainer.training_step, None, None, []
        if not self.applies():
            batch = f"{args.per_device_train_batch_size}×{args.gradient_accumulation_steps}"
            return self._refuse(
                f"its batch is {batch}, and the one that was fitted is {self.own[0]}×{self.own[1]}"
            )
        if any(word in str(args.optim).lower() for word in ("lomo", "layerwise")):  # They step in backward.
            return self._refuse("its optimizer changes the weights in the backward pass")
        step = type(self.trainer).training_step
        if own_code.is_own(step.__module__, step.__code__.co_filename):
            return self._refuse("its training step is its own, and may use a whole batch's gradient")
        if self.packs:
            self.trainer.micro_batch_size = self.size
            return self._patch(self.trainer, "training_step", self._packed_step)
        loader = getattr(train_dataloader, "base_dataloader", train_dataloader)
        # A dispatcher sends one rank's batches to the others, and can send only tensors.
        if hasattr(loader, "collate_fn") and "Dispatcher" not in type(train_dataloader).__name__:
            self._collate = loader.collate_fn
            self._patch(loader, "collate_fn", _KeepingRows(self._collate, self.size > self.own[0]))
        self._patch(self.trainer, "training_step", self._training_step)
        compute = self.trainer.compute_loss
        return self._patch(
            self.trainer, "compute_loss", update_wrapper(partial(self._weighted, compute), compute)
        )

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._patches.close()

    def _patch(self, owner: Any, name: str, value: Any) -> None:
        self._patches.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _refuse(self, reason: str) -> None:
        self.refusal = reason
        self.refuses(reason)

    def _packed_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Packing has joined the batches already. Its loss is a sum, so the parts need no weights."""
        rows, loss = length_of(inputs, default=0), torch.zeros((), device=self.trainer.args.device)
        starts = range(0, rows, self.size)[: self.most_passes]
        for start in starts:
            with self._accumulating(model) if start != starts[-1] else nullcontext():
                loss += self.step(
                    model, _sliced(inputs, rows, slice(start, start + self.size)), *args, **kwargs
                )
        return loss

    def _training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        kept = inputs.pop(_ROWS, None) if isinstance(inputs, MutableMapping) else None
        size = len(kept.rows) if kept else length_of(inputs, default=0)
        self.largest = max(self.largest, size)
        self._step_count = args[0] if args else kwargs.get("num_items_in_batch")

        def run(micro_batch: Any) -> Any:
            return self.step(model, micro_batch, *args, **kwargs)

        if self.refusal is None:
            try:
                if not (0 < size <= self.trainer.args.train_batch_size and (kept or _has_rows(inputs, size))):
                    raise CannotSplit(OWN_BATCHES)
                regroup = self._merge if self.size > self.own[0] else self._split
                with suppress(_LossChanged):
                    return regroup(run, model, _Batch(inputs, size), kept and kept.rows)
                self.loss = None
                return regroup(run, model, _Batch(inputs, size), kept and kept.rows)
            except CannotSplit as error:
                reason = str(error)
            self._refuse(reason)  # Here, where the abandoned pass has been freed.
        return run(inputs)

    def _weighted(self, compute: Any, *args: Any, **kwargs: Any) -> Any:
        first_node, was_watched = _nodes_made(), self.loss is not None
        result = compute(*args, **kwargs)
        if self._weight is None:
            return result
        if was_watched:
            self._check_graph(_nodes_made() - first_node)
        loss, *outputs = result if isinstance(result, tuple) else (result,)
        weight = self._weight(loss)
        # A mean of nothing is not a number.
        loss = loss * weight if weight else loss.nan_to_num() * 0
        return (loss, *outputs) if isinstance(result, tuple) else loss

    def _check_graph(self, nodes: int) -> None:
        """The user's code may add a term later. Ranks have to make the same passes, so only one alone can look again."""
        step, last_step = self.trainer.state.global_step, self._last_step
        self._last_step = step
        may_change = self.loss and self.loss.own_names and self.trainer.args.world_size == 1
        if step == self._watched_step:
            self._graphs.add(nodes)
        elif may_change and step != last_step and nodes not in self._graphs:
            raise _LossChanged

    def _pass(self, run: Any, inputs: Any, weight: Callable[[Any], float]) -> Any:
        self._weight = weight
        try:
            return run(inputs)
        finally:
            self._weight = None

    def _watched_pass(self, run: Any, model: Any, batch: _Batch, weight: Callable[[Loss], float]) -> Any:
        """It shows what the loss is made of. If that cannot be split, the pass leaves no trace."""
        watch, found = LossWatch(batch.inputs, batch.size, self._step_count), list[float]()
        statistics = [(buffer, buffer.clone()) for buffer in model.buffers() if buffer.dim() < 2]
        counters = [(owner, _numbers(owner)) for owner in (self.trainer, *model.modules())]
        self._watched_step = self.trainer.state.global_step

        def weigh(tensor: Any) -> float:
            if not found:
                self.loss = watch.loss(tensor)
                for owner, before in counters:
                    if self.loss.own_names & {name for name, _ in _numbers(owner).items() ^ before.items()}:
                        raise CannotSplit("its own code keeps count of its passes")
                found.append(weight(self.loss))
            return found[0]

        try:
            with watch.watching():
                result = self._pass(run, batch.inputs, weigh)
            if not found:
                model.zero_grad()
                raise CannotSplit("its training step does not call compute_loss")
        except CannotSplit:
            for buffer, values in statistics:
                buffer.copy_(values)
            for owner, before in counters:
                for name in _numbers(owner).keys() - before.keys():
                    delattr(owner, name)
                vars(owner).update(before)
            raise
        if not found[0]:
            model.zero_grad()
        return result

    def _split(self, run: Any, model: Any, batch: _Batch, rows: list[Any] | None) -> Any:
        size = self.size * max(self.trainer.args.n_gpu, 1)
        if batch.size <= size:
            return run(batch.inputs)
        cuts = [slice(start, min(start + size, batch.size)) for start in range(0, batch.size, size)]
        parts = []
        for cut in cuts[: self.most_passes]:
            inputs = self._collate(rows[cut]) if rows else _sliced(batch.inputs, batch.size, cut)
            parts.append(_Batch(inputs, cut.stop - cut.start))
        weights: list[float] = []

        def weigh(loss: Loss) -> float:
            if rows and not (loss.is_sum or loss.is_mean_of_samples or any(loss.counts)):
                raise CannotSplit("its loss is a mean over the padding too")
            whole = loss.divisor(*batch)
            weights.extend(loss.divisor(*part) / whole if whole else 0 for part in parts)
            return weights[0]

        losses = []
        if self.loss is not None:
            weigh(self.loss)
        for index, part in enumerate(parts):
            with self._accumulating(model) if index < len(parts) - 1 else nullcontext():
                if not weights:
                    losses.append(self._watched_pass(run, model, part, weigh))
                    continue
                # Every rank has to make the same passes, so one with no label runs on another part's samples.
                stand_in = part if weights[index] else parts[weights.index(max(weights))]
                losses.append(self._pass(run, copy.copy(stand_in.inputs), lambda _: weights[len(losses)]))
        return sum(losses)

    def _accumulating(self, model: Any) -> ExitStack:
        """As Trainer runs a micro-batch that is not its step's last. Sharded gradients stay sharded."""
        trainer, stack = self.trainer, ExitStack()
        state = trainer.accelerator.gradient_state
        stack.callback(state._set_sync_gradients, state.sync_gradients)
        state._set_sync_gradients(False)
        if not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
            stack.enter_context(trainer.accelerator.no_sync(model))
        return stack

    def _merge(self, run: Any, model: Any, batch: _Batch, rows: list[Any] | None) -> Any:
        """A batch waits until there are enough for a pass, or its step ends."""
        if rows is None:
            raise CannotSplit("its batches cannot be collated again")
        ends_step = self.trainer.accelerator.sync_gradients
        if self.loss is None:
            return run(batch.inputs) if ends_step else self._watched_pass(run, model, batch, self._mergeable)
        self._waiting.append((batch, rows))
        if len(self._waiting) < self.size // self.own[0] and not ends_step:
            return torch.zeros((), device=self.trainer.args.device)
        waiting, self._waiting = self._waiting, []
        divisors = {self.loss.divisor(*one) for one, _ in waiting}
        # As with an epoch's short last batch, whose samples weigh more.
        if len(divisors) > 1 or 0 in divisors:
            with self._accumulating(model):
                earlier = [run(one.inputs) for one, _ in waiting[:-1]]
            return sum(earlier) + run(batch.inputs)
        weight = 1 if self.loss.is_sum else len(waiting)
        return self._pass(run, self._collate([row for _, some in waiting for row in some]), lambda _: weight)

    def _mergeable(self, loss: Loss) -> float:
        """Ranks have to agree on their passes, so theirs may not depend on their labels."""
        if loss.own_names:  # Only speed would be gained, and a later step may have another loss.
            raise CannotSplit("its loss is its own")
        if not (loss.is_sum or loss.is_mean_of_samples) or (
            any(loss.counts) and self.trainer.args.world_size > 1
        ):
            raise CannotSplit("its loss is a mean over each batch's own labels")
        return 1
