"""Watch one forward pass, and tell whether its loss can be put together from those of smaller batches.

It can where no sample affects another, and the loss is a sum over the samples divided by a count. Only the
operators and their shapes are read, so the answer is the same on a virtual GPU as on a real one.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from autofit.hooks import upstream
from autofit.inject.batching import own_code, sample_axis
from autofit.inject.batching.formula import Formula, length_of
from autofit.inject.batching.sample_axis import PRODUCTS, SampleAxis
from autofit.nested import map_nested, tensors_in

COMPARES = "its samples are compared with each other, as in a contrastive loss"
NORMALISES = "a batch norm takes its statistics from the samples of a batch"
_MIXES = "its samples are mixed, or weighed against each other"
_NOT_LINEAR = "its loss is no sum or mean over the samples"
_UNKNOWN_COUNT = "its loss is divided by a count that cannot be known before the model has run"
_READS_VALUES = "its own code branches on the values of a batch, or takes them out of torch"
_LOOPS = "its own code goes through the samples one by one"
_FOLLOWS_STEP = "its own loss depends on the step, so one pass does not tell of the others"
_DIFFERENT_COUNTS = "the terms of its loss are divided by different counts"
_UNSEEN = "its loss is computed where autofit cannot follow it"
_LINEAR = (
    "add sub rsub neg sum mean stack cat clone detach alias _to_copy view squeeze unsqueeze expand select"
)
_READS = "item tolist numpy __bool__ __int__ __float__ __index__"
# The values of an operator's `reduction`.
_MEAN, _SUM = 1, 2
_SUMS = {"nothing", "step"}


class CannotSplit(Exception):
    """Its text says why smaller batches would give another gradient."""


def has_batch_norm(model: torch.nn.Module) -> bool:
    return any(isinstance(module, torch.nn.modules.batchnorm._BatchNorm) for module in model.modules())


@dataclass(frozen=True)
class Term:
    """A sum over the samples, and what it is divided by."""

    # One of: nothing; step, a count over the whole step; rows; count; unknown; kernel, for a loss that one kernel
    # has reduced; and constant, for a term that no sample enters, such as a penalty.
    divisor: str
    # How many numbers were summed.
    size: int = 0
    count: Formula | None = None
    has_class_weights: bool = False


@dataclass(frozen=True)
class _PerSample:
    axis: SampleAxis | None
    # Where a mask has picked its rows: whether it has, and their number if the batch tells it.
    is_picked: bool = False
    picked: Formula | None = None


@dataclass(frozen=True)
class _Pooled:
    # Empty for what is no sum, such as a maximum.
    terms: tuple[Term, ...] = ()


@dataclass(frozen=True)
class _Mixed:
    reason: str


_State = _PerSample | _Pooled | _Mixed


@dataclass(frozen=True)
class Loss:
    """A batch's loss is the sum of its parts' losses, each weighted by its divisor over the batch's."""

    # Whether it is divided by nothing of the batch's own. It may be by the tokens of the whole step.
    is_sum: bool
    # Whether it is a plain mean of one number for each sample.
    is_mean_of_samples: bool
    # What its terms are divided by. None stands for the number of samples.
    counts: tuple[Formula | None, ...]
    terms: int
    # The names in the user's own functions that took part. Empty where only libraries compute the loss.
    own_names: frozenset[str]

    def divisor(self, batch: Any, rows: int) -> float:
        if self.is_sum:
            return 1
        try:
            with torch.no_grad():
                tensors = list(tensors_in(batch))
                values = {float(count.evaluate(tensors)) if count else rows for count in self.counts}
        except (RuntimeError, IndexError):
            raise CannotSplit(_UNKNOWN_COUNT) from None
        if len(values) > 1:
            raise CannotSplit(_DIFFERENT_COUNTS)
        return values.pop()


