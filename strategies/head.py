"""Head-only: the body is frozen, so nothing in it is kept for the backward pass."""

from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When


class HeadOnly(Strategy):
    key = "method"
    order = 4
    code = "the frozen body"

    def options(self, context: Context) -> list[Option]:
        reason = context.model.why_only_adapters
        if not context.model.from_transformers:
            reason = "freeze the body in your own builder instead"
        elif context.model.task == "embedding":
            reason = "an embedding model has no output layer"
        return [
            Option(
                "head",
                When.ON_REQUEST,
                "only the output layer trains",
                cost=400,
                unavailable=reason,
                label="head",
            )
        ]

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        rate = context.model.learning_rates.get("lora", 1e-3)
        return setup.merge(hooks={self.name: value}, training={"learning_rate": rate})

    def prepare(self, value: Value, model: Any) -> None:
        import torch

        model.base_model.requires_grad_(False)
        head = model.get_output_embeddings()
        if head is None or head.weight.requires_grad:
            return
        # Training a weight shared with the embeddings would send gradients through every layer.
        # BERT shares the bias too, with a twin that an untied model loads apart and never uses.
        for name, shared in list(head.named_parameters(recurse=False)):
            setattr(head, name, torch.nn.Parameter(shared.requires_grad_(False).detach().clone()))
        # The same key ties an encoder's embeddings to its decoder's, and those stay tied.
        if not model.config.is_encoder_decoder:
            model.config.tie_word_embeddings = False
