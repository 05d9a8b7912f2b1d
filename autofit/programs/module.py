"""A user's own nn.Module in the shape that Trainer expects."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from autofit.errors import BadInput
from autofit.setup import OwnModel


def build_own(own: OwnModel) -> torch.nn.Module:
    model = own.build()
    if not isinstance(model, torch.nn.Module):
        raise BadInput(f"the builder returned {type(model).__name__}, not a torch.nn.Module")
    return model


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
