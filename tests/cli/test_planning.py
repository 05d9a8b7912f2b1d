"""Comparing cards, the longest length, and the job's time."""

import csv
import json

import model_configs
import pytest

import autofit
from autofit.predict.coarse_figures import Coarse
from autofit.search.longest import bisected

PINS = {"method": "lora", "checkpointing": "off", "loss": "standard", "optimizer": "adamw", "zero": 0}
PINS |= {"offload": "none", "attention": "sdpa", "effective_batch": 4, "predict": True}
FLAGS = [
    f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in PINS.items()
]


@pytest.fixture
def model(tmp_path):
    (tmp_path / "llama").mkdir()
    config = model_configs.CONFIGS["deep"] | {"num_hidden_layers": 1}
    (tmp_path / "llama/config.json").write_text(json.dumps(config))
    return tmp_path / "llama"


@pytest.mark.slow
def test_each_row_is_the_winner_of_that_cards_search(model, command, tmp_path):
    job = [*FLAGS, "--precision=bf16", "--samples=100000", "--epochs=2", "--fsdp=off"]
    shown = command(
        "compare", model, *job, "--gpu=t4,4090,5090", "--gpus=1,2", "--price=4090=0.5", "--out=out"
    )
    rows = json.loads((tmp_path / "out/compare.json").read_text())["rows"]
    assert shown.status == 0
    assert [(row["gpu"], row["gpus"]) for row in rows[:3]] == [("T4", 1), ("T4", 2), ("RTX 4090", 1)]
    assert (rows[0]["outcome"], "no bf16" in rows[0]["reason"]) == ("unsupported", True)
    two = rows[3]
    alone = autofit.find(model, gpu="4090", gpus=2, precision="bf16", fsdp="off", samples=200_000, **PINS)
    assert (two["best"]["recipe"], two["samples_per_s"]) == (alone.best.recipe, alone.best.samples_per_s)
    assert two["hours"] == alone.hours == pytest.approx(200_000 / two["samples_per_s"] / 3600)
    assert (two["cost"], rows[4]["cost"]) == (pytest.approx(two["hours"] * 2 * 0.5), None)
    assert "never fitted to the generation of the RTX 5090" in shown.words
    with (tmp_path / "out/compare.csv").open() as file:
        assert float(list(csv.DictReader(file))[3]["cost"]) == two["cost"]
    assert (tmp_path / "out/compare.png").read_bytes().startswith(b"\x89PNG")
    assert command("show", "out").out == shown.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["compare"], "name the cards"),
        (["compare", "--gpu=t4", "--price=4090=1"], "which --gpu does not name"),
        (["compare", "--gpu=t4", "--price=t4=$1"], "is no price"),
        (["compare", "--gpu=t4", "--price=t4=nan"], "is no price"),
        (["compare", "--gpu=t4", "--gpus=1,x"], "--gpus 'x'"),
        (["estimate", "--gpu=t4", "--epochs=3"], "add --samples"),
        (["sweep", "--gpu=t4", "--vary=batch-size=1,2", "--seq-len=max"], "takes no --seq-len max"),
    ],
)
def test_bad_input_is_named(model, command, words, message):
    ended = command(words[0], model, *words[1:])
    assert (ended.status, message in ended.err) == (2, True), ended.err


@pytest.mark.parametrize("root", [17, 700, 9000, 130_000])
@pytest.mark.parametrize(
    "load", [lambda share: share, lambda share: max(0.9, share**2), lambda share: 0.5 + (share > 1)]
)
def test_the_bisection_ends_within_its_precision(root, load):
    tried = []
    found = bisected(lambda length: tried.append(length) or load(length / root), 16, 131_072)
    assert root / 1.04 - 16 <= found <= root
    assert len(tried) < 26


