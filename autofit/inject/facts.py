"""Describe a model and a live Trainer, and ask the strategies' probes. It runs in a user's command too."""

import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from autofit import registry
from autofit.errors import first_line
from autofit.facts import ModelFacts
from autofit.inject.apply import checkpointing_argument
from autofit.setup import BATCH_ARGUMENTS, CHECKPOINTING, Setup

_REPORTED = (
    "per_device_eval_batch_size",
    "fp16",
    "bf16",
    "tf32",
    "optim",
    "use_liger_kernel",
    "torch_compile",
)


def pretrained_in(model: Any) -> Any:
    """The outermost transformers model among its modules, if there is one."""
    return next((one for one in model.modules() if hasattr(one, "supports_gradient_checkpointing")), None)


def describe_model(model: Any) -> ModelFacts:
    weights, facts = list(model.parameters()), ModelFacts(from_transformers=False)
    # A 4-bit weight packs two numbers in a byte, and ZeRO-3 leaves an empty one in the model.
    counts = [
        getattr(getattr(weight, "quant_state", None), "shape", weight.shape).numel()
        or getattr(weight, "ds_numel", 0)
        for weight in weights
    ]
    # FSDP1 shows only this rank's share, in flat blocks.
    if not any(getattr(weight, "_is_flat_param", False) for weight in weights):
        facts = facts.replace(parameters=sum(counts), largest_tensor=max(counts, default=0))
    if (model := pretrained_in(model)) is None:
        return facts
    config, name = model.config, checkpointing_argument()
    with suppress(AttributeError):
        config = config.get_text_config()
    flash = getattr(model, "_supports_flash_attn", False) or getattr(model, "_supports_flash_attn_2", False)
    kernels = {"eager": True, "sdpa": model._supports_sdpa, "flash": flash}
    return facts.replace(
        from_transformers=True,
        hidden_size=getattr(config, "hidden_size", None),
        layers=getattr(config, "num_hidden_layers", None),
        supports_checkpointing=bool(model.supports_gradient_checkpointing),
        attention_kernels=tuple(kernel for kernel, has in kernels.items() if has),
        peft_task="CAUSAL_LM" if type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")) else None,
        checkpointing_argument=name,
        checkpointing_keywords=tuple(inspect.signature(getattr(model, f"{name}_enable")).parameters),
    )


def setup_of(trainer: Any, batch_size: int, grad_accum: int) -> Setup:
    """The run as it is. The batch is that of its passes, which a changed micro-batch makes unlike the Trainer's."""
    arguments, state = trainer.args, trainer.accelerator.state
    given = {name: getattr(arguments, name, None) for name in _REPORTED}
    training: dict[str, Any] = dict(zip(BATCH_ARGUMENTS, (batch_size, grad_accum), strict=True))
    training |= {name: getattr(value, "value", value) for name, value in given.items() if value is not None}
    name = checkpointing_argument()
    training[name] = any(
        getattr(module, flag, None) is True for module in trainer.model.modules() for flag in CHECKPOINTING
    )
    if training[name]:
        keywords = getattr(arguments, f"{name}_kwargs", None) or {}
        training[f"{name}_kwargs"] = {key: value for key, value in keywords.items() if isinstance(value, int)}
    if trainer.is_fsdp_enabled:
        training |= {"fsdp": True, "fsdp_config": {"version": getattr(state.fsdp_plugin, "fsdp_version", 1)}}
    if vars(arguments).get("autofit_names_steps"):
        training["steps_per_generation"] = arguments.steps_per_generation
    adapter = next(iter(getattr(trainer.model, "peft_config", {}).values()), None)
    deepspeed = getattr(state, "deepspeed_plugin", None)
    allocator = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF")
    return Setup(
        model=_loaded_with(pretrained_in(trainer.model)),
        training=training,
        peft=adapter and {"peft_type": getattr(adapter.peft_type, "value", adapter.peft_type)},
        deepspeed=deepspeed and deepspeed.deepspeed_config,
        env={"PYTORCH_CUDA_ALLOC_CONF": allocator} if allocator else {},
    )


def _loaded_with(model: Any) -> dict[str, Any]:
    """The keywords of from_pretrained that would give this model."""
    if model is None:
        return {}
    largest = max(reversed([one for one in model.parameters() if one.is_floating_point()]), key=torch.numel)
    keywords = {
        "dtype": str(largest.dtype).removeprefix("torch."),
        "attn_implementation": model.config._attn_implementation,
    }
    for bits in (4, 8):
        if getattr(model, f"is_loaded_in_{bits}bit", False):
            keywords["quantization_config"] = {f"load_in_{bits}bit": True}
    return keywords


def live_refusals(trainer: Any, sources: Mapping[str, str]) -> dict[str, str]:
    """Each strategy's reason why it cannot work on this model. The trial is over, so a probe may do harm."""
    found, model = {}, pretrained_in(trainer.model)
    tokens = torch.ones(1, 8, dtype=torch.long, device=trainer.args.device)
    for name, source in sources.items():
        try:
            with torch.no_grad(), trainer.accelerator.autocast():
                strategy = registry.from_sources({name: source})[name]
                reason = strategy.probe(model, {"input_ids": tokens, "labels": tokens})
        except Exception as error:
            reason = f"it does not work on this model ({first_line(error)})"
        if reason is not None:
            found[name] = reason
    return found
