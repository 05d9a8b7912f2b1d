"""A mixture's experts in 4 bits. transformers stacks them in tensors that are no linear layers, so QLoRA leaves them out."""

from contextlib import ExitStack
from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When, is_expert_stack

# bitsandbytes' kernels count a tensor's numbers in 32 bits.
_MOST_NUMBERS = 2**31 - 1


class QuantisedExperts(Strategy):
    key = "experts"
    order = 56
    code = "the experts in 4 bits"
    changes_training = True

    def options(self, context: Context) -> list[Option]:
        model, reason = context.model, None
        if not model.expert_share:
            reason = "this model has no stacked experts"
        elif model.is_loaded:
            reason = "weights are quantised as they load, and these are loaded; give the model's name"
        elif model.largest_tensor > _MOST_NUMBERS:
            reason = "bitsandbytes cannot quantise a tensor as large as this model's experts"
        return [
            Option("16bit"),
            Option(
                "4bit",
                When.MEMORY_BINDS,
                "the experts are among those, and get no adapters",
                cost=10,
                needs=("bitsandbytes",),
                unavailable=reason,
                label="4-bit experts",
                leaves={"weights": 1 - 0.74 * model.expert_share},  # 4.127 of 16 bits remain.
                slowdown=1.2,
            ),
        ]

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        if value != "4bit":
            return None
        if recipe["method"] != "qlora":
            return "it goes with --method qlora"
        if recipe["checkpointing"] not in ("full", "offload"):
            return (
                "without checkpointing, every layer's experts would be kept in 16 bits for the backward pass"
            )
        if recipe["zero"] != 0 or recipe["fsdp"] != "off":
            return "ZeRO and FSDP cannot take them"
        return None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        return setup.merge(hooks={self.name: value}).replace(warms_up=False) if value == "4bit" else setup

    def while_loading(self, value: Value, stack: ExitStack) -> None:
        import torch
        from bitsandbytes.functional import quantize_4bit
        from bitsandbytes.nn.parametrize import Bnb4bitParametrization
        from torch.nn.utils import parametrize

        states: dict[tuple[Any, str], Any] = {}

        def quantised(module: Any, name: str, weight: Any) -> Any:
            if weight is None or weight.is_meta or not is_expert_stack(module, weight):
                return None
            packed, states[module, name] = quantize_4bit(
                weight.data, compress_statistics=True, quant_type="nf4"
            )
            small: Any = torch.nn.Parameter(packed, requires_grad=False)
            small._is_hf_initialized = module._is_hf_initialized = True
            small.quant_state = states[module, name]
            return small

        def dequantise_on_reading() -> None:
            for (module, name), state in states.items():
                parametrize.register_parametrization(module, name, Bnb4bitParametrization(state), unsafe=True)
            for module in {
                module for module, _ in states
            }:  # A loop over the experts reads them once for each.
                module.forward = parametrize.cached()(module.forward)

        stack.callback(dequantise_on_reading)
        stack.enter_context(torch.nn.modules.module.register_module_parameter_registration_hook(quantised))
