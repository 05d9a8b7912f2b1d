"""Let Liger's and TRL's real code run on fake tensors. It allocates through torch, so only its Triton kernels are left out."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import torch

from autofit.devices.fake.recorder import FakeRecorder
from autofit.errors import Unsupported
from autofit.hooks.upstream import lookup, replace, wrap
from autofit.nested import plain_tensors
from autofit.setup import Setup
from autofit.sizes import round_up

_TRL_KERNELS = "trl.kernels.chunked_logprob"


def patch_liger(recorder: FakeRecorder, stack: ExitStack) -> None:
    if recorder.card is None or find_spec("liger_kernel") is None:
        raise Unsupported(
            "use_liger_kernel needs a card and Liger; pip install 'autofit-train[liger]' adds it"
        )
    replace("triton.runtime.jit:JITFunction.run", partial(_launch, recorder), stack)
    properties = SimpleNamespace(multi_processor_count=recorder.card.multiprocessor_count)
    replace("torch.cuda:get_device_properties", lambda *_: properties, stack)
    wrap("transformers.trainer:apply_liger_kernel", partial(_apply_for_now, stack), stack)


def _launch(recorder: FakeRecorder, *args: object, **kwargs: object) -> None:
    recorder.add_work("pointwise", *(tensor.nbytes for tensor in plain_tensors([args, kwargs])))


def _apply_for_now(
    stack: ExitStack, apply: Callable[..., None], model: torch.nn.Module, config: object
) -> None:
    """Liger replaces names in the model's modules for good, and the next dry run must not see that."""
    for name in {type(module).__module__ for module in model.modules()}:
        if name.startswith("transformers.models."):
            names = vars(sys.modules[name])
            stack.callback(names.update, dict(names))
    stack.callback(setattr, torch.nn.functional, "cross_entropy", torch.nn.functional.cross_entropy)
    apply(model, config)


@contextmanager
def chunks_in_multiples_of(rows: int, setup: Setup) -> Iterator[None]:
    """Liger's loss takes a power of two of rows at a time, which would hide that they grow with the batch."""
    with ExitStack() as stack:
        if setup.training.get("use_liger_kernel") and find_spec("liger_kernel"):
            rounding = SimpleNamespace(
                cdiv=lookup("triton:cdiv"), next_power_of_2=lambda count: round_up(count, rows)
            )
            replace("liger_kernel.ops.fused_linear_cross_entropy:triton", rounding, stack)
        yield


def patch_trl(stack: ExitStack) -> None:
    """TRL scores tokens a tile of logits at a time, which its kernels do in place."""
    if _TRL_KERNELS not in sys.modules:
        return
    replace("trl.trainer.utils:_use_triton", lambda _: True, stack)
    for name in ("_forward_tile", "_backward_tile"):
        replace(f"{_TRL_KERNELS}:{name}", lambda tile, *_, **__: tile.neg_(), stack)
    replace(f"{_TRL_KERNELS}:_addmm_fp32", _add_product, stack)


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """cuBLAS sums 16-bit products in fp32 with no copy of either side."""
    total.view(left.dtype)[:, : right.shape[1]].addmm_(left, right)
