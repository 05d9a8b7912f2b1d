"""A user's TrainingArguments: the keys that a dry run reads, those it cannot, and the harmless ones."""

import difflib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from autofit.errors import BadInput
from autofit.formats.values import Settings, count, flag, identifier, is_on, mapping, number


def _checkpointing_keywords(value: object) -> dict[str, Any]:
    readers = {"use_reentrant": flag, "offload": flag, "every_n_layers": count}
    keywords = {key: given for key, given in mapping(value).items() if given is not None}
    try:
        return keywords | {key: read(keywords[key]) for key, read in readers.items() if key in keywords}
    except ValueError:
        raise ValueError('like {"use_reentrant": false, "offload": false, "every_n_layers": 2}') from None


_READ: dict[str, Callable[[object], Any]] = {
    "per_device_train_batch_size": count,
    "gradient_accumulation_steps": count,
    "fp16": flag,
    "bf16": flag,
    "tf32": flag,
    "optim": lambda value: identifier(value).lower(),
    "max_grad_norm": number,
    "gradient_checkpointing": flag,
    "gradient_checkpointing_kwargs": _checkpointing_keywords,
    "label_smoothing_factor": number,
    "use_cache": flag,
}
# These matter only because a DeepSpeed config takes its "auto" values from them.
_SHARED: dict[str, Callable[[object], Any]] = {
    "learning_rate": number,
    "adam_beta1": number,
    "adam_beta2": number,
    "adam_epsilon": number,
    "weight_decay": number,
    "warmup_steps": number,
    "warmup_ratio": number,
    "max_steps": lambda value: 0 if str(value).startswith("-") else number(value),
    "fp16_full_eval": flag,
    "bf16_full_eval": flag,
}
DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "fp16": False,
    "bf16": False,
    "optim": "adamw_torch_fused",
    "max_grad_norm": 1.0,
    "gradient_checkpointing": False,
    "learning_rate": 5e-5,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
}

# Where one file has both names of a pair, Trainer goes by the first.
_OVERRIDING_NAMES = {
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "evaluation_strategy": "eval_strategy",
    "activation_checkpointing": "gradient_checkpointing",
    "activation_checkpointing_kwargs": "gradient_checkpointing_kwargs",
}
# Scripts' names for the length cap. `max_length` is last because some scripts mean generation by it.
_LENGTH_KEYS = (
    "max_seq_length", "max_seq_len", "cutoff_len", "block_size", "sequence_len", "max_source_length",
    "model_max_length", "max_length",
)  # fmt: skip

_COMPILED = "compiled kernels keep other tensors; the figures are for the uncompiled model"
_UNACCOUNTED = {
    "fsdp": "FSDP shards the model; the figures are for a whole copy on each card",
    "sharded_ddp": "it shards the optimizer; the figures are for a whole copy on each card",
    "parallelism_config": "it splits the model; the figures are for a whole copy on each card",
    "torch_compile": _COMPILED,
    "torch_compile_backend": _COMPILED,
    "torch_compile_mode": _COMPILED,
    "torchdynamo": _COMPILED,
    "use_liger_kernel": "Liger's kernels keep fewer activations and logits than the figures show",
    "use_unsloth": "Unsloth's kernels keep fewer activations and logits than the figures show",
    "dataloader_num_workers": "each worker is a process with its own RAM, on top of the figures",
    "auto_find_batch_size": "Trainer lowers the batch after running out; the figures are for its first try",
    "predict_with_generate": "generation keeps a cache that grows with length and beams",
    "optim_args": "the optimizer is counted with its default arguments",
    "optim_target_modules": "the optimizer is counted for every trainable weight alike",
    "neftune_noise_alpha": "the noise takes one more tensor of the embeddings' output size",
    "torch_empty_cache_steps": "emptying the cache changes how much memory stays reserved",
    "ddp_bucket_cap_mb": "gradient buckets are counted at their default size",
    "packing": "packed batches may use other attention kernels; the figures are for full-length samples",
    "padding_free": "flattened batches use other attention kernels; the figures are for full-length samples",
    "activation_offloading": "activations are counted on the card, not in RAM",
    "max_target_length": "give it as --target-len",
    "use_cpu": "the device comes from autofit's flags; pass --device cpu",
    "no_cuda": "the device comes from autofit's flags; pass --device cpu",
}

