"""The YAML file of `llamafactory-cli train`, as of LLaMA-Factory 0.9.5."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autofit.configs import model, read, trainer
from autofit.configs.data_source import NO_DATA, DataSource
from autofit.configs.framework import EXPANDABLE_SEGMENTS, LORA_NAMES, Environment, Framework, lora_keys
from autofit.configs.values import Settings, patterns
from autofit.setup import Setup

_MARKS = {"finetuning_type", "lora_target", "quantization_bit", "disable_gradient_checkpointing"}
_STAGES = ("pt", "sft", "rm", "ppo", "dpo", "kto")
_LORA = LORA_NAMES | {
    "r": "lora_rank",
    "target_modules": "lora_target",
    "modules_to_save": "additional_target",
}
# It finds data only through this file.
_DATASETS = "dataset_info.json"
_KERNELS = {"disabled": "eager", "sdpa": "sdpa", "fa2": "flash_attention_2", "fa3": "flash_attention_3"}
_KERNEL_NAMES = {kernel: name for name, kernel in _KERNELS.items()}


class LlamaFactory(Framework):
    name, title = "llamafactory", "LLaMA-Factory"
    model_keys = ("model_name_or_path",)
    length_keys = ("cutoff_len",)
    default_length = 2048
    pixel_keys = ("image_max_pixels",)
    alone_with_deepspeed = "env FORCE_TORCHRUN=1 {}"
    harmless = patterns(
        """template dataset eval_dataset max_samples val_size eval_on_each_dataset train_on_prompt mask_history
        streaming buffer_size mix_strategy interleave_probs ignore_pad_token_for_loss tool_format default_system
        *_thinking tokenized_path data_shared_file_system split_special_tokens rope_scaling low_cpu_mem_usage
        print_param_status plot_loss disable_shuffling early_stopping_steps *swanlab* loraplus_* pref_*
        moe_aux_loss_coef freeze_vision_tower freeze_multi_modal_projector image_min_pixels video_*"""
    )
    replaces = {"disable_gradient_checkpointing": ("gradient_checkpointing",)}
    adapter_key = "adapter_name_or_path"
    data_files = (_DATASETS,)

    def recognises(self, values: Mapping[str, Any]) -> bool:
        has_data = {"template", "dataset"} <= values.keys()
        return bool(values.keys() & _MARKS) or values.get("stage") in _STAGES or has_data

    def commands(self, values: Mapping[str, Any]) -> tuple[str, str]:
        return "llamafactory-cli train", "-m llamafactory.launcher"

    def arguments(self, settings: Settings, environment: Environment) -> dict[str, Any]:
        if settings.take(read.flag, "do_train") is False:
            settings.unsupported["do_train"] = "this file does not train"
        settings.savings += settings.take_matching(patterns("enable_liger_kernel"))
        given = trainer.take_arguments(settings)
        disabled = settings.take(read.flag, "disable_gradient_checkpointing")
        keywords = {"use_reentrant": settings.take(read.flag, "use_reentrant_gc") is not False}
        if settings.take(read.flag, "use_unsloth_gc"):
            keywords["offload"] = True
        on = not disabled or given.get("gradient_checkpointing", False)
        return given | trainer.checkpointing(on, keywords | given.get("gradient_checkpointing_kwargs", {}))

    def complete(self, setup: Setup, settings: Settings, environment: Environment) -> Setup:
        stage = settings.take(read.one_of(*_STAGES), "stage") or "sft"
        if stage not in ("sft", "pt"):
            settings.unsupported["stage"] = f"{stage} {trainer.OTHER_TRAINING}"
        if settings.take(read.flag, "create_new_adapter") and environment.adapter:
            settings.unsupported["create_new_adapter"] = "autofit cannot merge the saved adapter first"
        is_pure = settings.take(read.flag, "pure_bf16")
        kernel = _KERNELS.get(settings.take(read.one_of("auto", *_KERNELS), "flash_attn") or "auto")
        # It loads the checkpoint's own type, and then makes what trains fp32.
        loading = {"dtype": environment.stored_dtype} | model.attention(kernel, "flash_attn", settings)
        compute_dtype = "bfloat16" if is_pure else setup.mixed_dtype or environment.stored_dtype
        if quantization := _take_quantization(settings, compute_dtype):
            loading["quantization_config"] = quantization
        packing = [settings.take(read.flag, key) for key in ("packing", "neat_packing")]
        behaviour: dict[str, Any] = {"pad_to": 8, "packed": any(packing)}
        if not is_pure and setup.zero.get("stage") != 3:
            behaviour["trainable_dtype"] = "float32"
        # Its launcher sets the variable, and runs only for several cards or for DeepSpeed.
        is_launched = environment.card and (environment.world_size > 1 or setup.deepspeed is not None)
        env = EXPANDABLE_SEGMENTS if is_launched else {}
        setup = setup.replace(model=loading, peft=_take_adapter(settings), env=env, framework=behaviour)
        return _with_images(setup, settings, environment.vision_tower) if environment.vision_tower else setup

    def write(self, setup: Setup) -> dict[str, Any]:
        quantization, checkpointing = setup.model.get("quantization_config", {}), setup.checkpointing
        lora = lora_keys(setup, _LORA)
        lora |= {key: ",".join(value) for key, value in lora.items() if isinstance(value, list)}
        bits = next((bits for bits in (4, 8) if quantization.get(f"load_in_{bits}bit")), None)
        trains_16_bits = setup.framework.get("trainable_dtype", setup.model.get("dtype")) == "bfloat16"
        return {
            "stage": "sft",
            "do_train": True,
            "flash_attn": _KERNEL_NAMES.get(setup.model.get("attn_implementation", "")),
            "quantization_bit": bits,
            "finetuning_type": "lora" if setup.peft else "full",
            **lora,
            **({"lora_target": "all"} if lora.get("lora_target") == "all-linear" else {}),
            **trainer.searched_keys(setup),
            "pure_bf16": (trains_16_bits and setup.peft is None and setup.deepspeed is None) or None,
            "disable_gradient_checkpointing": checkpointing is None,
            "use_unsloth_gc": (checkpointing or {}).get("offload"),
        }

    def data_keys(self, source: DataSource | None, folder: Path) -> dict[str, Any]:
        """With no `template`, it takes the tokenizer's."""
        if source is None:
            return {"dataset": NO_DATA}
        if Path(source.place).is_dir():
            raise source.refusal("it would read every file of a folder")
        keys: dict[str, Any] = {"dataset": "data", "dataset_dir": str(folder.absolute())}
        if source.is_text:
            return keys | {"stage": "pt", "packing": False}
        return keys | ({"train_on_prompt": True} if source.scores_all else {})

    def data_texts(self, source: DataSource) -> dict[str, str]:
        dataset: dict[str, Any] = {"file_name" if source.builder else "hf_hub_url": source.place}
        if source.subset:
            dataset["subset"] = source.subset
        if source.turn_keys:
            tags = {**source.turn_keys, "user": "user", "assistant": "assistant", "system": "system"}
            if tags["role"] == "from":
                tags |= {"user": "human", "assistant": "gpt"}
            dataset |= {"formatting": "sharegpt", "columns": {"messages": source.columns[0]}}
            dataset["tags"] = {f"{name}_tag": tag for name, tag in tags.items()}
        else:
            parts = {"prompt": source.columns[0]} if source.is_text else source.parts
            names = {"prompt": "prompt", "query": "context", "response": "reply"}
            dataset["columns"] = {name: parts.get(part) for name, part in names.items()}
        return {_DATASETS: json.dumps({"data": dataset}, indent=2) + "\n"}


