"""The arithmetic's type. Under fp16 and bf16, weights that train keep an fp32 copy."""

import threading
from functools import partial
from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "pure-bf16": "bfloat16"}


class Precision(Strategy):
    key = "precision"
    order = 10
    code = "the type of the weights that train"
    changes_training = True

    def options(self, context: Context) -> list[Option]:
        card, no_fp16, no_bf16 = context.card, None, None
        native_bf16 = card.has_bf16 if card else context.budget.cpu_bf16
        if card is None:
            no_fp16 = "Trainer has no fp16 on a CPU"
        elif not native_bf16:
            no_bf16 = f"{context.budget.gpu} has no bf16 (compute capability is below 8.0)"
        bf16, fp16 = (When.ALWAYS, When.ON_REQUEST) if native_bf16 else (When.ON_REQUEST, When.ALWAYS)
        # Norms and sums stay in fp32, so somewhat over half is left. Tensor cores at least double the speed.
        half = partial(Option, unavailable=no_bf16, leaves={"activations": 0.6}, slowdown=0.5)
        overflows, rounds = (
            "the arithmetic has 16 bits, and can overflow",
            "no fp32 copy, so small updates are lost",
        )
        return [
            Option("fp32", label="fp32"),
            half("bf16", bf16, "the arithmetic has 16 bits", cost=2, label="bf16", is_expected=True),
            half("fp16", fp16, overflows, cost=3, unavailable=no_fp16, label="fp16"),
            half("pure-bf16", When.ON_REQUEST, rounds, cost=30, label="pure bf16"),
        ]

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        names = {"float16": "fp16", "bfloat16": "bf16"}
        mixed = names.get(setup.mixed_dtype or "")
        if setup.peft is not None:  # PEFT keeps adapters in fp32, and DeepSpeed a master copy.
            return mixed or names.get(setup.model.get("dtype", ""))
        trained = names.get(setup.framework.get("trainable_dtype") or setup.model.get("dtype", ""))
        return f"pure-{trained}" if trained and setup.deepspeed is None else mixed

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if context.model.has_own_loop and value == "bf16" and context.own.mixed_dtype is None:
            plain = self.apply("fp32", recipe, setup, context)
            return plain.merge(hooks={self.name: "autocast"})
        dtype = _DTYPES[str(value)]
        mixed = value in ("fp16", "bf16")
        casts = _needs_cast(value, setup, context)
        # With no code to give only some weights fp32, all get it.
        in_fp32 = recipe["method"] == "full" or (casts and context.job.stock)
        load_dtype = "float32" if mixed and in_fp32 else dtype
        setup = setup.merge(
            model={"dtype": load_dtype}, training={"fp16": value == "fp16", "bf16": value == "bf16"}
        )
        if "quantization_config" in setup.model:
            setup = setup.merge(model={"quantization_config": {"bnb_4bit_compute_dtype": dtype}})
        if casts and load_dtype != "float32":
            setup = setup.merge(hooks={self.name: "float32" if mixed else dtype})
        return setup

    def prepare(self, value: Value, model: Any) -> None:
        """Give what trains its type: the gradient scaler refuses fp16 weights, as a new head's would be."""
        import torch

        dtype = getattr(torch, str(value))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(dtype)
        if dtype != torch.float32:  # With no autocast, nothing else converts audio, images or features.
            model.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True)

    def install(self, value: Value) -> None:
        """Each outermost module with weights runs under autocast. Its results are fp32 again, as under accelerate."""
        import torch
        from torch.utils._pytree import tree_map_only

        call, inside = torch.nn.Module.__call__, threading.local()

        def widened(tensor: Any) -> Any:
            return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

        def under_autocast(module: Any, *args: Any, **kwargs: Any) -> Any:
            is_inner = torch.compiler.is_compiling() or getattr(inside, "is_on", False)
            weight = None if is_inner else next(module.parameters(), None)
            if weight is None or torch.is_autocast_enabled(weight.device.type):
                return call(module, *args, **kwargs)
            inside.is_on = True
            try:
                with torch.autocast(weight.device.type, torch.bfloat16):
                    return tree_map_only(torch.Tensor, widened, call(module, *args, **kwargs))
            finally:
                inside.is_on = False

        torch.nn.Module.__call__ = under_autocast  # type: ignore[method-assign]


def _needs_cast(value: Value, setup: Setup, context: Context) -> bool:
    """Whether loading in 16 bits leaves an input, or a weight that trains, in the wrong type."""
    model, peft = context.model, setup.peft
    if model.has_own_loop:
        return False
    if value == "pure-bf16":  # A command may not load its model with from_pretrained.
        takes_only_ids = model.task in ("causal-lm", "masked-lm", "seq2seq", "dpo")
        return not (context.job.stock and takes_only_ids and peft is None)
    if peft is None or model.new_head or model.has_adapters or (model.is_loaded and model.adapter):
        return True
    # PEFT gives its adapters and prompts fp32, but no weight of the model's own.
    return bool(peft.get("modules_to_save")) or peft.get("bias", "none") != "none"


def _cast_inputs(dtype: Any, model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    import torch

    def cast(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}
