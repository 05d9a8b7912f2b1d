"""Put this process on the virtual card that its environment describes. It runs as Python starts."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from autofit.devices.virtual import library
from autofit.hooks.startup import when_imported
from autofit.hooks.upstream import attribute, lookup, replace, wrap


def install() -> None:
    # A launcher's helper may have no torch, and a dry run hides the cards.
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or find_spec("torch") is None:
        return
    os.environ["AUTOFIT_VIRTUAL_FOLDER"] = os.environ.get("AUTOFIT_VIRTUAL_FOLDER") or tempfile.gettempdir()
    os.environ["TRITON_LIBCUDA_PATH"] = str(library.load(Path(os.environ["AUTOFIT_VIRTUAL_CACHE"])))
    # What autotuning learns here is noise, so it goes to the helper process's scratch folder and to no cache.
    kernels = Path(tempfile.gettempdir(), "virtual-kernels")
    os.environ.update(
        TRITON_CACHE_DIR=str(kernels / "triton"), TORCHINDUCTOR_CACHE_DIR=str(kernels / "inductor")
    )
    when_imported("torch", _on_torch)
    when_imported("safetensors.torch", lambda _: _module("weights").skip_safetensors_data())
    when_imported("transformers.modeling_utils", lambda _: _module("weights").load_blank_checkpoints())
    when_imported("deepspeed.runtime.engine", lambda _: _module("weights").save_for_absent_ranks())
    when_imported("deepspeed.ops.op_builder.builder", _skip_compiled_ops)


def _module(name: str) -> ModuleType:
    return import_module(f"autofit.devices.virtual.{name}")


def _on_torch(_: ModuleType) -> None:
    lookup("torch.cuda:_lazy_call")(_note_architectures)  # Asking now would spoil this process for forks.
    _module("values").register()
    _module("cudnn").register()
    _module("weights").skip_pickled_data()
    # ZeRO-3 formats every weight for a line that it does not print, and here they have no values to show.
    wrap("torch.nn:Parameter.__repr__", lambda _, weight: f"Parameter of {weight.shape}, on a virtual GPU")
    wrap("torch.distributed.distributed_c10d:_new_process_group_helper", _without_gloo)
    wrap("torch.nn.parallel.distributed:DistributedDataParallel.forward", _after_the_watchdog)
    for module in ("torch.distributed", "torch.distributed.distributed_c10d"):
        wrap(f"{module}:gather", _for_absent_ranks)


def _for_absent_ranks(
    gather: Callable[..., object], tensor: Any, gather_list: Any = None, *args: object, **kwargs: object
) -> object:
    """torch gathers by receiving from each rank, and one that does not run sends nothing."""
    if os.environ.get("AUTOFIT_VIRTUAL_RANKS"):
        for place in gather_list or ():
            place.detach().copy_(tensor.detach())
    return gather(tensor, gather_list, *args, **kwargs)


def _after_the_watchdog(
    forward: Callable[..., object], model: Any, *args: object, **kwargs: object
) -> object:
    """NCCL's watchdog holds DDP's first buckets until it next polls. Here a whole step can pass before that."""
    rebuilds = not (attribute(model, "_has_rebuilt_buckets") or model.find_unused_parameters)
    if rebuilds and lookup("torch.distributed:get_backend")(model.process_group) == "nccl":
        attribute(model.process_group, "_wait_for_pending_works")()
    return forward(model, *args, **kwargs)


def _note_architectures() -> None:
    built_for = re.findall(r"sm_(\d+)", lookup("torch._C:_cuda_getArchFlags")() or "")
    os.environ["AUTOFIT_VIRTUAL_ARCHITECTURES"] = " ".join(sorted(built_for, key=int))


def _without_gloo(
    make_group: Callable[..., object],
    size: int,
    rank: int,
    ranks: object,
    backend: str,
    *args: object,
    **kwargs: object,
) -> object:
    """gloo would wait for the ranks that do not run. torch's fake group answers for them."""
    if os.environ.get("AUTOFIT_VIRTUAL_RANKS"):
        import_module("torch.testing._internal.distributed.fake_pg")
        named = "cpu:gloo,cuda:nccl" if backend == "undefined" else backend
        # It refuses NCCL's options, and would also get those that torch makes for a backend before it.
        backend = type(backend)(",".join(sorted(named.replace("gloo", "fake").split(","))))
        if "fake" in backend:
            kwargs = {name: None if name.endswith("_options") else value for name, value in kwargs.items()}
    return make_group(size, rank, ranks, backend, *args, **kwargs)


class _NoKernels:
    """In place of a compiled DeepSpeed op. They allocate nothing, and would touch the offloaded state."""

    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *_, **__: 0


def _skip_compiled_ops(builder: ModuleType) -> None:
    import torch

    replace(f"{builder.__name__}:OpBuilder.load", lambda *_, **__: _NoKernels())
    # It would run the CUDA toolkit's compiler, which a machine with no card rarely has.
    version = tuple(map(int, str(torch.version.cuda).split(".")[:2]))
    replace(f"{builder.__name__}:installed_cuda_version", lambda *_: version)
