import inspect
import json
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
import yaml

import autofit
from autofit.api.call import Call
from autofit.job import OPTIONS, make_job
from autofit.models import frameworks
from autofit.phrases import shell_word
from autofit.programs.user_settings import checking_command

PINS = {"zero": 0, "attention": "sdpa", "checkpointing": "full"}


@pytest.mark.slow
def test_a_copy_has_only_the_fitted_keys_changed_and_takes_what_was_stated(command, tiny_gpt2):
    text = f"base_model: {tiny_gpt2}\n# ours\nsequence_len: 32\nmicro_batch_size: 4  # too many\nadapter: lora\nlora_r: 2\n"
    Path("$DIR's.yml").write_text(text + "hub_token: not-to-be-seen\nlora_target_linear: true\n")
    Path("$DIR's.yml").chmod(0o600)
    flags = [f"--{key}={value}" for key, value in PINS.items()]
    ended = command("--config", "$DIR's.yml", "--gpu", "4090", "--batch-size", 2, *flags, "--out", "out")
    assert ended.status == 0, ended.err
    assert shlex.split(ended.out.partition("Train:")[2].splitlines()[1]) == [
        "axolotl",
        "train",
        "out/$DIR's.yml",
    ]
    assert "hub_token holds a secret, and is left out. Run `hf auth login`" in ended.words
    added = "lora_target_linear: true\ngradient_accumulation_steps: 2\ngradient_checkpointing: true\n"
    assert Path("out/$DIR's.yml").read_text() == text.replace("size: 4", "size: 2") + added
    assert Path("out/$DIR's.yml").stat().st_mode & 0o077 == 0
    stored = Path("out/result.json").read_text()
    assert not any("not-to-be-seen" in file.read_text() for file in Path("out").iterdir())
    again = json.loads(command("estimate", "--config", "out/$DIR's.yml", "--gpu", "4090", "--json").out)
    assert again["vram_bytes"] == json.loads(stored)["best"]["vram_bytes"]


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_file_that_packs_is_sized_for_its_length_whatever_the_data(tiny_gpt2, tmp_path):
    (tmp_path / "short.txt").write_text("the cat\n" * 8)
    (tmp_path / "sft.yaml").write_text("max_length: 96\npacking: true\nper_device_train_batch_size: 2\n")
    options = {"config": tmp_path / "sft.yaml", "data": tmp_path / "short.txt", "gpu": "4090"}
    assert autofit.estimate(tiny_gpt2, **options).workload.seq_len == 96


@pytest.mark.slow
def test_a_new_file_names_the_adapter_and_the_data_or_is_refused(tiny_gpt2, tmp_path):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_gpt2)
    peft.get_peft_model(model, peft.LoraConfig(r=3, task_type="CAUSAL_LM")).save_pretrained(
        tmp_path / "adapter"
    )
    (data := tmp_path / "notes.csv").write_text("body\nthe cat is good\n")
    options = {"data": data, "gpu": "4090", "method": "lora", "precision": "bf16", "batch_size": 2, **PINS}
    with pytest.raises(autofit.BadInput, match="TRL cannot go on from the adapter"):
        autofit.find(tmp_path / "adapter", emit="trl", **options)
    found = autofit.find(tmp_path / "adapter", emit="axolotl", out=tmp_path / "out", **options)
    written = yaml.safe_load((tmp_path / "out/axolotl.yaml").read_text())
    assert (written["base_model"], written["lora_model_dir"]) == (str(tiny_gpt2), str(tmp_path / "adapter"))
    assert written["datasets"] == [
        {"path": str(data), "ds_type": "csv", "type": "completion", "field": "body"}
    ]
    again = autofit.estimate(config=tmp_path / "out/axolotl.yaml", gpu="4090")
    assert (again.workload.adapter, again.vram_bytes) == (found.workload.adapter, found.best.vram_bytes)


def test_only_the_flag_allows_remote_code(tmp_path):
    (job := tmp_path / "job.yaml").write_text("model: some/model\ntrust-remote-code: true\n")
    assert not Call.of(None, {"job": job}, takes=[]).job.trust_remote_code
    assert Call.of(None, {"job": job, "trust_remote_code": True}, takes=[]).job.trust_remote_code


@pytest.mark.parametrize("text", ["A100 (80GB)", "$HOME `id` it's", "two\nlines\\ \x1b'", "caf\udce9"])
def test_any_text_is_one_word_of_a_printed_command(text):
    line = checking_command(make_job("model", {"gpu": text}), shell_word(text))
    assert line.isprintable()
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"], errors="surrogateescape")
    assert words.split("\0")[:-1] == ["autofit", "estimate", "--gpu", text, "--", text]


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
