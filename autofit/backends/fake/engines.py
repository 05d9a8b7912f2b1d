"""The part of a dry run that owns gradients and the optimizer. zero.py has DeepSpeed's."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from autofit.backends.fake.recorder import Recorder
from autofit.backends.fake.trace import Place, Work
from autofit.hardware.budget import Budget
from autofit.setup import Setup
from autofit.sizes import MIB

DDP_BUCKET_BYTES = 25 * MIB


def tensor_bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class Engine(ABC):
    # What the forward pass calls.
    wrapped: Any
    optimizer: Any

    def __init__(self, recorder: Recorder, setup: Setup, budget: Budget) -> None:
        self.recorder, self.setup, self.budget = recorder, setup, budget

    @abstractmethod
    def start(self, model: Any) -> Any:
        """Make the optimizer, and return the model."""

    @abstractmethod
    def backward(self, loss: Any, *, last: bool) -> None: ...

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def save(self) -> None:
        """Account for the copies that writing a checkpoint makes."""

    def make_optimizer(self, model: Any) -> Any:
        """As Trainer.create_optimizer: one group with weight decay and one without."""
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": group}
            for decays in (True, False)
            if (group := [p for p in trainable if (len(getattr(p, "ds_shape", p.shape)) > 1) == decays])
        ]
        name = self.setup.training.get("optim", "adamw_torch_fused")
        if name in ("adamw_torch", "adamw_torch_fused"):
            return torch.optim.AdamW(groups, fused=name.endswith("fused") or None)
        from transformers import TrainingArguments
        from transformers.trainer import Trainer

        with self.recorder.paused():
            kind, keywords = Trainer.get_optimizer_cls_and_kwargs(
                TrainingArguments(use_cpu=True, optim=name), model
            )
        if keywords.get("is_paged"):
            keywords["is_paged"] = False  # Paged state is on the card until that is full.
        optimizer = kind(groups, **keywords)
        if keywords.get("optim_bits") == 8:
            optimizer.mng.initialize()
            for module in model.modules():
                if isinstance(module, torch.nn.Embedding):
                    optimizer.mng.register_module_override(module, "weight", {"optim_bits": 32})
        return optimizer

    def state_tensors(self) -> list[torch.Tensor]:
        states = self.optimizer.state.values()
        return [value for state in states for value in state.values() if isinstance(value, torch.Tensor)]


class TorchEngine(Engine):
    def start(self, model: Any) -> Any:
        self.wrapped = model
        self.optimizer = self.make_optimizer(model)
        self.trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if self.budget.world_size > 1:
            self._reserve_buckets()
        return model

    def _reserve_buckets(self) -> None:
        """DistributedDataParallel keeps a second copy of the gradients, in buckets."""
        place, filled = Place.DEVICE if self.recorder.on_cuda else Place.HOST, 0
        for parameter in self.trainable:
            filled += tensor_bytes(parameter)
            if filled >= DDP_BUCKET_BYTES or parameter is self.trainable[-1]:
                self.recorder.reserve(filled, place, "buckets")
                filled = 0

    def backward(self, loss: Any, *, last: bool) -> None:
        loss.backward()

    def step(self) -> None:
        if self.budget.world_size > 1:
            self.recorder.span.work[Work("all_reduce", 4, 0, (sum(map(tensor_bytes, self.trainable)),))] += 1
        if limit := self.setup.training.get("max_grad_norm", 1.0):
            torch.nn.utils.clip_grad_norm_(self.trainable, limit)
        self.optimizer.step()
        self.wrapped.zero_grad()

    def save(self) -> None:
        if not self.recorder.on_cuda:
            return
        # safetensors brings all the weights to the host at once. Resuming does that with the optimizer's state.
        saved = self.trainable if self.setup.peft is not None else self.wrapped.parameters()
        for tensors in (saved, self.state_tensors()):
            self.recorder.touch([sum(map(tensor_bytes, tensors))], Place.HOST, "saving")
