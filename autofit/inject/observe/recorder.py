"""Record one training step as a Trace: which tensors live when, and the work in between.

A dispatch mode changes some of torch's choices, so a trial's figures come from its other steps.
"""

import gc
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from autofit.hooks.upstream import wrap
from autofit.nested import plain_tensors
from autofit.trace import kernels
from autofit.trace.base import BATCH_KINDS, Place, Trace, Work
from autofit.trace.convolutions import workspace_share

_FROM_WEIGHTS = ("weights", "weight_copies", "gathered_weights")
_FORWARD_PRODUCTS = ("mm", "addmm", "convolution")
_PRODUCTS = ("mm", "addmm", "embedding_dense_backward")


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: str, vocabulary: int | None) -> None:
        """`device` is the type of the one that trains."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace, self.device, self.vocabulary = Trace(), device, vocabulary
        # The longest sequence that was embedded.
        self.tokens = 0
        # Whether it multiplied in 16 bits, and in which, and whether its backward pass ran a forward pass again.
        self.half_dtype: torch.dtype | None = None
        self.recomputes = False
        self.begin("load")
        self._place = Place.HOST if device == "cpu" else Place.DEVICE
        self._card = _current_card() if device == "cuda" else None
        self._blocks: dict[int, tuple[int, Any]] = {}
        self._parameters: list[Any] = []
        self._shapes: set[tuple[int, ...]] = set()
        self._hooks = ExitStack()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, torch.compile would run the model uncompiled."""
        return True

    def begin(self, phase: str, micro_step: int = 0) -> None:
        if phase == "optimizer" or (phase == "forward" and micro_step):
            self._label([weight.grad for weight in self._parameters], "gradients")
        self.span = self.trace.begin(phase, 0, micro_step)

    def start(self) -> None:
        """Take in all that lives already."""
        found = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor | Optimizer)]
        self._parameters = [one for one in found if isinstance(one, torch.nn.Parameter)]
        self._label(found, "other")
        # A loop still holds the last step's outputs.
        self._label([one for one in found if getattr(one, "grad_fn", None) is not None], "activations")
        for optimizer in (one for one in found if isinstance(one, Optimizer)):
            # Any parameter of an optimizer's that is not the model's is an fp32 copy.
            with suppress(AttributeError):
                self._label([optimizer.state, optimizer.param_groups], "optimizer")
        for weight in self._parameters:
            scales = getattr(getattr(weight, "quant_state", None), "absmax", None)
            self._label([weight, scales, getattr(weight, "ds_tensor", None)], "weights")
            self._label([weight.grad], "gradients")
            if weight.requires_grad:
                self._shapes |= {tuple(weight.shape), tuple(weight.shape)[::-1]}
        if self._place == Place.DEVICE:  # What only C++ holds, such as DDP's buckets and cuBLAS's workspace.
            self._allocate(max(torch.cuda.memory_allocated() - sum(self.trace.sizes), 0), "workspace")
        wrap("torch:UntypedStorage.resize_", self._resize, self._hooks)

    def finish(self) -> Trace:
        self._hooks.close()
        self._blocks.clear()
        return self.trace

    def _allocate(self, size_bytes: int, kind: str) -> int:
        return self.trace.allocate(size_bytes, self._place, kind)

    def _free(self, key: int) -> None:
        if (known := self._blocks.pop(key, None)) is not None:
            self.trace.free(known[0])

    def _block(self, storage: Any, kind: str) -> int | None:
        key = storage._cdata
        if key not in self._blocks:
            if storage.device.type != self.device:
                return None
            watcher = weakref.ref(storage, lambda _: self._free(key))
            self._blocks[key] = self._allocate(storage.nbytes(), kind), watcher
        return self._blocks[key][0]

    def _label(self, tensors: Iterable[Any], kind: str) -> None:
        for tensor in plain_tensors(list(tensors)):
            with suppress(RuntimeError, NotImplementedError):  # It has no storage.
                if (block := self._block(tensor.untyped_storage(), kind)) is not None:
                    self.trace.kinds[block] = kind

    def _resize(self, resize: Any, storage: Any, size_bytes: int) -> Any:
        """How FSDP frees a layer's weights, and makes room for them again."""
        result = resize(storage, size_bytes)
        self._free(storage._cdata)
        self._block(storage, "gathered_weights")
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # The subclass then calls operators on the tensors inside it.
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if not getattr(op, "is_view", False):
            self._record(op, args, kwargs, result)
        return result

    def _record(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        inputs, outputs = list(plain_tensors((args, kwargs))), list(plain_tensors(result))
        sides = {tensor.untyped_storage().device.type for tensor in (*inputs, *outputs) if tensor.dim()}
        if "meta" in sides:
            return
        name, namespace = str(op.__name__).partition(".")[0], getattr(op, "namespace", "")
        blocks = [self._block(tensor.untyped_storage(), "activations") for tensor in inputs]
        sources = [self.trace.kinds[block] for block in blocks if block is not None]
        kind = self._kind(name, sources, outputs)
        for tensor in outputs:
            self._block(tensor.untyped_storage(), kind)
        if name == "embedding" and args[1].dim() == 2:
            self.tokens = max(self.tokens, args[1].shape[1])
        if name in _FORWARD_PRODUCTS and outputs:
            self.half_dtype = outputs[0].dtype if outputs[0].element_size() == 2 else self.half_dtype
            self.recomputes |= self.span.phase == "backward" and torch.is_grad_enabled()
        if "c10d" in namespace:
            self._collective(name, [*inputs, *outputs])
        elif hasattr(op, "_schema") and (inputs or outputs) and "_unsafe_view" not in name:
            # Another version's operator of the same name may take other arguments.
            with suppress(IndexError, AttributeError, TypeError):
                self._cost(op, args, kwargs, result, inputs, outputs, sides, kind)

    def _kind(self, name: str, sources: list[str], outputs: list[torch.Tensor]) -> str:
        if self.span.phase == "optimizer":
            return "optimizer"
        if sources and all(source in _FROM_WEIGHTS for source in sources):
            return "weight_copies"
        shape = tuple(outputs[0].shape) if outputs else ()
        is_product = name in _PRODUCTS and not set(sources) & set(_FROM_WEIGHTS)
        is_like_a_weight = self.span.phase == "backward" and shape in self._shapes
        if is_like_a_weight and (is_product or set(sources) == {"gradients"}):
            return "gradients"
        return "logits" if shape[-1:] == (self.vocabulary,) else "activations"

    def _collective(self, name: str, tensors: list[torch.Tensor]) -> None:
        if tensors and "wait" not in name:
            kernel = "all_reduce" if name.replace("_", "").startswith("allreduce") else "all_gather"
            self.span.work[Work(kernel, 4, 0, (max(tensor.nbytes for tensor in tensors),))] += 1
            for tensor in tensors:
                block = self._block(tensor.untyped_storage(), "buckets")
                if block is not None and self.trace.kinds[block] in (*BATCH_KINDS, "weight_copies"):
                    self.trace.kinds[block] = "gathered_weights" if "gather" in name else "buckets"

    def _cost(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        result: Any,
        inputs: Any,
        outputs: Any,
        sides: set[str],
        kind: str,
    ) -> None:
        if not outputs and op._schema.is_mutable:
            given = zip(args, (argument.alias_info for argument in op._schema.arguments), strict=False)
            outputs = list(plain_tensors([value for value, alias in given if alias and alias.is_write]))
        for work in kernels.work(op, args, kwargs, result, inputs, outputs):
            if len(sides) > 1:
                is_pinned = any(tensor.is_cpu and tensor.is_pinned() for tensor in (*inputs, *outputs))
                work = work.over_the_bus(is_pinned)
            elif sides and self.device not in sides:
                work = work._replace(kernel="host")
            # A weight's gradient has a fixed size, but is summed over the whole batch.
            grows = kind in BATCH_KINDS or (kind == "gradients" and work.kernel == "matmul")
            self.span.work[work._replace(is_fixed=not grows)] += 1
        if self.device in sides:
            scratch = kernels.scratch(op, args, inputs, outputs, self._card)
            made = "weight_copies" if op.namespace == "bitsandbytes" else kind
            for block in [self._allocate(size, made) for size in (*scratch.before, *scratch.after)]:
                self.trace.free(block)


def _current_card() -> kernels.CardFeatures:
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return SimpleNamespace(
        capability=(card.major, card.minor),
        multiprocessor_count=card.multi_processor_count,
        workspace_share=workspace_share(),
    )
