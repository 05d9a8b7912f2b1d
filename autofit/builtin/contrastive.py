"""A Trainer for embeddings, whose negatives are the whole effective batch however it is split.

It caches gradients (Gao et al., 2021, arXiv:2101.06983). A step first embeds its later micro-batches with no
graph. The loss over all ranks' embeddings gives each embedding's gradient, and each micro-batch then runs
again to pass that on. A step of one micro-batch runs nothing twice.
"""

from pathlib import Path
from typing import Any

import torch

from autofit.builtin.base import Batch, Trainable
from autofit.builtin.trainer import WeightedTrainer
from autofit.devices.base import Device
from autofit.models.pooling import Pooling
from autofit.setup import Setup

# On cosine similarities, as in sentence-transformers' MultipleNegativesRankingLoss.
SCALE = 20.0
# The anchors that are scored at once, so that memory does not grow with the square of the batch.
_ANCHORS = 256


class ContrastiveTrainer(WeightedTrainer):
    pooling: Pooling

    @classmethod
    def of(cls, trainable: Trainable, setup: Setup, device: Device, **parts: Any) -> Any:
        for name, weight in parts["model"].named_parameters():
            if ".pooler." in f".{name}":  # BERT's own. It would get no gradient, and DDP waits for one.
                weight.requires_grad_(False)
        trainer = cls(trainable.count_scored, **parts)
        trainer.pooling = Pooling(trainable.workload, trainable.config)
        if device.computes:
            trainer.pooling.load_dense(trainer.args.device)
        return trainer

    def cached_bytes(self, batch: Batch) -> int:
        """Embeddings, their gathered copy and two gradients; and the scores with their softmax and gradient."""
        texts = sum(ids.shape[:2].numel() for ids, _ in _blocks(batch)) * self.args.world_size
        return int(4 * texts * (4 * self.model.config.get_text_config().hidden_size + 3 * _ANCHORS))

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._batches, count = super().get_batch_samples(*args, **kwargs)
        self._at = 0
        return self._batches, count

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if self._at == 0:
            model.train()
            with torch.no_grad():
                self._later = []
                for at, batch in enumerate(self._batches[1:], start=1):
                    self._later.append(self._embed(model, self._prepare_inputs(batch), at))
                    self.between_passes()
        loss = super().training_step(model, *args, **kwargs)
        self._at += 1
        if self._at == len(self._batches):
            del self._batches, self._gradients
        return loss

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **keywords: Any) -> Any:
        embedded = self._embed(model, inputs, self._at)
        if self._at == 0:
            own = torch.cat([embedded.detach(), *self._later])
            self._later = []
            self._loss, gradient = _loss_and_gradient(self.accelerator.gather(own))
            gradient = gradient.split(len(own))[self.args.process_index]
            self._gradients = gradient.split([len(batch["input_ids"]) for batch in self._batches])
        # Trainer averages over the micro-batches and the ranks, and these gradients have to be summed.
        term = (embedded * self._gradients[self._at]).sum() * (len(self._batches) * self.args.world_size)
        return self._loss + (term - term.detach())

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *_: Any, **__: Any) -> Any:
        with torch.no_grad():
            embedded = self._embed(model, self._prepare_inputs(inputs), None)
        return _loss_and_gradient(embedded)[0], None if prediction_loss_only else embedded, None

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        folder = Path(output_dir or self.args.output_dir)
        if self.args.should_save and folder.is_dir():
            self.pooling.save(folder)

    def _embed(self, model: Any, inputs: Batch, micro_step: int | None) -> torch.Tensor:
        if micro_step is not None:  # Both runs of a micro-batch have to drop the same units.
            place = (self.args.seed, self.state.global_step, self.args.process_index, micro_step)
            torch.manual_seed(hash(place) % 2**63)
        pooled = torch.cat([self._pooled(model, *block) for block in _blocks(inputs)], dim=1)
        return pooled * inputs["is_text"][..., None] if "is_text" in inputs else pooled

    def _pooled(self, model: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        mask = mask.flatten(0, 1)
        hidden = model(input_ids=ids.flatten(0, 1), attention_mask=mask)["last_hidden_state"]
        pooled: torch.Tensor = self.pooling(hidden, mask)
        return pooled.view(*ids.shape[:2], -1)


def _blocks(batch: Batch) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The ids and the mask of each column."""
    names = [name for name in batch if name.startswith("input_ids")]
    return [(batch[name], batch[name.replace("input_ids", "attention_mask")]) for name in names]


def _loss_and_gradient(embeddings: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Of samples × texts × width. Each anchor has to find its positive among all the positives and negatives.

    An embedding of zeros stands for a negative that its sample does not have.
    """
    is_missing = ~embeddings[:, 1:].any(dim=-1).T.flatten()
    count, loss, gradient = len(embeddings), embeddings.new_zeros(()), torch.zeros_like(embeddings)
    with torch.enable_grad():
        embeddings = embeddings.detach().requires_grad_()
        for start in range(0, count, _ANCHORS):
            anchors = embeddings[start : start + _ANCHORS, 0]
            scores = SCALE * anchors @ embeddings[:, 1:].transpose(0, 1).flatten(0, 1).T
            scores.masked_fill_(is_missing, -torch.inf)
            targets = torch.arange(start, start + len(anchors), device=scores.device)
            part = torch.nn.functional.cross_entropy(scores, targets, reduction="sum") / count
            gradient += torch.autograd.grad(part, embeddings)[0]
            loss += part.detach()
    return loss, gradient
