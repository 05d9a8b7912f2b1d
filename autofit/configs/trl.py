"""TRL's SFTConfig, and the YAML file of `trl sft`, as of TRL 1.20."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autofit.configs import model, read, trainer
from autofit.configs.data_source import NO_DATA, DataSource
from autofit.configs.framework import Environment, Framework
from autofit.configs.values import Settings, is_auto, is_on, patterns
from autofit.setup import Setup

_MARKS = patterns(
    """use_peft packing* padding_free dataset_text_field dataset_t*_split dataset_num_proc dataset_config
    dataset_mixer assistant_only_loss completion_only_loss loss_type chat_template_path use_bnb_nested_quant"""
)
# Keys of the example scripts of transformers, which name their model and their data as TRL does.
_SCRIPT_MARKS = {"do_train", "block_size", "max_source_length", "max_seq_length", "task_name"}
# `trl sft` would refuse these, so they are those of a script's own format.
_NEVER_TRLS = {"use_4bit", "dataset_path", "data_path", "train_file", "max_train_samples", "max_eval_samples"}
# The other trainers, by their command: the keys that give them away, and what they hold besides.
_OTHER_TRAINERS = {
    "grpo": (
        patterns("num_generations* max_completion_length use_vllm vllm_* reward_funcs reward_weights"),
        "this is GRPO, which also generates, and may hold a reference model and vLLM",
    ),
    "kto": (patterns("*desirable_weight"), "this is KTO, which also runs a reference model"),
    "dpo": (
        patterns("beta max_prompt_length precompute_ref_* ref_model* sync_ref_model f_divergence_type"),
        "this is DPO, which trains on pairs beside a reference model",
    ),
}
# Keys that TRL 1.20 no longer has. The releases that had them computed the loss from whole logits.
OLDER_KEYS = {"max_seq_length", "torch_dtype", "dataset_mixer"}
_LORA_DEFAULTS = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "task_type": "CAUSAL_LM"}
_COLUMNS = (("messages",), ("conversations",), ("prompt", "completion"))
_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
_HARMLESS_VARIABLES = patterns("WANDB_* HF_* TRACKIO_* TOKENIZERS_* *_VERBOSITY")


class Trl(Framework):
    name, title = "trl", "TRL"
    length_keys = ("max_length", "max_seq_length")
    default_length = 1024
    alone_with_deepspeed = "{} --nproc_per_node 1"
    harmless = patterns(
        """dataset* shuffle_dataset truncation_mode packing_strategy eval_packing *_only_loss chat_template
        router_aux_loss_coef ignore_bias_buffers streaming test_split_size revision"""
    )

    def __init__(self, is_older: bool = False) -> None:
        self.is_older = is_older

    def recognises(self, values: Mapping[str, Any]) -> bool:
        if values.keys() & _NEVER_TRLS and _trainer(values) == "sft":
            return False
        is_bare = "model_name_or_path" in values and values.keys() & {"dataset_name", "datasets"}
        if is_bare and not values.keys() & _SCRIPT_MARKS:
            return True
        return _trainer(values) != "sft" or any(map(_MARKS.match, values))

    def commands(self, values: Mapping[str, Any]) -> tuple[str, str]:
        return f"trl {_trainer(values)} --config", f"-m trl.scripts.{_trainer(values)} --config"

    def arguments(self, settings: Settings, environment: Environment) -> dict[str, Any]:
        for keys, why in _OTHER_TRAINERS.values():
            settings.unsupported |= dict.fromkeys(filter(keys.match, settings.given), why)
            settings.take_matching(keys)
        if settings.take(read.as_given, "loss_type") not in (None, "nll", "chunked_nll", "dft"):
            settings.unsupported["loss_type"] = "it is not a loss of supervised fine-tuning"
        given = trainer.take_arguments(settings)
        return {"bf16": not given.get("fp16"), "gradient_checkpointing": True, "learning_rate": 2e-5} | given

    def complete(self, setup: Setup, settings: Settings, environment: Environment) -> Setup:
        smooths = setup.training.get("label_smoothing_factor")
        has_logits = bool(self.is_older or smooths or settings.gathers_predictions)
        loading = model.take_loading(settings, environment.stored_dtype, "float32")
        if quantization := loading.get("quantization_config"):
            defaults = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": loading["dtype"]}
            loading["quantization_config"] = defaults | quantization
        is_wanted = bool(settings.take(read.flag, "use_peft")) or "peft_config" in settings.given
        peft = model.take_adapter(settings, is_wanted)
        if peft is not None and peft["peft_type"] == "LORA":
            peft = _LORA_DEFAULTS | peft
        template = settings.take(read.word, "chat_template_path")
        if peft is not None and template and not template.endswith((".jinja", ".j2")):
            settings.unsupported["chat_template_path"] = "new tokens make TRL train the whole output layer"
        behaviour = _take_batches(settings, loading.get("attn_implementation", "sdpa"), environment)
        if not has_logits:
            behaviour["tiled_loss"] = True
        if setup.training.get("use_liger_kernel") and not has_logits:
            setup = setup.merge(training={"liger_kernel_config": {"fused_linear_cross_entropy": False}})
        if quantization and setup.training["bf16"]:
            behaviour["trainable_dtype"] = "bfloat16"
        if environment.world_size > 1 and not (quantization or setup.zero.get("stage") == 3):
            behaviour["loads_in_ram"] = True
        setup = setup.replace(env=_take_variables(settings), returns_logits=has_logits)
        return setup.replace(model=loading, peft=peft, framework=behaviour)

    def write(self, setup: Setup) -> dict[str, Any]:
        keys = super().write(setup)
        del keys["bnb_4bit_compute_dtype"]
        return keys | {f"env.{_ALLOCATOR}": setup.env.get(_ALLOCATOR, "expandable_segments:False")}

    def data_keys(self, source: DataSource | None, folder: Path) -> dict[str, Any]:
        if source is None:
            return {"dataset_name": NO_DATA}
        if not (source.is_text or source.columns in _COLUMNS):
            raise source.refusal("it reads a text, messages, conversations, or a prompt and a completion")
        # TRL goes by the names of the columns, so it gets none but those that were sized.
        place = {"path": source.builder, "data_files": source.place} if source.builder else source.by_name
        keys: dict[str, Any] = {"datasets": [place | {"columns": list(source.columns)}]}
        if source.is_text:
            keys["dataset_text_field"] = source.columns[0]
        elif source.scores_all:
            keys["completion_only_loss"] = False
        return keys


def _trainer(values: Mapping[str, Any]) -> str:
    return next((name for name, (keys, _) in _OTHER_TRAINERS.items() if any(map(keys.match, values))), "sft")


def _take_batches(settings: Settings, kernel: str, environment: Environment) -> dict[str, Any]:
    flattened = settings.take(read.flag, "padding_free")
    if flattened and "flash" not in kernel:
        settings.unsupported["padding_free"] = "without FlashAttention its mask spans the whole batch"
    multiple = settings.take(
        lambda value: None if is_auto(value) or not is_on(value) else read.count(value), "pad_to_multiple_of"
    )
    # For cuDNN's attention, TRL pads on these cards.
    usual = 128 if kernel == "sdpa" and environment.card and environment.card.capability[0] in (9, 10) else 1
    return {"pad_to": multiple or usual, "packed": bool(settings.take(read.flag, "packing") or flattened)}


def _take_variables(settings: Settings) -> dict[str, str]:
    variables = settings.take(read.mapping, "env") or {}
    allocator = variables.pop("PYTORCH_ALLOC_CONF", None) or variables.pop(_ALLOCATOR, None)
    for name in variables:
        if not _HARMLESS_VARIABLES.match(name):
            settings.unsupported[f"env.{name}"] = "autofit does not know what this variable does"
    if allocator not in (None, "expandable_segments:True", "expandable_segments:False"):
        why = "of the allocator's options, autofit runs expandable_segments"
        settings.unsupported[f"env.{_ALLOCATOR}"] = why
        return {}
    return {_ALLOCATOR: allocator} if allocator else {}
