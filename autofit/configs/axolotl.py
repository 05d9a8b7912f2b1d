"""The YAML file of `axolotl train`, as of Axolotl 0.19."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autofit.configs import model, read, trainer
from autofit.configs.data_source import NO_DATA, DataSource
from autofit.configs.framework import EXPANDABLE_SEGMENTS, LORA_NAMES, Environment, Framework, lora_keys
from autofit.configs.values import Settings, is_auto, is_on, patterns
from autofit.errors import BadInput
from autofit.job import literal
from autofit.setup import Setup

_MARKS = patterns("sequence_len sample_packing lora_target_linear dataset_prepared_path pad_to_sequence_len")
_UNDER_LORA = ("target_parameters", "exclude_modules", "rank_pattern", "alpha_pattern")
_UNDER_PEFT = ("use_dora", "use_rslora", "layers_to_transform", "layers_pattern")
_LORA = LORA_NAMES | {key: f"lora_{key}" for key in _UNDER_LORA} | {key: f"peft_{key}" for key in _UNDER_PEFT}
_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")
_OLDER_ATTENTION = {
    "xformers_attention": "xformers",
    "flex_attention": "flex",
    "flash_attention": "flash",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}
_RUN = """neftune_noise_alpha torch_empty_cache_steps optim_args optim_target_modules ddp_bucket_cap_mb
    torch_compile_backend torch_compile_mode"""
_SAME_AS_TRAINER = {key: trainer.RUN[key] for key in _RUN.split()} | trainer.HYPERPARAMETERS
_SAVINGS = patterns("liger_* *_cross_entropy* flash_attn_rms_norm tiled_mlp* auto_find_batch_size")
_SAVING_PLUGINS = ("CutCrossEntropyPlugin", "LigerPlugin")
_DEGREES = (
    "tensor_parallel_size",
    "context_parallel_size",
    "dp_shard_size",
    "dp_replicate_size",
    "sequence_parallel_degree",
)


class Axolotl(Framework):
    name, title = "axolotl", "Axolotl"
    model_keys = ("base_model",)
    length_keys = ("sequence_len",)
    override_keys = ("model_config", "overrides_of_model_config")
    default_length = 512
    harmless = patterns(
        """dataset* pretraining_dataset pretrain_multipack_* streaming* shuffle_* skip_prepare_dataset strict
        model_type type_of_model base_model_* revision_of_model is_*_derived_model tokenizer_* *tokens
        chat_template* default_system_message train_on_inputs sample_packing_* eval_sample_packing min_sample_len
        excess_length_strategy curriculum_sampling resize_token_embeddings_to_32x num_epochs warmup_* cosine_* lr_*
        eta_min adam_eps loraplus_* embedding_lr* saves_per_epoch evals_per_epoch eval_strategy eval_table_size
        early_stopping_patience auto_resume_from_checkpoints loss_watchdog_* use_tensorboard use_wandb *mlflow*
        *comet* *swanlab* *otel* profiler_* gc_* low_cpu_mem_usage experimental_skip_move_to_device
        lora_fan_in_fan_out float32 reinit_weights offload_folder prompt_fields"""
    )
    replaces = {
        "attn_implementation": tuple(_OLDER_ATTENTION),
        "gradient_accumulation_steps": ("batch_size",),
        "micro_batch_size": ("batch_size",),
        "bf16": ("bfloat16", "float16"),
        "gradient_checkpointing": ("activation_offloading",),
    }
    adapter_key = "lora_model_dir"

    def recognises(self, values: Mapping[str, Any]) -> bool:
        has_base = "base_model" in values and values.keys() & {"datasets", "micro_batch_size"}
        return any(map(_MARKS.match, values)) or bool(has_base) or values.get("adapter") in ("lora", "qlora")

    def commands(self, values: Mapping[str, Any]) -> tuple[str, str]:
        return "axolotl train", "-m axolotl.cli.train"

    def arguments(self, settings: Settings, environment: Environment) -> dict[str, Any]:
        _take_what_is_not_run(settings)
        micro = settings.take(read.count, "micro_batch_size") or 1
        total = settings.take(read.count, "batch_size") or 1
        has_bf16 = environment.card is not None and environment.card.has_bf16
        asked = settings.take(lambda value: "auto" if is_auto(value) else is_on(value), "bf16")
        fp16, is_automatic = settings.take(read.flag, "fp16"), asked in (None, "auto")
        is_pure = settings.take(read.flag, "bfloat16")
        bf16 = bool(is_pure or (has_bf16 and not fp16 if is_automatic else asked))
        if fp16 is None and is_automatic and "float16" not in settings.given:
            fp16 = environment.card is not None
        tf32 = settings.take(lambda value: None if is_auto(value) else read.flag(value), "tf32")
        workers = settings.take(read.whole, "dataloader_num_workers")
        accum = settings.take(read.count, "gradient_accumulation_steps") or max(total // micro, 1)
        arguments = {
            "per_device_train_batch_size": micro,
            "gradient_accumulation_steps": accum,
            "bf16": bf16,
            "fp16": bool(fp16) and not bf16,
            "tf32": has_bf16 if tf32 is None else tf32,
            "optim": settings.take(trainer.optimizer_name, "optimizer") or trainer.DEFAULTS["optim"],
            "torch_compile": bool(settings.take(is_on, "torch_compile")),
            "dataloader_num_workers": 1 if workers is None else workers,
            **settings.take_each(_SAME_AS_TRAINER),
        }
        eval_batch = settings.take(read.count, "eval_batch_size") or micro
        if any([settings.take(read.number, "val_set_size"), settings.take(is_on, "test_datasets")]):
            arguments["per_device_eval_batch_size"] = eval_batch
        return arguments | _take_checkpointing(settings) | _take_fsdp(settings)

    def other_arguments(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        arguments = trainer.other_arguments({**keys, "lr_scheduler_type": keys.get("lr_scheduler", "cosine")})
        epochs, warmup = literal(keys.get("num_epochs", 1)), literal(keys.get("warmup_ratio", 0))
        return arguments | {"num_train_epochs": epochs, "warmup_steps": warmup}

    def complete(self, setup: Setup, settings: Settings, environment: Environment) -> Setup:
        peft, quantization = _take_adapter(settings)
        is_half = settings.take(read.flag, "float16") or quantization.get("load_in_8bit")
        dtype = setup.mixed_dtype or ("float16" if is_half else "float32")
        older = [name for key, name in _OLDER_ATTENTION.items() if settings.take(read.flag, key)]
        kernel = settings.take(read.word, "attn_implementation") or next(iter(older), None)
        loading: dict[str, Any] = {"dtype": dtype, **model.attention(kernel, "attn_implementation", settings)}
        if quantization:
            loading["quantization_config"] = {"bnb_4bit_compute_dtype": dtype} | quantization
        if quantization.get("load_in_4bit") and setup.fsdp is not None:
            loading["quantization_config"].setdefault("bnb_4bit_quant_storage", "bfloat16")
        kernels = [settings.take(read.flag, key) for key in _LORA_KERNELS]
        is_automatic = kernels == [None] * len(kernels) and not quantization.get("load_in_8bit")
        # With checkpointing they change only what one layer keeps.
        if peft is not None and (any(kernels) or is_automatic) and setup.checkpointing is None:
            settings.savings.append(_LORA_KERNELS[0])
        pads = settings.take(read.flag, "pad_to_sequence_len") is not False
        flattened = settings.take(is_on, "batch_flattening") and "flash" in str(kernel)
        behaviour: dict[str, Any] = {
            "pad_to": (settings.take(read.count, "pad_to_multiple_of") or 64) if pads else 1,
            "packed": bool(settings.take(read.flag, "sample_packing") or flattened),
        }
        if unfrozen := settings.take(_weight_patterns, "unfrozen_parameters"):
            behaviour["trains"] = unfrozen
        if setup.training.get("fsdp"):
            behaviour["shards_as_loaded"] = True
        else:
            # It makes the norms and the embeddings fp32, and for an adapter or FlashAttention takes that back.
            behaviour["upcasts"] = "briefly" if peft is not None or "flash" in str(kernel) else "lastingly"
        env = EXPANDABLE_SEGMENTS if environment.card else {}
        return setup.replace(model=loading, peft=peft, env=env, framework=behaviour)

    def write(self, setup: Setup) -> dict[str, Any]:
        training, checkpointing = setup.training, setup.checkpointing
        quantization, lora = setup.model.get("quantization_config", {}), lora_keys(setup, LORA_NAMES)
        all_linear = lora.get("lora_target_modules") == "all-linear"
        dtype = setup.mixed_dtype or setup.model.get("dtype")
        return {
            "attn_implementation": setup.model.get("attn_implementation"),
            "adapter": setup.peft and ("qlora" if quantization.get("load_in_4bit") else "lora"),
            **{key: quantization.get(key) for key in ("load_in_4bit", "load_in_8bit")},
            **lora,
            **({"lora_target_modules": None, "lora_target_linear": True} if all_linear else {}),
            # Its own LoRA kernels are on unless a file says otherwise, and the figure is for PEFT's layers.
            **dict.fromkeys(_LORA_KERNELS, setup.peft and False),
            "micro_batch_size": setup.batch_size,
            "gradient_accumulation_steps": setup.grad_accum,
            "eval_batch_size": training.get("per_device_eval_batch_size"),
            "bf16": dtype == "bfloat16",
            "fp16": dtype == "float16",
            "tf32": training.get("tf32"),
            "optimizer": training.get("optim"),
            "learning_rate": training.get("learning_rate"),
            "gradient_checkpointing": checkpointing is not None,
            "activation_offloading": "hidden_states" if (checkpointing or {}).get("offload") else None,
        }

    def schedule_keys(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        keys = super().schedule_keys(arguments)
        if 0 < keys.get("warmup_steps", 0) < 1:
            keys["warmup_ratio"] = keys.pop("warmup_steps")
        # Its defaults for these two are not Trainer's.
        keys["num_epochs"] = keys.pop("num_train_epochs", 3)
        keys["lr_scheduler"] = keys.pop("lr_scheduler_type", "linear")
        return keys

    def data_keys(self, source: DataSource | None, folder: Path) -> dict[str, Any]:
        if source is None:
            return {"datasets": [{"path": NO_DATA, "type": "chat_template"}]}
        dataset: dict[str, Any] = source.by_name
        dataset |= {"ds_type": source.builder} if source.builder else {"split": "train"}
        if source.is_text:
            dataset |= {"type": "completion", "field": source.columns[0]}
        elif source.turn_keys:
            dataset |= {"type": "chat_template", "field_messages": source.columns[0]}
            dataset["message_property_mappings"] = dict(source.turn_keys)
        else:
            names = {"prompt": "field_instruction", "context": "field_input", "reply": "field_output"}
            formats = {"format": "{instruction}\n\n{input}\n\n", "no_input_format": "{instruction}\n\n"}
            dataset["type"] = {names[part]: column for part, column in source.parts.items()} | formats
        return {"datasets": [dataset]} | ({"train_on_inputs": True} if source.scores_all else {})


def _weight_patterns(value: object) -> list[str]:
    """A dot in them is a dot. A range of rows at the end masks a gradient, which is made whole all the same."""
    given = value if isinstance(value, list) else [value]
    names = [re.sub(r"\[\d*(:\d*)?\]$", "", str(name)) for name in given]
    try:
        return [re.compile(re.sub(r"\.(?!\+)", r"\\.", name)).pattern for name in names]
    except re.error:
        raise ValueError("a list of regular expressions") from None


def _take_what_is_not_run(settings: Settings) -> None:
    if kind := settings.take(read.word, "rl"):
        settings.unsupported["rl"] = f"{kind} {trainer.OTHER_TRAINING}"
    for plugin in settings.take(model.modules, "plugins") or ():
        name = plugin.rpartition(".")[2]
        if name in _SAVING_PLUGINS:
            settings.savings.append(name)
        elif name != "SwanLabPlugin":
            settings.unsupported["plugins"] = f"autofit cannot run {name}"
    settings.savings += settings.take_matching(_SAVINGS)
    place = settings.take(read.as_given, "device_map")
    places = list(place.values()) if isinstance(place, Mapping) and set(place) == {""} else [place]
    if place is not None and not re.fullmatch(r"\d+|cuda(:\d+)?", str(places[0])):
        settings.unsupported["device_map"] = "autofit cannot spread a model over several devices this way"
    for key in _DEGREES:
        if (settings.take(read.whole, key) or 1) > 1:
            settings.unsupported[key] = "autofit cannot split a model this way"


def _take_checkpointing(settings: Settings) -> dict[str, Any]:
    asked = settings.take(trainer.switch_or_words, "gradient_checkpointing")
    offload = settings.take(trainer.switch_or_words, "activation_offloading")
    keywords = settings.take(trainer.checkpointing_keywords, "gradient_checkpointing_kwargs")
    keywords = keywords or {"use_reentrant": True}
    if offload in ("legacy", "hidden_states") or asked == "unsloth":
        keywords["offload"] = True
    elif offload or str(asked).startswith("offload"):
        key = "activation_offloading" if offload else "gradient_checkpointing"
        settings.unsupported[key] = "autofit cannot run this kind of offload"
    return trainer.checkpointing(bool(asked), keywords)


def _take_fsdp(settings: Settings) -> dict[str, Any]:
    older, section = settings.take(is_on, "fsdp"), settings.take(read.mapping, "fsdp_config")
    version = settings.take(read.count, "fsdp_version") or 1
    return trainer.fsdp(section or {}, version) if older or section else {}


def _take_adapter(settings: Settings) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """The PEFT config, and the keywords of BitsAndBytesConfig."""
    kind = settings.take(read.word, "adapter")
    lora: dict[str, Any] = {"lora_dropout": 0.0} | settings.take_each(model.LORA, _LORA)
    if settings.take(read.flag, "lora_target_linear"):
        if beyond := {"embed_tokens", "lm_head"} & set(lora.get("target_modules", ())):
            settings.unsupported["lora_target_modules"] = f"name each linear layer beside {min(beyond)}"
        lora["target_modules"] = "all-linear"
    four_bits, eight_bits = (settings.take(read.flag, key) for key in ("load_in_4bit", "load_in_8bit"))
    bnb_settings = Settings(unsupported=settings.unsupported)
    bnb_settings.add(settings.take(read.mapping, "bnb_config_kwargs") or {}, "bnb_config_kwargs")
    if (kind == "qlora" and not four_bits) or (kind is None and (four_bits or eight_bits)):
        raise BadInput(
            "Axolotl needs adapter: qlora with load_in_4bit: true, and an adapter with load_in_8bit"
        )
    if kind not in ("lora", "qlora"):
        if kind is not None:
            settings.unsupported["adapter"] = f"autofit cannot run {kind}"
        return None, {}
    # It reads load_in_4bit only for qlora.
    quantization: dict[str, Any] = {"load_in_8bit": True} if eight_bits else {}
    if kind == "qlora":
        quantization = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        quantization |= bnb_settings.take_each(model.QUANTIZATION)
    return {"peft_type": "LORA", "task_type": "CAUSAL_LM", **lora}, quantization
