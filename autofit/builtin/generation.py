"""What an encoder-decoder holds at the end of `generate`, which Seq2SeqTrainer calls for predict_with_generate."""

from collections.abc import Callable
from typing import Any

import torch

from autofit.builtin.base import Batch
from autofit.errors import Unsupported
from autofit.inject.phases import Callback
from autofit.setup import Setup

# Beam search holds a step's logits, their logarithms, the processed ones and their sums with the beams' scores.
_SCORES = 4


class FullCache(Callback):
    """Fills the cache to its full length in one pass, in place of a pass for each token."""

    def __init__(self, trainer: Any, setup: Setup, batch: Callable[[], Batch]) -> None:
        self.trainer, self.asked, self.batch = trainer, setup.generation, batch
        if not trainer.model.config.is_encoder_decoder or setup.fsdp is not None:
            raise Unsupported("predict_with_generate is sized only for an encoder-decoder without FSDP")

    @torch.no_grad()
    def on_prediction_step(self, args: Any, *_: Any, **__: Any) -> None:
        model, batch = self.trainer.model, self.batch()
        usual = model.generation_config
        beams = self.asked["beams"] or usual.num_beams or 1
        length = self.asked["length"] or usual.max_length or batch["labels"].shape[1]
        inputs = {
            name: batch[name].to(args.device)
            for name in (model.main_input_name, "attention_mask")
            if name in batch
        }
        # Mixed precision is around the model's own forward pass, and `generate` calls the encoder apart from that.
        states = model.get_encoder()(**inputs).last_hidden_state.repeat_interleave(beams, 0)
        ids = torch.zeros(len(states), length, dtype=torch.long, device=args.device)
        with self.trainer.accelerator.autocast():
            held = [model.get_decoder()(input_ids=ids, encoder_hidden_states=states, use_cache=True)]
        held.append(torch.empty(_SCORES, len(ids), model.config.vocab_size, device=args.device))
