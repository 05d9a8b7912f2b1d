"""Let the real Trainer run on fake tensors: it has to take `cpu:1` for a card, and to save without writing."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedType

from autofit.devices.fake.recorder import FakeRecorder
from autofit.devices.fake.tensors import CARD, is_on_card
from autofit.errors import Unsupported
from autofit.hooks.upstream import attribute, lookup, replace, wrap
from autofit.nested import plain_tensors
from autofit.setup import Setup
from autofit.trace.base import Place, Work

# TrainingArguments whose memory is in kernels or processes that fake tensors never reach.
UNSEEN = ("torch_compile", "torch_compile_backend", "torch_compile_mode", "parallelism_config")


def refuse_the_unseen(setup: Setup) -> None:
    if str((setup.fsdp or {}).get("version")) == "1":
        raise Unsupported("a dry run cannot see FSDP1; add --device virtual, or run it on the card")
    for name in UNSEEN:
        if setup.training.get(name):
            raise Unsupported(f"a dry run cannot see {name}; add --device virtual, or run it on the card")


def patch(recorder: FakeRecorder, stack: ExitStack) -> None:
    def release(*objects: object) -> list[None]:
        recorder.empty_cache()
        return [None] * len(objects)

    stack.callback(attribute(GradientState, "_reset_state"))
    stack.callback(attribute(AcceleratorState, "_reset_state"), reset_partial_state=True)
    # It would run the garbage collector, which takes longer than a dry run.
    replace("accelerate.accelerator:release_memory", release, stack)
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

    def paged(*shape: int, dtype: torch.dtype, device: object) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        vars(tensor)["is_paged"] = True
        return tensor

    def prefetch(tensor: torch.Tensor) -> None:
        recorder.span.work[Work("copy", 1, 0, (tensor.nbytes,))] += 2

    for name, answer in (("get_paged", paged), ("prefetch_tensor", prefetch), ("fill", lambda *_: None)):
        replace(f"bitsandbytes.functional:{name}", answer, stack)


def _several_cards_or_one(*_: object) -> tuple[str | None, DistributedType]:
    if torch.distributed.is_initialized():
        return "fake", DistributedType.MULTI_GPU
    return None, DistributedType.NO


def _with_fp16(
    initialise: Callable[..., None], accelerator: Accelerator, *args: object, **kwargs: object
) -> None:
    """accelerate drops fp16 where the device's type is cpu. The loss scaler, which takes no memory, stays off."""
    initialise(accelerator, *args, **kwargs)
    if accelerator.mixed_precision == "fp16" and accelerator.distributed_type != DistributedType.DEEPSPEED:
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", enabled=False)


def _save_without_writing(recorder: FakeRecorder, stack: ExitStack) -> None:
    def save(value: object, path: str | Path, *_: object, at_once: bool = True, **__: object) -> None:
        """safetensors brings all its tensors to the host at once."""
        sizes = [tensor.nbytes for tensor in plain_tensors(value) if is_on_card(tensor)]
        recorder.touch([sum(sizes) if at_once else max(sizes, default=0)], Place.HOST, "saving")
        Path(path).touch()

    def save_pickled(value: object, path: str | Path, *_: object, **__: object) -> None:
        """torch.save copies one tensor at a time. Resuming reads a plain optimizer's whole state, which counts here."""
        save(value, path, at_once=isinstance(value, Mapping) and "param_groups" in value)

    def save_adapters(model: torch.nn.Module, folder: str, state_dict: object = None, **_: object) -> None:
        """PEFT's own way to pick them takes seconds for a deep model."""
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        save(trainable if state_dict is None else [], Path(folder, "adapter_model.safetensors"))

    replace("transformers.modeling_utils:safe_save_file", save, stack)
    replace("safetensors.torch:save_file", save, stack)
    replace("torch:save", save_pickled, stack)
    replace("peft:PeftModel.save_pretrained", save_adapters, stack)
    replace("peft:PeftModel.create_or_update_model_card", lambda *_: None, stack)
