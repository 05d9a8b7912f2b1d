"""Every piece of advice, added to the command line as it is printed, gives the figures that it states."""

import json
import random
import shlex
from pathlib import Path

import model_configs
import pytest

pytestmark = pytest.mark.slow

SMALL = ["--set", "num_hidden_layers=2", "--gpu", "3090"]


@pytest.fixture
def estimate(command, tmp_path_factory):
    model = model_configs.write("deep", tmp_path_factory.getbasetemp())
    return lambda *flags: json.loads(command("estimate", model, *SMALL, *flags, "--json").out)


def holds(effect, base, again):
    return (
        effect["after"] == {name: again[name] for name in ("vram_bytes", "allocated_bytes", "ram_bytes")}
        and effect["memory_bytes"] == again["allocated_bytes"] - base["allocated_bytes"]
        and effect["ram_bytes"] == again["ram_bytes"] - base["ram_bytes"]
        and effect["speed_ratio"] == pytest.approx(again["samples_per_s"] / base["samples_per_s"])
        and effect["fits"] == (again["outcome"] == "fits")
    )


@pytest.mark.parametrize("seed", range(3))
def test_each_change_gives_its_stated_figures(estimate, monkeypatch, seed):
    chance = random.Random(seed)
    size = chance.choice((2, 4))
    flags = ["--vram", f"{chance.choice((2, 3))}GB", "--seq-len", chance.choice((512, 1024))]
    flags += ["--method", chance.choice(("full", "lora"))]
    if seed % 2:
        Path("mine.yaml").write_text(f"per_device_train_batch_size: {size}\nbf16: true\n")
        flags += ["--config", "mine.yaml"]
    else:
        flags += ["--batch-size", size, "--precision", chance.choice(("fp32", "bf16"))]
    base = estimate(*flags)
    monkeypatch.setattr("autofit.explain.effects.of_estimate", lambda *_: [])  # The advice's own advice.
    assert len(base["effects"]) > 3
    for effect in base["effects"]:
        assert holds(effect, base, estimate(*flags, *shlex.split(effect["flags"]))), effect
    if base["outcome"] != "fits":
        fits = [effect["fits"] for effect in base["effects"]]
        assert fits == sorted(fits, reverse=True)


def test_a_peak_in_evaluation_names_the_evaluation_batch_first(estimate):
    Path("mine.yaml").write_text(
        "per_device_train_batch_size: 1\nper_device_eval_batch_size: 32\neval_strategy: epoch\n"
    )
    base = estimate("--config", "mine.yaml", "--vram", "4GB")
    assert (base["outcome"], base["peak_phase"]) == ("gpu_oom", "evaluation")
    assert base["why"][0].startswith("It fits with --pin eval_batch_size=1 (")


def test_where_ram_is_short_the_advice_is_about_ram(estimate):
    flags = [
        "--precision",
        "bf16",
        "--zero",
        2,
        "--offload",
        "optimizer",
        "--pin",
        "pin_memory=on",
        "--seq-len",
        64,
    ]
    base = estimate(*flags, "--ram", "3.4GB")
    assert base["outcome"] == "host_oom"
    assert base["effects"][0]["fits"]
    assert " RAM, " in base["why"][0] and "VRAM" not in base["why"][0]
    assert (
        next(effect for effect in base["effects"] if effect["flags"] == "--pin pin_memory=off")["ram_bytes"]
        < 0
    )
    assert not any("Few weights train" in sentence for sentence in base["why"])
