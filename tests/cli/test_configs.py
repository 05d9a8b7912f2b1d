import inspect
import json
from pathlib import Path

import pytest
import torch

import autofit
from autofit.job import OPTIONS
from autofit.programs import frameworks

PINS = {"zero": 0, "attention": "sdpa", "checkpointing": "full"}


def test_a_copy_has_only_the_fitted_keys_changed_and_takes_what_was_stated(command, tiny_gpt2):
    text = f"base_model: {tiny_gpt2}\n# ours\nsequence_len: 32\nmicro_batch_size: 4  # too many\nadapter: lora\nlora_r: 2\n"
    Path("my config.yml").write_text(text + "lora_target_linear: true\nhub_token: secret\n")
    flags = [f"--{key}={value}" for key, value in PINS.items()]
    ended = command("--config", "my config.yml", "--gpu", "4090", "--batch-size", 2, *flags, "--out", "out")
    assert ended.status == 0, ended.err
    assert "axolotl train out/'my config.yml'" in ended.out
    added = "hub_token: secret\ngradient_accumulation_steps: 2\ngradient_checkpointing: true\n"
    assert (
        Path("out/my config.yml").read_text()
        == text.replace("size: 4", "size: 2") + "lora_target_linear: true\n" + added
    )
    stored = Path("out/result.json").read_text()
    assert "secret" not in stored
    again = json.loads(command("estimate", "--config", "out/my config.yml", "--gpu", "4090", "--json").out)
    assert again["vram_bytes"] == json.loads(stored)["best"]["vram_bytes"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("stage: ppo\n", "`autofit estimate --gpu t4 -- llamafactory-cli train theirs.yaml`"),
        ("recipe: lora_finetune\nbatch_size: 2\n", "recipe, batch_size: not known to autofit"),
        ("optim: no_such_optimizer\n", "no_such_optimizer"),
    ],
)
def test_no_verdict_on_what_was_not_run(command, tiny_gpt2, text, named):
    Path("theirs.yaml").write_text(text)
    ended = command(
        "estimate", tiny_gpt2, "--gpu", "t4", "--seq-len", 16, "--config", "theirs.yaml", "--json"
    )
    answer = json.loads(ended.out)
    assert (ended.status, answer["outcome"]) == (2, "unsupported")
    assert named in answer["reason"]
    ended = command(tiny_gpt2, "--gpu", "t4", "--seq-len", 16, "--config", "theirs.yaml")
    assert ended.status == 2 and named in ended.err


def test_an_sft_config_is_read_as_estimate_reads_it_and_comes_back(tiny_gpt2, tmp_path):
    from trl import GRPOConfig, SFTConfig

    theirs = SFTConfig(
        str(tmp_path),
        max_length=48,
        per_device_train_batch_size=6,
        dataset_text_field="body",
        use_cpu=True,
        bf16=False,
    )
    result = autofit.find(
        tiny_gpt2, args=theirs, method="full", batch_size=3, precision="fp32", optimizer="adamw", **PINS
    )
    assert result.workload.seq_len == 48
    ours = result.best.training_arguments()
    assert (type(ours), ours.dataset_text_field, ours.max_length, ours.learning_rate) == (
        SFTConfig,
        "body",
        48,
        2e-5,
    )
    assert (
        ours.per_device_train_batch_size,
        ours.gradient_accumulation_steps,
        theirs.gradient_accumulation_steps,
    ) == (3, 2, 1)
    with pytest.raises(autofit.BadInput, match="GRPOConfig"):
        autofit.find(tiny_gpt2, args=GRPOConfig(str(tmp_path), use_cpu=True), seq_len=16)


def test_the_tiled_loss_is_the_cross_entropy(monkeypatch):
    monkeypatch.setattr(frameworks, "TILE_ROWS", 4)
    monkeypatch.setattr(frameworks, "TILE_COLUMNS", 5)
    torch.manual_seed(0)
    factors = [torch.randn(shape, requires_grad=True) for shape in ((7, 3), (12, 3), (12,))]
    targets, scales = torch.tensor([0, 11, -100, 5, 4, 10, 9]), torch.rand(7)
    tiled = frameworks._TiledLoss.apply(*factors, targets)
    whole = torch.nn.functional.cross_entropy(torch.nn.functional.linear(*factors), targets, reduction="none")
    torch.testing.assert_close(tiled, whole)
    torch.testing.assert_close(*(torch.autograd.grad(losses @ scales, factors) for losses in (tiled, whole)))


def test_every_option_is_a_typed_keyword():
    assert set(OPTIONS) <= inspect.signature(autofit.find).parameters.keys()
    assert {"config", "args", "vram"} <= inspect.signature(autofit.estimate).parameters.keys()