@pytest.mark.slow
@pytest.mark.parametrize("function", [autofit.find, autofit.estimate])
def test_the_longest_length_fits_and_a_tenth_more_does_not(model, function):
    job = {**PINS, "gpu": "4090", "vram": "2GB", "precision": "bf16", "batch_size": 1}
    longest = function(model, seq_len="max", **job)
    length = longest.workload.seq_len
    assert 16 < length < 4096
    assert getattr(longest, "best", longest).fits
    longer = function(model, seq_len=int(length * 1.1) // 16 * 16, **job).to_dict()
    assert longer.get("best") is None
    assert longer.get("outcome") != "fits"
    assert "--seq-len" in " ".join(longer.get("advice") or longer["why"])


def test_the_longest_length_stops_at_the_models_own(model):
    longest = autofit.estimate(model, seq_len="max", gpu="h100")
    assert (longest.workload.seq_len, longest.fits) == (4096, True)
    assert "the model's config allows no more" in " ".join(longest.notes)


@pytest.mark.slow
def test_an_estimate_that_does_not_fit_names_a_length_that_does(model):
    job = {"gpu": "4090", "vram": "2GB", "method": "lora", "precision": "bf16"}
    (advice,) = [line for line in autofit.estimate(model, seq_len=4096, **job).why if "--seq-len" in line]
    assert autofit.estimate(model, seq_len=advice.split()[2].rstrip(","), **job).fits


@pytest.mark.parametrize("name", ["train.py", "CUDA out of memory. Tried to allocate 2.00 GiB", "diffusion"])
def test_what_is_no_model_gets_the_line_that_works(command, tmp_path, name):
    (tmp_path / "diffusion").mkdir()
    ended = command(name, "--gpu=t4")
    assert (ended.status, "`autofit -- python train.py`" in ended.err) == (2, True), ended.err


def test_a_size_stands_for_a_card_that_has_the_pinned_precision(model):
    found = autofit.estimate(model, vram="8GB", precision="bf16")
    assert (found.fits, found.budget.card.has_bf16, found.budget.card.box_gb) == (True, True, 8)


def test_an_unfamiliar_key_leaves_the_figure_and_takes_the_verdict(model, command, tmp_path):
    keys = {
        "model_name_or_path": str(model),
        "per_device_train_batch_size": 2,
        "use_4bit": False,
        "packing": False,
    }
    (tmp_path / "known.yaml").write_text(json.dumps(keys))
    (tmp_path / "other.yaml").write_text(json.dumps(keys | {"my_trick": True}))
    known, other = (autofit.estimate(config=name, gpu="4090") for name in ("known.yaml", "other.yaml"))
    assert (known.outcome, other.outcome, other.vram_bytes) == ("fits", "unsupported", known.vram_bytes)
    assert "python YOUR_SCRIPT.py" in other.reason
    assert (
        "Without counting that, full, fp32, batch 2×1 takes"
        in command("--config=other.yaml", "--gpu=4090").err
    )


def test_a_model_with_no_linear_body_is_searched_without_lora(tmp_path):
    config = {"model_type": "resnet", "architectures": ["ResNetForImageClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_sizes": [16], "depths": [1]}))
    found = autofit.find(tmp_path, gpu="3090", checkpointing="off")
    assert found.best.recipe["method"] == "full"
    assert "no linear layer" in found.skipped["--method lora"]


@pytest.mark.slow
def test_a_search_for_the_winner_alone_finds_that_of_the_whole_search(model):
    job = {"precision": "bf16", "effective_batch": 4, "seq_len": 512, "zero": 0, "predict": True}
    (row,) = autofit.compare(model, gpu=["3060"], headroom=0.9, **job).rows
    assert row.best.recipe == autofit.find(model, gpu="3060", headroom=0.9, **job).best.recipe


@pytest.mark.slow
def test_cards_and_prices_may_be_repeated_or_joined(model, command):
    job = [*FLAGS, "--precision=fp16", "--samples=1000", "--json"]
    shown = command(
        "compare", model, *job, "--gpu=t4", "--gpu=4090,l4", "--price=t4=1,4090=2", "--price=l4=3"
    )
    assert [(row["gpu"], row["price"]) for row in json.loads(shown.out)["rows"]] == [
        ("T4", 1),
        ("RTX 4090", 2),
        ("L4", 3),
    ]


@pytest.mark.slow
def test_a_long_context_has_no_more_logits_than_one_of_8192_tokens(model):
    wordy = {
        "set": {"vocab_size": 100_000, "max_position_embeddings": 2**15},
        "gpu": "H100",
        "loss": "chunked",
    }
    short, long = (autofit.estimate(model, seq_len=length, **wordy) for length in (2**13, 2**15))
    assert long.breakdown["logits"] == pytest.approx(short.breakdown["logits"], rel=0.01) != 0


@pytest.mark.slow
def test_coarse_estimates_that_are_too_high_do_not_make_nothing_fit(model, monkeypatch):
    peaks = Coarse.peaks
    monkeypatch.setattr(Coarse, "peaks", lambda *args, **kwargs: 100 * peaks(*args, **kwargs))
    assert autofit.find(model, gpu="t4", precision="fp16", **PINS).best.recipe["method"] == "lora"
