"""Packing, in real training on the CPU."""

import random

import pytest
import strategy_lab as lab
from autofit.strategies.packing import Packing, first_fit
from strategy_lab import apart

from autofit.errors import BadInput

LENGTHS = (3, 9, 2, 14, 5, 4, 32, 6)


def train(model, packing, **pins):
    """Each step's loss and gradient norm, and the shape of each batch that the model saw."""
    plan = lab.plan(model, seq_len=32, effective_batch=8, batch_size=2, packing=packing, **pins)
    run, chance, shapes = plan.run(), random.Random(0), []
    rows = [{"input_ids": [chance.randrange(5, 60) for _ in range(length)]} for length in LENGTHS]
    rows[1]["labels"] = [-100] * 4 + rows[1]["input_ids"][4:]  # A prompt that is not scored.
    quiet = {"disable_tqdm": True, "save_strategy": "no", "processing_class": None, "logging_steps": 1}
    trainer = run.trainer(train_dataset=rows, max_steps=2, learning_rate=1e-2, **quiet)
    trainer.model.register_forward_pre_hook(
        lambda _, args, kwargs: shapes.append(kwargs["input_ids"].shape), with_kwargs=True
    )
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [entry[name] for entry in steps for name in ("loss", "grad_norm")], shapes


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@apart
def test_it_gives_the_same_steps_from_fewer_batches(attention, tmp_path):
    import os

    os.chdir(tmp_path)
    plain, padded = train(lab.LLAMA, "off", attention=attention)
    packed, filled = train(lab.LLAMA, "on", attention=attention)
    assert packed == pytest.approx(plain, rel=1e-4)
    assert (len(padded), len(filled)) == (8, 4)
    assert all(rows <= 2 and length <= 32 for rows, length in filled)
    assert Packing().shapes(32, [LENGTHS], 2) == [list(map(tuple, filled[:2]))]


@apart
def test_a_model_that_would_attend_across_samples_is_refused():
    bloom = {"model_type": "bloom", "vocab_size": 64, "hidden_size": 16, "n_layer": 1, "n_head": 2}
    with pytest.raises(BadInput, match="bloom would attend across the samples"):
        lab.plan(bloom, packing="on")


@pytest.mark.parametrize(
    ("model_type", "is_decoder", "reason"), [("bert", False, "later tokens"), ("roberta", True, "from zero")]
)
@apart
def test_a_model_that_would_see_a_packed_sample_otherwise_is_refused(model_type, is_decoder, reason):
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with pytest.raises(BadInput, match=reason):
        lab.plan({"model_type": model_type, "is_decoder": is_decoder, **sizes}, packing="on")


def test_rows_hold_every_sample_once_and_no_two_could_be_one():
    chance = random.Random(1)
    for _ in range(50):
        samples = [([index] * chance.randint(1, 40), []) for index in range(chance.randint(1, 30))]
        rows = first_fit(samples, 40)
        sizes = sorted(sum(len(ids) for ids, _ in row) for row in rows)
        assert sorted(sample for row in rows for sample in row) == samples
        assert sizes[-1] <= 40 and (len(rows) == 1 or sizes[0] + sizes[1] > 40)
