"""Options that are tried on the winner alone, and --prefer quality."""

import json

import model_configs
import pytest
from jobs import resolved_job

import autofit
from autofit.errors import Unsupported
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.job import make_job
from autofit.programs import model as model_program
from autofit.result import Candidate
from autofit.search.ranking import rank

PLAIN = {"gpu": "4090", "seq_len": 64, "method": "lora", "precision": "bf16", "batch_size": 8}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return model_configs.write("deep", tmp_path_factory.mktemp("models"))


@pytest.mark.slow
def test_a_choice_of_compiling_and_packing_is_left_to_the_winner(deep):
    def runs(**pins):
        result = autofit.find(deep, **PLAIN, **pins, pin={"lora_cast": "needed"}, predict=True)
        return sorted((one.recipe["compile"], one.recipe["packing"]) for one in result.candidates)

    assert runs(compile="off,on", packing="off,on") == [
        ("off", "off"),
        ("off", "on"),
        ("on", "off"),
        ("on", "on"),
    ]
    assert runs() == [("off", "off")]


@pytest.mark.slow
def test_compiling_goes_to_the_virtual_gpu_or_gets_no_verdict(deep, monkeypatch):
    monkeypatch.setattr(model_program.card, "why_unavailable", lambda: None)
    for options, needs_a_card in (
        ({"compile": "off,on"}, True),
        ({"compile": "off"}, False),
        ({"compile": "on", "predict": True}, False),
    ):
        job = make_job("model", {"gpu": "gh200", **options})
        assert (
            model_program._needs_a_card(job, Budget(card=find_card("gh200")), wants_trials=True)
            == needs_a_card
        )
    with pytest.raises(Unsupported, match="torch_compile; add --device virtual"):
        autofit.find(deep, **PLAIN, compile="on", predict=True)


@pytest.mark.parametrize(("rows", "winner"), [(200, "off"), (200_000, "on")])
def test_the_time_to_compile_counts_against_a_short_job(deep, rows, winner):
    from dataclasses import replace

    from autofit.description import DataProfile

    job = resolved_job(deep, **PLAIN)
    job = replace(job, description=job.description.replace(data=DataProfile(samples=rows, longest=64)))
    candidates = [
        Candidate(recipe={"compile": "off"}, samples_per_s=10),
        Candidate(recipe={"compile": "on"}, samples_per_s=13, compile_s=40),
    ]
    assert rank(list(map(job.with_rates, candidates)), Budget())[0].recipe["compile"] == winner


@pytest.mark.slow
def test_packing_is_searched_unasked_where_a_few_samples_are_long(tmp_path):
    import tiny_models

    model, data = tiny_models.save("causal-lm", tmp_path / "model"), tmp_path / "rows.jsonl"
    texts = ["the cat is good " * (30 if row % 8 == 0 else 1) for row in range(64)]
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    options = PLAIN | {"data": data, "batch_size": 1}
    plain, packed = autofit.find(model, **options, packing="off"), autofit.find(model, **options)
    assert packed.best.recipe["packing"] == "on" and packed.best.epoch_s < plain.best.epoch_s / 2

    def is_searched(**more):
        grid = resolved_job(model, **options | more).space.grid("lora")
        return any(recipe["packing"] == "on" for recipe, _ in grid)

    assert is_searched() and not is_searched(seq_len=8) and not is_searched(stock=True)
    (tmp_path / "own.json").write_text('{"zero_optimization": {"stage": 0}}')
    assert not is_searched(config=tmp_path / "own.json")


@pytest.mark.slow
def test_quality_takes_the_method_that_gives_up_least_of_those_that_fit(deep):
    options = {"gpu": "4090", "seq_len": 64, "precision": "bf16", "batch_size": 1, "zero": 0, "fsdp": "off"}
    options |= {"checkpointing": "off", "loss": "standard", "prefer": "quality"}
    assert autofit.find(deep, **options).best.recipe["method"] == "full"
    tight = autofit.find(deep, **options, vram="1300MB")
    assert (tight.best.recipe["method"], tight.best.recipe["optimizer"]) == ("lora", "adamw")