_HARMLESS_PREFIXES = (
    "_", "$", "hub_", "push_to_hub", "log_", "logging_", "save_", "trackio_", "wandb_", "lr_scheduler",
    "dataloader_", "ddp_", "fsdp_", "tpu_", "eval_", "include_", "dataset_", "generation_",
)  # fmt: skip
_HARMLESS = frozenset(
    """
    output_dir overwrite_output_dir num_train_epochs average_tokens_across_devices liger_kernel_config
    disable_tqdm report_to run_name project batch_eval_metrics enable_jit_checkpoint load_best_model_at_end
    metric_for_best_model greater_is_better ignore_data_skip restore_callback_states_from_checkpoint
    full_determinism seed data_seed accelerator_config remove_unused_columns label_names group_by_length
    train_sampling_strategy length_column_name debug skip_memory_metrics do_train do_predict local_rank
    resume_from_checkpoint fp16_opt_level fp16_backend half_precision_backend past_index mp_parameters
    jit_mode_eval use_ipex use_mps_device use_legacy_prediction_loop ray_scope dispatch_batches split_batches
    sortish_sampler train_batch_size model_name_or_path base_model model_revision tokenizer_name config_name
    cache_dir token trust_remote_code use_fast_tokenizer dataset train_file validation_file test_file
    max_train_samples max_eval_samples overwrite_cache preprocessing_num_workers pad_to_max_length template
    """.split()  # noqa: SIM905
)
_EVALUATION = ("eval_strategy", "do_eval", "evaluate_during_training", "eval_on_start")
_OTHER = (*_EVALUATION, "per_device_eval_batch_size", "prediction_loss_only", "adafactor", "deepspeed")
_KNOWN = {*_READ, *_SHARED, *_OVERRIDING_NAMES, *_UNACCOUNTED, *_OTHER, "output_dir", "num_train_epochs"}

_RENAMED_OPTIMIZERS = {"adamw_hf": "adamw_torch", "adamw_apex_fused": "adamw_torch_fused"}


def trainer_keys(values: dict[str, Any]) -> set[str]:
    """The keys that mark a file as TrainingArguments."""
    return values.keys() & _KNOWN


def with_one_name_each(values: dict[str, Any]) -> dict[str, Any]:
    """One file's keys, with older and newer names replaced by the ones that this module reads."""
    kept = {key: value for key, value in values.items() if key not in _OVERRIDING_NAMES}
    return kept | {name: values[other] for other, name in _OVERRIDING_NAMES.items() if other in values}


def take_arguments(settings: Settings) -> dict[str, Any]:
    """The TrainingArguments that the files give, without defaults."""
    arguments = settings.take_each(_READ | _SHARED)
    if settings.take(flag, "adafactor"):
        arguments["optim"] = "adafactor"
    if arguments.get("optim") in _RENAMED_OPTIMIZERS:
        arguments["optim"] = _RENAMED_OPTIMIZERS[arguments["optim"]]
    if str(arguments.get("optim")).startswith("paged_"):
        settings.unaccounted.append(
            "optim: a paged optimizer can spill its state to RAM when the card is full"
        )
    if arguments.get("fp16") and arguments.get("bf16"):
        raise BadInput("the config sets both fp16 and bf16, which Trainer refuses; keep one")

    evaluates = [key for key in _EVALUATION if settings.take(is_on, key)]
    eval_batch = settings.take(count, "per_device_eval_batch_size")
    loss_only = settings.take(flag, "prediction_loss_only")
    if evaluates:
        arguments["per_device_eval_batch_size"] = eval_batch or 8
    if evaluates and not loss_only and not settings.take(flag, "batch_eval_metrics"):
        place = "in RAM" if settings.take(is_on, "eval_accumulation_steps") else "on the card"
        settings.unaccounted.append(
            f"{evaluates[0]}: with compute_metrics, the logits of the whole evaluation set pile up {place}; "
            "prediction_loss_only avoids that"
        )
    for key in ("fp16_full_eval", "bf16_full_eval"):
        if arguments.get(key):
            settings.unaccounted.append(f"{key}: evaluation is counted in the precision of training")
    return arguments


def for_dry_run(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key not in _SHARED}


def take_seq_len(settings: Settings) -> int | None:
    for key in _LENGTH_KEYS:
        if length := settings.take(_length, key):
            settings.discard(*_LENGTH_KEYS)
            return length
    return None


def _length(value: object) -> int | None:
    with suppress(ValueError):
        # Scripts write -1 for the model's own limit, and tokenizers 1e30.
        if not 0 < float(str(value)) < 1e9:
            return None
    return count(value)


def list_the_rest(settings: Settings) -> None:
    """Adds every key that no reader took, and that could affect memory, to `settings.unaccounted`."""
    for key, given in settings.given.items():
        if key in _UNACCOUNTED:
            if any(is_on(value) for value, _ in given):
                settings.unaccounted.append(f"{key}: {_UNACCOUNTED[key]}")
        elif key not in _HARMLESS and not key.startswith(_HARMLESS_PREFIXES):
            near = difflib.get_close_matches(key, sorted(_KNOWN), n=1, cutoff=0.85)
            hint = f"; did you mean {near[0]}?" if near else ""
            settings.unaccounted.append(f"{key}: autofit does not know this key{hint}")
