"""Whole exports that earlier releases wrote. They open and train in every later one, so never change them."""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers

import autofit
from autofit.hardware.cards import find_card

RELEASES = Path(__file__).parent / "releases"
LAST_RELEASE = Path(__file__).parent / "release-0.2.0"
MODEL, COMMIT = "example/tiny-gpt2", "1" * 40


@pytest.fixture
def project(tiny_gpt2, tmp_path, monkeypatch):
    """A folder with the exports and their data, and a cache of the Hub that has their model."""
    repository = tmp_path / "hub" / f"models--{MODEL.replace('/', '--')}"
    shutil.copytree(tiny_gpt2, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    shutil.copytree(RELEASES, tmp_path / "project")
    monkeypatch.chdir(shutil.copytree(LAST_RELEASE, tmp_path / "project", dirs_exist_ok=True))
    tiny_models.write_data("causal-lm", ".")


def holds(opened, stored):
    """Later releases add fields, and keep every value."""
    if isinstance(stored, dict):
        return all(key in opened and holds(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored))
    return opened == stored


@pytest.mark.parametrize(
    "name",
    [
        "schema-1",
        "releases/first",
        "releases/second",
        "releases/second-command",
        "release-0.2.0/third",
        "release-0.2.0/third-command",
    ],
)
def test_it_opens_whole(name, tmp_path):
    folder = RELEASES.parent / name
    stored, result = json.loads((folder / "result.json").read_text()), autofit.load(folder)
    (stored["data"] or {}).pop("example", None)  # A sample of the user's is not passed on.
    stored["workload"]["loss_on"] = stored["workload"].get("loss_on") or "all"
    assert holds(result.to_dict(), stored)
    assert autofit.load(result.export(tmp_path)).to_dict() == result.to_dict()


def test_what_the_first_release_did_not_store_is_filled_in():
    on_cpu, predicted = autofit.load(RELEASES / "first"), autofit.load(RELEASES.parent / "schema-1")
    assert on_cpu.workload.loss_on == predicted.workload.loss_on == "all"
    assert {run.ran_on for run in (on_cpu.best, *on_cpu.trials)} == {"cpu"}
    assert predicted.best.ran_on == "dry-run"
    assert predicted.budget.card.multiprocessors == find_card("T4").multiprocessors
    assert autofit.load(RELEASES / "second").workload.loss_on == "assistant"


def train(release, monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", ["train.py", "--data", "causal-lm.jsonl", "--max-steps", "3", *flags])
    try:
        runpy.run_path(f"{release}/train.py", run_name="__main__")
    except SystemExit as ended:
        return ended.code
    return 0


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("release", ["first", "second", "third"])
def test_its_own_script_trains_a_model_that_loads(release, monkeypatch):
    assert train(release, monkeypatch) == 0
    ids, load = torch.tensor([[5, 12, 6]]), transformers.AutoModelForCausalLM.from_pretrained
    change = (load("trained")(ids).logits - load(MODEL)(ids).logits).abs().max()
    assert 0 < change < 0.05  # It went on from the model's own weights.
    saved = {path: path.read_bytes() for path in Path("trained").glob("*.safetensors")}
    assert train(release, monkeypatch) == 2
    assert train(release, monkeypatch, "--resume") == 0
    assert saved == {path: path.read_bytes() for path in saved}


@pytest.mark.slow
@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("words", ["second-command", "third-command -- python finetune.py"])
def test_a_commands_export_runs_with_its_changes(words, command, monkeypatch, capfd, tmp_path):
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    assert command("run", *words.split()).status == 0
    assert "8 steps, and the last micro-batch had 4 samples" in capfd.readouterr().out
    transformers.AutoModelForCausalLM.from_pretrained("trained")
