"""A trained LoRA adapter merged into its model, for programs that serve only whole models."""

import shutil
from pathlib import Path
from typing import Any

import psutil

from autofit.errors import AutofitError, BadInput, first_line
from autofit.export.writing import nearest_existing
from autofit.hardware.machine import free_ram_bytes
from autofit.library_types import Model, Trainer
from autofit.models import loading, quantization
from autofit.models.config import load_config
from autofit.process import tree
from autofit.result import SearchResult
from autofit.setup import Setup, Workload
from autofit.sizes import GIB, format_size

# Saving from a card holds one file's weights in RAM, and transformers would make that 50 GB.
_SHARD_BYTES = GIB // 2
# PEFT holds a layer's update twice in fp32, before and after it is scaled.
_UPDATE_BYTES_PER_WEIGHT = 8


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
        # Otherwise the model is loaded again, into RAM.
        self.in_place = not (lacks_room or is_sharded or quantization.bitsandbytes_settings(config, setup))
        self.disk_bytes = result.parameters * _dtype(model).itemsize
        if not self.in_place:
            # A quantised checkpoint is there beside its dequantised weights, at a byte each or less.
            stored = result.parameters if quantization.stored(config) else 0
            self.ram_bytes = self.disk_bytes + stored + update
        elif on_card:
            embeddings = max(weight.nbytes for weight in model.parameters())
            self.ram_bytes = min(self.disk_bytes, max(_SHARD_BYTES, embeddings))
        elif config.dtype in (None, _dtype(model)):
            # The weights are mapped from their file, and take RAM once they change.
            self.ram_bytes = update + sum(sizes) * _dtype(model).itemsize
        else:
            self.ram_bytes = update

    def check(self, *, trains: bool) -> None:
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
        if self.disk_bytes > free:
            raise BadInput(
                f"--merge writes {format_size(self.disk_bytes)}, and the disk of {output} has {format_size(free)} free; "
                "make room, or choose another --output-dir"
            )

    def save(self, folder: Path) -> None:
        try:
            save_merged(self._trainer, self._result.workload, folder, in_place=self.in_place)
        except Exception as error:  # The disk, the allocator and each library raise their own kinds.
            raise AutofitError(
                f"the merge failed ({first_line(error)}). The adapter is saved in {folder.parent}; "
                "the same command with --resume --merge merges it, and trains no further"
            ) from None


def _dtype(model: Model) -> Any:
    return model.config.dtype or model.dtype


def save_merged(trainer: Trainer, workload: Workload, folder: Path, *, in_place: bool) -> None:
    """The adapter has been saved in the Trainer's output folder. `folder` appears only once it is whole."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    if not in_place:
        model = _loaded_again(model, workload, trainer.args.output_dir)
    elif not trainer.state.global_step:  # An earlier run trained it.
        model.load_adapter(trainer.args.output_dir, "default", autocast_adapter_dtype=False)
    merged = model.merge_and_unload()
    if hasattr(text := merged.config.get_text_config(), "use_cache"):
        text.use_cache = True
    staging = folder.with_name(f".{folder.name}-unfinished")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        merged.save_pretrained(staging, max_shard_size=_SHARD_BYTES)
        if hasattr(trainer, "pooling"):
            trainer.pooling.save(staging)
        if trainer.processing_class is not None:
            trainer.processing_class.save_pretrained(staging)
        if folder.exists():
            shutil.rmtree(folder)
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _loaded_again(model: Model, workload: Workload, adapter: str) -> Any:
    import peft
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()  # Or from_pretrained would partition it.
    config, stored = quantization.without(model.config), load_config(workload)
    if quantization.stored(stored):
        config.quantization_config = quantization.for_loading(stored, Setup())
    base = loading.auto_class(workload, config).from_pretrained(
        workload.model,
        config=config,
        dtype=_dtype(model),
        revision=workload.revision,
        trust_remote_code=workload.trust_remote_code,
        ignore_mismatched_sizes=True,
    )
    if quantization.method(stored) == "bitsandbytes":
        base = base.dequantize()
    if base.can_generate():
        base.generation_config = model.generation_config
    return peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu")
