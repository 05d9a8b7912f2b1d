"""Trials on the virtual GPU: what they report, how they fail, and what they leave behind."""

import json
import subprocess
import sys
from contextlib import closing

import model_configs
import pytest
import virtual_card
from jobs import resolved_job

import autofit
from autofit.devices.base import DEVICES
from autofit.devices.virtual import library
from autofit.process.deadline import Deadline
from autofit.sizes import GIB
from autofit.trial.launchers import ForkLauncher
from autofit.trial.run import Trial
from autofit.trial.runner import Runner

VIRTUAL = {"device": "virtual", "gpu": "t4", "seq_len": 32}


@pytest.fixture
def trial(monkeypatch, tiny_gpt2):
    virtual_card.require()

    def run(backend, **options):
        job = resolved_job(tiny_gpt2, **VIRTUAL, **options)
        monkeypatch.setitem(DEVICES, "virtual", f"faulty_cards:{backend}")
        recipe = job.space.plain()
        with closing(Runner(ForkLauncher(job.target, Deadline()), 120)) as runner:
            return runner.trial(
                Trial(job.space.blank(recipe), job.workload, job.space.setup(recipe), job.target)
            ).candidate

    return run


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["load", "backward", "optimizer", "evaluation", "save"])
def test_running_out_in_any_phase_is_caught_there(trial, phase):
    candidate = trial(phase)
    assert (candidate.outcome, candidate.ran_on, candidate.evidence) == (
        "gpu_oom",
        "virtual-gpu",
        "predicted",
    )
    assert list(candidate.phases)[-1] == ("training" if phase in ("backward", "optimizer") else phase)


@pytest.mark.slow
def test_one_rank_of_eight_on_two_machines_running_out_ends_the_trial(trial):
    assert trial("last_rank", gpus=4, nodes=2, zero=2).outcome == "gpu_oom"


@pytest.mark.slow
def test_a_kill_on_this_machine_is_no_verdict_on_the_other(trial):
    candidate = trial("killed")
    assert candidate.outcome == "crashed"
    assert "SIGKILL" in candidate.reason


@pytest.mark.slow
def test_trials_are_forked_although_a_card_is_in_sight(tiny_gpt2):
    virtual_card.require()
    with closing(Runner(ForkLauncher(resolved_job(tiny_gpt2, **VIRTUAL).target, Deadline()), 120)) as runner:
        assert runner.broken_modules(["bitsandbytes", "deepspeed"]) == {}
        assert runner.launcher.server.call("autofit.process.children:context").get_start_method() == "fork"


@pytest.mark.slow
def test_offload_takes_no_ram_here_and_is_judged_by_the_dry_run(tmp_path):
    virtual_card.require()
    # Its offloaded state is larger than the RAM of any machine that runs these tests.
    wide = {
        "hidden_size": 32768,
        "intermediate_size": 65536,
        "num_hidden_layers": 1,
        "num_attention_heads": 256,
    }
    options = {**VIRTUAL, "gpu": "h200", "set": wide, "precision": "bf16", "zero": 2, "offload": "optimizer"}
    estimate = autofit.estimate(model_configs.write("deep", tmp_path), ram="64GB", **options)
    assert (estimate.outcome, estimate.ran_on) == ("host_oom", "virtual-gpu")
    assert estimate.ram_bytes == estimate.predicted.ram_bytes > 150 * GIB
    assert estimate.samples_per_s == estimate.predicted.samples_per_s


@pytest.mark.slow
def test_a_predicted_search_offers_the_virtual_check_which_leaves_the_export_as_it_was(
    command, tiny_gpt2, tmp_path
):
    virtual_card.require()
    found = command(tiny_gpt2, "--gpu", "t4", "--seq-len", 32, "--method", "lora", "--out", "out")
    assert found.out.rstrip().endswith("autofit verify out --device virtual")
    before = sorted(tmp_path.rglob("*"))
    checked = command("verify", "out", "--device", "virtual")
    assert checked.status == 0
    assert "Fits (on a virtual GPU)" in checked.words
    assert "measured" not in checked.words.lower() and "verified" not in checked.words.lower()
    assert sorted(tmp_path.rglob("*")) == before
    small = command("verify", "out", "--device", "virtual", "--vram", "100MB", "--json")
    assert (small.status, json.loads(small.out)["outcome"]) == (1, "gpu_oom")


def test_where_it_cannot_run_the_error_says_why_and_predictions_work(command, monkeypatch, tiny_gpt2):
    monkeypatch.setattr(library, "cuda_version", lambda: None)
    refused = command("estimate", tiny_gpt2, "--gpu", "t4", "--device", "virtual")
    assert refused.status == 3
    assert "the virtual GPU cannot run here" in refused.err
    assert command("estimate", tiny_gpt2, "--gpu", "t4", "--seq-len", 32).status == 0


def test_what_is_injected_into_other_environments_needs_only_the_standard_library(repository):
    modules = "autofit.devices.virtual.install, autofit.hooks.startup, autofit.inject.install"
    code = f"import sys; sys.path.insert(0, {str(repository)!r}); import {modules}"
    assert subprocess.run([sys.executable, "-S", "-c", code], check=False).returncode == 0


@pytest.mark.slow
def test_zero_resumes_though_most_ranks_never_ran(tiny_gpt2):
    virtual_card.require()
    pins = {"method": "full", "precision": "fp16", "zero": 3, "batch_size": 1, "checkpointing": "off"}
    best = autofit.find(tiny_gpt2, **VIRTUAL, **pins, gpus=4, max_trials=1).best
    assert best.whole_run and "resume" in best.phases