def _with_images(setup: Setup, settings: Settings, tower: Sequence[str]) -> Setup:
    settings.assumed["image_max_pixels"] = (
        "each further image of a sample takes more, as does a video; --data counts the images"
    )
    for key in ("freeze_vision_tower", "freeze_multi_modal_projector"):
        if settings.take(read.flag, key) is False:
            settings.unsupported[key] = "what trains then holds memory for every image of the data"
    modules = rf"({'|'.join(map(re.escape, tower))})(\..*)?"
    setup = setup.merge(framework={"keeps_frozen": True})
    if setup.peft:
        return setup.merge(peft={"exclude_modules": modules})
    return setup.merge(framework={"trains": [f"(?!{modules}$)"]})


def _take_quantization(settings: Settings, compute_dtype: str) -> dict[str, Any] | None:
    bits = settings.take(read.count, "quantization_bit")
    method = settings.take(read.word, "quantization_method")
    four_bits = {
        "bnb_4bit_quant_type": settings.take(read.one_of("nf4", "fp4"), "quantization_type") or "nf4",
        "bnb_4bit_use_double_quant": settings.take(read.flag, "double_quantization") is not False,
        "bnb_4bit_compute_dtype": compute_dtype,
    }
    if bits and (bits not in (4, 8) or method not in (None, "bnb", "bitsandbytes")):
        settings.unsupported["quantization_bit"] = "autofit quantises only to 4 or 8 bits, with bitsandbytes"
        return None
    return {f"load_in_{bits}bit": True, **(four_bits if bits == 4 else {})} if bits else None


def _take_adapter(settings: Settings) -> dict[str, Any] | None:
    kind = settings.take(read.one_of("lora", "oft", "freeze", "full"), "finetuning_type") or "lora"
    lora = settings.take_each(model.LORA, _LORA | {"use_dora": "use_dora", "use_rslora": "use_rslora"})
    oft = {
        "r": settings.take(read.as_given, "oft_rank") or 0,
        "oft_block_size": settings.take(read.as_given, "oft_block_size") or 32,
        "target_modules": settings.take(model.modules, "oft_target") or "all-linear",
        "modules_to_save": lora.get("modules_to_save"),
    }
    if kind == "freeze":
        settings.unsupported["finetuning_type"] = "autofit cannot freeze chosen layers"
    if kind in ("freeze", "full"):
        return None
    rank = lora.get("r", 8)
    lora = {"r": rank, "lora_alpha": 2 * rank, "lora_dropout": 0.0, "target_modules": "all-linear"} | lora
    return {"peft_type": kind.upper(), "task_type": "CAUSAL_LM", **(oft if kind == "oft" else lora)}
