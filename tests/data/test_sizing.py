"""Lengths and classes come from the data, and reading it takes little memory."""

import json
import pickle
import random
import tracemalloc
from itertools import islice

import numpy as np
import pytest
import tiny_models
from PIL import Image
from tiny_models import prepare

import autofit
from autofit.builtin.assembly import Assembly
from autofit.builtin.base import trainable_of
from autofit.builtin.worst_case import trainer_of
from autofit.data import media
from autofit.devices.cpu import Cpu
from autofit.errors import BadInput
from autofit.hardware.budget import Budget
from autofit.job import Job
from autofit.models.config import load_config
from autofit.samples import profile
from autofit.samples.dataset import samples_of
from autofit.samples.reading import Reading
from autofit.samples.sizing import sized_for
from autofit.setup import Setup, Workload
from autofit.tasks.encoding import Encoder


def sized(model, rows, task="causal-lm", overrides=None, **options):
    workload = Workload(
        model=str(model), task=task, seq_len=8, loss_on="assistant", overrides=overrides or {}
    )
    workload, found, _, notes = sized_for(rows, Job(model=str(model), **options), workload)
    return workload, found, notes


def texts(lengths):
    """With the closing token, each has this many."""
    return [{"text": " ".join(["cat"] * (length - 1))} for length in lengths]


def answers(lengths):
    """The same for dialogues, which are cut where plain text is split."""
    return [{"prompt": "cat", "completion": row["text"]} for row in texts(length - 1 for length in lengths)]


@pytest.mark.parametrize(
    ("lengths", "given", "chosen", "split", "words"),
    [
        ([9] * 200 + [1500], None, 1500, 0, "longest sample, 1500"),
        ([9] * 200 + [6000], None, 2048, 1, "The longest sample has 6000; --seq-len 6000"),
        ([9000] * 2, None, 8192, 2, "The longest sample has 9000"),
        ([9, 40], 16, 16, 1, ""),
        ([9, 40], 256, 256, 0, ""),
    ],
)
def test_the_length_comes_from_the_data(tiny_gpt2, lengths, given, chosen, split, words):
    workload, found, notes = sized(tiny_gpt2, texts(lengths), overrides={"n_positions": 10**5}, seq_len=given)
    assert (workload.seq_len, found.split, found.longest) == (chosen, split, max(lengths))
    assert (found.tokens, found.cut) == (sum(lengths), 0)
    assert words in "".join(notes)


def test_large_data_is_estimated_closely_and_its_late_long_sample_is_found(tiny_gpt2, monkeypatch):
    draw = random.Random(0)
    lengths = [int(draw.lognormvariate(3, 0.5)) + 3 for _ in range(3000)] + [900]
    monkeypatch.setattr(profile, "_MOST_ROWS", 400)
    workload = Workload(model=str(tiny_gpt2), task="causal-lm", seq_len=32)
    _, found, spread, _ = sized_for(answers(lengths), Job(model="", seq_len=32), workload)
    assert (found.estimated, found.samples, found.longest) == (True, 3001, 900)
    assert found.cut == pytest.approx(sum(length > 32 for length in lengths), rel=0.03)
    assert found.percentiles[50] == pytest.approx(np.median(lengths), abs=1)
    assert np.percentile(spread.rows, range(101)) == pytest.approx(
        np.percentile(np.minimum(lengths, 32), range(101)), abs=1
    )


def test_the_example_marks_what_is_scored(tiny_gpt2):
    found = sized(tiny_gpt2, [{"prompt": "red cat", "completion": "good"}])[1]
    assert found.example == (("red cat", False), ("good [EOS]", True))


def test_a_long_answer_is_tokenized_only_as_far_as_it_is_needed(tiny_gpt2, monkeypatch):
    seen, tokenize = [], Encoder._tokenize
    monkeypatch.setattr(
        Encoder, "_tokenize", lambda *args, **more: seen.extend(args[2]) or tokenize(*args, **more)
    )
    workload, found, _ = sized(tiny_gpt2, answers([500_000]))
    assert found.longest == pytest.approx(500_000, rel=0.001) and len(seen.pop()) < 200_000
    assert len(prepare(answers([500_000]), workload, load_config(workload))[0]["input_ids"]) == 128
    assert len(seen.pop()) < 10_000


