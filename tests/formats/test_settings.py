import ast
import json
from importlib.metadata import distribution

import pytest

from autofit.errors import BadInput
from autofit.formats.settings import from_arguments, read_configs

ALL_AUTO = {
    "fp16": {"enabled": "auto", "initial_scale_power": 16},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
        ),
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "offload_param": {"device": "cpu"},
        "sub_group_size": 1e9,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_max_live_parameters": "auto",
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


@pytest.fixture
def read(tmp_path):
    """Reads documents given as dicts (JSON) or as text (YAML). The n-th is saved as n.json or n.yaml."""

    def read(*documents, hidden_size=100, world_size=1):
        paths = []
        for index, document in enumerate(documents):
            is_text = isinstance(document, str)
            paths.append(tmp_path / f"{index}.{'yaml' if is_text else 'json'}")
            paths[-1].write_text(document if is_text else json.dumps(document))
        return read_configs(paths, hidden_size=hidden_size, world_size=world_size)

    return read


def keys(config):
    return [line.partition(":")[0] for line in config.unaccounted]


def test_trainer_defaults_fill_what_is_missing(read):
    config = read("output_dir: out\nlearning_rate: 1e-4\nevaluation_strategy: no\nblock_size: 512\n")
    assert config.recipe == {
        "precision": "fp32",
        "batch_size": 8,
        "grad_accum": 1,
        "checkpointing": "off",
        "optimizer": "adamw",
    }
    assert config.setup.training == {
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 1,
        "fp16": False,
        "bf16": False,
        "optim": "adamw_torch_fused",
        "max_grad_norm": 1.0,
        "gradient_checkpointing": False,
    }
    assert (config.seq_len, config.unaccounted, config.setup.deepspeed) == (512, [], None)


@pytest.mark.parametrize(
    ("document", "choice", "value"),
    [
        ({"per_gpu_train_batch_size": 2, "per_device_train_batch_size": 8}, "batch_size", 2),
        ({"per_gpu_train_batch_size": None, "Per-Device-Train-Batch-Size": "4"}, "batch_size", 4),
        ({"training_args": {"gradient_accumulation_steps": 16.0}}, "grad_accum", 16),
        ({"fp16": "True"}, "precision", "fp16"),
        ({"bf16": True, "torch_dtype": "torch.bfloat16"}, "precision", "pure-bf16"),
        ({"dtype": "bfloat16", "lora_r": 4}, "precision", "bf16"),
        ({"optim": "adamw_bnb_8bit"}, "optimizer", "adamw-8bit"),
        ({"optim": "adamw_hf"}, "optimizer", "adamw"),
        ({"optim": "lion_8bit"}, "optimizer", "lion_8bit"),
        ({"adafactor": True}, "optimizer", "adafactor"),
        ({"gradient_checkpointing": True}, "checkpointing", "full"),
        (
            {"activation_checkpointing": True, "activation_checkpointing_kwargs": '{"every_n_layers": 2}'},
            "checkpointing",
            "partial",
        ),
        ({"attn_implementation": "flash_attention_2"}, "attention", "flash"),
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 20}, "method", "prompt"),
        ({"lora_r": 8, "use_peft": False, "fp16": True}, "method", None),
        ({"zero_optimization": True}, "zero", 1),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "offload", "none"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "offload", "nvme"),
        ({"bfloat16": {"enabled": True}}, "precision", "bf16"),
    ],
)
def test_recipe_in_the_flags_words(read, document, choice, value):
    assert read(document).recipe.get(choice) == value


