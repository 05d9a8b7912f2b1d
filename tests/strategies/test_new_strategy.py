"""A strategy in one file, with an entry point and no other edit, reaches all four kinds of program."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import four_programs
import pytest
from safetensors.torch import load_file

from autofit.registry import registry

# It is offered only after its probe. `prepare` ruins any run, a trial too, unless `attach` undoes that, and
# `attach` insists on what `apply` and `prepare` have done.
SOURCE = """
from autofit.plugin import Candidate, Context, Option, Strategy


class Embeddings(Strategy):
    key = "embeddings"

    def options(self, context: Context):
        is_probed = context.model.refusals.get(self.name) == "it has 1 table"
        return [Option("trained"), Option("frozen", unavailable=None if is_probed else "no probe has run")]

    def probe(self, model, inputs):
        model(**inputs)
        return f"it has {sum(type(one).__name__ == 'Embedding' for one in model.modules())} table"

    def apply(self, value, recipe, setup, context: Context):
        if value == "trained":
            return setup
        return setup.merge(training={"eval_accumulation_steps": 7}, hooks={self.name: value})

    def remedy(self, value, candidate: Candidate):
        return None

    def prepare(self, value, model):
        model.get_input_embeddings().requires_grad_(False)
        model.lm_head.ruin = model.lm_head.register_forward_hook(lambda _, args, logits: logits * float("nan"))

    def attach(self, value, trainer):
        assert trainer.args.eval_accumulation_steps == 7
        assert sum(not weight.requires_grad for weight in trainer.model.parameters()) == 1
        next(one for one in trainer.model.modules() if hasattr(one, "ruin")).ruin.remove()
"""


@pytest.fixture
def installed(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("package")
    (folder / "frozen_embeddings.py").write_text(SOURCE)
    (info := folder / "example-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[autofit.strategies]\nembeddings = frozen_embeddings:Embeddings\n"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    registry.cache_clear()
    yield
    registry.cache_clear()


def train_in_a_new_python(kind):
    """As its user would, with nothing that other tests have left in this process."""
    script = f"""
import json, pathlib, sys
sys.path.insert(0, {str(Path(four_programs.__file__).parent)!r})
import four_programs
trained = four_programs.KINDS[{kind!r}](16, on_card=False).train("export")
pathlib.Path("trained.json").write_text(json.dumps(trained))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    return json.loads(Path("trained.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("kind", four_programs.KINDS)
def test_it_takes_effect_in_the_trial_and_in_the_users_training(
    kind, installed, forked_whole_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    four_programs.save_model("model", 64)
    program = four_programs.KINDS[kind](16, on_card=False)
    pins = {"batch_size": four_programs.BATCH, "checkpointing": "off", "pin": {"embeddings": "frozen"}}
    best = program.search(device="cpu", ram="4GB", max_trials=2, out="export", **pins).best
    assert (best.recipe["embeddings"], best.evidence) == ("frozen", "measured")
    trained = train_in_a_new_python(kind)
    embeddings = load_file("model/model.safetensors")["model.embed_tokens.weight"].flatten().tolist()
    assert trained["weights"][: len(embeddings)] == embeddings
    assert all(map(math.isfinite, trained["weights"]))
