"""The questions that autofit was made for, each from its job file. All figures are predicted."""

import json

import model_configs
import pytest

from autofit.sizes import GIB

pytestmark = pytest.mark.slow


@pytest.fixture
def ask(command, repository, tmp_path_factory):
    def run(verb, job, model, *flags):
        """The job file's model is replaced by a config of its sizes, and the job is put on no GPU of ours."""
        model = model_configs.write(model, tmp_path_factory.getbasetemp())
        arguments = [verb, model, "--job", repository / "configs" / job, "--predict", *flags]
        return command(*arguments), json.loads(command(*arguments, "--json").out)

    return run


def test_plain_gpt2_large_does_not_fit_11_gb_at_any_batch_size(ask):
    said, data = ask("estimate", "gpt2-large-on-11gb.yaml", "gpt2-large")
    assert (said.status, data["outcome"], data["evidence"]) == (1, "gpu_oom", "predicted")
    assert data["state_bytes"] == pytest.approx(16 * 774_030_080, rel=0.001)
    assert "alone take 11.5 GB, so no batch size can help" in said.words
    assert "no bf16" in said.words
    assert next(effect for effect in data["effects"] if effect["label"] == "fp16")["speed_ratio"] < 1.03
    assert sum(data["breakdown"].values()) == data["allocated_bytes"]
    assert sum(data["ram_breakdown"].values()) == data["ram_bytes"]
    assert data["vram_bytes"] == data["reserved_bytes"] + data["context_bytes"]


def test_gpt2_large_has_a_full_fine_tuning_recipe_for_11_gb(ask, tmp_path):
    said, data = ask("find", "gpt2-large-on-11gb.yaml", "gpt2-large")
    fitting = [candidate for candidate in data["candidates"] if candidate["outcome"] == "fits"]
    assert said.status == 0
    assert data["best"] == fitting[0]
    assert {candidate["recipe"]["method"] for candidate in fitting} == {"full", "lora", "qlora"}
    assert all(candidate["vram_bytes"] <= 0.95 * data["budget"]["vram_bytes"] for candidate in fitting)
    assert all(
        candidate["recipe"]["batch_size"] * candidate["recipe"]["grad_accum"] == 32 for candidate in fitting
    )
    assert json.loads((tmp_path / "autofit-out/gpt2-large/result.json").read_text()) == data
    assert said.out.endswith("autofit verify autofit-out/gpt2-large --device virtual\n")
    assert "\x1b" not in said.out
    assert said.out.startswith("Winner: ")
    assert len(said.out.splitlines()) <= 32
    assert max(len(line) for line in said.out.splitlines() if "/gpt2-large" not in line) <= 80


def test_offload_takes_the_ram_and_buckets_take_the_vram(ask, repository):
    said, data = ask(
        "estimate", "774m-on-16gb.yaml", "gpt2-large", "--config", repository / "configs/zero2-offload.json"
    )
    assert data["breakdown"]["buckets"] == pytest.approx(2 * 2e9, rel=0.01)
    assert "buckets" not in data["ram_breakdown"]
    assert data["ram_breakdown"]["optimizer"] == pytest.approx(12 * data["parameters"], rel=0.01)
    assert data["ram_breakdown"]["pinning"] > 2 * GIB
    assert "The buckets take 3.7 GB of VRAM and no RAM" in said.words


@pytest.mark.parametrize("job", ["774m-on-16gb.yaml", "1.3b-on-16gb.yaml"])
def test_full_fine_tuning_fits_16_gb_and_24_gb_of_ram(ask, job):
    _, data = ask("find", job, "gpt2-large")
    assert (data["best"]["recipe"]["method"], data["workload"]["seq_len"]) == ("full", 2048)
    assert data["best"]["ram_bytes"] <= 0.95 * 24 * GIB


def savings(data):
    return {effect["label"]: -effect["memory_bytes"] / data["allocated_bytes"] for effect in data["effects"]}


def test_lora_leaves_the_activations(ask):
    said, data = ask("estimate", "lora-saves-little.yaml", "bert-base-uncased")
    assert data["breakdown"]["activations"] > 0.9 * data["allocated_bytes"] > 25 * GIB
    assert abs(savings(data)["full"]) < 0.1
    assert min(savings(data)["checkpointing"], savings(data)["micro-batch 1"]) > 0.7
    assert "The largest part is the activations" in said.words


def test_a_prompt_needs_several_times_a_heads_memory_and_checkpointing_takes_most_back(ask):
    said, data = ask("estimate", "prompt-tuning.yaml", "bert-base-uncased")
    assert 1 / (1 - savings(data)["head"]) > 4
    assert savings(data)["checkpointing"] > savings(data)["head"] / 2
    assert "gradients cross every layer" in said.words
