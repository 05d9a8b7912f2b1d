"""A trained LoRA adapter merged into its model, for programs that serve only whole models."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from autofit.errors import BadInput
from autofit.export.weights import finish_configs, rounded, stays_in_fp32, stored_dtype
from autofit.export.writing import nearest_existing
from autofit.hardware.machine import free_ram_bytes
from autofit.hub import restore_hub_id, snapshot
from autofit.library_types import Model, Trainer
from autofit.models import loading, quantization
from autofit.models.config import load_config
from autofit.process import tree
from autofit.result import SearchResult
from autofit.setup import Setup, Workload
from autofit.sizes import GIB, format_size

# Saving from a card holds one file's weights in RAM, and transformers would make that 50 GB.
_SHARD_BYTES = GIB // 2
# A layer is merged in fp32, and PEFT holds its update twice, before and after it is scaled.
_UPDATE_BYTES_PER_WEIGHT = 12


class Merge:
    """How a run's adapter is merged, and what that takes."""

    def __init__(self, trainer: Trainer, result: SearchResult) -> None:
        assert result.setup is not None and result.best is not None
        self._trainer, self._result, setup = trainer, result, result.setup
        model, config = trainer.accelerator.unwrap_model(trainer.model), load_config(result.workload)
        adapted = [part for part in model.modules() if hasattr(part, "lora_A")]
        sizes = [part.in_features * part.out_features * getattr(part, "num_experts", 1) for part in adapted]
        update = _UPDATE_BYTES_PER_WEIGHT * max(sizes)
        on_card, loaded = trainer.args.device.type == "cuda", result.best.phases.get("load", result.best)
        lacks_room = on_card and (loaded.vram_bytes or 0) + update > (result.budget.vram_bytes or 0)
        is_sharded = setup.zero.get("stage") == 3 or setup.fsdp is not None
        self._dtype = stored_dtype(result.workload)
        trained = model.config.dtype or model.dtype
        # Weights that were rounded for training are not the base model's any more.
        is_rounded = torch.finfo(trained).eps > torch.finfo(self._dtype).eps
        is_quantised = quantization.bitsandbytes_settings(config, setup)
        # Otherwise the model is loaded again, into RAM.
        self.in_place = not (lacks_room or is_sharded or is_rounded or is_quantised)
        self.disk_bytes = result.parameters * self._dtype.itemsize
        if not self.in_place:
            # A quantised checkpoint is there beside its dequantised weights, at a byte each or less.
            stored = result.parameters if quantization.stored(config) else 0
            self.ram_bytes = self.disk_bytes + stored + update
        elif on_card:
            embeddings = max(weight.nbytes for weight in model.parameters())
            self.ram_bytes = min(self.disk_bytes, max(_SHARD_BYTES, embeddings))
        elif trained == self._dtype:
            # The weights are mapped from their file, and take RAM once they change.
            self.ram_bytes = update + sum(sizes) * trained.itemsize
        else:
            self.ram_bytes = update

    def check(self, *, trains: bool, copies: int = 1) -> None:
        """Refuse now what would fail after the last step. The budget is for training, so a merge alone may exceed it."""
        budget, output = self._result.budget.ram_bytes, Path(self._trainer.args.output_dir)
        on_cpu = self._trainer.args.device.type == "cpu"
        held, free = tree.resident_bytes([psutil.Process()], count_mapped=on_cpu), free_ram_bytes()
        later = "train without --merge, and then run the same command with --resume --merge"
        step = later if trains else "run this"
        needs = f"--merge needs {format_size(held + self.ram_bytes)} of RAM"
        if trains and budget is not None and held + self.ram_bytes > budget:
            allowed = format_size(budget)
            raise BadInput(f"{needs}, and the budget is {allowed}; {step} where that much is free")
        if self.ram_bytes > free:
            raise BadInput(f"{needs}, and {format_size(held + free)} is free; {step} where that much is")
        free = shutil.disk_usage(nearest_existing(output)).free
        if (written := copies * self.disk_bytes) > free:
            raise BadInput(
                f"--merge writes {format_size(written)}, and the disk of {output} has {format_size(free)} free; "
                "make room, or choose another --output-dir"
            )

    def save(self, adapter: Path, folder: Path) -> None:
        """Write the whole model, with the adapter that has been saved in `adapter`."""
        trainer = self._trainer
        model = trainer.accelerator.unwrap_model(trainer.model)
        if not self.in_place:
            model = _loaded_again(model, self._result.workload, adapter, self._dtype)
        elif not trainer.state.global_step:  # An earlier run trained it.
            model.load_adapter(str(adapter), "default", autocast_adapter_dtype=False)
        generator = torch.Generator().manual_seed(trainer.args.seed)
        for layer in model.modules():
            if hasattr(layer, "lora_A"):
                layer.merge = partial(_merge_in_fp32, layer, layer.merge, self._dtype, generator)
        merged = model.merge_and_unload()
        for name, weight in merged.named_parameters():
            if weight.dtype != self._dtype and weight.dtype.itemsize > 1 and not stays_in_fp32(merged, name):
                weight.data = rounded(weight.data, self._dtype, generator)
        merged.save_pretrained(folder, max_shard_size=_SHARD_BYTES)
        finish_configs(folder, self._dtype)
        if hasattr(trainer, "pooling"):
            trainer.pooling.save(folder)
        if trainer.processing_class is not None:
            trainer.processing_class.save_pretrained(folder)


def _merge_in_fp32(
    layer: Any, merge: Callable[..., None], dtype: torch.dtype, generator: torch.Generator, **keywords: Any
) -> None:
    """PEFT would add the update in the weight's own type, which drops all of it that is small."""
    base = layer.get_base_layer()
    for weight in base.parameters():
        weight.data = weight.data.float()
    merge(**keywords)
    for weight in base.parameters():
        weight.data = rounded(weight.data, dtype, generator)


def _loaded_again(model: Model, workload: Workload, adapter: Path, dtype: torch.dtype) -> Any:
    import peft
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()  # Or from_pretrained would partition it.
    config, stored = quantization.without(model.config), load_config(workload)
    if quantization.stored(stored):
        config.quantization_config = quantization.for_loading(stored, Setup())
    base, report = loading.auto_class(workload, config).from_pretrained(
        snapshot(workload.model, workload.revision, weights=True),
        config=config,
        dtype=dtype,
        revision=workload.revision,
        trust_remote_code=workload.trust_remote_code,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    restore_hub_id(base, workload.model, workload.revision)
    if quantization.method(stored) == "bitsandbytes":
        base = base.dequantize()
    if base.can_generate():
        base.generation_config = model.generation_config
    # What the base model's files lack, such as a pooler, has to be the random values that the adapter trained on.
    trained = {
        name.replace(".base_layer", ""): one for name, one in model.get_base_model().named_parameters()
    }
    for name, weight in base.named_parameters():
        own = trained.get(name) if name in report["missing_keys"] else None
        if type(own) is torch.nn.Parameter and own.shape == weight.shape:
            weight.data.copy_(own.data)
    return peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu")
