"""A causal language model's loss, computed a slice of positions at a time so that logits never pile up."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When

# A count that is fixed for the job keeps memory proportional to the batch. At usual lengths, more would save little
# and cost kernel launches. At long ones an eighth of the logits would still be most of the memory.
CHUNKS, MOST_CHUNKS = 8, 64
TOKENS_A_CHUNK = 1024


def _chunks(context: Context) -> int:
    return min(max(context.seq_len // TOKENS_A_CHUNK, CHUNKS), MOST_CHUNKS)


class ChunkedLoss(Strategy):
    key = "loss"
    order = 70
    code = "the chunked loss"

    def options(self, context: Context) -> list[Option]:
        reason = context.model.refusals.get(self.name)
        if context.model.peft_task != "CAUSAL_LM":
            reason = "only a causal language model's loss is chunked"
        elif context.model.task == "dpo":
            reason = "TRL computes its loss in chunks already"
        return [
            Option("standard"),
            Option(
                "chunked",
                When.MEMORY_BINDS,
                "the model returns no logits beside its loss",
                cost=1,
                unavailable=reason,
                label="chunked loss",
                leaves={"logits": 1 / _chunks(context)},
                slowdown=1.05,
            ),
        ]

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if value != "chunked":
            return setup
        chunks = _chunks(context)
        return setup.merge(hooks={self.name: value if chunks == CHUNKS else chunks}).replace(
            returns_logits=False
        )

    def probe(self, model: Any, inputs: Mapping[str, Any]) -> str | None:
        """Plant known logits in the output layer, and see whether the standard loss gets just those."""
        import torch
        from transformers.loss.loss_utils import ForCausalLMLoss

        head = model.get_output_embeddings()
        if not isinstance(head, torch.nn.Linear) or model.loss_function is not ForCausalLMLoss:
            return "this model does not use the standard causal loss"
        planted = torch.linspace(-60, 60, 8).expand(*inputs["labels"].shape, 8)
        seen = []

        def spy(logits: Any, *args: Any, **kwargs: Any) -> Any:
            seen.append(torch.equal(logits, planted))
            return torch.zeros(())

        hook = head.register_forward_hook(lambda *_: planted.clone())
        model.loss_function = spy
        try:
            model(**inputs)
        finally:
            hook.remove()
            del model._loss_function
        return None if seen == [True] else "this model changes its logits after the output layer, or its loss"

    def prepare(self, value: Value, model: Any) -> None:
        base = model.get_base_model() if hasattr(model, "peft_config") else model
        _Chunker(base, value if isinstance(value, int) else CHUNKS)


class _Chunker:
    """Holds the hidden states back from the output layer, and takes the place of the model's loss."""

    def __init__(self, model: Any, chunks: int) -> None:
        self.chunks, self.head = chunks, model.get_output_embeddings()
        self.armed = self.is_held_back = False
        self.hidden: Any = None
        # PEFT calls the model's forward directly, past its hooks.
        self.forward = model.forward
        self.argument_names = list(inspect.signature(self.forward).parameters)
        # Trainer reads the signature of `forward` to learn which inputs a model takes.
        model.forward = functools.update_wrapper(functools.partial(self.run), self.forward)
        self.head.register_forward_pre_hook(self.hold_back)
        # DDP keeps the graph of every output through the backward pass, and with it this layer's cast weight.
        self.head.register_forward_hook(self.drop_graph)
        self.own_loss, model.loss_function = model.loss_function, self.loss

    def run(self, *args: Any, **kwargs: Any) -> Any:
        by_position = dict(zip(self.argument_names, args, strict=False))
        self.armed = (by_position | kwargs).get("labels") is not None
        try:
            return self.forward(*args, **kwargs)
        finally:
            self.armed, self.hidden = False, None

    def hold_back(self, head: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not self.armed:
            return None
        self.armed, self.is_held_back, self.hidden = False, True, args[0]
        return (args[0][:, :0],)

    def drop_graph(self, head: Any, args: tuple[Any, ...], logits: Any) -> Any:
        """A short batch has empty chunks too. They keep their graph, or ZeRO-3's ranks would fall out of step."""
        was_held_back, self.is_held_back = self.is_held_back, False
        return logits.detach() if was_held_back else None

    def loss(
        self,
        logits: Any,
        labels: Any,
        vocab_size: int | None = None,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Any = None,
        **_: Any,
    ) -> Any:
        from torch.nn import functional
        from torch.utils.checkpoint import checkpoint

        if self.hidden is None:  # Called from outside the model, with logits that exist already.
            return self.own_loss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
        if shift_labels is None:
            shift_labels = functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]

        def summed(hidden: Any, targets: Any) -> Any:
            scores = self.head(hidden).float().flatten(0, 1)
            return functional.cross_entropy(
                scores, targets.flatten(), ignore_index=ignore_index, reduction="sum"
            )

        # tensor_split gives every rank the same number of calls, which ZeRO-3 depends on.
        chunks = zip(
            *(whole.tensor_split(self.chunks, 1) for whole in (self.hidden, shift_labels)), strict=True
        )
        total = sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks)
        return total / (
            (shift_labels != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        )
