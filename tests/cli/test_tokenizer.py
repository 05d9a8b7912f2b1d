"""`--tokenizer`, for a model that has none."""

import json
import shutil
from pathlib import Path

import pytest
import tiny_models

import autofit
from autofit.source import locate, locate_tokenizer


@pytest.fixture
def bare(command, tiny_gpt2):
    """A model without its tokenizer, which is in a folder of its own, and data."""
    shutil.copytree(tiny_gpt2, "bare", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    shutil.copytree(tiny_gpt2, "job/words", ignore=shutil.ignore_patterns("config.json", "*.safetensors"))
    return ["--data", tiny_models.write_data("causal-lm", ".")]


@pytest.mark.parametrize(
    ("name", "words"), [("./missing", "no file or folder"), ("bare", "has no tokenizer_config.json")]
)
def test_one_that_is_not_there_is_refused_at_once(command, bare, name, words):
    ended = command("bare", "--tokenizer", name)
    assert ended.status == 2
    assert words in ended.err


def test_the_cache_key_follows_its_files(bare):
    folder, _ = locate_tokenizer("job/words/tokenizer.json")
    before = locate("bare").with_tokenizer(folder)
    Path("job/words/chat_template.jinja").write_text("{{ messages }}")
    assert locate("bare").with_tokenizer(folder).stamp != before.stamp


@pytest.mark.slow
def test_it_sizes_the_data_and_the_export_trains_with_it(command, bare):
    assert "--tokenizer NAME_OR_PATH" in command("estimate", "bare", *bare).err
    small = command("estimate", "bare", *bare, "--tokenizer", "job/words", "--set", "vocab_size=10")
    assert "has embeddings for 10" in small.err

    Path("job/job.yaml").write_text("tokenizer: words\n")
    flags = ["--device", "cpu", "--predict", "--method", "full", "--precision", "fp32", "--batch-size", 8]
    result = json.loads(command("bare", *bare, *flags, "--job", "job/job.yaml", "--out", "out", "--json").out)
    assert result["workload"]["tokenizer"] == str(Path("job/words").absolute())
    assert result["data"]["samples"] == tiny_models.ROWS

    Path("job/words").rename("moved")
    with pytest.raises(autofit.BadInput, match="there is no tokenizer at"):
        autofit.load("out").best.trainer(train_dataset=bare[1])
    trainer = autofit.load("out", tokenizer="moved").best.trainer(train_dataset=bare[1])
    assert trainer.processing_class.get_vocab() == tiny_models.VOCABULARY