def test_auto_is_resolved_as_trainer_resolves_it(read):
    arguments = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "bf16": True,
        "learning_rate": 1e-4,
        "max_steps": 200,
        "warmup_steps": 0.1,
    }
    config = read(ALL_AUTO, arguments, world_size=2)
    assert config == read(arguments | {"deepspeed": ALL_AUTO}, world_size=2)
    assert config.setup.deepspeed == {
        "fp16": {"enabled": False, "initial_scale_power": 16},
        "bf16": {"enabled": True},
        "optimizer": {
            "type": "AdamW",
            "params": {"lr": 1e-4, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0},
        },
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": {
                "warmup_min_lr": 0,
                "warmup_max_lr": 1e-4,
                "warmup_num_steps": 20,
                "total_num_steps": 200,
            },
        },
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "cpu"},
            "offload_param": {"device": "cpu"},
            "sub_group_size": 10**9,
            "reduce_bucket_size": 10_000,
            "stage3_prefetch_bucket_size": 9000,
            "stage3_param_persistence_threshold": 1000,
        },
        "gradient_accumulation_steps": 4,
        "gradient_clipping": 1.0,
        "train_batch_size": 16,
        "train_micro_batch_size_per_gpu": 2,
    }
    assert type(config.setup.zero["sub_group_size"]) is int
    assert (config.recipe["zero"], config.recipe["offload"]) == (3, "all")


def test_auto_alone_is_plain_training_and_decides_nothing(read):
    config = read(ALL_AUTO)
    assert config.recipe == {"optimizer": "adamw", "zero": 3, "offload": "all"}
    assert config.setup.training == {}
    assert config.setup.deepspeed["train_batch_size"] == 1
    assert config.setup.deepspeed["fp16"]["enabled"] is False


def test_an_old_deepspeed_file_alone(read):
    zero = {
        "stage": 2,
        "cpu_offload": True,
        "cpu_offload_use_pin_memory": False,
        "reduce_bucket_size": 2e9,
        "stage3_gather_fp16_weights_on_model_save": True,
    }
    batch = {"train_batch_size": 32, "gradient_accumulation_steps": 4}
    config = read(
        batch | {"fp16": {"enabled": True}, "amp": {"enabled": "auto"}, "zero_optimization": zero},
        world_size=2,
    )
    assert config.setup.zero == {
        "stage": 2,
        "offload_optimizer": {"device": "cpu", "pin_memory": False},
        "reduce_bucket_size": 2_000_000_000,
        "stage3_gather_16bit_weights_on_model_save": True,
    }
    expected = {"precision": "fp16", "batch_size": 4, "grad_accum": 4, "zero": 2, "offload": "optimizer"}
    assert (config.recipe, config.unaccounted) == (expected, [])
    assert "amp" not in config.setup.deepspeed


def test_a_deepspeed_path_is_relative_to_its_file(read, tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 1}}')
    config = read({"deepspeed": "ds.json", "fp16": True})
    assert config.setup.deepspeed["fp16"] == {"enabled": True}
    assert config.setup.deepspeed["train_micro_batch_size_per_gpu"] == 8
    assert read({"deepspeed": "/elsewhere/ds.json"}, {"zero_optimization": {"stage": 2}}).recipe["zero"] == 2


def test_offload_replaces_the_optimizer(read):
    config = read({"optim": "adafactor"}, {"zero_optimization": {"stage": 2, "cpu_offload": True}})
    assert (config.recipe["optimizer"], keys(config)) == ("adamw", ["optim"])


def test_a_saved_adapter_becomes_a_trainable_one(read):
    saved = {
        "peft_type": "LORA",
        "base_model_name_or_path": "gpt2",
        "inference_mode": True,
        "r": 16,
        "target_modules": ["c_attn"],
        "loftq_config": {},
        "megatron_core": "megatron.core",
        "init_lora_weights": "pissa",
        "layers_pattern": None,
    }
    config = read(saved)
    assert config.setup.peft == {"peft_type": "LORA", "r": 16, "target_modules": ["c_attn"]}
    assert (config.recipe, keys(config)) == ({"method": "lora"}, ["init_lora_weights"])


