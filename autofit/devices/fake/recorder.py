"""The dispatch mode that answers every operator with fake tensors, and writes the trace."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any, cast
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autofit.devices.fake import unknowns
from autofit.devices.fake.routes import COPIES, STATE_MAKERS, Route, done_at, route_of
from autofit.devices.fake.shapes import Output, ShapePlan, make_plan, signature
from autofit.devices.fake.tensors import (
    CARD,
    HOST,
    block_of,
    fake_storage,
    is_known,
    is_on_card,
    place_of,
    values_of,
    view_of,
)
from autofit.hardware.cards import Card
from autofit.nested import Args, Keywords, Operator, map_arguments, plain_tensors
from autofit.trace import kernels
from autofit.trace.base import Place, Trace, Work

aten = torch.ops.aten

# Half of all calls are these. They allocate nothing, so they skip Python altogether.
_COMMON_VIEWS = (
    "view _unsafe_view _reshape_alias t transpose.int permute expand slice.Tensor select.int unsqueeze "
    "squeeze.dim split.Tensor split_with_sizes unbind.int as_strided alias narrow view.dtype"
)
_PHASE_KINDS = {"load": "weights", "optimizer": "optimizer", "save": "saving"}
_RANDOM_FILLS = (aten.normal_.default, aten.uniform_.default)
_ADD, _TO_COPY = aten.add.Tensor, aten._to_copy.default
# Both go by the operator's id, since its hash is slow Python.
_PASSES_THROUGH: dict[int, bool] = {}
_ROUTES: dict[object, Route] = {}


def _passes_through(op: Operator) -> bool:
    shares_memory = (
        op.is_view or torch.Tag.inplace_view in op.tags or op.__name__.startswith(("set_.", "unsafe_split"))
    )
    is_query = op.namespace == "profiler" or op is aten.is_same_size.default
    return bool(shares_memory or is_query) and op is not aten.resize_.default


@dataclass(frozen=True)
class Stream:
    """In place of a CUDA stream or event. All its work is done at once."""

    number: int

    def __getattr__(self, name: str) -> Callable[..., "Stream"]:
        return lambda *_, **__: self


class FakeRecorder(TorchDispatchMode):
    def __init__(self, card: Card | None) -> None:
        """With no card, the run is one on the CPU."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace()
        self.card, self.on_cuda = card, bool(card)
        self._card_name = card and (card.name, card.workspace_share)
        self.device = CARD if card else HOST
        self.stream, self._streams = Stream(0), 0
        # Tensors whose last dimension is this are counted as logits.
        self.vocabulary: int | None = None
        # Given the function that called an operator, the kind of its results, or None for the usual.
        self.kind_by_caller: Callable[[CodeType], str | None] | None = None
        self._records = True
        self._workspaces: set[bool] = set()
        self._watched: dict[object, int] = {}
        self._sum: tuple[int, int, Any] | None = None
        # The last operator whose result's shape had to be guessed.
        self._guessed: Operator | None = None
        self.begin("load")

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Private torch hook: nothing is compiled here, and the guard doubles the cost of a call."""
        return False

    @contextmanager
    def recording(self, hides_views: bool = True) -> Iterator[None]:
        with torch.library._scoped_library("aten", "IMPL") as library:
            for view in _COMMON_VIEWS.split() if hides_views else ():
                for key in ("Python", "PythonTLSSnapshot"):
                    library.impl(view, torch.library.fallthrough_kernel, key)
            try:
                with self, mock.patch.object(torch, "tensor", partial(keeping_the_index, torch.tensor)):
                    yield
            except RuntimeError as error:
                if self._guessed is None or type(error) is not RuntimeError:
                    raise
                raise unknowns.NeedsValues(
                    f"after a guess at the size of {self._guessed}, which depends on values: {error}"
                ) from error
            finally:
                self._watched.clear()

    def new_stream(self) -> Stream:
        self._streams += 1
        return Stream(self._streams)

    def on_stream(self, stream: Stream | None) -> AbstractContextManager[object]:
        return mock.patch.object(self, "stream", stream or self.stream)

    def unrecorded(self) -> AbstractContextManager[object]:
        """Tensors that are made meanwhile take no block."""
        return mock.patch.object(self, "_records", False)

    def begin(self, phase: str, step: int = 0, micro_step: int = 0) -> None:
        self.span = self.trace.begin(phase, step, micro_step)
        self._kind = _PHASE_KINDS.get(phase, "activations")

    def label(self, tensors: object, kind: str) -> None:
        """Say what these tensors are. It holds for their whole life, the past too. A view of a bucket stays one."""
        kinds, sizes = self.trace.kinds, self.trace.sizes
        for tensor in plain_tensors(tensors):
            block = block_of(tensor)
            if block is not None and not (kinds[block] == "buckets" and tensor.nbytes < sizes[block]):
                kinds[block] = kind

    def add_work(self, kernel: str, *moved_bytes: int) -> None:
        """Work that no operator shows."""
        self.span.work[Work(kernel, 4, 0, moved_bytes)] += 1

    def reserve(self, size_bytes: int, place: Place, kind: str) -> int:
        return self.trace.allocate(size_bytes, place, kind, self.stream.number)

    def free_early(self, tensor: torch.Tensor) -> None:
        """As resizing its storage to nothing does."""
        storage: Any = tensor.untyped_storage()
        if (block := self._watched.pop(getattr(storage, "watcher", None), None)) is not None:
            self.trace.free(block)

    def allocate_again(self, tensor: torch.Tensor) -> None:
        storage: Any = tensor.untyped_storage()
        if hasattr(storage, "watcher") and storage.watcher not in self._watched:
            self._watch(storage, storage.place, self.trace.kinds[storage.block])

    def empty_cache(self) -> None:
        self.trace.cache_flushes.add(len(self.trace.events))

    def touch(self, sizes: Iterable[int], place: Place, kind: str) -> None:
        """Blocks that live only for a moment, together."""
        for block in reversed([self.reserve(size, place, kind) for size in sizes if size]):
            self.trace.free(block)

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(hasattr(kind, "__tensor_flatten__") for kind in types):
            if not op.__name__.startswith(("_foreach", "_fused_adam")):
                return NotImplemented  # A DTensor comes back with the operators on its shards.
            # These act on each shard alone, and DTensor takes seconds to find that out for a long list.
            args = map_arguments(torch.Tensor, lambda tensor: getattr(tensor, "_local_tensor", tensor), args)
        self._sum = None
        if (passes := _PASSES_THROUGH.get(id(op))) is None:
            passes = _PASSES_THROUGH[id(op)] = _passes_through(op)
        kwargs = kwargs or {}
        if passes:
            return op(*args, **kwargs)
        tensors: list[torch.Tensor] = []
        key: tuple[object, ...] = (id(op), self._card_name, signature(args, tensors))
        if kwargs:
            key += (*kwargs, signature(kwargs.values(), tensors))
        route = _ROUTES.get(key)
        if route is None:
            route = _ROUTES[key] = route_of(op, args, kwargs, tensors, self.card)
        plan, place = route.plan, route.place
        if plan is None:
            return self._without_plan(op, args, kwargs, tensors, route)
        if route.work is not None:
            for work in route.work:
                self.span.work[work] += 1
        else:
            self._count(op, plan, tensors, place)
        if plan.computable and all(map(is_known, tensors)) and not _resizes(plan.result, tensors):
            return self._compute(op, args, kwargs, place)
        for index in plan.written:
            tensors[index].untyped_storage().known = False  # type: ignore[attr-defined]
        kind = self._kind_of(op, plan, tensors)
        if route.is_plain:
            result = self._make(plan.result, tensors, place, kind)
            if route.takes_workspace:
                self._take_workspace()
        else:
            result = self._with_scratch(op, args, tensors, route, kind)
        if op is _ADD and self.span.phase == "backward":
            self._note_sum(args[0], result)
        return result

    def _without_plan(
        self, op: Operator, args: Args, kwargs: Keywords, tensors: list[torch.Tensor], route: Route
    ) -> Any:
        if route.is_meta:  # A skeleton's initialisation. The meta kernels for it are slow Python.
            return args[0] if op in _RANDOM_FILLS else op(*args, **kwargs)
        if op is aten.resize_.default:
            return self._resize(args[0], make_plan(aten.new_empty.default, args[:2], {}, self.card).result)
        if op not in unknowns.BY_VALUE and not all(map(is_known, tensors[-1:])):
            self._guessed = op
        return self._adopt(unknowns.answer(op, args, kwargs), route.place, {})

    def _with_scratch(
        self, op: Operator, args: Args, tensors: list[torch.Tensor], route: Route, kind: str
    ) -> Any:
        plan, place = cast(ShapePlan, route.plan), route.place
        if plan.computable and op in unknowns.FINDS_FAULTS:
            return self._adopt(torch.zeros(args[0].shape, dtype=torch.bool), place, {})
        held = [self.reserve(size, place, kind) for size in plan.scratch.before if size]
        make = partial(self._make, tensors=tensors, place=place, kind=kind)
        if op is aten.native_dropout.default:  # Dropout.cu makes the mask first.
            result = map_arguments(Output, make, plan.result[::-1])[::-1]
        else:
            result = map_arguments(Output, make, plan.result)
        if route.takes_workspace:
            self._take_workspace()
        is_causal = plan.work and plan.work[0].mask_bytes and "backward" not in op.__name__
        if is_causal and (block := block_of(result[1])) is not None:  # Only the backward pass reads this one.
            self.trace.masks[block] = plan.work[0].mask_bytes
        if op is aten.copy_.default and _needs_reordering(*args[:2]):
            self.touch([args[0].nbytes], Place.DEVICE, kind)
        if plan.scratch.after:
            self.touch(plan.scratch.after, place, kind)
        for block in held:
            self.trace.free(block)
        if op in unknowns.CHOOSES_INDEXES:
            return result[0], self._adopt(unknowns.even_indexes(args, result[1]), place, {})
        return result

    def _count(self, op: Operator, plan: ShapePlan, tensors: list[torch.Tensor], place: Place) -> None:
        if op in STATE_MAKERS and (self.span.phase, self.span.step) == ("optimizer", 0):
            return  # Later steps find the optimizer's state there.
        sides = {place, *map(place_of, tensors)} if op in COPIES else {place}
        for work in plan.work:
            if Place.DEVICE in sides and len(sides) > 1:
                self.span.work[work.over_the_bus(Place.PINNED in sides)] += 1
            else:
                self.span.work[done_at(work, place, self.card)] += 1

    def _take_workspace(self) -> None:
        """cuBLAS keeps one for each thread, and autograd has a thread of its own."""
        thread = self.span.phase == "backward"
        if self.card and thread not in self._workspaces:
            self._workspaces.add(thread)
            self.reserve(kernels.blas_workspace_bytes(self.card), Place.DEVICE, "workspace")

    def _kind_of(self, op: Operator, plan: ShapePlan, tensors: list[torch.Tensor]) -> str:
        if self.kind_by_caller is not None and (kind := self.kind_by_caller(sys._getframe(2).f_code)):
            return kind
        if self._kind == "activations":
            if op is _TO_COPY and isinstance(tensors[0], torch.nn.Parameter):
                return "weight_copies"
            if isinstance(plan.result, Output) and plan.result.shape[-1:] == (self.vocabulary,):
                return "logits"
        return self._kind

    def _make(self, output: Output, tensors: list[torch.Tensor], place: Place, kind: str) -> torch.Tensor:
        if output.alias is not None:
            tensor = tensors[output.alias]
            return tensor if tensor.shape == output.shape else self._resize(tensor, output)
        storage = self._watch(fake_storage(output.size_bytes, place == Place.DEVICE), place, kind)
        return view_of(storage, output.dtype, output.shape, output.stride)

    def _resize(self, tensor: torch.Tensor, output: Output) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if output.size_bytes > storage.nbytes():
            storage = fake_storage(output.size_bytes, is_on_card(tensor))
            self._watch(storage, place_of(tensor), self._kind)
        return tensor.set_(storage, 0, output.shape, output.stride)

    def _watch(self, storage: Any, place: Place, kind: str) -> Any:
        storage.place = place
        if (size_bytes := storage.nbytes()) and self._records:
            storage.block = self.reserve(size_bytes, place, kind)
            storage.watcher = weakref.ref(storage, self._on_free)
            self._watched[storage.watcher] = storage.block
        return storage

    def _on_free(self, watcher: object) -> None:
        block = self._watched.pop(watcher, None)
        if block is None:
            return
        if self._sum is not None and self._sum[0] == block and (storage := self._sum[2]()) is not None:
            self._forget(self._sum[1])
            storage.block = self._watched[storage.watcher] = block
            self._sum = None
        else:
            self.trace.free(block)

    def _forget(self, block: int) -> None:
        events = self.trace.events
        del events[next(index for index in reversed(range(len(events))) if events[index] == block)]
        self.trace.sizes[block] = 0

    def _note_sum(self, first: torch.Tensor, result: torch.Tensor) -> None:
        """Autograd adds gradients in place when nothing else holds the first, but not under a dispatch mode.

        So where the first dies straight after such a sum, the result takes over its block.
        """
        by_autograd = sys._getframe(2).f_code.co_name == "_engine_run_backward"
        if torch.is_grad_enabled() or first._is_view() or not by_autograd:
            return
        old, new = block_of(first), block_of(result)
        if old is not None and new is not None and self.trace.sizes[old] == self.trace.sizes[new]:
            self._sum = old, new, weakref.ref(result.untyped_storage())

    def _compute(self, op: Operator, args: Args, kwargs: Keywords, place: Place) -> Any:
        originals: dict[int, torch.Tensor] = {}

        def real(tensor: torch.Tensor) -> torch.Tensor:
            values = values_of(tensor)
            originals[id(values)] = tensor
            return values

        args, kwargs = map_arguments(torch.Tensor, real, (args, unknowns.on_host(kwargs)))
        if op in unknowns.ROUTING:
            return self._adopt(unknowns.routed(op, args, kwargs), place, {})
        return self._adopt(op(*args, **kwargs), place, originals)

    def _adopt(self, result: Any, place: Place, originals: dict[int, torch.Tensor]) -> Any:
        """Really computed tensors as fake tensors that hold their values."""

        def adopt(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in originals:
                return originals[id(tensor)]
            values = tensor.untyped_storage()
            storage = fake_storage(values.nbytes(), place == Place.DEVICE, None if tensor.is_meta else values)
            self._watch(storage, place, self._kind)
            return view_of(storage, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

        return map_arguments(torch.Tensor, adopt, result)


def keeping_the_index(
    make: Any, *args: Any, device: Any = None, requires_grad: bool = False, **kwargs: Any
) -> Any:
    """torch.tensor drops the index of `cpu:1`."""
    tensor = make(*args, device=device, **kwargs)
    return (tensor if device is None else tensor.to(device)).requires_grad_(requires_grad)


def _resizes(result: object, tensors: list[torch.Tensor]) -> bool:
    if not isinstance(result, Output) or result.alias is None:
        return False
    return tensors[result.alias].shape != result.shape


def _needs_reordering(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Copy.cu, copy_requires_temporaries: what crosses the bus is first laid out on the card as on the host."""
    return is_on_card(target) != is_on_card(source) and target.is_contiguous() != source.is_contiguous()
