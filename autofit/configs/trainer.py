"""A user's TrainingArguments: those that are run, and those that cannot change a verdict."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from autofit.configs import read
from autofit.configs.redaction import secret_keys
from autofit.configs.values import Settings, is_on, patterns
from autofit.job import literal
from autofit.setup import BATCH_ARGUMENTS, Setup


def checkpointing_keywords(value: object) -> dict[str, Any]:
    readers = {"use_reentrant": read.flag, "offload": read.flag, "every_n_layers": read.count}
    keywords = {key: given for key, given in read.mapping(value).items() if given is not None}
    try:
        return keywords | {key: readers[key](keywords[key]) for key in readers if key in keywords}
    except ValueError:
        raise ValueError('like {"use_reentrant": false, "offload": false, "every_n_layers": 2}') from None


def switch_or_words(value: object) -> str:
    """Empty for a setting that is off."""
    return str(value).lower() if is_on(value) else ""


def _checkpointing(value: object) -> bool | str:
    """Unsloth's word stands for checkpoints that are kept in RAM."""
    return "in RAM" if str(value).strip().lower() in ("unsloth", "offload") else read.flag(value)


BATCH = "per_device_train_batch_size"
OTHER_TRAINING = "trains on other batches than plain fine-tuning, and may hold more models"
_RENAMED_OPTIMIZERS = {"adamw_hf": "adamw_torch", "adamw_apex_fused": "adamw_torch_fused"}


def optimizer_name(value: object) -> str:
    name = read.identifier(value).lower()
    return _RENAMED_OPTIMIZERS.get(name, name)


# These go to the real Trainer as they are. A device that cannot run one of them gives no verdict.
RUN: dict[str, read.Reader] = {
    **dict.fromkeys(BATCH_ARGUMENTS, read.count),
    **read.each(read.flag, "fp16 bf16 tf32 use_cache torch_compile use_liger_kernel"),
    **read.each(read.number, "label_smoothing_factor neftune_noise_alpha"),
    **read.each(read.whole, "dataloader_num_workers torch_empty_cache_steps ddp_bucket_cap_mb"),
    **read.each(read.word, "torch_compile_backend torch_compile_mode"),
    "eval_accumulation_steps": lambda value: read.whole(value) or None,
    **read.each(read.as_given, "optim_args optim_target_modules parallelism_config"),
    "liger_kernel_config": read.mapping,
    "optim": optimizer_name,
    "gradient_checkpointing": _checkpointing,
    "gradient_checkpointing_kwargs": checkpointing_keywords,
}
# These are run too, and no search changes them.
HYPERPARAMETERS: dict[str, read.Reader] = {
    **read.each(read.number, "learning_rate max_grad_norm weight_decay num_train_epochs"),
    **read.each(read.number, "adam_beta1 adam_beta2 adam_epsilon"),
    "warmup_steps": read.whole_or_number,
    "max_steps": lambda value: -1 if str(value).startswith("-") else read.whole(value),
}
DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "fp16": False,
    "bf16": False,
    "tf32": False,
    "optim": "adamw_torch_fused",
    "gradient_checkpointing": False,
    "eval_accumulation_steps": None,
    "max_grad_norm": 1.0,
    "learning_rate": 5e-5,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
}
# Where one file has both names of a pair, Trainer goes by the first.
OTHER_NAMES = {
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "evaluation_strategy": "eval_strategy",
    "activation_checkpointing": "gradient_checkpointing",
    "activation_checkpointing_kwargs": "gradient_checkpointing_kwargs",
    "no_cuda": "use_cpu",
    "use_4bit": "load_in_4bit",
}
HARMLESS = patterns(
    """
    _* $* hub_* push_to_hub* log_* logging_* save_* trackio_* wandb_* lr_scheduler* dataloader_* ddp_* tpu_*
    eval_steps eval_delay eval_do_concat_batches eval_use_gather_object eval_accumulation_steps include_*
    generation_max_length generation_num_beams generation_config fp16_* bf16_full_eval *_dir *_token token
    overwrite_* average_tokens_across_devices disable_tqdm report_to run_name project batch_eval_metrics
    enable_jit_checkpoint load_best_model_at_end metric_for_best_model greater_is_better ignore_data_skip
    restore_callback_states_from_checkpoint full_determinism seed data_seed accelerator_config label_names
    remove_unused_columns group_by_length train_sampling_strategy length_column_name debug skip_memory_metrics
    do_train do_predict local_rank resume_from_checkpoint half_precision_backend past_index mp_parameters
    jit_mode_eval use_ipex use_mps_device use_legacy_prediction_loop ray_scope dispatch_batches split_batches
    sortish_sampler prediction_loss_only trust_remote_code model_revision use_fast_tokenizer
    preprocessing_num_workers preprocessing_batch_size
    """
)
# The other fields of TrainingArguments. An export keeps them as they are given, and the first of them as text.
_TEXTS = frozenset(
    """output_dir run_name project hub_model_id hub_revision resume_from_checkpoint metric_for_best_model
    length_column_name trackio_space_id trackio_bucket_id""".split()  # noqa: SIM905
)
OTHERS = _TEXTS.union(
    """
    lr_scheduler_type lr_scheduler_kwargs seed data_seed full_determinism average_tokens_across_devices
    auto_find_batch_size accelerator_config label_names remove_unused_columns train_sampling_strategy
    dataloader_drop_last dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
    dataloader_multiprocessing_context dataloader_in_order ddp_find_unused_parameters ddp_broadcast_buffers
    ddp_static_graph ddp_backend ddp_timeout do_train do_eval do_predict eval_strategy eval_steps eval_delay
    eval_on_start eval_do_concat_batches eval_use_gather_object prediction_loss_only include_for_metrics
    batch_eval_metrics bf16_full_eval fp16_full_eval load_best_model_at_end greater_is_better save_strategy
    save_steps save_only_model save_on_each_node save_total_limit enable_jit_checkpoint ignore_data_skip
    restore_callback_states_from_checkpoint logging_strategy logging_steps logging_first_step log_on_each_node
    logging_nan_inf_filter include_num_input_tokens_seen log_level log_level_replica disable_tqdm debug
    skip_memory_metrics report_to trackio_static_space_id push_to_hub hub_private_repo hub_strategy hub_always_push
    """.split()  # noqa: SIM905
)
# Trainer and TRL compute these with no compute_metrics.
_BUILT_IN_METRICS = patterns("*loss *mean_token_accuracy *entropy")
_EVALUATION = ("eval_strategy", "do_eval", "evaluate_during_training", "eval_on_start")
MARKS = {*RUN, *HYPERPARAMETERS, *OTHER_NAMES, *_EVALUATION, "adafactor", "deepspeed", "fsdp", "output_dir"}


