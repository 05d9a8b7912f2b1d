"""Describe a model and a live Trainer, and ask the strategies' probes. It runs in a user's command too."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from autofit import registry
from autofit.blocks import is_expert_stack
from autofit.errors import first_line
from autofit.facts import ModelFacts
from autofit.hooks.upstream import lookup
from autofit.inject import sharding
from autofit.inject.apply import is_linear
from autofit.inject.batching.loss_structure import NORMALISES, has_batch_norm
from autofit.inject.loss_only import base_of
from autofit.nested import map_nested
from autofit.plugin import Strategy
from autofit.setup import BATCH_ARGUMENTS, CHECKPOINTING, Setup

PROBE_FAILED = "it does not work on this model"
_REPORTED = "per_device_eval_batch_size fp16 bf16 tf32 optim use_liger_kernel torch_compile"


def pretrained_in(model: Any) -> Any:
    """The outermost transformers model among its modules, if there is one."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return next((one for one in model.modules() if isinstance(one, kind)), None)


def is_from_trl(trainer: Any) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


def _count(weight: Any) -> int:
    """A 4-bit weight packs two numbers in a byte, and ZeRO-3 leaves an empty one in the model."""
    shape = getattr(getattr(weight, "quant_state", None), "shape", weight.shape)
    return int(shape.numel() or getattr(weight, "ds_numel", 0))


def _checkpointing() -> tuple[str, tuple[str, ...]]:
    """What the installed transformers calls checkpointing, and the keywords that it takes."""
    kind = lookup("transformers:PreTrainedModel")
    name = next(name for name in reversed(CHECKPOINTING) if hasattr(kind, f"{name}_enable"))
    return name, tuple(inspect.signature(getattr(kind, f"{name}_enable")).parameters)


def describe_weights(model: Any) -> ModelFacts:
    """What any nn.Module shows."""
    weights = list(model.parameters())
    if any(getattr(weight, "_is_flat_param", False) for weight in weights):
        weights = []  # FSDP1 shows only this rank's share, in flat blocks.
    facts = ModelFacts(
        parameters=sum(map(_count, weights)),
        largest_tensor=max(map(_count, weights), default=0),
        dimensions=tuple(sorted({size for weight in weights for size in weight.shape})),
        keeps_batch=NORMALISES if has_batch_norm(model) else None,
        supports_checkpointing=bool(getattr(model, "supports_gradient_checkpointing", False)),
        from_transformers=False,
    )
    if "transformers.modeling_utils" in sys.modules:  # A loop of the user's own may not have it.
        facts = facts.replace(checkpointing_keywords=_checkpointing()[1])
    return facts


