"""Let the real Trainer run on fake tensors: it has to take `cpu:1` for a card, and to save without writing."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedType

from autofit.devices.fake.recorder import FakeRecorder
from autofit.devices.fake.tensors import CARD, is_on_card
from autofit.errors import Unsupported
from autofit.hooks.upstream import attribute, lookup, replace, wrap
from autofit.setup import Setup
from autofit.trace.base import Place, Work

# TrainingArguments whose memory is in kernels or processes that fake tensors never reach.
UNSEEN = (
    "torch_compile",
    "torch_compile_backend",
    "torch_compile_mode",
    "parallelism_config",
)


def refuse_the_unseen(setup: Setup) -> None:
    if str((setup.fsdp or {}).get("version")) == "1":
        raise Unsupported("a dry run cannot see FSDP1; add --device virtual, or run it on the card")
    for name in UNSEEN:
        if setup.training.get(name):
            raise Unsupported(f"a dry run cannot see {name}; add --device virtual, or run it on the card")


def patch(recorder: FakeRecorder, stack: ExitStack) -> None:
    stack.callback(attribute(GradientState, "_reset_state"))
    stack.callback(attribute(AcceleratorState, "_reset_state"), reset_partial_state=True)
    # It would run the garbage collector, which takes longer than a dry run.
    replace("accelerate.accelerator:release_memory", lambda *objects: _released(recorder, objects), stack)
    replace("transformers.trainer:clear_device_cache", lambda *_, **__: recorder.empty_cache(), stack)
    replace("torch.cuda:empty_cache", recorder.empty_cache, stack)
    _save_without_writing(recorder, stack)
    stack.callback(_forget_32_bit_weights)
    if recorder.on_cuda:
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(CARD)
        for question in ("is_torch_bf16_gpu_available", "is_torch_tf32_available"):
            replace(f"transformers.training_args:{question}", lambda: True, stack)
        replace("transformers.training_args:enable_tf32", lambda _: None, stack)
        replace("accelerate.state:PartialState._prepare_backend", _several_cards_or_one, stack)
        wrap("accelerate:Accelerator.__init__", _with_fp16, stack)


def _forget_32_bit_weights() -> None:
    """bitsandbytes keeps them by their position, which in the next model is another weight's."""
    if "bitsandbytes.optim" in sys.modules:
        lookup("bitsandbytes.optim:GlobalOptimManager").get_instance().initialize()


def page_to_ram(recorder: FakeRecorder, stack: ExitStack) -> None:
    """A paged optimizer's worst case: all its state is in RAM, and goes to the card and back at each step."""

    def paged(*shape: int, dtype: torch.dtype, device: Any) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        vars(tensor)["is_paged"] = True
        return tensor

    def prefetch(tensor: torch.Tensor) -> None:
        recorder.span.work[Work("copy", 1, 0, (tensor.nbytes,))] += 2

    for name, answer in (("get_paged", paged), ("prefetch_tensor", prefetch), ("fill", lambda *_: None)):
        replace(f"bitsandbytes.functional:{name}", answer, stack)


def _released(recorder: FakeRecorder, objects: tuple[Any, ...]) -> list[None]:
    recorder.empty_cache()
    return [None] * len(objects)


def _several_cards_or_one(*_: Any) -> tuple[str | None, Any]:
    return (
        ("fake", DistributedType.MULTI_GPU)
        if torch.distributed.is_initialized()
        else (None, DistributedType.NO)
    )


def _with_fp16(initialise: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    """accelerate drops fp16 where the device's type is cpu. The loss scaler, which takes no memory, stays off."""
    initialise(accelerator, *args, **kwargs)
    if accelerator.mixed_precision == "fp16" and accelerator.distributed_type != DistributedType.DEEPSPEED:
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", enabled=False)


def _save_without_writing(recorder: FakeRecorder, stack: ExitStack) -> None:
    def save(copies: Any, value: Any, path: Any, *_: Any, **__: Any) -> None:
        on_card = [tensor.nbytes for tensor in tensors_in(value) if is_on_card(tensor)]
        recorder.touch([copies(value, on_card)], Place.HOST, "saving")
        Path(path).touch()

    # safetensors brings all its tensors to the host at once.
    for path in (
        "transformers.modeling_utils:safe_save_file",
        "safetensors.torch:save_file",
    ):
        replace(path, partial(save, lambda _, sizes: sum(sizes)), stack)
    replace("torch:save", partial(save, _pickled_bytes), stack)

    def save_adapters(model: Any, folder: str, state_dict: Any = None, **_: Any) -> None:
        """PEFT's own way to pick them takes seconds for a deep model."""
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        save(
            lambda _, sizes: sum(sizes),
            trainable * (state_dict is None),
            Path(folder, "adapter_model.safetensors"),
        )

    replace("peft:PeftModel.save_pretrained", save_adapters, stack)
    replace("peft:PeftModel.create_or_update_model_card", lambda *_: None, stack)


def _pickled_bytes(value: Any, sizes: list[int]) -> int:
    """torch.save copies one tensor at a time. Resuming reads a plain optimizer's whole state, which counts here."""
    is_optimizer = isinstance(value, Mapping) and "param_groups" in value
    return sum(sizes) if is_optimizer else max(sizes, default=0)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield getattr(value, "_local_tensor", value)
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
