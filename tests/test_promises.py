"""autofit's three promises, each for a model's name, an nn.Module, a function that builds a Trainer, and a command.

1. What it says fits, fits.
2. What was checked is what the user runs.
3. The user's training and their files stay theirs.
"""

import os
import shutil
from pathlib import Path

import four_programs
import pytest
import torch
import virtual_card
from four_programs import BATCH, KINDS, SEARCHED
from strategy_lab import apart

import autofit
from autofit.sizes import GIB

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This recipe may not fit here")]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", KINDS)
def test_what_fits_fits_when_the_user_runs_it(kind, tmp_path, monkeypatch, forked_whole_run):
    virtual_card.require()
    monkeypatch.chdir(tmp_path)
    four_programs.save_model("model", 50_000)
    program = KINDS[kind](
        1024, on_card=True
    )  # Its own batch has 1.5 GB of logits, and needs three such tensors.
    best = program.search(gpu="t4", vram="3GB", device="virtual", max_trials=2, out="export").best

    def train():
        os.chdir(tmp_path)
        return program.train("export")

    trained = virtual_card.on_card(train)
    taken_bytes = trained["reserved_bytes"] + best.context_bytes
    assert taken_bytes <= 3 * GIB
    assert taken_bytes == pytest.approx(best.vram_bytes, rel=0.05)
    assert max(trained["passes"]) == best.recipe["batch_size"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_cannot_learn_does_not_fit(kind, tmp_path, monkeypatch, forked_whole_run):
    monkeypatch.chdir(tmp_path)
    four_programs.save_model("model", 64, broken=True)
    result = KINDS[kind](16, on_card=False).search(device="cpu", ram="4GB", max_trials=1)
    assert result.trials[0].outcome == "diverged"
    with pytest.raises(autofit.NothingFits):
        _ = result.best


@pytest.mark.parametrize("kind", SEARCHED)
def test_a_search_changes_no_file_and_its_winner_runs_as_it_was_checked(
    kind, tmp_path, monkeypatch, forked_whole_run
):
    """On the CPU, held to a smaller micro-batch, in a project that has a finished run."""
    project, export = tmp_path / "project", tmp_path / "export"
    four_programs.save_model(project / "model", 64)
    (project / "out/checkpoint-2").mkdir(parents=True)
    (project / "out/checkpoint-2/model.safetensors").write_text("a week of training")
    monkeypatch.chdir(project)
    before, program = contents(project), SEARCHED[kind](16, on_card=False)
    best = program.search(
        device="cpu", ram="4GB", batch_size=2, checkpointing="full", max_trials=2, out=export
    ).best
    assert contents(project) == before
    assert best.verified and {"load", "training", "save", "resume"} <= best.phases.keys()
    assert best.recipe["batch_size"] == 2
    compare_trainings(project=project, program=program, export=str(export))


@apart
def compare_trainings(project, program, export):
    """A command trains in a new process, so the others do too."""
    os.chdir(project)
    shutil.rmtree("out")
    changed, alone = program.train(export), four_programs.report(program.build())
    assert (max(changed["passes"]), max(alone["passes"])) == (2, BATCH)
    assert sum(changed["passes"]) == sum(alone["passes"])
    assert changed["learning_rate"] == alone["learning_rate"]
    for name in ("loss", "grad_norm", "weights"):
        torch.testing.assert_close(changed[name], alone[name], rtol=1e-4, atol=1e-6)
    assert Path("out/checkpoint-3/model.safetensors").is_file()


def test_a_modules_contrastive_loss_is_not_accumulated():
    def loss(model, inputs):
        return torch.nn.functional.cross_entropy(
            model(inputs) @ model(inputs + 1).T, torch.arange(len(inputs))
        )

    job = {
        "batch": lambda size, _: torch.ones(size, 2),
        "loss_fn": loss,
        "effective_batch": 512,
        "gpu": "t4",
    }
    with pytest.raises(autofit.NothingFits):  # The outputs of the whole batch take 2 GB.
        _ = autofit.find(lambda: torch.nn.Linear(2, 2**20), vram="2GB", **job).best
    job["loss_fn"] = lambda model, inputs: model(inputs).square().mean()
    assert autofit.find(lambda: torch.nn.Linear(2, 2**20), vram="2GB", **job).best.recipe["grad_accum"] > 1
