"""Liger's Triton kernels: a loss that holds no logits, and norms and gates that keep fewer activations."""

from dataclasses import replace
from importlib.util import find_spec

from autofit.plugin import Candidate, Context, Option, Recipe, Setup, Strategy, Value, When

# The text models that liger-kernel 0.8.7 patches. It passes over any other without a word.
MODEL_TYPES = """
    deepseek_v2 deepseek_v3 exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text gemma4_text glm4 gpt_oss granite
    hunyuan_v1_dense hunyuan_v1_moe llama llama4_text ministral mistral mixtral nemotron olmo2 olmo3 phi3 qwen2
    qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next smollm3
""".split()  # noqa: SIM905
INSTALL = "pip install 'autofit-train[liger]'"


class Liger(Strategy):
    key = "kernels"
    order = 71

    def options(self, context: Context) -> list[Option]:
        reason = None
        if not (context.card and context.card.runs_triton and context.budget.system == "linux"):
            reason = "Triton needs Linux and a card of compute capability 7.0"
        elif context.model.task != "causal-lm":
            reason = "Liger's loss is that of the task causal-lm"
        elif context.model.model_type not in MODEL_TYPES:
            reason = f"Liger has no kernels for {context.model.model_type or 'this model'}"
        elif "lm_head" in context.job.lora_targets:
            reason = "Liger's loss would pass over the adapter on lm_head"
        elif find_spec("liger_kernel") is None:
            reason = f"Liger is not installed; {INSTALL} adds it"
        gives_up = "needs Liger, and the model returns no logits beside its loss"
        liger = Option("liger", When.ON_REQUEST, gives_up, 1, ("liger_kernel",), reason, label="Liger")
        # A slice of its logits is as large as the hidden states, and a vocabulary has over 8 times their width.
        # It keeps 2 of a gate's 3 tensors, and trains about 20% faster (Hsu et al. 2024).
        return [
            Option("standard"),
            replace(liger, leaves={"logits": 1 / 8, "activations": 0.8}, slowdown=0.85),
        ]

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        return "liger" if setup.training.get("use_liger_kernel") else None

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        if value == "liger" and recipe["loss"] != "standard":
            return "Liger has a chunked loss of its own"
        return None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if value == "standard":
            return setup
        setup = setup.merge(training={"use_liger_kernel": True})
        # TRL's Trainers know the argument, and still get what they need of the logits.
        return setup if context.model.from_trl else setup.replace(returns_logits=False)

    def suggest(self, candidate: Candidate, context: Context) -> str | None:
        reason, recipe = self.options(context)[1].unavailable, candidate.recipe
        if reason is not None and INSTALL not in reason:
            return None
        if candidate.fits and recipe["loss"] == "standard" and recipe["checkpointing"] == "off":
            return None
        first = f"{INSTALL}, and add" if reason else "add"
        return f"Liger's kernels keep fewer activations and no logits: {first} --kernels standard,liger."
