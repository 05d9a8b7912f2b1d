"""The time of an epoch follows from the shapes of its micro-batches, and from what a micro-step costs at each."""

import json
import random

import numpy as np
import pytest
import strategy_lab as lab
import tiny_models
from strategy_lab import apart

import autofit
from autofit.description import SampleLengths
from autofit.ranks import Ranks
from autofit.setup import Setup
from autofit.trace.epoch import SHARES, Epoch, MicroSteps, through

# One sample in four has the full length.
SKEWED = SampleLengths(rows=[(10,), (10,), (10,), (100,)] * 50, fitted=(100,), texts=(1,))


def speedup(size, grad_accum, *, fixed=0, update=0, ranks=1, **parts):
    """Where a micro-step takes one second for a full batch's tokens, beside these."""
    training = {"per_device_train_batch_size": size, "gradient_accumulation_steps": grad_accum}
    setup = Setup(**parts).merge(training=training)
    return Epoch(SKEWED, setup, Ranks(ranks)).speedup(MicroSteps(SHARES + fixed, SHARES + fixed + update))


def padded(samples):
    """The mean share of the longest of so many."""
    return 1 - 0.9 * 0.75**samples


def test_a_batch_is_as_long_as_its_longest_and_fixed_costs_stay():
    assert speedup(1, 4) == pytest.approx(1 / padded(1), rel=0.01)
    assert speedup(4, 1) == pytest.approx(1 / padded(4), rel=0.03)
    assert speedup(1, 4, fixed=1, update=3) == pytest.approx(11 / (7 + 4 * padded(1)), rel=0.01)


def test_a_step_waits_for_its_slowest_rank_and_sharding_makes_every_micro_step_wait():
    sharded = speedup(1, 8, ranks=4, deepspeed={"zero_optimization": {"stage": 3}})
    assert sharded == pytest.approx(1 / padded(4), rel=0.03)
    assert 1.3 * sharded < speedup(1, 8, ranks=4) < speedup(1, 8) / 1.3


def test_packing_saves_the_fixed_cost_of_whole_micro_steps():
    packed = speedup(1, 32, fixed=1, hooks={"packing": 100}, packs=True)
    assert packed == pytest.approx(1 / padded(1), rel=0.05) and packed > 1.9 * speedup(1, 32, fixed=1)


def test_the_users_own_way_of_batching_counts():
    assert speedup(4, 2, training={"train_sampling_strategy": "group_by_length"}) > 0.95 / padded(1)
    assert speedup(1, 2, framework={"pad_to": 64}) == pytest.approx(1 / 0.73, rel=0.01)
    assert speedup(4, 2, fixed=1, framework={"pad_to": 1, "packed": True}) == pytest.approx(1 / padded(1))


def test_a_noisy_timing_gives_no_cost_beyond_those_that_were_seen():
    curve = through([1, 0.01, 0.012], [5, 1.1, 0.9])
    assert curve.min() > 0 and curve[SHARES > 0.01].min() >= 0.9 and curve.max() == pytest.approx(5)


def skewed_rows(task, folder):
    """Seven in eight are short."""
    chance = random.Random(0)
    texts = ["cat " * (100 if row % 8 == 0 else chance.randint(8, 12)) for row in range(64)]
    names = {"causal-lm": ("text",), "seq2seq": ("source", "target"), "embedding": ("anchor", "positive")}[
        task
    ]
    (folder / "rows.jsonl").write_text(
        "".join(json.dumps(dict.fromkeys(names, text)) + "\n" for text in texts)
    )
    return folder / "rows.jsonl"


@pytest.mark.slow
@pytest.mark.parametrize("task", ["causal-lm", "seq2seq"])
@apart
def test_a_dry_run_gives_the_sum_of_dry_runs_at_each_length(task, tmp_path):
    from autofit.predict import jobs

    wide = {"causal-lm": {"n_embd": 2048}, "seq2seq": {"d_model": 2048, "d_ff": 8192}}[task]
    model = tiny_models.save(task, tmp_path / "model")
    options = {"batch_size": 1, "effective_batch": 4, "seq_len": None, "set": wide}
    job = lab.settle(model, lab.card("t4"), data=skewed_rows(task, tmp_path), **options)
    workload, setup, budget = job.plan.workload, job.plan.setup, job.plan.budget
    figures = jobs.exact(workload, setup, budget, job.lengths)["figures"]
    plain = jobs.exact(workload, setup, budget)["figures"]
    assert {**figures, "data_samples_per_s": None} == plain
    short = [round(column) for column in np.mean([row for row in job.lengths.rows if row[0] < 50], axis=0)]
    lengths = dict(zip(("seq_len", "target_len"), short, strict=False))
    short_s = 1 / jobs.exact(workload.replace(**lengths), setup, budget)["figures"]["samples_per_s"]
    sample_s = (7 * short_s + 1 / plain["samples_per_s"]) / 8
    assert 1 / figures["data_samples_per_s"] == pytest.approx(sample_s, rel=0.02)
    (coarse_s,) = jobs.coarse_estimate(workload, setup, budget, job.facts, [(1, 4)], job.lengths)[-1]
    assert coarse_s / 4 == pytest.approx(sample_s, rel=0.1)


@pytest.mark.slow
def test_the_batch_that_is_fastest_at_full_length_loses_to_its_padding(tmp_path):
    model, data = tiny_models.save("causal-lm", tmp_path / "model"), skewed_rows("causal-lm", tmp_path)
    options = {"gpu": "t4", "method": "full", "precision": "fp32", "packing": "off", "set": {"n_embd": 2048}}
    full, found = autofit.find(model, seq_len=101, **options), autofit.find(model, data=data, **options)
    assert (full.ranked_by, found.ranked_by) == ("samples_per_s", "epoch_s")
    assert found.best.recipe["batch_size"] < full.best.recipe["batch_size"]
    assert found.best.samples_per_s < full.best.samples_per_s < found.best.data_samples_per_s
    assert " epoch " in repr(found).split("evidence")[0] and "samples/s" in repr(full)
    assert found.best.epoch_s * found.best.data_samples_per_s == pytest.approx(64)


@pytest.mark.slow
def test_a_trial_times_the_usual_lengths_too(tmp_path, monkeypatch):
    from autofit.trial import figures

    timed, speedup = [], figures._measured_speedup
    monkeypatch.setattr(figures, "_measured_speedup", lambda *args: timed.extend(args[1]) or speedup(*args))
    model, data = tiny_models.save("causal-lm", tmp_path / "model"), skewed_rows("causal-lm", tmp_path)
    (point,) = autofit.sweep(model, {"batch_size": [1]}, measure=True, device="cpu", data=data).points
    assert {step.shape for step in timed} == {None, (1, 11)}
    assert point.evidence == "measured" and point.epoch_s == pytest.approx(64 / point.data_samples_per_s)
