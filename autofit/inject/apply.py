"""The steps that apply a Setup inside a training process, in the order in which they come.

builtin/assembly.py takes them for a Trainer that autofit makes. intercept.py and builtin/own_trainer.py take them
from hooks, for one that the user makes.
"""

import inspect
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from autofit.devices import deepspeed_support
from autofit.devices.meter import bytes_under_cap
from autofit.errors import BadInput
from autofit.hooks.upstream import lookup, replace, wrap
from autofit.plugin import Strategy
from autofit.process import launch
from autofit.setup import CHECKPOINTING, Setup


def start(
    setup: Setup, collectives: str, available_bytes: Callable[[], int | None] = bytes_under_cap
) -> None:
    """DeepSpeed's support and the process group, which have to be there before the TrainingArguments."""
    deepspeed_support.activate(setup, available_bytes)
    if collectives == "nccl" and (setup.fsdp or {}).get("cpu_offload"):
        collectives = "cpu:gloo,cuda:nccl"  # The norm of the gradients is summed in RAM.
    launch.join_group(collectives, even_alone=setup.deepspeed is not None or setup.fsdp is not None)


def spellings(name: str) -> list[str]:
    """An argument's names in the releases of transformers, the newest first."""
    old, new = CHECKPOINTING
    return list(dict.fromkeys([name.replace(old, new), name.replace(new, old)]))


def wrap_loading(wrapper: Callable[..., Any], stack: ExitStack | None = None) -> None:
    """Route from_pretrained through `wrapper`, which gets the original and the model's class first."""
    path = "transformers.modeling_utils:PreTrainedModel.from_pretrained"
    original = lookup(path).__func__
    replace(
        path, classmethod(wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))), stack
    )


def before_loading() -> None:
    """On a CPU accelerate leaves this out, and ZeRO-3 would load as if each rank were the only one."""
    from torch import distributed

    if lookup("transformers.integrations:is_deepspeed_zero3_enabled")() and distributed.is_initialized():
        lookup("deepspeed:init_distributed")(
            distributed.get_backend(), auto_mpi_discovery=False, verbose=False
        )


def while_loading(setup: Setup, strategies: Mapping[str, Strategy]) -> ExitStack:
    """To be around from_pretrained. `strategies` are those of the Setup's hooks."""
    with ExitStack() as stack:
        if not setup.warms_up:
            replace("transformers.modeling_utils:caching_allocator_warmup", lambda *_: None, stack)
        for name, strategy in strategies.items():
            strategy.while_loading(setup.hooks[name], stack)
        return stack.pop_all()


def loading_keywords(wanted: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of from_pretrained: a Setup's `model`, over those that the caller gives."""
    import transformers

    keywords = {**own, **wanted}
    if "dtype" in wanted:
        keywords.pop("torch_dtype", None)
        if tuple(map(int, transformers.__version__.split(".")[:2])) < (4, 56):
            keywords["torch_dtype"] = lookup(f"torch:{keywords.pop('dtype')}")
    if settings := wanted.get("quantization_config"):
        if isinstance(before := own.get("quantization_config"), transformers.BitsAndBytesConfig):
            settings = before.to_diff_dict() | settings
        keywords["quantization_config"] = transformers.BitsAndBytesConfig(**settings)
    return keywords


def add_adapters(model: Any, setup: Setup) -> Any:
    # It would say at every 8-bit product that the input is cast to fp16.
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # On such CPUs bitsandbytes repacks its weights at the first evaluation, and cannot train them after.
            module.support_avx512bf16_for_cpu = False
    if setup.peft is not None and not hasattr(
        model, "peft_config"
    ):  # A second stage has its adapters already.
        model = _with_adapters(model, setup.peft)
        if not setup.stock:  # On resuming, PEFT would read every rank's adapter onto card 0.
            model.load_adapter = partial(model.load_adapter, torch_device="cpu")
    return model


def _with_adapters(model: Any, settings: Mapping[str, Any]) -> Any:
    import peft
    from transformers import Conv1D

    config = peft.get_peft_config(dict(settings))
    if any(isinstance(module, Conv1D) for module in model.modules()):
        config.fan_in_fan_out = True  # PEFT would set it too, with a warning.
    try:
        model = peft.get_peft_model(model, config, revision=getattr(model, "hub_revision", None))
    except ValueError as error:
        if "arget module" not in str(error):
            raise
        names = sorted(
            {name.rpartition(".")[2] for name, module in model.named_modules() if is_linear(module)}
        )
        raise BadInput(
            f"--lora-targets {settings['target_modules']} names no linear layer; there are {', '.join(names)}"
        ) from None
    return model


def is_linear(module: Any) -> bool:
    return isinstance(module, (lookup("torch.nn:Linear"), lookup("transformers:Conv1D")))


def prepare(model: Any, setup: Setup, strategies: Mapping[str, Strategy]) -> None:
    """`strategies` are those of the Setup's hooks."""
    for name, strategy in strategies.items():
        strategy.prepare(setup.hooks[name], model)


def wrap_trainer(wrapper: Callable[..., None], stack: ExitStack | None = None) -> None:
    """Route Trainer's constructor through `wrapper`, which gets the original, the Trainer and its parts by name."""

    def by_name(initialise: Any, trainer: Any, *args: Any, **parts: Any) -> None:
        _, *names = inspect.signature(initialise).parameters
        wrapper(partial(initialise, trainer), trainer, dict(zip(names, args, strict=False)) | parts)

    wrap("transformers.trainer:Trainer.__init__", by_name, stack)


def attach(trainer: Any, setup: Setup, strategies: Mapping[str, Strategy]) -> None:
    """For a Trainer whose model is prepared, and sharded where the Setup says so. A second call does nothing."""
    if hasattr(trainer, "autofit_is_attached"):
        return
    trainer.autofit_is_attached = True
    attach_sharding(trainer, setup)
    for name, strategy in strategies.items():
        strategy.attach(setup.hooks[name], trainer)


def attach_sharding(trainer: Any, setup: Setup) -> None:
    """A model that was loaded in shards is saved in shards too."""
    if setup.shards_while_loading:
        from autofit.inject import sharded_trainer

        sharded_trainer.attach(trainer)