def take_arguments(settings: Settings) -> dict[str, Any]:
    """The TrainingArguments that the files give, without defaults. The evaluation batch only if they evaluate."""
    arguments = settings.take_each(RUN | HYPERPARAMETERS)
    if arguments.get("gradient_checkpointing") == "in RAM":
        keywords = arguments.get("gradient_checkpointing_kwargs", {})
        arguments |= checkpointing(True, keywords | {"offload": True})
    if ratio := settings.take(read.number, "warmup_ratio"):
        arguments["warmup_steps"] = arguments.get("warmup_steps") or ratio
    if settings.take(read.flag, "adafactor"):
        arguments["optim"] = "adafactor"
    settings.savings += settings.take_matching(patterns("auto_find_batch_size"))
    eval_batch = settings.take(read.count, "per_device_eval_batch_size")
    if [key for key in _EVALUATION if settings.take(is_on, key)]:
        arguments["per_device_eval_batch_size"] = eval_batch or 8
    return arguments | take_fsdp(settings)


def take_generation(settings: Settings, evaluates: bool) -> dict[str, int | None]:
    """As `Setup.generation`."""
    if not settings.take(read.flag, "predict_with_generate"):
        return {}
    if not (settings.take(read.flag, "do_predict") or evaluates):
        return {}
    if settings.take(is_on, "generation_config"):
        settings.unsupported["generation_config"] = (
            "give generation_num_beams and generation_max_length instead"
        )
    return {
        "beams": settings.take(read.count, "generation_num_beams", "num_beams"),
        "length": settings.take(read.count, "generation_max_length", "val_max_target_length"),
    }


def other_arguments(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The TrainingArguments that no search reads or changes, less those that hold a secret."""
    keys = dict(keys) | {name: keys[other] for other, name in OTHER_NAMES.items() if other in keys}
    arguments: dict[str, Any] = {}
    for name, value in keys.items():
        if name in OTHERS and not secret_keys({name: value}):
            arguments[name] = str(value) if name in _TEXTS else literal(value)
            if name.endswith("_strategy") and arguments[name] is False:  # YAML reads a bare `no` as False.
                arguments[name] = "no"
    if is_on(keys.get("group_by_length")):
        arguments["train_sampling_strategy"] = "group_by_length"
    # train.py has defaults of its own for these two, and here Trainer's hold.
    if arguments.get("eval_strategy") == "steps":
        arguments.setdefault("eval_steps", arguments.get("logging_steps", 500))
    return {"warmup_steps": 0} | arguments


def metrics_key(arguments: Mapping[str, Any]) -> str | None:
    """The setting which shows that predictions are gathered, if any does."""
    if is_on(arguments.get("prediction_loss_only")):
        return None
    if not _BUILT_IN_METRICS.match(arguments.get("metric_for_best_model") or "loss"):
        return "metric_for_best_model"
    keys = ("batch_eval_metrics", "include_for_metrics", "do_predict")
    return next((key for key in keys if is_on(arguments.get(key))), None)


def searched_keys(setup: Setup) -> dict[str, Any]:
    names = (*BATCH_ARGUMENTS, "per_device_eval_batch_size", "bf16", "fp16", "tf32", "optim", "learning_rate")
    return {name: setup.training.get(name) for name in names}


def checkpointing(on: bool, keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {"gradient_checkpointing": on} | ({"gradient_checkpointing_kwargs": dict(keywords)} if on else {})


def take_fsdp(settings: Settings) -> dict[str, Any]:
    """Trainer's `fsdp` is a switch, or from before version 5 a list of options."""
    options = re.findall(r"\w+", settings.take(switch_or_words, "fsdp") or "")
    section = settings.take(read.as_given, "fsdp_config")
    flat = settings.take_each({key: read.as_given for key in settings.given if key.startswith("fsdp_")})
    if not options:
        return {}
    if not isinstance(section, Mapping | None):
        settings.unsupported["fsdp_config"] = "give its keys in place of a file's name"
        section = None
    older: dict[str, Any] = {"cpu_offload": True} if "offload" in options else {}
    for option in {"shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2"} & set(options):
        older["sharding_strategy"] = option
    return fsdp(older | flat | dict(section or {}), version=2)


def fsdp(section: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Trainer's arguments for FSDP, from a section in its own, accelerate's or Axolotl's spelling."""
    config = {key.removeprefix("fsdp_"): value for key, value in section.items() if value is not None}
    if "offload_params" in config:
        config["cpu_offload"] = config.pop("offload_params")
    return {"fsdp": True, "fsdp_config": {"version": version} | config}


def length(value: object) -> int | None:
    with suppress(ValueError):
        # Scripts write -1 for the model's own limit, and tokenizers 1e30.
        if not 0 < float(str(value)) < 1e9:
            return None
    return read.count(value)
