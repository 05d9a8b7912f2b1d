"""Prompt tuning: only a few virtual input tokens train. Their gradients still cross every layer."""

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When

VIRTUAL_TOKENS = 20


class PromptTuning(Strategy):
    key = "method"
    order = 3

    def options(self, context: Context) -> list[Option]:
        positions, reason = context.model.positions, None
        if context.model.adapter is not None:
            reason = context.model.why_only_adapters
        elif context.model.task in ("dpo", "image-text"):
            reason = f"a prompt would shift the positions that {context.model.task} goes by"
        elif context.model.peft_task not in ("CAUSAL_LM", "SEQ_CLS", "SEQ_2_SEQ_LM"):
            reason = "PEFT has no prompt tuning for this task"
        elif positions is not None and context.seq_len + VIRTUAL_TOKENS > positions:
            reason = (
                f"the prompt takes {VIRTUAL_TOKENS} positions; pass --seq-len {positions - VIRTUAL_TOKENS}"
            )
        gives_up = f"only a {VIRTUAL_TOKENS}-token prompt trains"
        return [Option("prompt", When.ON_REQUEST, gives_up, 300, ("peft",), reason, label="prompt")]

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        return "prompt" if (setup.peft or {}).get("peft_type") == "PROMPT_TUNING" else None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        peft = {
            "peft_type": "PROMPT_TUNING",
            "task_type": context.model.peft_task,
            "num_virtual_tokens": VIRTUAL_TOKENS,
        }
        return setup.merge(peft=peft, training={"learning_rate": 3e-2})  # As in PEFT's guide.
