import pytest
from user_files import read_files, recipe

from autofit.configs import settings, writing
from autofit.hardware.cards import find_card


@pytest.fixture
def read(tmp_path):
    return lambda *documents, **environment: read_files(tmp_path, *documents, **environment)[1]


def summary(config):
    choices = recipe(config)
    named = (choices[key] for key in ("method", "precision", "checkpointing", "batch_size"))
    return *named, config.seq_len, config.setup.model["dtype"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("stage: sft\nbf16: true", ("lora", "bf16", "full", 8, 2048, "bfloat16")),
        ("finetuning_type: full\nbf16: true\ncutoff_len: 99", ("full", "bf16", "full", 8, 99, "bfloat16")),
        ("finetuning_type: full\npure_bf16: true", ("full", "pure-bf16", "full", 8, 2048, "bfloat16")),
        (
            "quantization_bit: 4\ndisable_gradient_checkpointing: true",
            ("qlora", "bf16", "off", 8, 2048, "bfloat16"),
        ),
        ("base_model: x\ndatasets: [y]", ("full", "pure-bf16", "off", 1, 512, "bfloat16")),
        ("adapter: lora\nbf16: false\nmicro_batch_size: 3", ("lora", "fp32", "off", 3, 512, "float32")),
        (
            "sequence_len: 70\nadapter:\nlora_r: 8\ngradient_checkpointing: unsloth",
            ("full", "pure-bf16", "offload", 1, 70, "bfloat16"),
        ),
        ("model_name_or_path: x\ndataset_name: y", ("full", "bf16", "full", 8, 1024, "float32")),
        (
            "use_peft: true\nload_in_4bit: true\ndtype: auto\nfp16: true",
            ("qlora", "fp16", "full", 8, 1024, "bfloat16"),
        ),
        ("packing: true\nlora_r: 8\nmax_seq_length: 64", ("full", "bf16", "full", 8, 64, "float32")),
    ],
)
def test_each_framework_has_its_own_defaults(read, text, expected):
    config = read(text)
    assert (summary(config), config.unsupported) == (expected, {})


def test_axolotls_automatic_precision_follows_the_card(read):
    text = "adapter: lora\nbf16: auto\ntf32: auto\nmicro_batch_size: 2\nbatch_size: 12\nval_set_size: 0.1"
    new, old = read(text).setup, read(text, card=find_card("T4")).setup
    assert (new.mixed_dtype, new.training["tf32"], old.mixed_dtype, old.training["tf32"]) == (
        "bfloat16",
        True,
        "float16",
        False,
    )
    assert (new.grad_accum, new.training["per_device_eval_batch_size"]) == (6, 2)


def test_axolotl_freezes_by_pattern_and_overrides_the_models_config(read):
    config = read(
        "sequence_len: 8\nunfrozen_parameters: ['^lm_head.weight$[:32]', 'layers.[0-9]+.+gate']\nmodel_config: {rope_theta: 5}"
    )
    assert config.setup.framework["trains"] == [r"^lm_head\.weight$", r"layers\.[0-9]+.+gate"]
    assert (config.overrides, config.unsupported) == ({"rope_theta": 5}, {})


def test_only_todays_trl_scores_in_tiles(read):
    assert read("use_peft: true").setup.framework["tiled_loss"]
    assert "tiled_loss" not in read("use_peft: true\ntorch_dtype: bfloat16").setup.framework
    assert read("use_peft: true\nmax_length: null").is_uncut


@pytest.mark.parametrize(
    ("text", "key", "command"),
    [
        ("stage: kto", "stage", "llamafactory-cli train"),
        ("stage: sft\nuse_galore: true\nuse_badam: false", "use_galore", "llamafactory-cli train"),
        (
            "stage: sft\nquantization_bit: 4\nquantization_method: hqq",
            "quantization_bit",
            "llamafactory-cli train",
        ),
        ("sequence_len: 8\nrl: orpo", "rl", "axolotl train"),
        ("sequence_len: 8\nplugins: [my.Plugin]", "plugins", "axolotl train"),
        ("sequence_len: 8\ntensor_parallel_size: 2", "tensor_parallel_size", "axolotl train"),
        ("sequence_len: 8\nactivation_offloading: disk", "activation_offloading", "axolotl train"),
        ("bf16: true\nnum_generations: 4", "num_generations", "trl grpo --config"),
        ("bf16: true\ndesirable_weight: 2", "desirable_weight", "trl kto --config"),
        ("use_peft: true\npadding_free: true", "padding_free", "trl sft --config"),
        ("checkpointer: {_component_: some.Class}\ndtype: bf16", "checkpointer", "python YOUR_SCRIPT.py"),
    ],
)
def test_what_is_not_run_is_named_with_the_command_that_runs_it(tmp_path, text, key, command):
    files, config = read_files(tmp_path, text)
    assert (list(config.unsupported), writing.command(files)) == ([key], f"{command} {tmp_path}/0.yaml")


def test_kernels_that_only_save_memory_are_told_apart(read):
    config = read("sequence_len: 8\nplugins: [axolotl.integrations.liger.LigerPlugin]\nliger_rope: true")
    assert (config.savings, config.unsupported) == (["LigerPlugin", "liger_rope"], {})


def test_accelerate_gives_the_ranks_the_precision_and_the_sharding(tmp_path):
    launcher = "distributed_type: DEEPSPEED\nnum_processes: 16\nnum_machines: 2\nmixed_precision: fp16\n"
    launcher += "deepspeed_config: {zero_stage: 3, offload_param_device: cpu, offload_optimizer_device: cpu}"
    files, config = read_files(tmp_path, launcher, "per_device_train_batch_size: 2")
    assert (settings.processes(files), config.unsupported) == ((16, 2), {})
    assert recipe(config).items() >= {"zero": 3, "offload": "all", "precision": "fp16"}.items()
    assert writing.command(files).startswith(
        f"accelerate launch --config_file {tmp_path}/0.yaml YOUR_SCRIPT.py"
    )
    assert read_files(tmp_path, launcher, "use_peft: true")[1].setup.mixed_dtype == "bfloat16"


@pytest.mark.parametrize(
    "text",
    [
        "distributed_type: FSDP\nfsdp_config: {fsdp_version: 2, fsdp_offload_params: true}",
        "sequence_len: 8\nfsdp_version: 2\nfsdp_config: {offload_params: true}",
        "fsdp: full_shard offload",
    ],
)
def test_fsdp_in_each_spelling(read, text):
    training = read(text).setup.training
    assert training["fsdp"] and training["fsdp_config"].items() >= {"version": 2, "cpu_offload": True}.items()
