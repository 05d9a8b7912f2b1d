"""An nn.Module that a function of the user's builds."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import default_collate

from autofit.builtin.base import Batch, Trainable
from autofit.builtin.describe import DEFAULT_SEQ_LEN
from autofit.builtin.trainer import WeightedTrainer
from autofit.description import Description
from autofit.devices.base import Device
from autofit.devices.fake.device import Fake
from autofit.errors import BadInput, first_line
from autofit.facts import ModelFacts
from autofit.hardware.budget import Budget
from autofit.inject.batching.formula import length_of
from autofit.inject.batching.loss_structure import CannotSplit, Loss, has_batch_norm, loss_of
from autofit.inject.facts import describe_weights
from autofit.job import Job
from autofit.setup import Setup, Workload

# More than two, so that a sample has neighbours on both sides.
_WATCHED_ROWS = 3


class TrainableModule(Trainable):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        assert workload.builder is not None
        self.builder = workload.builder

    def _build(self) -> torch.nn.Module:
        model = self.builder.build()
        if not isinstance(model, torch.nn.Module):
            raise BadInput(f"the builder returned {type(model).__name__}, not a torch.nn.Module")
        return model

    def describe(self, job: Job, data: Any) -> Description:
        length = job.seq_len or DEFAULT_SEQ_LEN
        try:
            with Fake(Budget(), hides_views=False) as device:
                model = self.load(device.enter(Setup()), device)
                facts = describe_weights(model)
                facts = facts.replace(keeps_batch=facts.keeps_batch or self._why_batch_stays(model, length))
        except BadInput:
            raise
        except Exception as error:
            facts = ModelFacts(from_transformers=False, dry_run_error=first_line(error))
        return Description(workload=self.workload.replace(seq_len=length), facts=facts)

    def _why_batch_stays(self, model: torch.nn.Module, length: int) -> str | None:
        assert self.builder.batch is not None
        try:
            batch = {"inputs": self.builder.batch(_WATCHED_ROWS, length)}
            _loss_of(WithLoss(model, self.builder.loss_fn), batch)
        except CannotSplit as error:
            return str(error)
        except Exception:  # It needs real numbers. Its Trainer then watches it on the device.
            return None
        return None

    def trainer(self, setup: Setup, device: Device, **parts: Any) -> Any:
        return ModuleTrainer(device.computes, **parts)

    def load(self, setup: Setup, device: Device) -> Any:
        dtype = setup.model.get("dtype", "float32")
        return self._build().to(device.name, None if dtype == "float32" else getattr(torch, dtype))

    def for_trainer(self, model: Any, device: Device) -> Any:
        return WithLoss(model, self.builder.loss_fn)

    def worst_batch(self, size: int) -> Batch:
        assert self.builder.batch is not None
        return {"inputs": self.builder.batch(size, self.workload.seq_len)}

    def collate(self, rows: Any, collator: Callable[[Any], Any] | None) -> Batch:
        return {"inputs": (collator or default_collate)(rows)}

    def missing_weights(self, checkpoint: Path, saved: Mapping[str, list[int]], setup: Setup) -> list[str]:
        wanted = {} if setup.peft else self._build().state_dict()
        return [name for name, tensor in wanted.items() if saved.get(name) != list(tensor.shape)]


def _rows(batch: Batch) -> int:
    return length_of(batch, default=1)


def _loss_of(model: Any, batch: Batch) -> Loss:
    return loss_of(lambda: model(**batch)["loss"], batch, _rows(batch))


class ModuleTrainer(WeightedTrainer):
    """Learns from one forward pass what the user's loss is divided by, so that a step is that of one whole batch."""

    def __init__(self, computes: bool, **parts: Any) -> None:
        super().__init__(self._divisor, **parts)
        self._weighs = (
            computes and self.args.gradient_accumulation_steps > 1 and not has_batch_norm(self.model)
        )
        self._loss: Loss | None = None

    def _divisor(self, batch: Batch) -> torch.Tensor | None:
        if self._weighs and self._loss is None:
            try:
                self._loss = _loss_of(self.model, self._prepare_inputs(batch))
            except CannotSplit:
                # The search accumulates such a loss only where the user has pinned the micro-batch.
                self._weighs = False
        if self._loss is None:
            return None
        return torch.tensor(self._loss.divisor(batch, _rows(batch)), device=self.args.device)

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **keywords: Any) -> Any:
        loss = super().compute_loss(model, inputs, return_outputs, **keywords)
        if self._loss and self._loss.is_sum and model.training and not return_outputs:
            # Trainer takes the mean of its micro-batches.
            return loss * self.current_gradient_accumulation_steps
        return loss


class WithLoss(torch.nn.Module):
    """Takes whatever `batch=` returns as `inputs`, and returns the loss. Saves under the model's own keys."""

    def __init__(self, model: torch.nn.Module, loss_fn: Callable[[Any, Any], Any] | None) -> None:
        super().__init__()
        self.model = model
        self.loss_fn = loss_fn or _models_own_loss
        for name in ("activation_checkpointing_enable", "gradient_checkpointing_enable"):
            if hasattr(model, name):
                setattr(self, name, getattr(model, name))

    # Trainer reads `return_loss` in the signature as a promise that evaluation has a loss.
    def forward(self, inputs: Any, return_loss: bool = True) -> dict[str, torch.Tensor]:
        loss = self.loss_fn(self.model, inputs)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise BadInput(
                "the model gives no single number as its loss; pass loss_fn=lambda model, inputs: ..."
            )
        return {"loss": loss.reshape(())}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """safetensors refuses tensors that share memory or are not contiguous, so those are copied."""
        state, seen = self.model.state_dict(*args, **kwargs), set()
        for name, tensor in state.items():
            address = tensor.untyped_storage().data_ptr()
            state[name] = tensor.clone().contiguous() if address in seen else tensor.contiguous()
            seen.add(address)
        return state

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.load_state_dict(*args, **kwargs)


def _models_own_loss(model: Any, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        outputs = model(**inputs)
    elif isinstance(inputs, list | tuple):
        outputs = model(*inputs)
    else:
        outputs = model(inputs)
    if isinstance(outputs, Mapping):
        return outputs.get("loss")
    return outputs[0] if isinstance(outputs, tuple) else getattr(outputs, "loss", outputs)