def describe_model(model: Any) -> ModelFacts:
    """With what a transformers model inside it shows, on any device. Its task and its files tell the rest."""
    facts = describe_weights(model)
    if (model := pretrained_in(model)) is None:
        return facts
    config, modules = model.config, list(model.modules())
    text = config.get_text_config()
    flash = getattr(model, "_supports_flash_attn", False) or getattr(model, "_supports_flash_attn_2", False)
    kernels = {"eager": True, "sdpa": model._supports_sdpa, "flash": flash}
    parts = [
        (name, child) for name, child in model.named_children() if next(child.parameters(), None) is not None
    ]
    experts = [
        one for part in modules for one in part.parameters(recurse=False) if is_expert_stack(part, one)
    ]
    return facts.replace(
        from_transformers=True,
        expert_share=sum(map(_count, experts)) / max(facts.parameters, 1),
        model_type=config.model_type,
        hidden_size=getattr(text, "hidden_size", None),
        layers=getattr(config if config.is_encoder_decoder else text, "num_hidden_layers", None),
        supports_checkpointing=bool(model.supports_gradient_checkpointing),
        attention_kernels=tuple(kernel for kernel, is_there in kernels.items() if is_there),
        has_linear_body=any(map(is_linear, model.base_model.modules())),
        has_layers=bool(sharding.layers(model)),
        grouped_heads=any(getattr(module, "num_key_value_groups", 1) > 1 for module in modules),
        only_attends=set(getattr(text, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and not any(isinstance(module, torch.nn.Conv1d) for module in modules),
        head_modules=tuple(name for name, child in parts if child is not model.base_model),
    )


def describe_trainer(trainer: Any) -> ModelFacts:
    """The model of a user's own Trainer, whose class stands for the task. Only a pass can show what its loss is."""
    model = pretrained_in(trainer.model)
    facts = describe_model(trainer.model).replace(
        from_trl=is_from_trl(trainer),
        sums_tokens=False,
        has_adapters=hasattr(trainer.model, "peft_config"),
        checkpointing_argument=_checkpointing()[0],
    )
    if model is None:
        return facts
    # Inside a module of the user's own it may serve any task.
    if model is base_of(trainer.model) and type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        facts = facts.replace(task="causal-lm", peft_task="CAUSAL_LM")
    method = getattr(model, "quantization_method", None)
    return facts.replace(
        new_head=model.base_model is not model and model.get_output_embeddings() is None,
        quantised_with=getattr(method, "value", method),
        quantization_config=_loaded_with(model).get("quantization_config", {}),
        # The batch of a user's own Trainer stays by other means.
        keeps_batch=None,
    )


def setup_of(trainer: Any, batch_size: int, grad_accum: int) -> Setup:
    """The run as it is. The batch is that of its passes, which a changed micro-batch makes unlike the Trainer's."""
    arguments, state = trainer.args, trainer.accelerator.state
    given = {name: getattr(arguments, name, None) for name in _REPORTED.split()}
    training: dict[str, Any] = dict(zip(BATCH_ARGUMENTS, (batch_size, grad_accum), strict=True))
    training |= {name: getattr(value, "value", value) for name, value in given.items() if value is not None}
    training |= tf32_as_it_is()
    name, _ = _checkpointing()
    training[name] = any(
        getattr(module, flag, None) is True for module in trainer.model.modules() for flag in CHECKPOINTING
    )
    if training[name]:
        # Before transformers 5, checkpointing with no keywords is reentrant.
        default = {"use_reentrant": True} if sys.modules["transformers"].__version__.startswith("4.") else {}
        keywords = getattr(arguments, f"{name}_kwargs", None) or default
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


def tf32_as_it_is() -> dict[str, bool]:
    """Trainer's `tf32` for torch's own switches. It is left out for their default, which is convolutions alone."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # From torch 2.9, reading the old switch raises once the new one has been set.
        is_on = [one.fp32_precision == "tf32" for one in (matmul, cudnn.conv)]
    else:
        is_on = [matmul.allow_tf32, cudnn.allow_tf32]
    return {} if is_on == [False, True] else {"tf32": is_on[0]}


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


def refusals(
    strategies: Mapping[str, Strategy], load: Callable[[], tuple[Any, Mapping[str, Any]]]
) -> dict[str, str]:
    """Each strategy's reason why it cannot work on the model that `load` gives, with a batch for it."""
    found, load = {}, cache(load)
    for name, strategy in strategies.items():
        try:
            reason = strategy.probe(*load())
        except Exception as error:
            reason = f"{PROBE_FAILED} ({first_line(error)})"
        if reason is not None:
            found[name] = reason
    return found


def live_refusals(trainer: Any, sources: Mapping[str, str], batch: Mapping[str, Any]) -> dict[str, str]:
    """Once the trial is over, since a probe may do harm. It gets the first tokens of the batch's first sample."""
    found, shape = {}, getattr(batch["input_ids"], "shape", ()) if "input_ids" in batch else ()
    inputs = map_nested(
        torch.Tensor, lambda one: one[:1, :8] if len(shape) == 2 and one.shape == shape else one, batch
    )
    model = pretrained_in(trainer.model) or trainer.model
    for name, source in sources.items():
        try:
            strategy = registry.from_sources({name: source})
        except Exception as error:
            found[name] = f"it does not import in the command's environment ({first_line(error)})"
            continue
        with torch.no_grad(), trainer.accelerator.autocast():
            found |= refusals(strategy, lambda: (model, inputs))
    return found
