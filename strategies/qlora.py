"""QLoRA: LoRA on a model whose linear layers are stored in 4 bits (NF4, by bitsandbytes)."""

from dataclasses import replace

from autofit.plugin import Context, Option, Recipe, Setup, Value

from .lora import Lora

_GIVES_UP = "only adapters train, on {}weights rounded to 4 bits"


class Qlora(Lora):
    order = 2

    def options(self, context: Context) -> list[Option]:
        model, reason = context.model, None
        if not model.from_transformers:
            reason = "only a model that transformers loads can be quantised"
        elif not model.has_linear_body:
            reason = "this model has no linear layer to quantise"
        elif model.quantised_with and not model.quantization_config.get("load_in_4bit"):
            reason = f"the checkpoint is quantised with {model.quantised_with} already"
        elif model.is_loaded and not model.quantization_config:
            reason = "weights are quantised as they load, and these are loaded; load them in 4 bits, or give the model's name"
        # Embeddings alone leave less than half unquantised in all but the smallest models.
        share = f"the {model.quantisable:.0%} of the " if model.quantisable < 0.5 else ""
        return [
            Option(
                "qlora",
                gives_up=_GIVES_UP.format(share),
                cost=200,
                needs=("peft", "bitsandbytes"),
                unavailable=reason,
                by_hand="do not call prepare_model_for_kbit_training: it makes the activations fp32",
                label="QLoRA",
                leaves={"gradients": 0.01, "optimizer": 0.01, "weights": 0.35},
                slowdown=1.2,
            )
        ]

    def beside(self, option: Option, recipe: Recipe) -> Option:
        return replace(option, gives_up=_GIVES_UP.format("")) if recipe.get("experts") == "4bit" else option

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        is_4_bit = setup.model.get("quantization_config", {}).get("load_in_4bit")
        return "qlora" if is_4_bit and super().recognise(setup, recipe, context) == "lora" else None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        quantization: dict[str, object] = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
        }
        if context.model.quantization_config:
            quantization = {}
        if context.model.new_head:
            # A head that has to train cannot be stored in 4 bits.
            quantization["llm_int8_skip_modules"] = list(context.model.head_modules)
        return super().apply(value, recipe, setup, context).merge(model={"quantization_config": quantization})