def test_a_given_target_length_wins_too(tmp_path):
    model = tiny_models.save("seq2seq", tmp_path)
    rows = [{"source": "red cat", "target": "good"}]
    workload = sized(model, rows, "seq2seq", seq_len=40, target_len=20)[0]
    assert (workload.seq_len, workload.target_len) == (40, 20)


def test_only_what_is_cut_counts_as_lost(tiny_gpt2):
    workload = Workload(model=str(tiny_gpt2), task="causal-lm", seq_len=10)
    for rows, share in ((answers([10, 40]), 0.375), (texts([10, 40]), 0)):
        assert profile.Measurement(rows, workload, load_config(workload)).lost_share(workload) == share


def test_ten_times_the_rows_take_no_more_memory(tiny_gpt2, tmp_path):
    workload, peaks = Workload(model=str(tiny_gpt2), task="causal-lm", seq_len=64), []
    for count in (600, 600, 6000):
        (tmp_path / "a.txt").write_text("the red cat is good\n" * count)
        tracemalloc.start()
        samples = prepare(tmp_path / "a.txt", workload, load_config(workload))
        peaks.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 100_000
    assert len(pickle.loads(pickle.dumps(samples))) == len(samples) == 6000


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.jpg", {}), ("a.jpg", {"progressive": True}), ("a.png", {})],
    ids=["jpeg", "progressive", "png"],
)
def test_a_photo_is_never_whole_while_the_model_trains(tmp_path, name, options):
    photo = Image.linear_gradient("L").resize((2400, 1800)).convert("RGB")
    photo.save(tmp_path / name, **options)
    stored = media.store_image(name, tmp_path, 400)
    assert (stored == tmp_path / name) == (name == "a.jpg" and not options)
    small = media.load_image(stored, 3, 400)
    assert small.size == (600, 450)
    assert np.abs(np.asarray(small, float) - np.asarray(photo.resize(small.size), float)).max() < 4


def test_evaluation_and_later_training_keep_the_stored_classes(tmp_path):
    task = "sequence-classification"
    model = tiny_models.save(task, tmp_path)

    def rows(*labels):
        return [{"text": "cat", "label": label} for label in labels]

    workload = sized(model, rows(2, 3, 4, 5), task)[0]
    config = load_config(Workload(**json.loads(json.dumps(workload.to_dict()))))
    training = prepare(rows(2, 3), workload, config)
    assert [row["labels"] for row in training] == [0, 1]
    assert [
        row["labels"] for row in samples_of(Reading(rows("5"), workload, config, classes=training.classes))
    ] == [3]
    with pytest.raises(
        BadInput, match=r"row 1: the label 1 is not among those of the training data \(2, 3, 4, 5\)"
    ):
        samples_of(Reading(rows(1), workload, config, classes=training.classes))


def test_the_whole_run_starts_on_the_largest_real_samples(tiny_gpt2, tmp_path):
    program = trainable_of(Workload(model=str(tiny_gpt2), task="causal-lm", seq_len=32))
    run = Assembly(
        program, Setup(training={"use_cpu": True, "per_device_train_batch_size": 2}), Cpu(Budget())
    )
    samples = program.dataset(texts([5] * 300 + [20, 30]))
    trainer = trainer_of(
        run, str(tmp_path), [], print, most_micro_steps=None, evaluation_batches=2, samples=samples
    )
    real, worst = islice(trainer.get_train_dataloader(), 2)
    assert (real["labels"] != -100).sum(dim=1).tolist() == [30, 20]
    assert (worst["labels"] != -100).sum(dim=1).tolist() == [32, 31]  # A stock collator's, with padding.
    assert [batch["labels"].shape[1] for batch in trainer.get_eval_dataloader()] == [30, 32]


def test_an_epoch_is_priced_at_the_real_lengths(tiny_gpt2):
    result = autofit.estimate(tiny_gpt2, gpu="t4", data=texts([10] * 199 + [100]), batch_size=1)
    assert result.tokens_per_s * result.epoch_s == pytest.approx(2090)
    # So small a model takes the time of launching its kernels, however few the tokens.
    assert result.epoch_s == pytest.approx(200 / result.samples_per_s, rel=0.05)
    assert "median 10, p90 10, p99 10, longest 100" in " ".join(repr(result).split())
