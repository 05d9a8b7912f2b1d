"""Whatever gives an estimate can be searched."""

import json

import numpy as np
import pytest
import transformers

import autofit
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.job import Job
from autofit.models.config import config_at_depth, load_config
from autofit.predict import coarse, jobs
from autofit.setup import Setup, Workload

NEO = {"model_type": "gpt_neo", "hidden_size": 512, "num_heads": 2, "num_layers": 8, "vocab_size": 64}
NEO |= {"attention_types": [[["global", "local"], 4]], "max_position_embeddings": 32}
BUDGET = Budget(card=find_card("t4"))


@pytest.fixture
def neo(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(NEO))
    return Workload(model=str(tmp_path), task="causal-lm", seq_len=16, has_weights=False)


def test_every_per_layer_list_is_cut_and_no_other(neo):
    config = load_config(neo)
    config.eos_token_id, config.widths = list(range(8)), tuple(range(8))
    shallow = config_at_depth(config, 8, 2)
    assert (shallow.attention_layers, shallow.widths) == (["global", "local"], (0, 1))
    assert len(shallow.eos_token_id) == 8


def test_a_shallow_config_that_could_not_be_saved_is_refused(monkeypatch):
    monkeypatch.setattr("autofit.models.config.fit_layer_lists", lambda *_: None)
    with pytest.raises(Exception, match="attention_layers"):
        config_at_depth(transformers.GPTNeoConfig(), 24, 2)


def facts_of(workload):
    return jobs.trainable_of(workload).describe(Job(model=workload.model, seq_len=16), None).facts


@pytest.mark.slow
def test_a_model_with_a_per_layer_list_is_searched_by_shallow_models(neo):
    assert facts_of(neo).coarse_depths == (2, 4)
    pins = {"method": "full", "precision": "fp32", "effective_batch": 2}
    assert autofit.find(neo.model, gpu="t4", seq_len=16, predict=True, **pins).best.fits


@pytest.mark.parametrize("fails", ["shallow", "batch"])
def test_a_shortcut_that_fails_is_given_up(monkeypatch, neo, fails):
    def picky(program, setup, *args, **keywords):
        if program.config.num_layers < 8 if fails == "shallow" else setup.batch_size > 1:
            raise RuntimeError("it does not run")
        return dry_run(program, setup, *args, **keywords)

    batch = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    setup = Setup(training={**batch, "gradient_accumulation_steps": 2})
    exact, dry_run = jobs.exact(neo, setup, BUDGET)["figures"], coarse.kept_dry_run
    monkeypatch.setattr(coarse, "kept_dry_run", picky)
    *memory, seconds = jobs.coarse_estimate(neo, setup, BUDGET, facts_of(neo), [(1, 2), (2, 1)])
    vram_bytes, ram_bytes = np.array(memory)[:, 0].reshape(2, -1).max(axis=1)
    assert vram_bytes - exact["context_bytes"] == pytest.approx(exact["allocated_bytes"], rel=0.03)
    assert ram_bytes == pytest.approx(exact["ram_bytes"], rel=0.03)
    assert 2 / seconds[0] == pytest.approx(exact["samples_per_s"], rel=0.1)
    assert (seconds[1] < seconds[0]) == (fails == "shallow")


def test_a_probe_that_fails_on_the_shallow_model_asks_the_whole_one(monkeypatch, neo):
    job = Job(model=neo.model, seq_len=16)
    expected = jobs.describe(job, neo, None)["facts"]["refusals"]
    monkeypatch.setattr(coarse, "at_depth", lambda *_: None)
    assert jobs.describe(job, neo, None)["facts"]["refusals"] == expected