def test_a_scripts_qlora_keys(read):
    config = read("lora_rank: 8\nlora_target: all\nquantization_bit: 4\nbnb_4bit_compute_dtype: bf16\n")
    assert config.setup.peft == {"peft_type": "LORA", "r": 8, "target_modules": "all-linear"}
    assert config.setup.model == {
        "quantization_config": {"load_in_4bit": True, "bnb_4bit_compute_dtype": "bfloat16"}
    }
    assert config.recipe == {"method": "qlora"}


def test_keys_that_cannot_be_taken_into_account(read):
    arguments = {
        "fsdp": [],
        "torch_compile": True,
        "use_liger_kernel": False,
        "dataloader_num_workers": 4,
        "eval_strategy": "steps",
        "gradient_checkpointng": True,
        "logging_steps": 10,
    }
    zero = {"stage": 3, "zero_quantized_weights": True, "zero_hpz_partition_size": 1, "overlap": True}
    config = read(
        arguments, {"zero_optimization": zero, "activation_checkpointing": {"cpu_checkpointing": 1}}
    )
    assert keys(config) == [
        "activation_checkpointing",
        "dataloader_num_workers",
        "eval_strategy",
        "gradient_checkpointng",
        "torch_compile",
        "zero_optimization.overlap",
        "zero_optimization.zero_quantized_weights",
    ]
    assert "did you mean gradient_checkpointing?" in config.unaccounted[3]
    assert (config.setup.zero, config.setup.training["per_device_eval_batch_size"]) == ({"stage": 3}, 8)


def test_every_training_argument_of_the_installed_transformers_is_known():
    source = distribution("transformers").locate_file("transformers/training_args.py").read_text("utf-8")
    (arguments,) = (
        node for node in ast.parse(source).body if getattr(node, "name", "") == "TrainingArguments"
    )
    names = [field.target.id for field in arguments.body if isinstance(field, ast.AnnAssign)]
    assert len(names) > 80
    for name in names:
        try:
            config = from_arguments({name: 1}, hidden_size=None, world_size=1)
        except BadInput:
            continue  # Its type was checked, so it is known.
        assert "does not know" not in "".join(config.unaccounted), name


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        (
            [{"fp16": True}, {"train_micro_batch_size_per_gpu": 4}],
            "train_micro_batch_size_per_gpu is 4 but per_device_train_batch_size is 8 by default",
        ),
        ([{"bf16": True}, {"fp16": {"enabled": True}}], "fp16.enabled is true but fp16 is false"),
        ([{"fp16": True}, {"fp16": False}], r"fp16 is true in .*0\.json and false in .*1\.json"),
        ([{"fp16": True, "bf16": True}], "both fp16 and bf16"),
        ([{"train_batch_size": 10, "train_micro_batch_size_per_gpu": 4}], "10 is not micro-batch 4"),
        ([{"zero_optimization": True}, {"zero_optimization": False}], "different DeepSpeed configs"),
        ([{"zero_optimization": {"stage": 4}}], "zero_optimization.stage is 4; it must be 0, 1, 2 or 3"),
        ([{"zero_optimization": {"reduce_bucket_size": "auto"}}], "needs a model with a hidden_size"),
        ([{"per_device_train_batch_size": 0}], r"0\.json: per_device_train_batch_size is 0"),
        ([{"optimizer": {"type": "AdamW."}}], "optimizer.type is"),
        ([{"gradient_checkpointing_kwargs": {"every_n_layers": 0}}], "it must be like"),
        ([{"max_length": "2.048"}], "whole number"),
        ([{"deepspeed": "gone.json"}], "deepspeed names gone.json"),
        ([{"model_type": "gpt2", "vocab_size": 9}], "give it as MODEL"),
        ([{"distributed_type": "DEEPSPEED"}], "launcher config"),
        ([{"colour": "red"}], r"0\.json has no key"),
    ],
)
def test_refusals(read, documents, message):
    with pytest.raises(BadInput, match=message):
        read(*documents, hidden_size=None)
