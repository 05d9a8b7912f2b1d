import ast
from importlib.metadata import distribution

import pytest
from user_files import read_files, recipe

from autofit.errors import BadInput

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
    return lambda *documents, **environment: read_files(tmp_path, *documents, **environment)[1]


def test_trainer_defaults_fill_what_is_missing(read):
    config = read("output_dir: out\nlearning_rate: 1e-4\nevaluation_strategy: no\nblock_size: 512\n")
    expected = {
        "method": "full",
        "precision": "fp32",
        "batch_size": 8,
        "checkpointing": "off",
        "optimizer": "adamw",
    }
    assert recipe(config).items() >= expected.items()
    assert (config.seq_len, config.unsupported, config.setup.deepspeed) == (512, {}, None)
    assert (config.setup.training["learning_rate"], config.evaluates) == (1e-4, False)


@pytest.mark.parametrize(
    ("document", "choice", "value"),
    [
        ({"per_gpu_train_batch_size": 2, "per_device_train_batch_size": 8}, "batch_size", 2),
        ({"per_gpu_train_batch_size": None, "Per-Device-Train-Batch-Size": "4"}, "batch_size", 4),
        ({"training_args": {"per_device_train_batch_size": 16.0}}, "batch_size", 16),
        ({"gradient_checkpointing": "unsloth"}, "checkpointing", "offload"),
        ({"tf32": True}, "tf32", "on"),
        (
            {"optim": "adafactor", "deepspeed": {"zero_optimization": {"stage": 2, "cpu_offload": True}}},
            "optimizer",
            "adamw",
        ),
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
        ({"attn_implementation": "flash_attention_2", "bf16": True}, "attention", "flash"),
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 20}, "method", "prompt"),
        ({"lora_r": 8, "use_peft": False, "fp16": True}, "method", "full"),
        ({"zero_optimization": True}, "zero", 1),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "offload", "none"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "offload", "nvme"),
        ({"bfloat16": {"enabled": True}}, "precision", "bf16"),
    ],
)
def test_recipe_in_the_flags_words(read, document, choice, value):
    assert recipe(read(document))[choice] == value


def test_what_trainer_fills_in_is_left_to_it(read):
    arguments = {"per_device_train_batch_size": 2, "bf16": True}
    config = read(ALL_AUTO, arguments, world_size=2)
    assert config == read(arguments | {"deepspeed": ALL_AUTO}, world_size=2)
    zero = {key: value for key, value in ALL_AUTO["zero_optimization"].items() if "live" not in key}
    assert config.setup.deepspeed == ALL_AUTO | {"zero_optimization": zero}
    assert type(config.setup.zero["sub_group_size"]) is int
    assert (recipe(config)["zero"], recipe(config)["offload"], recipe(config)["pin_memory"]) == (
        3,
        "all",
        "on",
    )
    assert (read(ALL_AUTO).setup.batch_size, read(ALL_AUTO).states_batch) == (1, False)


def test_an_old_deepspeed_file_alone(read):
    zero = {"stage": 2, "cpu_offload": True, "cpu_offload_use_pin_memory": False, "reduce_bucket_size": 2e9}
    batch = {"train_batch_size": 32, "gradient_accumulation_steps": 4}
    config = read(
        batch | {"fp16": {"enabled": True}, "amp": {"enabled": "auto"}, "zero_optimization": zero},
        world_size=2,
    )
    assert config.setup.zero == {
        "stage": 2,
        "offload_optimizer": {"device": "cpu", "pin_memory": False},
        "reduce_bucket_size": 2_000_000_000,
    }
    expected = {"precision": "fp16", "batch_size": 4, "zero": 2, "offload": "optimizer", "pin_memory": "off"}
    assert recipe(config).items() >= expected.items()
    assert (config.setup.grad_accum, config.unsupported) == (4, {})
    assert config.setup.deepspeed["train_batch_size"] == "auto"


def test_a_deepspeed_path_is_relative_to_its_file(read, tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 1}}')
    assert read({"deepspeed": "ds.json", "fp16": True}).setup.zero == {"stage": 1}
    assert read({"deepspeed": "/elsewhere/ds.json"}, {"zero_optimization": {"stage": 2}}).setup.zero == {
        "stage": 2
    }


