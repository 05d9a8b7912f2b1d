"""A trained LoRA adapter merged into its model, for programs that serve only whole models."""

from pathlib import Path
from typing import Any

from autofit.programs import loading, quantization
from autofit.programs.model_config import load_config
from autofit.setup import Setup, Workload


def merges_in_place(setup: Setup) -> bool:
    """Quantised or sharded weights cannot take the adapter. The model is then loaded again, into RAM."""
    is_sharded = setup.zero.get("stage") == 3 or setup.training.get("fsdp")
    return not (is_sharded or "quantization_config" in setup.model)


def save_merged(trainer: Any, workload: Workload, folder: Path, *, in_place: bool) -> None:
    """The adapter has been saved in the Trainer's output folder."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    if not in_place:
        import peft
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        unset_hf_deepspeed_config()  # Or from_pretrained would partition it.
        config, stored = quantization.without(model.config), load_config(workload)
        if quantization.stored(stored):
            config.quantization_config = quantization.for_loading(stored, Setup())
        base = loading.auto_class(workload, config).from_pretrained(
            workload.model,
            config=config,
            revision=workload.revision,
            trust_remote_code=workload.trust_remote_code,
            ignore_mismatched_sizes=True,
        )
        if quantization.method(stored) == "bitsandbytes":
            base = base.dequantize()
        model = peft.PeftModel.from_pretrained(base, trainer.args.output_dir, torch_device="cpu")
    merged = model.merge_and_unload()
    if hasattr(text := merged.config.get_text_config(), "use_cache"):
        text.use_cache = True
    merged.save_pretrained(folder)
    if hasattr(trainer, "pooling"):
        trainer.pooling.save(folder)
    if trainer.processing_class is not None:
        trainer.processing_class.save_pretrained(folder)
