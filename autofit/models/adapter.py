"""A saved LoRA adapter that training goes on from."""

import dataclasses
from pathlib import Path
from typing import Any

from autofit.data.table import as_bad_input
from autofit.errors import BadInput
from autofit.setup import Workload
from autofit.source import adapter_files

# A saved adapter records where it came from, and that it is frozen.
_BOOKKEEPING = ("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode")
# These name a module for PEFT to import.
_MEGATRON = ("megatron_config", "megatron_core")
_TASKS = {"SEQ_CLS": "sequence-classification", "TOKEN_CLS": "token-classification"}


def trainable_config(values: dict[str, Any]) -> dict[str, Any]:
    """The PEFT config that makes the same adapter, to be trained."""
    import peft

    # A setting at its default is left out, so that a PEFT from before that setting takes the config too.
    defaults = {field.name: field.default for field in dataclasses.fields(peft.LoraConfig)}
    known = defaults.keys() - {*_BOOKKEEPING, *_MEGATRON}
    return {
        key: value
        for key, value in values.items()
        if key in known and value is not None and (value != defaults[key] or key in ("r", "lora_alpha"))
    }


class Adapter:
    def __init__(self, name: str) -> None:
        self.name = name
        values, self._weights = adapter_files(name)
        self.config = trainable_config(values)
        # That of a new head. Any other is told by the base model.
        self.task = _TASKS.get(values.get("task_type") or "")

    def shapes(self) -> dict[str, list[int]]:
        from transformers.modeling_utils import load_state_dict

        with as_bad_input(f"{self._weights} cannot be read", "copy it again"):
            tensors = load_state_dict(self._weights, "meta")
        return {name: list(tensor.shape) for name, tensor in tensors.items()}

    def classes(self) -> int | None:
        """The outputs of the head that was saved with it."""
        heads = ("score.weight", "classifier.weight", "out_proj.weight")
        return next((shape[0] for name, shape in self.shapes().items() if name.endswith(heads)), None)

    def check_fits(self, skeleton: Any, workload: Workload) -> None:
        """Refuse an adapter of another model, before any weights are loaded. It changes the skeleton."""
        import peft
        import torch

        problem = f"the adapter {self.name} is not one of {workload.model}"
        with as_bad_input(problem, "give its own base model", ValueError, TypeError), torch.device("meta"):
            model = peft.get_peft_model(skeleton, peft.get_peft_config(dict(self.config)))
        wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        for name, shape in self.shapes().items():
            if name in wanted and shape != list(wanted[name].shape):
                raise BadInput(
                    f"{problem}: its {name} has the shape {shape}, not {list(wanted[name].shape)}; give its own base model"
                )


def load_weights(model: Any, name: str) -> None:
    fill_adapter(model, name, str(Path(adapter_files(name)[1]).parent))


def fill_adapter(model: Any, name: str, source: str) -> None:
    """Fill a PEFT model's new adapter with the saved one, from a folder or from the Hub."""
    try:
        outcome = model.load_adapter(source, "default", is_trainable=True, autocast_adapter_dtype=False)
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise BadInput(f"the adapter {name} does not fit: {' '.join(str(error).split())[:300]}") from None
    if missing := outcome.missing_keys:
        raise BadInput(f"the adapter {name} lacks {len(missing)} weights, such as {min(missing)}")
