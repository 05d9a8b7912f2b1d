"""Head-only: the body is frozen, so nothing in it is kept for the backward pass."""

from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When


class HeadOnly(Strategy):
    key = "method"
    order = 4

    def options(self, context: Context) -> list[Option]:
        own = not context.model.from_transformers
        return [
            Option(
                "head",
                When.ON_REQUEST,
                "only the output layer trains",
                cost=400,
                unavailable="freeze the body in your own builder instead" if own else None,
                by_hand="freeze model.base_model, and untie the output layer from the embeddings",
                label="head",
            )
        ]

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        return setup.merge(hooks={self.name: value}, training={"learning_rate": 1e-3})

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