class LossWatch(TorchDispatchMode):
    """Knows of each tensor whether it has a part for each sample, is pooled over them, or has mixed them."""

    supports_higher_order_operators = True

    def __init__(self, batch: Any, rows: int, step_count: Any = None) -> None:
        """`step_count` is Trainer's num_items_in_batch."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._states, self._formulas = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._rows, self._step_count, self._is_on = rows, step_count, True
        self._outside: set[FrameType] = set()
        self._own_names: set[str] = set()
        self._reason: str | None = None
        tensors = list(tensors_in(batch))
        # A collator may give two rows for each sample, or one for all.
        self._length = length_of(tensors, default=rows)
        for position, tensor in enumerate(tensors):
            if tensor.dim():
                self._states[tensor] = _PerSample(SampleAxis(0) if len(tensor) == self._length else None)
                self._formulas[tensor] = Formula.of_input(position, tensor.device)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Keep it open through the backward pass: what checkpointing computes again has to take the same path."""
        apply = inspect.getattr_static(torch.autograd.Function, "apply")
        self._outside = set(own_code.callers(sys._getframe(1), set()))
        with ExitStack() as stack:
            stack.callback(self._outside.clear)
            for name in _READS.split():
                upstream.wrap(f"torch:Tensor.{name}", self._read, stack)
            wrapper = classmethod(lambda *args, **kwargs: self._function(apply, *args, **kwargs))
            upstream.replace("torch.autograd:Function.apply", wrapper, stack)
            if hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            with self:
                yield

    def add_samples(self, inputs: Any) -> None:
        """For a loop, whose batch is known only by what its modules are given."""
        for tensor in tensors_in(inputs):
            if tensor not in self._states and self._rows in tensor.shape[:2] and not tensor.requires_grad:
                self._states[tensor] = _PerSample(SampleAxis(tensor.shape.index(self._rows)))

    def mixing(self, tensor: torch.Tensor) -> tuple[bool, str | None]:
        """Ends the watch. Whether the loss could be followed, and how its samples affect each other if they do."""
        self._is_on, state = False, self._states.get(tensor)
        if isinstance(state, _Mixed) and state.reason != _LOOPS:
            return True, state.reason
        return isinstance(state, _Pooled), None

    def loss(self, tensor: torch.Tensor) -> Loss:
        """Ends the watch."""
        self._is_on, state = False, self._states.get(tensor)
        if isinstance(state, _Mixed):
            raise CannotSplit(state.reason)
        if self._reason or self._own_names & {"global_step", "epoch"}:
            raise CannotSplit(self._reason or _FOLLOWS_STEP)
        if not isinstance(state, _Pooled) or not state.terms:
            raise CannotSplit(_UNSEEN if state is None else _NOT_LINEAR)
        divisors = {term.divisor for term in state.terms}
        if divisors & {"unknown", "kernel"}:
            raise CannotSplit(_UNKNOWN_COUNT)
        if divisors <= _SUMS:
            return Loss(True, False, (), len(state.terms), frozenset(self._own_names))
        terms = [term for term in state.terms if term.divisor != "constant"]
        are_plain = all(term.size == self._rows and not term.has_class_weights for term in terms)
        counts = tuple(dict.fromkeys(term.count for term in terms))
        kinds = {(term.count.sources, term.has_class_weights) for term in terms if term.count}
        if divisors & _SUMS or len(kinds) > 1 or (kinds and None in counts and not are_plain):
            raise CannotSplit(_DIFFERENT_COUNTS)
        return Loss(False, are_plain, counts, len(state.terms), frozenset(self._own_names))

    def _read(self, convert: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """One number from the model, such as a loss, is taken to be logged. Anything else may decide something."""
        is_logged = tensor.is_floating_point() and not tensor.dim() and tensor not in self._formulas
        caller = self._own_caller() if self._is_on and tensor in self._states and not is_logged else None
        if caller and not own_code.only_asserts(caller):
            self._reason = _READS_VALUES
        return convert(tensor, *args, **kwargs)

    def _own_caller(self) -> FrameType | None:
        """The frame that has called torch, if it is the user's."""
        for frame in own_code.callers(sys._getframe(1), self._outside):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", own_code.OURS):
                return frame if own_code.is_own_frame(frame) else None
        return None

    def _function(self, apply: Any, kind: Any, *args: Any, **kwargs: Any) -> Any:
        """A kernel of its own, such as Triton's, writes its results past the dispatcher."""
        result = apply.__get__(None, kind)(*args, **kwargs)
        inputs = list(tensors_in((args, kwargs)))
        known = [tensor for tensor in inputs if tensor in self._states]
        for output in tensors_in(result) if known and self._is_on else ():
            if output in self._states:
                continue
            state = self._states[known[0]]
            if isinstance(state, _PerSample) and output.dim():
                axis = sample_axis.followed("", {}, known[0], state.axis, output, self._length)
                state = _PerSample(axis)
            elif isinstance(state, _PerSample):
                is_given_count = any(not one.dim() and one not in self._states for one in inputs)
                state = _Pooled((Term("step" if is_given_count else "kernel"),))
            self._states[output] = state
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if self._is_on and hasattr(op, "_schema"):
            self._follow(op, args, kwargs, result)
        return result

    def _follow(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = sample_axis.name_of(op)
        known = [tensor for tensor in tensors_in((args, kwargs)) if tensor in self._states]
        if name == "randperm" and args[0] == self._length:
            self._states[result] = _Mixed(_MIXES)
        if not known or name.endswith("_like") or name.startswith("new_"):
            return
        for frame in filter(own_code.is_own_frame, own_code.callers(sys._getframe(1), self._outside)):
            self._own_names.update(frame.f_code.co_names, [frame.f_code.co_name])
        schema = op._schema.arguments
        arguments = {one.name: one.default_value for one in schema if one.has_default_value()}
        arguments |= dict(zip((one.name for one in schema), args, strict=False)) | kwargs
        formula = self._formula(op, args, kwargs, known) if isinstance(result, torch.Tensor) else None
        outputs = list(tensors_in(result))
        states = [self._state(op, arguments, known, output, formula is not None) for output in outputs]
        for output, state in zip(outputs, states, strict=True):
            self._states[output] = state
            self._formulas.pop(output, None)
            if op._schema.is_mutable and output._base is not None:
                self._formulas.pop(output._base, None)
                if isinstance(state, _Mixed) or output._base not in self._states:
                    self._states[output._base] = _PerSample(None) if isinstance(state, _PerSample) else state
        if formula is not None:
            self._formulas[result] = formula

    def _formula(self, op: Any, args: Any, kwargs: Any, known: list[torch.Tensor]) -> Formula | None:
        """Beside the batch it may read a vector, such as the classes' weights, but nothing of the model's."""
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
            return None
        for tensor in tensors_in((args, kwargs)):
            is_constant = tensor not in self._states and tensor.dim() < 2 and not tensor.requires_grad
            if not (is_constant or tensor in self._formulas):
                return None
        args, kwargs = map_nested(torch.Tensor, lambda one: self._formulas.get(one, one), (args, kwargs))
        sources = frozenset[int]().union(*(self._formulas[tensor].sources for tensor in known))
        return Formula.of_operator(op, args, kwargs, sources)

    def _state(
        self, op: Any, arguments: Mapping[str, Any], known: list[Any], output: Any, is_data: bool
    ) -> _State:
        states = [self._states[tensor] for tensor in known]
        if mixed := next((state for state in states if isinstance(state, _Mixed)), None):
            return mixed
        name, is_float = sample_axis.name_of(op), output.is_floating_point()
        inputs = [
            (tensor, state)
            for tensor, state in zip(known, states, strict=True)
            if isinstance(state, _PerSample)
        ]
        if not inputs:
            terms = self._combined(name, arguments, known)
            return _Pooled(terms) if terms or is_data or not is_float else _Mixed(_NOT_LINEAR)
        # Whole numbers that are pooled mostly keep the books, as the offsets of packed samples do.
        pooled = [tensor for tensor, state in zip(known, states, strict=True) if isinstance(state, _Pooled)]
        if is_float and any(sample_axis.is_pointwise(op) or one.is_floating_point() for one in pooled):
            return _Mixed(_MIXES)
        if reason := is_float and self._interaction(op, arguments, inputs, output):
            return _Mixed(reason)
        tensor, state = inputs[0]
        is_along = sample_axis.works_along(name, arguments, tensor, state.axis)
        reduces = (
            "reduction" in arguments or "keepdim" in arguments or name in ("sum", "mean") or tensor.dim()
        )
        if is_along or (not output.dim() and reduces and name not in ("select", "squeeze", "view", "unbind")):
            terms = self._reduced(name, arguments, tensor, state)
            if terms or output.numel() < tensor.numel():
                return _Pooled(terms)
            return _Mixed(_MIXES) if is_float else _PerSample(None)
        return self._per_sample(op, arguments, inputs, output)

    def _interaction(
        self, op: Any, arguments: Mapping[str, Any], inputs: list[Any], output: Any
    ) -> str | None:
        name, (tensor, state) = sample_axis.name_of(op), inputs[0]
        takes_statistics = "batch_norm" in name and arguments.get("training", "with_update" in name)
        if takes_statistics and state.axis != SampleAxis(1):
            return NORMALISES
        if sample_axis.is_pointwise(op):
            axes = sample_axis.broadcast([(one, its.axis) for one, its in inputs], output)
            return COMPARES if len(axes) > 1 else None
        if name in (*PRODUCTS, "_cdist_forward", "_euclidean_dist"):
            # The last two are the factors. Any before them is only added.
            left, right = map(self._states.get, list(tensors_in(arguments))[-2:])
            if left and right:
                is_inside = self._length > 1 and any(one.axis and one.axis.dim for one in (left, right))
                if output.dim() < 3 or is_inside:
                    return COMPARES
        is_across = state.axis and state.axis.dim in (sample_axis.dims_of(arguments, tensor) or [0])
        if name in ("select", "unbind") and is_across and self._own_caller():
            return _LOOPS
        if name == "_pdist_forward":
            return COMPARES
        is_whole_batch = state.axis and tensor.shape[state.axis.dim] == self._length > 2
        if name == "slice" and is_whole_batch and output.shape[state.axis.dim] == self._length - 1:
            return COMPARES if arguments["start"] else None
        return None

    def _per_sample(
        self, op: Any, arguments: Mapping[str, Any], inputs: list[Any], output: Any
    ) -> _PerSample:
        name, (tensor, state) = sample_axis.name_of(op), inputs[0]
        if name in ("index", "masked_select", "nonzero"):
            masks = [
                one for one, _ in inputs[name != "nonzero" :] if name != "index" or one.dtype == torch.bool
            ]
            if masks:
                picked = self._formulas.get(masks[0])
                return _PerSample(SampleAxis(0), True, picked and picked.then(torch.count_nonzero))
        if sample_axis.is_pointwise(op):
            axes = sample_axis.broadcast([(one, its.axis) for one, its in inputs], output)
            axis = axes[0] if len(axes) == 1 else None
        else:
            axis = sample_axis.followed(name, arguments, tensor, state.axis, output, self._length)
        for one, its in inputs:
            if its.is_picked and one.shape[:1] == output.shape[:1]:
                return _PerSample(axis, True, its.picked)
        return _PerSample(axis)

    def _reduced(
        self, name: str, arguments: Mapping[str, Any], tensor: Any, state: _PerSample
    ) -> tuple[Term, ...]:
        reduction = arguments.get("reduction", {"mean": _MEAN, "sum": _SUM, "dot": _SUM}.get(name))
        target = arguments.get("target") if name.startswith("nll_loss") else None
        size = (tensor if target is None else target).numel()
        if reduction != _MEAN:
            return (Term("nothing", size),) if reduction == _SUM else ()
        if target is not None and target in self._formulas:
            count = partial(_scored, arguments["weight"], arguments["ignore_index"])
            return (Term("count", size, self._formulas[target].then(count), arguments["weight"] is not None),)
        if target is not None and (size != self._rows or arguments["weight"] is not None):
            return (Term("unknown"),)
        if state.is_picked:
            return (Term("count" if state.picked else "unknown", 0, state.picked),)
        return (Term("rows", size),)

    def _combined(self, name: str, arguments: Mapping[str, Any], known: list[Any]) -> tuple[Term, ...]:
        """The terms of what is computed from pooled tensors. None of them where it is not linear."""
        each = [self._states[tensor].terms for tensor in known]
        if not each[0]:
            return ()
        if name == "div" and known[0] is arguments["self"]:
            return tuple(self._divided(term, arguments["other"]) for term in each[0])
        if name == "mul" and len(known) == 1:
            return tuple(each[0])
        if name not in _LINEAR.split() or not all(each):
            return ()
        constants = [one for one in tensors_in(arguments) if one.requires_grad and one not in self._states]
        return (*(term for terms in each for term in terms), *(Term("constant") for _ in constants))

    def _divided(self, term: Term, divisor: Any) -> Term:
        if isinstance(divisor, torch.Tensor) and divisor in self._states:
            count = (
                self._formulas.get(divisor) if term.divisor == "nothing" and divisor.numel() == 1 else None
            )
            return Term("count" if count else "unknown", 0, count)
        if isinstance(divisor, torch.Tensor):
            # Only a sum is divided by the count of the whole step, whatever kernel has made it.
            return Term("step") if term.divisor in ("nothing", "kernel") else term
        if term.divisor != "nothing":
            return term
        if divisor is self._step_count:
            return Term("step")
        if divisor in (self._rows, term.size):
            return Term("rows", int(divisor))
        return term if divisor == 1 or divisor == self._step_count else Term("unknown")


def _scored(weights: Any, ignored: int, targets: Any) -> Any:
    """What the negative log-likelihood's mean is divided by."""
    scored = targets[targets != ignored]
    return len(scored) if weights is None else weights[scored].sum()


def loss_of(compute: Callable[[], Any], batch: Any, rows: int, step_count: Any = None) -> Loss:
    """By a forward pass of its own. `compute` returns the batch's loss, alone or first in a tuple."""
    watch = LossWatch(batch, rows, step_count)
    with torch.no_grad(), watch.watching():
        result = compute()
        return watch.loss(result[0] if isinstance(result, tuple) else result)
