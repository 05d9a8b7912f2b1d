"""LoRA: the model is frozen, and small low-rank matrices beside its linear layers train."""

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When


class Lora(Strategy):
    key = "method"
    order = 1

    def options(self, context: Context) -> list[Option]:
        # A model of the user's own may be untrained, and then adapters would learn next to nothing.
        when = When.ALWAYS if context.model.from_transformers else When.ON_REQUEST
        stored, reason = context.model.quantization_config, None
        if stored.get("load_in_4bit") and "lora" not in context.job.pins.get(self.key, ()):
            reason = "on a 4-bit checkpoint it is QLoRA"
        elif not (context.model.has_linear_body or context.job.lora_targets):
            reason = "this model has no linear layer but its head; name other layers with --lora-targets"
        return [
            Option(
                "lora",
                when,
                "only adapters train",
                cost=100,
                needs=("peft", "bitsandbytes") if stored else ("peft",),
                unavailable=reason,
                is_expected=not context.model.has_linear_body,
                label="LoRA",
                leaves={"gradients": 0.01, "optimizer": 0.01},
            )
        ]

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        return str(setup.peft["peft_type"]).lower() if setup.peft else None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        job, model = context.job, context.model
        rate = model.learning_rates.get("lora", 2e-4)  # As in the QLoRA paper.
        setup = setup.merge(training={"learning_rate": rate})
        if model.quantization_config:
            setup = setup.merge(model={"quantization_config": model.quantization_config})
        if model.adapter is not None:
            return setup.replace(peft=model.adapter)
        peft = {
            "peft_type": "LORA",
            "task_type": context.model.peft_task,
            "r": job.lora_rank,
            "lora_alpha": 2 * job.lora_rank,
            "lora_dropout": 0.0,
            "target_modules": list(job.lora_targets) or "all-linear",
        }
        if context.model.new_head:
            # The head has nothing to adapt yet, so all of it trains.
            peft["modules_to_save"] = peft["exclude_modules"] = list(context.model.head_modules)
        return setup.merge(peft=peft)