def test_a_saved_adapter_becomes_a_trainable_one(read):
    saved = {
        "peft_type": "LORA",
        "base_model_name_or_path": "gpt2",
        "inference_mode": True,
        "r": 16,
        "target_modules": ["c_attn"],
        "loftq_config": {},
        "megatron_core": "megatron.core",
        "layers_pattern": None,
    }
    config = read(saved)
    assert (config.setup.peft, config.unsupported) == (
        {"peft_type": "LORA", "r": 16, "target_modules": ["c_attn"]},
        {},
    )
    assert list(read(saved | {"init_lora_weights": "pissa"}).unsupported) == ["init_lora_weights"]


def test_a_setting_is_run_or_gives_no_verdict(read):
    arguments = {
        "fsdp": [],
        "torch_compile": True,
        "neftune_noise_alpha": 5,
        "dataloader_num_workers": 4,
        "predict_with_generate": True,
        "gradient_checkpointng": True,
        "logging_steps": 10,
        "use_unsloth": False,
    }
    zero = {"stage": 3, "zero_quantized_weights": True, "zero_hpz_partition_size": 1, "overlap": True}
    config = read(arguments | {"load_in_4bit": True}, {"zero_optimization": zero})
    assert config.unsupported.keys() == {
        "gradient_checkpointng",
        "zero_optimization.overlap",
        "zero_optimization.zero_quantized_weights",
        "zero_optimization.stage",
    }
    assert "did you mean gradient_checkpointing?" in config.unsupported["gradient_checkpointng"]
    for key in ("torch_compile", "neftune_noise_alpha", "dataloader_num_workers"):
        assert config.setup.training[key] == arguments[key]


def test_every_training_argument_of_the_installed_transformers_is_run_or_harmless(read):
    source = distribution("transformers").locate_file("transformers/training_args.py").read_text("utf-8")
    (arguments,) = (
        node for node in ast.parse(source).body if getattr(node, "name", "") == "TrainingArguments"
    )
    names = [field.target.id for field in arguments.body if isinstance(field, ast.AnnAssign)]
    assert len(names) > 80
    for name in names:
        try:
            config = read({name: 1})
        except BadInput:
            continue  # Its type was checked, so it is known.
        assert config.unsupported == {}, name


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        (
            [{"fp16": True}, {"train_micro_batch_size_per_gpu": 4}],
            "train_micro_batch_size_per_gpu is 4 but per_device_train_batch_size is 8",
        ),
        ([{"bf16": True}, {"fp16": {"enabled": True}}], "fp16.enabled is true but fp16 is false"),
        ([{"fp16": True}, {"fp16": False}], r"fp16 is true in .*0\.json and false in .*1\.json"),
        ([{"fp16": True, "bf16": True}], "both fp16 and bf16"),
        ([{"train_batch_size": 10, "train_micro_batch_size_per_gpu": 4}], "10 is not micro-batch 4"),
        ([{"zero_optimization": True}, {"zero_optimization": False}], "different DeepSpeed configs"),
        ([{"zero_optimization": {"stage": 4}}], "zero_optimization.stage is 4; it must be 0, 1, 2 or 3"),
        ([{"per_device_train_batch_size": 0}], r"0\.json: per_device_train_batch_size is 0"),
        ([{"optimizer": {"type": "AdamW."}}], "optimizer.type is"),
        ([{"gradient_checkpointing_kwargs": {"every_n_layers": 0}}], "it must be like"),
        ([{"attn_implementation": "flash_attention_2"}], "has no fp32"),
        ([{"sequence_len": 8, "adapter": "qlora"}], "load_in_4bit: true"),
        ([{"distributed_type": "NO"}, {"distributed_type": "FSDP"}], "give one"),
        ([{"max_length": "2.048"}], "whole number"),
        ([{"deepspeed": "gone.json"}], "deepspeed names gone.json"),
        ([{"model_type": "gpt2", "vocab_size": 9}], "give it as MODEL"),
    ],
)
def test_refusals(read, documents, message):
    with pytest.raises(BadInput, match=message):
        read(*documents)
